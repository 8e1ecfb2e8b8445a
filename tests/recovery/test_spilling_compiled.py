"""Compiled jobs that do not fit a simulated card."""

import pytest
from rig import MEMKIT, TORCHRUN, skip_on

pytestmark = pytest.mark.torch

# At 61 rows the forward pass fits a card of 1 GiB. The logits' gradient then does not.
SETUP = """
        import torch
        from torch import nn
        blocks = [nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(3)]
        model = nn.Sequential(*blocks, nn.Linear(64, 3803)).cuda()
        def train(compiled, sizes):
            optimizer = torch.optim.Adam(model.parameters())
            for rows in sizes:
                logits = compiled(torch.randn(rows, 256, 64, device="cuda"))
                logits.mean().backward()
                del logits
                optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.parametrize(("backend", "is_dynamic"), [("aot_eager", False), ("inductor", True)])
def test_a_backward_pass_that_does_not_fit_stays_compiled_and_no_kernel_gets_an_empty_tensor(
    simulated, backend, is_dynamic
):
    skip_on("torch", "2.4", "keeps a graph's buffers out of sight")
    if backend == "aot_eager":
        skip_on("torch", "2.8", "keeps all of a graph's inputs until it returns")
    result = simulated(1024).run(f"""
        {SETUP}
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        from torch._inductor.select_algorithm import extern_kernels
        from memkit.recovery.spilling import spilling
        from memkit_torch.spill.unused import UnusedTensors
        sizes, emptied, empty = [], [], UnusedTensors._empty
        def checked(launch):
            def run(*args, **kwargs):
                result = launch(*args, **kwargs)
                sizes.extend(one.untyped_storage().nbytes() for one in args if torch.is_tensor(one))
                return result
            return run
        CachingAutotuner.run, extern_kernels.mm = checked(CachingAutotuner.run), checked(extern_kernels.mm)
        UnusedTensors._empty = lambda *arguments: emptied.append(1) or empty(*arguments)
        plain_launch = CachingAutotuner.run
        memkit.protect()
        compiled = torch.compile(model, backend={backend!r}, dynamic={is_dynamic})
        train(compiled, [5] * 5)
        tell(rests=CachingAutotuner.run is plain_launch)
        train(compiled, [61] * 2)
        tell(emptied=len(emptied), smallest=min(sizes, default=None))
        with spilling().paused():
            diagnosis = failure_of(train, compiled, [101])
        tell(where=diagnosis.failure.location, most=diagnosis.holders[0].category)
    """)
    assert (result["rests"], result["emptied"] > 0, "uncompiled" in result.stderr) == (True, True, False)
    assert (result["where"].rpartition("/")[2].split(":")[0], result["most"]) == ("train.py", "activations")
    assert "FakeTensor" not in result.stderr
    assert result["smallest"] > 0 if backend == "inductor" else result["smallest"] is None


def test_the_backward_pass_of_an_unknown_backend_is_left_whole_and_says_so(simulated):
    skip_on("torch", "2.4", "keeps a graph's buffers out of sight")
    result = simulated(1024).run(f"""
        {SETUP}
        from functorch.compile import nop
        from torch._dynamo.backends.common import aot_autograd
        memkit.protect()
        tell(evidence=failure_of(train, torch.compile(model, backend=aot_autograd(fw_compiler=nop)), [61]).evidence)
    """)
    assert "a compiled graph holds its tensors" in result["evidence"][0]


def test_a_graph_with_a_collective_never_runs_twice(simulated):
    """The rank that had room would pair its next collective with the repeat."""
    skip_on("torch", "2.4", "keeps a graph's buffers out of sight")
    machine = simulated(1324, 1024)
    script = machine.write(f"""
        import torch
        from torch.distributed._functional_collectives import all_reduce
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        torch.distributed.init_process_group("gloo")
        {SETUP}
        def whole(x):
            return model(x * all_reduce(x.mean(), "sum", torch.distributed.group.WORLD))
        compiled = torch.compile(whole, backend="aot_eager", fullgraph=True)
        if rank:
            tell(evidence=failure_of(train, compiled, [101]).evidence)
        else:
            train(compiled, [3])
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """)
    result = machine.command(*MEMKIT, "run", "--recover", "--", *TORCHRUN, script)
    assert "a compiled graph holds its tensors" in result["evidence"][0]


def test_under_ddp_a_graph_that_does_not_fit_runs_uncompiled_too(simulated):
    """The compiler cuts the graph at DDP's buckets, and gives a module of compiled parts."""
    skip_on("torch", "2.4", "keeps a graph's buffers out of sight")
    result = simulated(1024).run(f"""
        {SETUP}
        memkit.protect()
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        wide = (nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(16))
        class Own(nn.Sequential):  # the compiler passes over PyTorch's own code
            def forward(self, x):
                return super().forward(x)
        model = Own(*wide).cuda()
        train(torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager"), [61] * 2)
    """)
    assert result.stderr.count("uncompiled") == 1


def test_split_steps_neither_recompile_nor_warn(simulated):
    result = simulated(1024).run(f"""
        {SETUP}
        graphs = []
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph.forward)
        step = memkit.accumulate(model, lambda x: compiled(x).mean())
        for _ in range(4):
            step(torch.randn(161, 256, 64, device="cuda"))
            tell(graphs=len(graphs))
    """)
    assert result.told[0] == result.told[-1]
    assert ("retrying" in result.stderr, "Warning" in result.stderr) == (True, False)
