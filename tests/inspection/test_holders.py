"""What holds the memory, with nothing armed in advance."""

import sys

import pytest
from rig import MIB


def totals(holders):
    sizes = {}
    for holder in holders:
        sizes[holder["category"]] = sizes.get(holder["category"], 0) + holder["bytes"]
    return sizes


def by_name(holders):
    return {holder["name"]: holder for holder in holders}


@pytest.mark.torch
def test_a_transformer_with_adamw_that_fails_in_its_forward_pass(simulated):
    result = simulated(4096).run("""
        import torch
        layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
        model = torch.nn.ModuleDict(
            {"embed": torch.nn.Embedding(30000, 512), "encoder": torch.nn.TransformerEncoder(layer, 6)}
        ).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        def step(rows):
            model.encoder(model.embed(torch.zeros(rows, 128, dtype=torch.long, device="cuda"))).sum().backward()
            optimizer.step()
        step(2)
        try:
            step(256)
        except RuntimeError as error:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["allocation.all.allocated"]
            diagnosis = memkit.diagnose(error)
            tell(allocations=torch.cuda.memory_stats()["allocation.all.allocated"] - before)
        tell(
            diagnosis=diagnosis, weights=sum(p.nbytes for p in model.parameters()), after=torch.cuda.memory_allocated()
        )
        tell(sees=hasattr(torch._C._autograd.SavedTensor, "data"))
    """)
    holders, weights = result["diagnosis"]["holders"], result["weights"]
    sizes = totals(holders)
    assert [sizes[name] for name in ("parameters", "gradients", "optimizer")] == pytest.approx(
        [weights, weights, 2 * weights], rel=0.02
    )
    assert (sizes.get("unattributed", 0) < 0.1 * sum(sizes.values())) == result["sees"]
    assert by_name(holders).get("freed before inspection", {"bytes": 0})["bytes"] < 0.1 * sum(sizes.values())
    assert {"model.embed.weight", "model.embed.weight.grad", "model.encoder.layers", "optimizer.state"} <= by_name(
        holders
    ).keys()
    assert result["allocations"] == 0
    assert result["after"] < 4 * weights + 100 * MIB


@pytest.mark.tensorflow
def test_a_keras_model_with_adam(simulated):
    result = simulated(4096).run("""
        tf = load("tensorflow")
        import keras, numpy
        model = keras.Sequential(
            [
                keras.Input([1024]),
                *(keras.layers.Dense(2048, "relu", name=f"layer{i}") for i in range(6)),
                keras.layers.Dense(1),
            ]
        )
        model.compile("adam", "mse", jit_compile=False)
        def fit(rows):
            model.fit(
                tf.data.Dataset.from_tensors((numpy.ones([rows, 1024], "f"), numpy.ones([rows, 1], "f"))), verbose=0
            )
        fit(8)
        tell(diagnosis=failure_of(fit, 50_000), weights=4 * model.count_params())
    """)
    holders, weights = result["diagnosis"]["holders"], result["weights"]
    assert [totals(holders)[name] for name in ("parameters", "optimizer")] == pytest.approx(
        [weights, 2 * weights], rel=0.02
    )
    assert by_name(holders)["model.layer1.kernel"]["tensor"]["shape"] == [2048, 2048]
    assert by_name(holders)["freed before inspection"]["category"] == "unattributed"
    assert sum(totals(holders).values()) == result["diagnosis"]["failure"]["allocator"]["allocated_bytes"]
    assert result["diagnosis"]["failure"]["damage"] is None


def test_a_storage_counts_once_and_has_the_users_name(gpu, framework):
    result = gpu.run(f"""
        import weakref
        module = load({framework!r})
        class Store:
            __slots__ = ("items",)
            def __getattr__(self, name): raise SystemExit
        dead, store = weakref.proxy(set()), Store()
        store.items = {{"big": allocate({framework!r}, 1)}}
        def train():
            losses = [allocate({framework!r}, 0.25) for _ in range(8)]
            losses += [module.reshape(loss, [-1, 2]) for loss in losses]
            allocate({framework!r}, 6)
        tell(diagnosis=failure_of(train), eighth=eighth())
    """)
    holders = by_name(result["diagnosis"]["holders"])
    assert (holders["losses"]["count"], holders["losses"]["location"]) == (8, "train.py:10")
    assert holders["losses"]["bytes"] == pytest.approx(2 * result["eighth"], rel=0.01)
    assert holders["store.items['big']"]["bytes"] == pytest.approx(result["eighth"], rel=0.01)
    assert result["diagnosis"]["remedies"][0]["id"] == "drop_holder"


