import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Conv2d(width, 96, 3, padding=1), nn.GELU()) for width in (3, 96, 96, 96)]
        self.features, self.head = nn.Sequential(*blocks), nn.Linear(96, 10)

    def training_step(self, batch, index):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.features(images).mean([2, 3])), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


loader = DataLoader(TensorDataset(torch.rand(240, 3, 200, 200), torch.randint(10, [240])), batch_size=120)
lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Classifier(), loader)
