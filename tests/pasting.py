"""Runs a job until it runs out of memory, and pastes a remedy's keywords into its source, as its author would."""

import ast
import textwrap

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
