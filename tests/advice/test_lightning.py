"""Lightning jobs that run out of memory, and finish with the first remedy."""

import pytest
from pasting import assert_cured, diagnosed, effective_batch, example, ids, run_job
from rig import assert_shown

pytestmark = pytest.mark.lightning

JOB = """
    import lightning, torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range({layers})))

        def training_step(self, batch, index):
            {before}
            return self.net(batch).mean()

        def validation_step(self, batch, index):
            self.log("loss", self.net(batch).mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loader = DataLoader(torch.zeros(1, 1, 2048).expand(2 * {rows}, {length}, -1), batch_size={rows})
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).{call}(Model(), loader)
"""


def job(layers=4, rows=90, length=300, before="", call="fit"):
    return JOB.format(**locals())


def test_the_batch_and_the_manual(simulated):
    machine, source = simulated(8192), example("classifier.py")
    result = diagnosed(machine, source, "activations", "classifier.py")
    assert_shown("lightning.md", result["shown"])
    assert effective_batch(result["diagnosis"]) == 120
    assert_cured(machine, source, result["diagnosis"], by_half=True)


def test_a_step_with_effects_of_its_own_is_not_run_again_to_be_sized(simulated):
    machine, source = simulated(1900), job(before="print('stepping')")
    result = diagnosed(machine, source, "activations")
    assert result.stdout.count("stepping") == 1
    assert_cured(machine, source, result["diagnosis"])


def test_validation_gets_no_advice_on_training(simulated):
    machine, source = simulated(1000), job(call="validate")
    diagnosis = diagnosed(machine, source, "activations")["diagnosis"]
    assert (diagnosis["failure"]["phase"], "checkpointing" in ids(diagnosis)) == ("evaluate", False)
    assert_cured(machine, source, diagnosis)


def test_adams_state(simulated):
    machine, source = simulated(1500), job(layers=20, rows=2, length=1)
    first = diagnosed(machine, source, "optimizer_state")["diagnosis"]["remedies"][0]
    assert not run_job(machine, source.replace("return torch.optim.Adam(self.parameters())", first["code"]))
