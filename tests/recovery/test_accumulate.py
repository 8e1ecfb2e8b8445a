"""On the CPU, where the numbers are real, under a real cap on memory."""

import pytest
from rig import TENSORFLOW_HOST_CAP, TORCHRUN

TORCH = """
        import copy, torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8192), nn.Tanh(), nn.Linear(8192, 3))
        model.register_buffer("seen", torch.zeros(1))
        x, y = torch.randn(4001, 4), torch.randint(3, [4001])
        y[:1500] = y[torch.rand(4001) < 0.3] = -100
        sizes = []
        def loss_function(piece):
            sizes.append(len(piece[0]))
            return nn.functional.cross_entropy(model(piece[0]), piece[1])
        unmasked = lambda piece: (piece[1] != -100).sum()
        def distance(ours, theirs):
            return max(float((a - b).abs().max().detach()) for a, b in zip(ours, theirs, strict=True))
"""


@pytest.mark.torch
def test_torch_matches_the_unsplit_step(cpu):
    result = cpu.run(f"""
        {TORCH}
        expected = loss_function([x, y])
        expected.backward()
        whole = [p.grad.clone() for p in model.parameters()]
        cap_host(130)
        loss, gradients = memkit.accumulate(model, loss_function, weight=unmasked)([x, y])
        cap_host(None)
        tell(errors=[distance([loss], [expected]), distance(gradients, whole)], sizes=sizes)
        tell(on_top=distance([p.grad for p in model.parameters()], [2 * g for g in whole]))
    """)
    assert max(*result["errors"], result["on_top"]) < 1e-5
    assert result["sizes"][-1] < 1500


@pytest.mark.torch
def test_a_failed_backward_pass_leaves_no_partial_gradient(cpu):
    result = cpu.run(f"""
        {TORCH}
        temperature = nn.Parameter(torch.tensor(2.0))
        parameters = [*model.parameters(), temperature]
        def tempered(piece):
            hidden = model[0](piece[0])
            if len(hidden) > most:
                hidden.register_hook(lambda gradient: torch.empty(1 << 50))
            return nn.functional.cross_entropy(model[1:](hidden) / temperature, piece[1])
        most, batch = 999, [x[-101:], y[-101:]]
        whole = torch.autograd.grad(tempered(batch), parameters)
        most = 40
        memkit.accumulate(model, tempered, weight=unmasked)(batch)
        tell(retried=distance([p.grad for p in parameters], whole))
        most = 0
        try:
            memkit.accumulate(model, tempered, weight=unmasked)(batch)
        except RuntimeError as error:
            tell(note=error.__notes__[0], untouched=distance([p.grad for p in parameters], whole))
    """)
    assert max(result["retried"], result["untouched"]) < 1e-5
    assert result["note"].startswith("Even one row does not fit")


@pytest.mark.torch
def test_autocast_loss_scaling_and_batch_norm(cpu):
    result = cpu.run(f"""
        {TORCH}
        def failing(piece):
            torch.empty(1 << 50 if len(piece[0]) > 40 else 0)
            return loss_function(piece)
        batch, scaler = [x[-101:], y[-101:]], torch.amp.GradScaler("cpu")
        whole = torch.autograd.grad(loss_function(batch), list(model.parameters()))
        with torch.autocast("cpu"):
            loss, _ = memkit.accumulate(model, failing, weight=unmasked, scale=scaler.scale)(batch)
        scaler.unscale_(torch.optim.SGD(model.parameters(), lr=1))
        tell(error=distance([p.grad for p in model.parameters()], whole), loss=float(loss), sizes=sizes[-3:])
        model.append(nn.BatchNorm1d(3))
        steps = [memkit.accumulate(model, failing, weight=unmasked, exact=exact) for exact in (True, False)]
        tell(normed=[attempt(step, batch) for step in steps])
        tell(refused=attempt(memkit.accumulate, nn.SyncBatchNorm(3), failing))
    """)
    assert result["error"] < 0.01
    assert (result["loss"] < 2, result["sizes"]) == (True, [34, 34, 33])
    assert ("BatchNorm1d takes its statistics" in result["normed"][0], result["normed"][1]) == (True, None)
    assert result["refused"].startswith("MemkitError: accumulate cannot retry a model with SyncBatchNorm")


@pytest.mark.torch
def test_with_autocast_around_a_split_step_each_weight_gets_its_gradient(cpu):
    """The norm's weights are not cast, so the backward pass runs even if the others have been cut off."""
    result = cpu.run(f"""
        {TORCH}
        model.insert(1, nn.LayerNorm(8192))
        def failing(piece):
            torch.empty(1 << 50 if len(piece[0]) > 40 else 0)
            return loss_function(piece)
        with torch.autocast("cpu"):
            _, gradients = memkit.accumulate(model, failing, weight=unmasked)([x[-101:], y[-101:]])
        tell(has_one=[gradient is not None for gradient in gradients])
    """)
    assert result["has_one"] == [True] * 6


