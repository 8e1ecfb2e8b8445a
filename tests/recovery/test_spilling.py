"""Jobs that do not fit a simulated card finish, and those that fit do not notice."""

import re
import sys

import pytest
from rig import MEMKIT, ROOT, TORCHRUN, assert_shown, skip_on

from memkit.model import parse_size

pytestmark = pytest.mark.torch

BEGAN = "memkit: the GPU is full"
# A row takes 2 MiB of activations in each block. The card has room for 724 MiB.
SETUP = """
        import torch
        from torch import nn
        def block():
            return nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64))
        def blocks(count=12):
            return nn.Sequential(*(block() for _ in range(count)))
        def train(model, sizes, device="cuda", optimizer=None):
            optimizer = optimizer or torch.optim.Adam(model.parameters())
            for rows in sizes:
                model(torch.randn(rows, 256, 64, device=device)).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        is_watched = lambda: torch._C._len_torch_dispatch_stack() > 0
"""


@pytest.fixture
def card(simulated):
    return simulated(1024)


def flat(text):
    return " ".join(text.split())


def test_an_unedited_loop_finishes_and_is_told_the_batch_and_the_card_that_need_no_spilling(card, simulated):
    script = card.write(f"{SETUP}\n        train(blocks().cuda(), [int(sys.argv[1])] * 3)")
    result = card.command(*MEMKIT, "run", "--recover", "--", sys.executable, script, 61)
    assert result.stderr.count(BEGAN) == 1
    assert re.search(
        r"MiB moved to RAM and back in a step .*, in 3 step\(s\)\. That took \d+% of the time", result.stderr
    )
    rows = int(re.search(r"a batch of about (\d+) in place of 61", result.stderr)[1])
    assert card.run(f"{SETUP}\n        train(blocks().cuda(), [{rows}] * 3)").status == 0
    assert rows > 20
    more = parse_size(re.search(r"about ([\d.]+ \w+) more on the GPU", result.stderr)[1]) >> 20
    assert simulated(1024 + more).run(f"{SETUP}\n        train(blocks().cuda(), [61] * 3)").status == 0
    assert more < 1300


def test_the_summary_counts_the_steps_before_a_failure_that_the_job_survived(card):
    result = card.run(f"""
        {SETUP}
        memkit.protect()
        train(model := blocks().cuda(), [61] * 2)
        failure_of(lambda: torch.empty(1 << 30, device="cuda"))
        train(model, [61])
    """)
    assert "in 3 step(s)" in result.stderr


def test_a_step_whose_update_is_skipped_counts_as_a_step(card):
    result = card.run(f"""
        {SETUP}
        memkit.protect()
        model, scaler = blocks().cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.Adam(model.parameters())
        scaler._maybe_opt_step = lambda *_: None  # the simulator computes no infinity
        for _ in range(3):
            scaler.scale(model(torch.randn(61, 256, 64, device="cuda")).mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """)
    assert "in 3 step(s)" in result.stderr


def test_saved_tensors_and_optimizer_state_come_back_byte_for_byte(card):
    """The simulator really copies up to 4 MiB."""
    result = card.run("""
        import io, torch
        memkit.protect()
        pattern = lambda index: torch.arange(1 << 19, dtype=torch.float32) + index
        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(context, carrier, index):
                context.index, whole = index, pattern(index).cuda()
                context.save_for_backward(whole[index::2], whole[:5])
                return carrier.clone()
            @staticmethod
            def backward(context, gradient):
                kept, twin = context.saved_tensors
                whole = torch.empty(0, device="cuda").set_(kept.untyped_storage()).cpu()
                is_shared = kept.untyped_storage().data_ptr() == twin.untyped_storage().data_ptr()
                is_same_view = (kept.storage_offset(), kept.stride()) == (context.index, (2,))
                intact.append(whole.equal(pattern(context.index)) and is_same_view and is_shared)
                return gradient, None
        weights, intact = [torch.nn.Parameter(torch.zeros(1 << 19, device="cuda")) for _ in range(130)], []
        carrier = weights[0][:1]
        for index in range(400):
            carrier = Keep.apply(carrier, index)
        carrier.sum().backward()
        tell(saved=intact.count(True))

        optimizer = torch.optim.SGD(weights, momentum=0.9)
        saved = optimizer.state_dict() | {"state": {n: {"momentum_buffer": pattern(n)} for n in range(130)}}
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizer.load_state_dict(saved)
        optimizer.step()  # its kernels compute nothing here
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["state"]
        tell(state=sum(state[n]["momentum_buffer"].equal(pattern(n)) for n in range(130)))
        tell(away=sum(slots["momentum_buffer"].is_cpu for slots in optimizer.state.values()))
    """)
    assert (result["saved"], result["state"]) == (400, 130)
    assert 0 < result["away"] < 130