@pytest.mark.torch
def test_what_autograd_saved_is_found_without_unpacking_it(gpu):
    result = gpu.run("""
        import torch, torch.utils.checkpoint
        weight, calls = torch.ones(1, device="cuda", requires_grad=True), []
        losses = [(torch.empty(1 << 18, device="cuda") * weight).sum() for _ in range(20)]
        def block(x):
            calls.append(1)
            return x.exp().exp()
        checkpointed = torch.utils.checkpoint.checkpoint(block, weight, use_reentrant=False)
        odd = [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.nn.LazyLinear(2)]
        tell(
            holders=failure_of(allocate, "torch", 9).holders,
            calls=len(calls),
            sees=hasattr(torch._C._autograd.SavedTensor, "data"),
        )
    """)
    assert result["calls"] == 1
    largest = result["holders"][0]
    assert (largest["category"], largest["name"]) == (
        ("activations", "losses") if result["sees"] else ("other", "<unnamed Tensor>")
    )
    assert largest["bytes"] == pytest.approx(20 * MIB, rel=0.01)


@pytest.mark.tensorflow
def test_a_variable_and_its_aliases_count_once_and_are_not_copied(gpu):
    result = gpu.run("""
        tf = load("tensorflow")
        table, sparse = (tf.Variable(tf.ones([10 << 10, 1024])) for _ in range(2))
        aliases = [table.read_value(), tf.identity(table), tf.convert_to_tensor(table)]
        sparse.sparse_read([0])
        tf.config.experimental.reset_memory_stats("GPU:0")
        tell(holders=memkit.release().holders, figures=tf.config.experimental.get_memory_info("GPU:0"))
    """)
    assert totals(result["holders"])["parameters"] == 80 * MIB
    assert "other" not in totals(result["holders"])
    assert result["figures"]["peak"] - result["figures"]["current"] < MIB


@pytest.mark.torch
def test_a_scan_in_the_debugger_leaves_the_locals_alone(cpu):
    script = cpu.write("""
        import torch
        def inner():
            breakpoint()
            return 1
        def outer(kept=5):
            return inner() + kept
        tell(total=outer())
    """)
    commands = "up\nfailure_of(bytearray, 1 << 60).cause\nprint()\ncontinue\n"
    assert '"total": 6' in cpu.command(sys.executable, script, stdin=commands).stdout


@pytest.mark.torch
def test_odd_modules_are_read_and_class_attributes_are_named(gpu):
    (gpu.folder / "shelf.py").write_text("kept = []")
    result = gpu.run("""
        import shelf, torch
        class Odd(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.fc1, self.fc2 = torch.nn.Linear(4096, 1000, device=0), torch.nn.Linear(1000, 10, device=0)
            def named_parameters(self): raise SystemExit
            named_modules = named_buffers = named_parameters
        class Wrapper(torch.optim.Optimizer):
            state = property(lambda self: 1 / 0)
        class Cache:
            items = [allocate("torch", 0.5)]
        def make():
            class Hidden:
                table = allocate("torch", 0.25)
            return Hidden()
        model, wrapper, half_built, hidden = Odd(), object.__new__(Wrapper), object.__new__(Odd), make()
        shelf.kept.append(allocate("torch", 0.125))
        with warned() as warnings:
            tell(holders=failure_of(allocate, "torch", 9).holders)
        tell(warnings=warnings)
    """)
    holders = by_name(result["holders"])
    assert list(holders)[:4] == ["Cache.items", "Hidden.table", "shelf.kept", "model.fc1.weight"]
    assert holders["model.fc1.weight"]["tensor"]["shape"] == [1000, 4096]
    assert (holders["model.fc2"]["count"], result["warnings"]) == (2, [])


@pytest.mark.tensorflow
def test_slices_do_not_make_the_holders_pass_the_pool(gpu):
    result = gpu.run("""
        whole = allocate("tensorflow", 1)
        pieces = [whole[start : start + 60_000] for start in range(1024, 200_000, 1024)]
        tell(released=memkit.release())
    """)
    holders = result["released"]["holders"]
    assert holders[0]["name"] == "whole"
    assert sum(totals(holders).values()) == result["released"]["live_bytes"]


@pytest.mark.lightning
def test_under_install_the_figures_are_taken_before_lightning_empties_the_card(simulated):
    result = simulated(2048).run("""
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1000, 3000)
            def training_step(self, batch, index):
                return self.layer(torch.empty(200_000 if index == 2 else 4, 1000, device=0)).sum()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        memkit.install()
        model, trainer = Net(), lightning.Trainer(barebones=True, accelerator="gpu", max_epochs=1)
        tell(diagnosis=failure_of(trainer.fit, model, torch.utils.data.DataLoader(range(5))))
        tell(device=model.device.type)
    """)
    sizes, weights = totals(result["diagnosis"]["holders"]), 4 * 1001 * 3000
    assert result["device"] == "cpu"
    assert (sizes["parameters"], sizes["optimizer"]) == (weights, 2 * weights)
    assert result["diagnosis"]["failure"]["location"].endswith("train.py:8")