@pytest.mark.torch
def test_ranks_that_split_differently_end_with_the_weights_of_the_unsplit_run(cpu):
    script = cpu.write(f"""
        {TORCH}
        torch.distributed.init_process_group("gloo")
        rank, initial = torch.distributed.get_rank(), model
        mine = [x[rank::2], y[rank::2]]
        def train(step):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(2):
                optimizer.zero_grad()
                step()
                optimizer.step()
            return list(model.parameters())
        model = copy.deepcopy(initial)
        unsplit = train(lambda: loss_function([x, y]).backward())
        def capped_forward(piece):
            cap_host(100 if rank and len(piece[0]) > 1000 else None)
            try:
                return loss_function(piece)
            finally:
                cap_host(None)
        def capped_last_backward(piece):
            loss = capped_forward(piece)
            if rank and len(piece[0]) == 1000:
                model.module[2].bias.register_hook(lambda gradient: cap_host(10) if sizes[-1] == 1000 else None)
            return loss
        for name, function in ("forward", capped_forward), ("backward", capped_last_backward):
            model, sizes = nn.parallel.DistributedDataParallel(copy.deepcopy(initial)), []
            step = memkit.accumulate(model, function, weight=unmasked)
            tell(rank=rank, name=name, error=distance(train(lambda: step(mine)), unsplit), smallest=min(sizes))
        def broken(piece):
            return {{}}["key"] if rank else loss_function(piece)
        tell(rank=rank, name="broken", error=attempt(memkit.accumulate(model, broken), mine))
        model.zero_grad()
        loss_function(mine).backward()
        tell(rank=rank, name="afterwards", error=float(model.module[0].weight.grad.sum()))
        from torch.distributed.fsdp import FullyShardedDataParallel
        tell(
            rank=rank,
            name="sharded",
            error=attempt(
                memkit.accumulate, FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu")), broken
            ),
        )
        torch.distributed.destroy_process_group()
    """)
    told = {
        (one["name"], one["rank"]): one for one in cpu.command(*TORCHRUN, script, MALLOC_MMAP_THRESHOLD_="65536").told
    }
    for name, most in (("forward", 1000), ("backward", 999)):
        assert max(told[name, rank]["error"] for rank in (0, 1)) < 1e-5
        assert (told[name, 0]["smallest"], told[name, 1]["smallest"] <= most) == (2001, True)
    assert told["broken", 0]["error"].startswith("MemkitError: This step failed on 1 other rank")
    assert told["broken", 1]["error"].startswith("KeyError")
    assert told["afterwards", 0]["error"] == told["afterwards", 1]["error"]
    assert all("FSDP" in told["sharded", rank]["error"] for rank in (0, 1))


@pytest.mark.tensorflow
def test_tensorflow_matches_the_unsplit_step(cpu):
    program = """
        tf = load("tensorflow")
        import keras, numpy
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.layers.Embedding(50, 4), keras.layers.Dense(8192, "tanh"), keras.layers.Dense(3)]
        )
        x, y = numpy.random.randint(50, size=4001), numpy.random.randint(3, size=4001)
        mask = (numpy.random.rand(4001) < 0.7).astype("f") * (numpy.arange(4001) > 1500)
        batch, sizes = {"x": x, "y": y, "mask": mask.astype("f")}, []
        def loss_function(piece):
            sizes.append(len(piece["x"]))
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(piece["y"], model(piece["x"]))
            return tf.reduce_sum(losses * piece["mask"]) / piece["mask"].sum()
        with tf.GradientTape() as tape:
            expected = loss_function(batch)
        whole = tape.gradient(expected, model.trainable_variables)
        step = memkit.accumulate(
            model, loss_function, weight=lambda piece: piece["mask"].sum(), scale=lambda loss: loss * 8
        )
        ballast = [tf.ones([4 << 20]) for _ in range(20)]
        loss, gradients = step(batch)
        dense = tf.convert_to_tensor
        errors = [
            abs(loss - expected),
            *(tf.reduce_max(abs(dense(a) / 8 - dense(b))) for a, b in zip(gradients, whole, strict=True)),
        ]
        tell(error=float(max(errors)), sizes=sizes, traced=attempt(tf.function(step), batch))
    """
    result = cpu.run(program, **TENSORFLOW_HOST_CAP)
    assert result["error"] < 1e-5
    assert result["sizes"][-1] < 4001
    assert "inside tf.function" in result["traced"]