@pytest.mark.parametrize(
    "job",
    {
        "scaled": """
        model, scaler = blocks(24).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            with torch.autocast("cuda"):
                loss = model(torch.randn(61, 256, 64, device="cuda")).mean()
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
        """,
        "one checkpoint": """
        model, x = blocks().cuda(), torch.randn(61, 256, 64, device="cuda", requires_grad=True)
        for is_old in (False, True):
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=is_old).mean().backward()
        """,
        "many checkpoints": """
        x = torch.randn(8 << 20, device="cuda", requires_grad=True)
        for _ in range(40):
            x = torch.utils.checkpoint.checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False)
        x.mean().backward()
        """,
        "double backward": """
        x = torch.randn(29, 256, 64, device="cuda", requires_grad=True)
        torch.autograd.grad(blocks().cuda()(x).sum(), x, create_graph=True)[0].square().mean().backward()
        """,
        "compiled blocks": """
        train(nn.Sequential(*(torch.compile(one, backend="aot_eager") for one in blocks())).cuda(), [47] * 2)
        """,
        "compiled whole": """
        train(torch.compile(blocks().cuda(), backend="aot_eager", fullgraph=True), [61] * 2)
        """,
        "threads": """
        from concurrent.futures import ThreadPoolExecutor
        models = [blocks().cuda(), blocks().cuda()]
        list(ThreadPoolExecutor().map(lambda model: train(model, [23] * 4), models))
        """,
        "adam's state": """
        model = nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(15))).cuda()
        train(model, [1] * 3)
        """,
        "a late long batch": """
        model = blocks().cuda()
        train(model, [3, 5, 4, 5, 2, 5, 4, 3], optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        assert not is_watched()
        train(model, [61, 3], optimizer=optimizer)
        """,
        "late unfreezing": """
        model = blocks().cuda()
        model[:-1].requires_grad_(False)
        train(model, [61] * 6, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        assert not is_watched()
        train(model.requires_grad_(), [61], optimizer=optimizer)
        """,
        "a late gradient penalty": """
        model = blocks().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(8):
            loss = model(x := torch.randn(19, 256, 64, device="cuda", requires_grad=True)).mean()
            if step == 7:
                assert not is_watched()
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        """,
        "accumulate with batch norm": """
        model = nn.Sequential(nn.BatchNorm1d(256), blocks()).cuda()
        memkit.accumulate(model, lambda x: model(x).mean())(torch.randn(61, 256, 64, device="cuda"))
        assert int(model[0].num_batches_tracked.cpu()) <= 1
        """,
    }.items(),
    ids=lambda job: job[0],
)
def test_a_job_that_does_not_fit_finishes(card, job):
    if job[0] == "compiled whole":
        skip_on("torch", "2.4", "keeps a graph's buffers out of sight, so it cannot be run again")
    start = "" if "accumulate" in job[0] else "memkit.protect()"
    assert card.run(f"{SETUP}\n        {start}{job[1]}").stderr.count(BEGAN) == 1


def test_after_a_step_has_spilled_fewer_blocks_are_split_and_none_above_the_bound(simulated):
    for version in ("2.4", "2.8"):
        skip_on("torch", version, "cannot tell its allocator's settings")
    result = simulated(4096).run(f"""
        {SETUP}
        memkit.protect()
        model = blocks().cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for rows in (211, 211, 173, 211):
            train(model, [rows], optimizer=optimizer)
            split = [one["total_size"] >> 20 for one in torch.cuda.memory_snapshot() if len(one["blocks"]) > 1]
            tell(bound=int(torch._C._accelerator_getAllocatorSettings().split(":")[1]), split=max(split))
    """)
    assert (result.told[0]["bound"], result.told[-1]["bound"]) == (129, 21)
    assert all(one["split"] < one["bound"] for one in result.told)


