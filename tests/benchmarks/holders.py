"""The time of a diagnosis in a process with 100,000 live tensors."""

from benchmarks.timing import judged, machine


def measure():
    for framework, make in {"torch": "module.empty(64, device=0)", "tensorflow": "module.fill([64], 1.0)"}.items():
        with machine(8192) as gpu:
            result = gpu.run(f"""
                import time
                module = load({framework!r})
                kept = [{make} for _ in range(100_000)]
                try:
                    allocate({framework!r}, 9)
                except Exception as error:
                    start = time.perf_counter()
                    holders = memkit.diagnose(error).holders
                    tell(seconds=time.perf_counter() - start, counts=[holder.count for holder in holders])
            """)
        assert 100_000 in result["counts"]
        yield judged(f"{framework}: diagnosis with 100,000 tensors", result["seconds"], at_most=2, unit=" s")
