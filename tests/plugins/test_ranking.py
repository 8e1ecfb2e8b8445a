"""Where a plugin's remedies stand among memkit's."""

import pytest

PROGRAM = """
    from memkit.model import Failure, Remedy
    from memkit.plugins import Advice, Format

    class Backend:
        name, module, contract = "acme", "acme", 1
        facts = Failure(framework="acme", memory="device")
        formats = (Format(name="acme", sample="acme is full", keywords="acme is", pattern="acme is full", facts=facts),)

        def advise(self, case):
            offers = [("mixed_precision", "", "acme.half()"), ("less_pinned", "Unpin."), ("offload", "Offload.")]
            return Advice(tuple(Remedy(*offer) for offer in offers))

    if {knows_situations}:
        Backend.recognise = lambda self, case: None
    memkit.register(Backend())
    tell(**{{one.id: [one.text, one.code] for one in memkit.diagnose("acme is full").remedies}})
"""


@pytest.mark.parametrize(("knows_situations", "first"), [(False, "offload"), (True, "smaller_batch")])
def test_an_id_that_memkit_took_later_is_still_an_older_plugins_own(cpu, knows_situations, first):
    remedies = cpu.run(PROGRAM.format(knows_situations=knows_situations))
    assert next(iter(remedies)) == first
    assert "less_pinned" not in remedies
    assert remedies["mixed_precision"] == ["Compute in 16 bits, which about halves the activations.", "acme.half()"]