def test_a_model_across_two_cards_spills_from_each(simulated):
    result = simulated(1024, 1024).run(f"""
        {SETUP}
        memkit.protect()
        first, second = blocks().to("cuda:0"), blocks().to("cuda:1")
        second(first(torch.randn(61, 256, 64, device="cuda:0")).to("cuda:1")).mean().backward()
        tell(failures=[torch.cuda.memory_stats(card)["num_ooms"] for card in (0, 1)])
    """)
    assert min(result["failures"]) > 0


def test_ddp_keeps_its_own_reduction_and_fsdp2_moves_its_shards_of_state(simulated):
    skip_on("torch", "2.4", "has FSDP2 only as a prototype")
    machine = simulated(1324, 1024)  # gloo gives each rank a context on the first card
    script = machine.write(f"""
        {SETUP}
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        torch.distributed.init_process_group("gloo")
        model, buckets = nn.parallel.DistributedDataParallel(blocks().cuda()), []
        model.register_comm_hook(None, lambda state, bucket: buckets.append(1) or allreduce_hook(state, bucket))
        train(model, [61 if rank else 3] * 2)
        del model
        mesh = torch.distributed.DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda")
        wide = (nn.Linear(2048, 2048, device="cuda") for _ in range(24))
        model = nn.Sequential(blocks(), nn.Linear(64, 2048), *(fully_shard(one, mesh=mesh) for one in wide))
        optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh).parameters())
        train(model, [5] * 2, optimizer=optimizer)
        tell(buckets=len(buckets), away=sum(slots["exp_avg"].is_cpu for slots in optimizer.state.values()))
        torch.distributed.destroy_process_group()
    """)
    result = machine.command(*MEMKIT, "run", "--recover", "--", *TORCHRUN, script)
    assert [(one["buckets"] >= 2, one["away"] > 0) for one in result.told] == [(True, True)] * 2
    assert sorted(re.findall(r"memkit: on rank (\d), ", result.stderr)) == ["0", "1"]


FILL = """
        def fill():
            x, ballast = torch.ones(3 << 20, device="cuda", requires_grad=True), []
            for _ in range(70):
                x = x.exp()
            with torch._C._DisableTorchDispatch(), contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(3 << 20, device="cuda"))
            return x, ballast
"""


def test_allocations_that_pass_no_operation_get_room_too(card):
    result = card.run(f"""
        {SETUP}{FILL}
        import contextlib, copy, pickle
        memkit.protect()
        weight = torch.ones(6 << 20, device="cuda")
        torch.save(weight, "weight.pt")
        ways = dict(
            gathering=lambda: torch.ones(1, device="cuda").untyped_storage().resize_(weight.nbytes),
            copying=lambda: copy.deepcopy(weight),
            loading=lambda: torch.load("weight.pt"),
            unpickling=lambda: pickle.loads(pickle.dumps(weight)),
            lending=lambda: torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(weight.nbytes)),
        )
        for way in ways.values():
            kept, before = fill(), torch.cuda.memory_stats()["num_ooms"]
            way()
            tell(has_failed=torch.cuda.memory_stats()["num_ooms"] > before)
            del kept
    """)
    assert [one["has_failed"] for one in result.told] == [True] * 5


def test_a_trial_spills_nothing_in_its_backward_pass_either(card):
    result = card.run(f"""
        {SETUP}
        memkit.protect()
        model = nn.Sequential(nn.Linear(64, 2048), *(nn.Linear(2048, 2048) for _ in range(4))).cuda()
        train(model, [1], optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        def trial(mib):
            leaf = torch.ones(1, device="cuda", requires_grad=True)
            leaf.register_hook(lambda _: torch.UntypedStorage(mib << 20, device="cuda") and None)
            leaf.sum().backward()
        memkit.find_batch_size(trial)
        tell(away=sum(slots["exp_avg"].is_cpu for slots in optimizer.state.values()))
    """)
    assert (result["away"], BEGAN in result.stderr) == (0, False)


