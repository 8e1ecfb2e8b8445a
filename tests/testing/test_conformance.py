"""The shipped backends pass the suite, and faulty ones are told what to mend."""

import sys
import textwrap

import pytest

from memkit.testing import BackendSuite


class OnTheGpu(BackendSuite):
    @pytest.fixture
    def environment(self, gpu):
        return gpu.environment


@pytest.mark.torch
class TestTorch(OnTheGpu):
    backend = "memkit_torch:backend"
    allocate = "import torch; array = torch.empty(size // 4, device='cuda')"


@pytest.mark.tensorflow
class TestTensorFlow(OnTheGpu):
    backend = "memkit_tf:backend"
    allocate = "from workload import load; array = load('tensorflow').ones([size // 4])"


@pytest.mark.parametrize("name", ["cuda", "xla", "cupy", "onnxruntime", "numpy", "os"])
@pytest.mark.parametrize(
    "check",
    [
        name
        for name in vars(BackendSuite)
        if name.endswith(("_messages", "_serialise", "_words")) and name != "_messages"
    ],
)
def test_the_built_in_backends_read_their_messages(name, check):
    suite = BackendSuite()
    suite.backend = f"memkit.builtin.{name}:backend"
    assert getattr(suite, check)() is None


FAULTS = """
    from attrs import evolve
    from memkit.model import Failure
    from memkit.plugins import Format
    from memkit.testing import BackendSuite

    good = Format(
        name="x", pattern="pool dry", details="wanted {requested}", keywords="dry", sample="pool dry: wanted 1 GiB"
    )

    def suite(label, **members):
        members = {"name": "faulty", "module": "colorsys", "contract": 1} | members
        globals()[label] = type(label, (), members)()
        globals()[f"Test{label}"] = type(f"Test{label}", (BackendSuite,), {"backend": f"faults:{label}"})

    suite("Sound", formats=[good])
    suite("Future", contract=2)
    suite("Half", apply_share=print)
    suite("Eager", formats=property(lambda self: __import__("colorsys") and [good]))
    suite("Deaf", formats=[evolve(good, pattern="pool wet")])
    suite("Greedy", formats=[evolve(good, pattern="pool dry|memory", keywords=["dry", "memory"])])
    suite("Brittle", formats=[evolve(good, refine=lambda failure, excerpt: excerpt.fields["requested"] and failure)])
    suite("Opaque", formats=[evolve(good, facts=Failure(notes=(b"x",)))])
    suite("Vague", formats=[evolve(good, facts=Failure(memory="gpu"))])
    suite("Typo", formats=[evolve(good, details="wanted {request}")])
    suite("Naive", advise=lambda self, case: case.failure.device.index)
"""


def test_faulty_backends_fail_with_what_to_mend(cpu):
    (cpu.folder / "faults.py").write_text(textwrap.dedent(FAULTS))
    output = cpu.command(sys.executable, "-m", "pytest", "faults.py", "-rfs", "-vv", status=1, COLUMNS="400").stdout
    failed = [line for line in output.splitlines() if line.startswith("FAILED")]
    expected = {
        "Future": "wants contract 2",
        "Half": "To implement AppliesLimits, add",
        "Eager": "The backend imports colorsys",
        "Deaf": "does not read its sample",
        "Greedy": "Narrow the pattern",
        "Brittle": "Expect every detail to be missing",
        "Opaque": "only numbers, text and tuples",
        "Vague": "make memory one of",
        "Typo": "fills no fact",
        "Naive": "must expect any fact to be None",
    }
    assert [
        label for label, advice in expected.items() if not any(label in line and advice in line for line in failed)
    ] == []
    assert not any("Sound" in line for line in failed)
    assert "the backend does not implement AppliesLimits" in output


@pytest.mark.torch
def test_a_backend_whose_cap_does_not_hold_fails(gpu, monkeypatch):
    (gpu.folder / "pretender.py").write_text(
        "import memkit_torch\nbackend = memkit_torch.backend\nbackend.apply_share = lambda share: []"
    )
    monkeypatch.syspath_prepend(gpu.folder)
    suite = TestTorch()
    suite.backend = "pretender:backend"
    monkeypatch.setattr("memkit_torch.backend.apply_share", None, raising=False)  # restored after the import changes it
    with pytest.raises(pytest.fail.Exception, match="The cap does not hold"):
        suite.test_the_last_of_repeated_limits_holds(gpu.environment)
