"""Other libraries' batch searches, on the same trial. Each gives its name, size, trials and failures."""

from benchmarks.models import counted

import memkit

START = 4096


def accelerate(trial):
    from accelerate.utils import find_executable_batch_size

    outcomes = []

    @find_executable_batch_size(starting_batch_size=START)
    def run(size):
        counted(trial, outcomes)(size)
        return size

    memkit.release()
    return "accelerate", run(), len(outcomes), outcomes.count(False)


def lightning(trial):
    import torch
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.tuner import Tuner

    outcomes = []

    class Module(LightningModule):
        batch_size = START

        def train_dataloader(self):
            rows = range(1 << 30)
            return torch.utils.data.DataLoader(rows, batch_size=self.batch_size, collate_fn=len)

        def configure_optimizers(self):
            return None

        def training_step(self, size):
            counted(trial, outcomes)(size)

    memkit.release()
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    size = Tuner(trainer).scale_batch_size(
        Module(), mode="binsearch", steps_per_trial=1, init_val=START, margin=0, max_val=1 << 20
    )
    return "Lightning", size, len(outcomes), outcomes.count(False)
