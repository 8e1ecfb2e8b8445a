"""What only a real card can settle, and the GPU tests that matter most. Each is a program that tells what it saw."""

from collections.abc import Callable
from typing import NamedTuple

from rig import MIB

# It goes by the card's free memory, since NVML may not tell this process's bytes.
PRELUDE = """
        import time
        from memkit.machine import cuda, nvml
        card = cuda.current_cards()[0]
        TOTAL, IDLE = card.total_bytes, nvml.free_bytes(card)
        taken = lambda: IDLE - nvml.free_bytes(card)
        def block(size):
            return load("torch").empty(int(size), dtype=load("torch").uint8, device="cuda")
        def fill_card(size):
            kept = []
            while size >= 1 << 20:
                try:
                    kept.append(block(size))
                except RuntimeError:
                    size //= 2
            return kept
        def tell_failure(function, *arguments):
            try:
                function(*arguments)
                tell(message=None, cause=None)
            except Exception as error:
                diagnosis = memkit.diagnose(error)
                tell(message=f"{type(error).__name__}: {error}", cause=diagnosis and diagnosis.cause)
"""


class Check(NamedTuple):
    name: str
    program: str
    holds: Callable[[dict], bool] | None = None
    """Whether what it told is right. Without this, the figures are only recorded."""
    variables: dict[str, str] | None = None
    launcher: tuple[str, ...] = ()
    """Options of ``memkit run``, to run it under that."""
    needs: str = "torch"


def churn(name, setting):
    program = """
        import random
        random.seed(0)
        cap = 4505 << 20 if TOTAL > 6 << 30 else TOTAL // 2
        memkit.limit(max_memory=cap)
        block(1)
        context, kept, most, most_live = taken(), [], 0, 0
        for _ in range(1500):
            try:
                kept.append(block(random.uniform(0.03, 1) ** 3 * cap / 12))
            except RuntimeError:
                most_live = max(most_live, sum(map(len, kept)))
                kept = random.sample(kept, len(kept) * 2 // 3)
            most = max(most, taken() - context)
        tell(cap=cap, most_seen=most, most_live=most_live)
    """
    return Check(
        f"cap_under_{name}",
        program,
        lambda told: told["most_seen"] <= told["cap"] + 32 * MIB and told["most_live"] >= 0.8 * told["cap"],
        {"PYTORCH_CUDA_ALLOC_CONF": setting},
    )


def library_on_a_full_card(name, call):
    program = f"""
        torch = load("torch")
        x = torch.ones(8, 8, 8, 8, device="cuda")
        spare = [torch.empty(1 << 26, device="cuda")]
        kept = fill_card(TOTAL // 4)
        spare.clear()  # the pool has room now, and the card has none
        tell_failure(lambda: ({call}, torch.cuda.synchronize()))
    """
    return Check(f"{name}_on_a_full_card", program, lambda told: not told["message"] or bool(told["cause"]))


