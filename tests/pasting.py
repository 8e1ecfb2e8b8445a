"""Runs a job until it runs out of memory, and pastes a remedy's keywords into its source, as its author would."""

import ast
import math
import textwrap

from rig import ROOT

import memkit

_DRIVER = """
    import runpy, traceback
    memkit.install()
    {prelude}
    try:
        runpy.run_path("{name}", run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        if not (diagnosis := memkit.diagnose(error)):
            raise
        print(flush=True)  # a progress bar may have left its line open
        tell(diagnosis=diagnosis, shown=str(diagnosis))
"""
# Jobs build their models from a configuration, which takes the same keywords and needs no download.
_STANDS_FOR = {"from_config": "from_pretrained"}


def run_job(machine, source, name="job.py", **variables):
    """The result has ``diagnosis`` and ``shown`` if the job ran out of memory, and is empty if it finished."""
    (machine.folder / name).write_text(textwrap.dedent(source))
    prelude = "load('tensorflow')" if "tensorflow" in machine.imported else ""
    return machine.run(_DRIVER.format(prelude=prelude, name=name), **variables)


def situation_in_the_log(result):
    return memkit.diagnose(result.stderr).situation


def pasted(source, arguments):
    """The source with these keywords set in every call that they name."""
    tree, missing = ast.parse(textwrap.dedent(source)), set(arguments)
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        name = ast.unparse(call.func).rpartition(".")[2]
        name = _STANDS_FOR.get(name, name)
        changes = arguments.get(name, {})
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in changes]
        call.keywords += [ast.keyword(key, ast.parse(value, mode="eval").body) for key, value in changes.items()]
        missing.discard(name)
    assert not missing, f"the job has no call of {missing}"
    return ast.unparse(tree)


def diagnosed(machine, source, situation, name="job.py"):
    """Run a job that must fail in this situation. Its log must show the same one, or none."""
    result = run_job(machine, source, name)
    assert result["diagnosis"]["situation"] == situation, result["shown"]
    assert situation_in_the_log(result) in (situation, None), result.stderr
    assert "MemkitWarning" not in result.stderr
    return result


def assert_cured(machine, source, diagnosis, *, by_half=False):
    """The job finishes with the first remedy's keywords. ``by_half``: no batch of over twice the size would."""
    arguments = diagnosis["remedies"][0]["arguments"]
    assert arguments, diagnosis["remedies"][0]
    assert not run_job(machine, pasted(source, arguments)).get("shown")
    if by_half:
        doubled = {
            call: {key: str(2 * int(value) + 1) for key, value in keywords.items() if key.endswith("batch_size")}
            for call, keywords in arguments.items()
        }
        assert run_job(machine, pasted(source, doubled))


def effective_batch(diagnosis):
    arguments = diagnosis["remedies"][0]["arguments"]
    return math.prod(int(value) for keywords in arguments.values() for value in keywords.values())


def ids(diagnosis):
    return [remedy["id"] for remedy in diagnosis["remedies"]]


def example(name):
    return (ROOT / "docs/examples" / name).read_text("utf-8")
