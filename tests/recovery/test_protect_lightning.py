"""On the CPU, where the numbers are real, under a real cap on memory."""

import pytest
from rig import TORCHRUN

pytestmark = pytest.mark.lightning

SETUP = """
        import lightning, torch, torchmetrics
        from torch import nn
        torch.manual_seed(0)
        labels = torch.randint(3, [46]).masked_fill(torch.arange(46) % 3 == 0, -100)
        rows = [{"x": x, "y": y, "name": f"file{n}"} for n, (x, y) in enumerate(zip(torch.randn(46, 4), labels))]
        loader = torch.utils.data.DataLoader(rows, batch_size=7)
        sizes, events = [], []
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
                self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100)
                self.names, self.logged = [], []
            def forward(self, x):
                hidden = self.first(x)
                sizes.append(len(x))
                def take_memory(*_):
                    torch.empty(len(x) * 20 << 20, dtype=torch.uint8)
                hidden.register_hook(take_memory) if hidden.requires_grad else take_memory()
                return self.last(hidden.tanh())
            def training_step(self, batch, index):
                y, logits = batch.pop("y"), self(batch["x"])
                loss = nn.functional.cross_entropy(logits, y)
                self.names += batch["name"]
                self.accuracy(logits, y)
                self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True, batch_size=len(y))
                self.log("rows", float(len(y)), reduce_fx="sum", on_epoch=True, batch_size=len(y))
                return {"loss": loss, "logits": logits}
            def on_train_batch_end(self, outputs, batch, index):
                self.logged += [outputs["loss"], outputs["logits"], self.trainer.callback_metrics["loss_step"]]
            def validation_step(self, batch, index):
                self.log("val", nn.functional.cross_entropy(self(batch["x"]), batch["y"]), batch_size=len(batch["y"]))
            def predict_step(self, batch, index):
                return self(batch["x"]), (batch["name"], index)
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
                schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
                return [optimizer], [{"scheduler": schedule, "interval": "step"}]
        class Events(lightning.Callback):
            def on_before_zero_grad(self, *_): events.append("zero")
            def on_before_backward(self, *_): events.append("backward")
            def on_after_backward(self, trainer, module): events.append(module.last.bias.grad is not None)
            def on_before_optimizer_step(self, *_): events.append("optimizer")
        def make(**options):
            quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
            return lightning.Trainer(accelerator="cpu", max_steps=10, callbacks=[Events()], **quiet, **options)
        def outcome(trainer, cap=None):
            torch.manual_seed(0)
            module = Module()
            events.clear(), sizes.clear(), cap_host(cap)
            trainer.fit(module, loader, loader)
            metrics = [value for name, value in sorted(trainer.callback_metrics.items()) if name != "accuracy_step"]
            logits, names = zip(*trainer.predict(module, loader))
            cap_host(None)
            return [*module.parameters(), *module.logged, *metrics, *logits], [*events, *module.names, *names]
        def compare(cap=75, **options):
            expected, plain_events = outcome(make(**options))
            found, own_events = outcome(memkit.protect(make(**options)), cap)
            error = max(float((a - b).abs().max().detach()) for a, b in zip(found, expected, strict=True))
            return dict(error=error, same_events=plain_events == own_events, smallest=sorted(sizes)[len(sizes) // 2])
"""


def test_ten_steps_match_the_uncapped_run_with_their_logs_and_hooks(cpu):
    result = cpu.run(f"""
        {SETUP}
        tell(cases=[compare(), compare(accumulate_grad_batches=3, gradient_clip_val=0.5)])
        scaled = lambda: lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
        expected, found = outcome(make(plugins=[scaled()]))[0], outcome(memkit.protect(make(plugins=[scaled()])), 75)[0]
        tell(scaled=float((expected[0] - found[0]).abs().max().detach()))
    """)
    for case in result["cases"]:
        assert (case["error"] < 1e-5, case["same_events"], case["smallest"] <= 3) == (True, True, True), case
    assert result["scaled"] < 0.01
    assert "and Trainer(accumulate_grad_batches=" in result.stderr


def test_what_is_unsafe_is_refused_before_the_first_step(cpu):
    result = cpu.run(f"""
        {SETUP}
        manual = Module()
        manual.automatic_optimization = False
        tell(manual=attempt(memkit.protect(make()).fit, manual, loader), sizes=sizes)
        tell(spawn=attempt(memkit.protect, make(strategy="ddp_spawn", devices=2)))
    """)
    assert ("manual optimization" in result["manual"], result["sizes"]) == (True, [])
    assert "ddp_spawn" in result["spawn"]


def test_two_ranks_of_which_one_runs_out_match_the_uncapped_run(cpu):
    script = cpu.write(f"""
        {SETUP}
        rank = int(os.environ["RANK"])
        tell(rank=rank, **compare(75 if rank else None, strategy="ddp", devices=2, accumulate_grad_batches=2))
    """)
    told = sorted(cpu.command(*TORCHRUN, script).told, key=lambda one: one["rank"])
    assert [(one["error"] < 1e-5, one["same_events"]) for one in told] == [(True, True)] * 2, told
    assert told[0]["smallest"] > 3 >= told[1]["smallest"]