CHECKS = [
    Check(
        "sizes",
        """
        torch = load("torch")
        block(1)
        tell(name=card.name, nvml_total=TOTAL, cuda_total=torch.cuda.mem_get_info()[1], context=taken() - (2 << 20))
        tell(capability=torch.cuda.get_device_capability(), torch=torch.__version__)
        """,
        lambda told: abs(told["nvml_total"] - told["cuda_total"]) <= 16 * MIB,
    ),
    churn("the_native_allocator", ""),
    churn("expandable_segments", "expandable_segments:True"),
    churn("malloc_async", "backend:cudaMallocAsync"),
    Check(
        "listed_processes",
        """
        kept = block(1 << 30)
        listed = nvml.processes(card)
        tell(has_own_id=os.getpid() in listed, bytes=list(listed.values()))
        tell(own=[process.own for process in memkit.usage().devices[0].processes])
        """,
        lambda told: told["own"] in ([True], []),
    ),
    Check(
        "fork_after_limit",
        """
        load("torch")
        memkit.limit(max_memory=TOTAL // 4, devices=[0])
        if os.fork() == 0:
            tell(filled=sum(map(len, fill_card(TOTAL // 16))) / TOTAL)
            os._exit(0)
        os.wait()
        """,
        lambda told: 0.23 <= told["filled"] <= 0.25,
    ),
    Check(
        "a_fraction_counts_the_context",
        """
        memkit.limit(0.5)
        torch = load("torch")
        torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(30, 8)).cuda()(
            torch.ones(2, 3, 32, 32, device=0)
        ).sum().backward()
        kept = fill_card(TOTAL // 16)
        tell(held=taken() / TOTAL, note=memkit.limit(0.5).notes[0])
        """,
        lambda told: 0.47 <= told["held"] <= 0.5,
    ),
    Check(
        "whether_the_driver_has_started",
        """
        torch, by_fork, by_status = load("torch"), [], []
        for step in (lambda: None, torch.cuda.device_count, torch.cuda.is_available, lambda: block(1)):
            step()
            start = time.perf_counter()
            by_fork.append(cuda.refuses_forked_child())
            tell(seconds=round(time.perf_counter() - start, 3))
            by_status.append(cuda.answers_without_init())
        tell(by_fork=by_fork, by_status=by_status)
        """,
        lambda told: told["by_fork"] == told["by_status"] == [False, False, True, True],
    ),
    Check(
        "a_full_card",
        "kept = [block(TOTAL // 5) for _ in range(4)]; tell_failure(block, TOTAL // 4)",
        lambda told: told["cause"] == "working_set",
    ),
    Check(
        "a_cap_of_memkit_run",
        "kept = block(TOTAL // 5); tell_failure(block, TOTAL // 4)",
        lambda told: told["cause"] == "limit",
        launcher=("--fraction", "0.3"),
    ),
    Check(
        "no_room_for_a_context",
        """
        import subprocess
        kept = fill_card(TOTAL // 4)
        other = subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device=0)"], capture_output=True)
        diagnosis = memkit.diagnose(message := other.stderr.decode()[-1500:])
        tell(message=message, cause=diagnosis and diagnosis.cause)
        """,
        lambda told: told["cause"] in ("outside_allocator", "other_process"),
    ),
    library_on_a_full_card("cublas", "x @ x"),
    library_on_a_full_card("cudnn", "torch.nn.functional.conv2d(x, x)"),
    Check(
        "a_leak_and_its_release",
        """
        outputs = []
        try:
            with memkit.watch() as watch:
                while True:
                    outputs.append(block(TOTAL // 40))
                    watch.step()
        except RuntimeError as error:
            diagnosis = memkit.diagnose(error)
        outputs.clear()
        memkit.release()
        tell(cause=diagnosis.cause, holder=diagnosis.holders[0].name, left=taken() / TOTAL)
        """,
        lambda told: (told["cause"], told["holder"]) == ("leak", "outputs") and told["left"] < 0.2,
    ),
    Check(
        "spilled_bytes",
        """
        torch = load("torch")
        memkit.limit(max_memory="600MiB")
        memkit.protect()
        is_real, side, intact = "GPUSIM_LEDGER" not in os.environ, torch.cuda.Stream(), []
        pattern = lambda index: torch.arange(1 << 19, dtype=torch.float32) + index
        busy = torch.ones(2048, 2048, device="cuda")
        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(context, carrier, index):
                context.index, kept = index, pattern(index).pin_memory().cuda(non_blocking=True)
                if is_real:  # a kernel writes it, behind one that is slow
                    kept = (busy @ busy, kept + 0)[1]
                context.save_for_backward(kept)
                return carrier.clone()
            @staticmethod
            def backward(context, gradient):
                intact.append(context.saved_tensors[0].cpu().equal(pattern(context.index)))
                return gradient, None
        carriers = [torch.zeros(1, device="cuda", requires_grad=True) for _ in range(2)]
        torch.cuda.synchronize()
        for index in range(800):
            with torch.cuda.stream(side if index % 2 else None):
                carriers[index % 2] = Keep.apply(carriers[index % 2], index)
        torch.cuda.synchronize()
        sum(carriers).backward()
        tell(intact=intact.count(True), failures=torch.cuda.memory_stats()["num_ooms"])
        """,
        lambda told: told["intact"] == 800 and told["failures"] > 0,
    ),
    Check(
        "spilled_training",
        """
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch = load("torch")
        torch.use_deterministic_algorithms(True)
        def train():
            torch.manual_seed(0)
            nn, start = torch.nn, time.monotonic()
            blocks = [(nn.Linear(2048, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Dropout()) for _ in range(16)]
            model = nn.Sequential(*sum(blocks, ())).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(5):
                model(torch.randn(3001, 2048, device="cuda")).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
            return [tensor.cpu() for tensor in model.state_dict().values()], time.monotonic() - start
        train()
        expected, plain = train()
        memkit.release()
        memkit.limit(max_memory="1GiB")
        memkit.protect()
        found, spilled = train()
        same = all(map(torch.equal, found, expected)) if "GPUSIM_LEDGER" not in os.environ else None
        tell(same=same, seconds=[plain, spilled], failures=torch.cuda.memory_stats()["num_ooms"])
        """,
        lambda told: told["same"] is not False and told["failures"] > 0,
    ),
    Check(
        "spilled_compiled_backward",
        """
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch = load("torch")
        memkit.protect()
        nn = torch.nn
        blocks = [nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(3)]
        model = torch.compile(nn.Sequential(*blocks, nn.Linear(64, 3803)).cuda())
        def gradients():
            torch.manual_seed(0), model.zero_grad()
            logits = model(torch.randn(61, 256, 64, device="cuda"))
            logits.mean().backward()
            return [weight.grad.cpu() for weight in model.parameters()]
        expected = gradients()
        memkit.release()
        memkit.limit(max_memory="724MiB")
        found = gradients()
        same = all(map(torch.equal, found, expected)) if "GPUSIM_LEDGER" not in os.environ else None
        tell(same=same, failures=torch.cuda.memory_stats()["num_ooms"])
        """,
        lambda told: told["same"] is not False and told["failures"] > 0,
    ),
    Check(
        "a_step_in_pieces",
        """
        torch = load("torch")
        model = torch.nn.Sequential(torch.nn.Linear(4, 16384), torch.nn.Tanh(), torch.nn.Linear(16384, 1)).cuda()
        batch, rows = torch.randn(10_007, 4, device="cuda"), []
        loss_function = lambda piece: (rows.append(len(piece)), model(piece).square().mean())[1]
        whole = torch.autograd.grad(loss_function(batch), list(model.parameters()))
        memkit.limit(max_memory="700MiB")
        split = memkit.accumulate(model, loss_function)(batch)[1]
        agrees = all(torch.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in zip(whole, split))
        tell(rows=rows[-1], agrees=agrees if "GPUSIM_LEDGER" not in os.environ else None)
        """,
        lambda told: told["rows"] < 10_007 and told["agrees"] is not False,
    ),
    Check(
        "the_jax_plugin",
        """
        import memkit_jax
        memkit.register(memkit_jax.backend)
        memkit.limit(0.3)
        tell(filled=fill("jax") / 8, cause=failure_of(allocate, "jax", 1).cause)
        """,
        lambda told: 0.2 <= told["filled"] <= 0.3 and told["cause"] == "limit",
        {"JAX_PLATFORMS": "cuda,cpu"},
        needs="jax",
    ),
]
