"""With spilling forced on the CPU, where the numbers are real, a run is the plain one to the bit."""

import pytest
from rig import skip_on

pytestmark = pytest.mark.torch

SETUP = """
        import io, random, torch
        from torch import nn
        from torch.nn import functional as F
        from torch.utils.checkpoint import checkpoint
        def tower():
            convolution = [nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)]
            return nn.Sequential(*convolution, nn.Linear(7, 6), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(48, 8))
        def contrastive(first, second, x, y):
            return F.cross_entropy(first(x) @ second(y).T, torch.arange(len(x)))
        def penalised(first, second, x, y):
            (slope,) = torch.autograd.grad(first(x.requires_grad_()).tanh().sum(), x, create_graph=True)
            return contrastive(first, second, x, y) + slope.square().mean()
        def checkpointed(first, second, x, y):
            again = lambda model, is_old: lambda x: checkpoint(model, x.requires_grad_() * 2, use_reentrant=is_old)
            return contrastive(again(first, False), again(second, True), x, y)
        def train(seed, loss=contrastive, optimizer=torch.optim.Adam, is_cast=False, steps=20, **options):
            torch.manual_seed(seed)
            towers = nn.ModuleList([tower(), tower()])
            groups = [{"params": towers[0].parameters()}, {"params": towers[1].parameters(), "lr": 0.003}]
            optimizer, scaler = optimizer(groups, lr=0.01, **options), torch.amp.GradScaler("cpu", enabled=is_cast)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            for step in range(steps):
                with torch.autocast("cpu", enabled=is_cast):
                    value = loss(*towers, *torch.randn(2, 11, 3, 9))
                scaler.scale(value).backward()
                scaler.step(optimizer), scaler.update(), schedule.step(), optimizer.zero_grad()
                if step == steps // 2:
                    torch.save(optimizer.state_dict(), file := io.BytesIO())
                    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            state = [one for slots in optimizer.state.values() for one in slots.values() if torch.is_tensor(one)]
            return [*towers.state_dict().values(), *state, torch.get_rng_state()]
        def compare(cases):
            expected = [train(seed, **case) for seed, case in enumerate(cases)]
            from forced_spilling import protect_with_failures
            ledger = protect_with_failures(seed=0, rate=0.1)
            torch.compiler.reset()
            for seed, case in enumerate(cases):
                found = train(seed, **case)
                moved, ledger._tally = ledger._tally.moved, None
                tell(case=case, moved=sorted(moved), same=all(map(torch.equal, found, expected[seed])))
"""


def test_twenty_steps_with_batch_norm_dropout_a_contrastive_loss_and_adam(cpu):
    result = cpu.run(f"{SETUP}\n        compare([{{}}])")
    assert (result["same"], result["moved"]) == (True, ["optimizer", "saved"])


def test_drawn_losses_optimizers_and_failure_points(cpu):
    result = cpu.run(f"""
        {SETUP}
        draw, optim = random.Random(0), torch.optim
        optimizers = [
            dict(optimizer=optim.AdamW, fused=True),
            dict(optimizer=optim.Adam, foreach=True, amsgrad=True),
            dict(optimizer=optim.SGD, momentum=0.9),
            *(dict(optimizer=one) for one in (optim.RMSprop, optim.NAdam, optim.Adagrad, optim.ASGD, optim.Adamax)),
        ]
        losses = [contrastive, penalised, checkpointed]
        draw.shuffle(optimizers)
        compare([dict(one, loss=losses[n % 3], is_cast=n % 2 == 0, steps=4) for n, one in enumerate(optimizers)])
    """)
    assert [one for one in result.told if not one["same"] or "saved" not in one["moved"]] == []
    assert len(result.told) == 8


def test_a_compiled_backward_pass_gets_back_all_that_was_taken_from_it(cpu):
    skip_on("torch", "2.4", "cannot compile under a dispatch mode")
    skip_on("torch", "2.8", "asserts if compiled code runs under two dispatch modes")
    result = cpu.run(f"""
        {SETUP}
        import torch._functorch.config
        from memkit_torch.spill.unused import UnusedTensors
        class Precomputed(torch.autograd.Function):
            @staticmethod
            def forward(context, weight):
                context.save_for_backward(square := weight @ weight)
                return square.sum()
            @staticmethod
            def backward(context, gradient):
                return context.saved_tensors[0]  # so the graph returns it untouched
        def whole(first, second, x, y):
            return contrastive(first, second, x, y), Precomputed.apply(spare)
        torch._functorch.config.donated_buffer = False
        def compiled(*arguments):
            loss, other = torch.compile(whole, backend="aot_eager", fullgraph=True)(*arguments)
            gradients = torch.autograd.grad(loss + other, spare, retain_graph=True)
            with torch._C._DisableTorchDispatch():
                assert gradients[0].untyped_storage().nbytes() and gradients[0].equal(spare @ spare)
            return loss
        spare, emptied, empty = nn.Parameter(torch.randn(9, 9)), [], UnusedTensors._empty
        UnusedTensors._empty = lambda *arguments: emptied.append(1) or empty(*arguments)
        compare([dict(loss=compiled, steps=8)])
        tell(emptied=len(emptied))
    """)
    assert (result["same"], result["emptied"] > 20) == (True, True)
