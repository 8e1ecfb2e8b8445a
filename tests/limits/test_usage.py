import json

from rig import GIB, MEMKIT


def test_looking_starts_nothing_and_then_shows_the_pool(gpu, framework):
    result = gpu.run(f"""
        load({framework!r})
        memkit.limit(0.5)
        tell(before=memkit.usage(), held=held())
        kept = allocate({framework!r}, 1)
        allocate({framework!r}, 1)
        tell(after=memkit.usage(), text=str(memkit.usage()), eighth=eighth())
    """)
    assert (result["before"]["devices"][0]["allocators"], result["held"]) == ({}, 0)
    (card,) = result["after"]["devices"]
    pool = card["allocators"][framework]
    sizes = [round(pool[name] / result["eighth"]) for name in ("allocated_bytes", "limit_bytes")]
    assert sizes == [1, 4]
    assert 2 <= round(pool["reserved_bytes"] / result["eighth"]) <= 3
    assert [process["own"] for process in card["processes"]] == [True]
    assert f"{framework}: live" in result["text"]


def test_status_shows_each_card_and_the_host(simulated):
    machine = simulated(8192, 16384)
    status = json.loads(machine.command(*MEMKIT, "status", "--json").stdout)
    assert [card["device"]["free_bytes"] for card in status["devices"]] == [8 * GIB, 16 * GIB]
    assert status["host"]["total_bytes"] > status["host"]["available_bytes"] > 0
    text = machine.command(*MEMKIT, "status").stdout
    assert all(part in text for part in ("GPU 1", "free 16.0 GiB", "RAM", "/dev/shm"))


def test_no_gpu_is_an_ordinary_answer(cpu):
    assert cpu.command(*MEMKIT, "status").stdout.startswith("No ")
