"""The trainers that run on PyTorch, for ``protect`` and ``find_batch_size``."""

from memkit_torch.trainers.lightning import LightningKind
from memkit_torch.trainers.transformers import TransformersKind

KINDS = (TransformersKind(), LightningKind("lightning.pytorch"), LightningKind("pytorch_lightning"))
