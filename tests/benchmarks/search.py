"""The batch search on simulated cards, against the true maximum, accelerate and Lightning."""

import importlib.util

from benchmarks.models import TRIALS
from benchmarks.timing import judged, machine

CARDS = (4096, 8192, 24576)
SEARCH = """
        from benchmarks import models
        trial, outcomes = models.TRIALS[{framework!r}][{name!r}](), []
        size = memkit.find_batch_size(models.counted(trial, outcomes), margin=0)
        tell(size=size, trials=len(outcomes), failures=outcomes.count(False))
"""
TORCH_RIVALS = """
        low, high = 1, 2 * size
        while high - low > 1:
            middle = (low + high) // 2
            memkit.release()
            low, high = (low, middle) if attempt(trial, middle) else (middle, high)
        tell(most=low)
        if {with_rivals}:
            from benchmarks import rivals
            tell(rivals=[rivals.accelerate(trial), rivals.lightning(trial)])
"""
# In Keras a search leaves compiled steps behind, so each candidate for the maximum gets a process of its own.
FRESH = """
        from benchmarks import models
        tell(fits=failure_of(models.TRIALS["tensorflow"][{name!r}](), {size}) is None)
"""


def _fresh_maximum(gpu, name, found):
    """The largest size seen to fit, to within 2%, by plain bisection."""
    low, high = found, int(found * 1.3)
    while gpu.run(FRESH.format(name=name, size=high))["fits"]:
        low, high = high, high * 2
    while high > max(low * 1.02, low + 1):
        middle = (low + high) // 2
        low, high = (middle, high) if gpu.run(FRESH.format(name=name, size=middle))["fits"] else (low, middle)
    return low


def measure():
    with_rivals = all(map(importlib.util.find_spec, ("accelerate", "lightning")))
    for framework, name, mib in ((f, name, mib) for f in TRIALS for name in TRIALS[f] for mib in CARDS):
        with machine(mib) as gpu:
            gpu.imported = ["torch", "torch._dynamo"] if framework == "torch" else ["tensorflow", "keras"]
            rest = TORCH_RIVALS.format(with_rivals=with_rivals) if framework == "torch" else ""
            result = gpu.run(SEARCH.format(framework=framework, name=name) + rest)
            most = result.get("most") or _fresh_maximum(gpu, name, result["size"])
        label = f"{framework} {name} on {mib >> 10} GiB"
        yield judged(f"{label}: trials", result["trials"], at_most=9)
        yield judged(f"{label}: failures", result["failures"], at_most=3)
        share = 100 * result["size"] / most
        yield judged(
            f"{label}: {result['size']} of {most}", share, at_least=95 if framework == "torch" else 90, unit="%"
        )
        for rival, size, trials, failures in result.get("rivals", ()):
            print(f"     {rival}: {size} ({size / most:.0%}) in {trials} trials with {failures} failures")
