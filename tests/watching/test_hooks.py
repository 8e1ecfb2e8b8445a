import pytest

VERDICT = "The host is out of memory"


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("fail()", 1),
        ("worker = threading.Thread(target=fail); worker.start(); worker.join()", 0),
        ("worker = multiprocessing.get_context('fork').Process(target=fail); worker.start(); worker.join()", 0),
    ],
)
def test_an_uncaught_failure_is_explained_once_after_its_traceback(cpu, statement, status):
    result = cpu.run(
        f"""
        import multiprocessing, threading
        memkit.install(), memkit.install()
        def fail():
            bytearray(1 << 60)
        {statement}
        """,
        status=status,
    )
    assert result.stderr.count(VERDICT) == 1
    assert result.stderr.index("MemoryError") < result.stderr.index(VERDICT)


def test_earlier_hooks_still_run_and_other_errors_get_nothing(cpu):
    program = "sys.excepthook = lambda *error: print('earlier', file=sys.stderr)\nmemkit.install()\nraise {}"
    assert cpu.run(program.format("KeyError"), status=1).stderr == "earlier\n"
    assert cpu.run(program.format("MemoryError"), status=1).stderr.startswith(f"earlier\n\n{VERDICT}")