def test_an_unseen_failure_does_not_read_as_a_cap(card):
    skip_on("torch", "2.4", "cannot tell its fraction, so spilling sets none")
    result = card.run(f"""
        {SETUP}{FILL}
        import contextlib
        memkit.protect()
        kept = fill()
        with torch._C._DisableTorchDispatch():
            diagnosis = failure_of(lambda: torch.empty(6 << 20, device="cuda"))
        tell(text=str(diagnosis), cause=diagnosis.cause, fraction=torch.cuda.get_per_process_memory_fraction())
    """)
    assert (result["fraction"] < 1, result["cause"]) == (True, "working_set")
    assert "did not see this allocation" in result["text"]
    assert "set_per_process_memory_fraction" not in result["text"]


def test_a_job_with_room_behaves_as_ever_and_is_soon_left_alone(card):
    result = card.run(f"""
        {SETUP}
        import copy, pickle
        from torch.utils.flop_counter import FlopCounterMode
        def observe():
            model, x = blocks(2).cuda(), torch.randn(5, 256, 64, device="cuda", requires_grad=True)
            changed = []
            for is_seen_first in (False, True):
                kept = model(x).exp()
                total = kept.sum() + 1 if is_seen_first else None
                with torch.no_grad():
                    kept.add_(1)
                changed.append(attempt((total if is_seen_first else kept.sum()).backward)[:108])
            slope = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x.detach())
            packed = []
            with torch.autograd.graph.saved_tensors_hooks(lambda one: packed.append(1) or one.data, lambda one: one):
                with FlopCounterMode(display=False) as counter:
                    model(x).sum().backward()
            graphs = []
            compiled = torch.compile(model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
            compiled(x), compiled(x), torch.compiler.reset()
            attention = nn.MultiheadAttention(64, 2).cuda()
            torch.utils.checkpoint.checkpoint(attention, *[x * 2] * 3, use_reentrant=False)[0].sum().backward()
            class Once(torch.autograd.Function):
                clear_saved_tensors_on_access = True
                @staticmethod
                def forward(context, x, weight):
                    context.save_for_backward(x, weight)
                    return x * 2
                @staticmethod
                def backward(context, gradient):
                    return gradient * context.saved_tensors[1].factor, None
            model[0][0].weight.factor = 2
            Once.apply((x * 2).relu_(), model[0][0].weight).sum().backward()
            others = [torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)]
            others += [torch.fx.symbolic_trace(model), pickle.loads(pickle.dumps(model))]
            shapes = [one(x).shape for one in others]
            return [changed, slope.shape, len(packed), counter.get_total_flops(), graphs, shapes]
        expected = observe()
        memkit.protect()
        tell(expected=expected, found=observe(), watched=[is_watched()])
        train(blocks().cuda(), [7] * 4)
        tell(rests=not is_watched(), settings=getattr(torch._C, "_accelerator_getAllocatorSettings", str)())
        train(blocks().cuda(), [22] * 6)
        tell(full=torch.cuda.max_memory_allocated() >> 20, rests_when_full=not is_watched())
    """)
    assert (result["found"], result["watched"]) == (result["expected"], [True])
    assert all("modified by an inplace" in text for text in result["found"][0])
    assert (result["rests"], result["settings"]) == (True, "")
    assert (result["full"] > 0.8 * 724, result["rests_when_full"]) == (True, True)
    assert "memkit" not in result.stderr


def test_with_too_little_ram_the_job_ends_in_a_diagnosis(card):
    script = card.write(f"""
        {SETUP}
        model = blocks().cuda()
        train(model, [1])
        from memkit.machine import cgroup
        cgroup.read = lambda *_: cgroup.Cgroup(limit_bytes=2 << 30, used_bytes=(2 << 30) - (290 << 20))
        train(model, [61])
    """)
    result = card.command(*MEMKIT, "run", "--recover", "--", sys.executable, script, status=1)
    assert "torch.OutOfMemoryError" in result.stderr
    assert re.search(r"no more RAM to spare\. .* had moved there, and at least [\d.]+ MiB more", flat(result.stderr))


def test_where_nothing_can_be_done_the_diagnosis_says_why(card):
    result = card.run(f"""
        {SETUP}
        memkit.protect()
        def why(function):
            diagnosis = failure_of(function)
            assert not any("internals.py" in holder.label for holder in diagnosis.holders)
            return diagnosis.cause, diagnosis.evidence[0], [remedy.id for remedy in diagnosis.remedies]
        weight = torch.ones(16 << 20, device="cuda", requires_grad=True)
        tell(one=why(lambda: weight.sin().repeat(16)))
        tell(held=why(lambda: [weight.detach() + n for n in range(16)]))
        tell(outputs=why(lambda: [(kept := weight.exp(), kept.sum()) for _ in range(16)]))
    """)
    assert "one operation needs 1.00 GiB at once" in result["one"][1]
    assert "autograd had saved nothing" in result["held"][1]
    assert "tensors in use exceed the card" in result["outputs"][1]
    assert all(one[0] != "limit" and "spill" not in one[2] for one in result.values())


@pytest.mark.tensorflow
def test_a_tensorflow_loop_is_told_why_it_is_not_recovered(card):
    result = card.run("""
        memkit.protect()
        tell(evidence=failure_of(allocate, "tensorflow", 9).evidence)
    """)
    assert "tensorflow cannot move its tensors to RAM" in result["evidence"][0]


@pytest.mark.lightning
def test_a_lightning_step_spills_and_runs_once(card):
    result = card.run(f"""
        {SETUP}
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.automatic_optimization, self.calls = blocks(), False, 0
            def training_step(self, batch, index):
                self.calls += 1
                self.manual_backward(self.model(batch).mean()), self.optimizers().step()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        loader = torch.utils.data.DataLoader(torch.ones(183, 256, 64), 61)
        memkit.protect(lightning.Trainer(max_epochs=1, **quiet)).fit(module := Module(), loader)
        tell(calls=module.calls, afterwards=is_watched(), fraction=torch.cuda.get_per_process_memory_fraction())
    """)
    assert (result["calls"], result["afterwards"], result["fraction"]) == (3, False, 1)
    assert "in 3 step(s)" in result.stderr


@pytest.mark.transformers
def test_a_trainer_spills_one_long_row_and_a_step_of_its_own(simulated):
    card = simulated(1024, values=True)
    result = card.run("""
        import torch, transformers
        class Own(transformers.Trainer):
            calls = 0
            def compute_loss(self, *args, **kwargs):
                Own.calls += 1
                return super().compute_loss(*args, **kwargs)
        sizes = dict(hidden_size=128, intermediate_size=1024, num_hidden_layers=16, num_attention_heads=2)
        for kind, rows, length in ((transformers.Trainer, 2, 4001), (Own, 7, 601)):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=64, use_cache=False))
            data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, [2 * rows, length])]
            options = dict(per_device_train_batch_size=rows, max_steps=2, save_strategy="no", report_to="none")
            memkit.protect(kind(model, transformers.TrainingArguments("out", **options), train_dataset=data)).train()
        tell(calls=Own.calls)
    """)
    assert (result["calls"], result.stderr.count("moved to RAM and back")) == (2, 2)


def test_the_manual_shows_the_real_output(simulated):
    result = simulated(8192).run("memkit.protect()\n" + (ROOT / "docs/examples/unedited_loop.py").read_text())
    assert_shown("recover.md", "\n".join(re.findall(r"memkit: .*(?:\n    .*)?", result.stderr)))


def test_a_recovered_failure_is_not_blamed_for_a_later_error(card):
    script = card.write(f"{SETUP}\n        train(blocks().cuda(), [61]), {{}}['key']")
    result = card.command(*MEMKIT, "run", "--recover", "--", sys.executable, script, status=1)
    assert (BEGAN in result.stderr, "KeyError" in result.stderr, "out of memory" in result.stderr) == (
        True,
        True,
        False,
    )
