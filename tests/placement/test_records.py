"""Other users' records are data."""

import fcntl
import json
import os
import stat

import pytest
from rig import MEMKIT

from memkit.placement.records import Record, parse

NAME = "claim-{:020}-00000000.json".format
# Version 1 as it was released. Later versions must go on reading it.
VERSION_1 = {"version": 1, "job": "a", "cards": {"GPU-1": 5}, "count": 1, "holds": {"GPU-1": 2}, "command": "train"}
VERSION_1 |= {"since": 1700000000, "pid": 12, "pid_namespace": 4026531836}


def test_version_1_is_read_and_unknown_keys_are_passed_over():
    record = parse(json.dumps(VERSION_1 | {"priority": "high"}).encode())
    assert json.loads(record.to_json()) == VERSION_1
    assert Record(job="a", cards={}).version == 1


@pytest.mark.parametrize("key", VERSION_1)
def test_a_field_of_the_wrong_kind_spoils_its_record(key):
    for value in (None, -1, 1 << 70, float("nan"), ["x"] * 200, {"GPU-1": -1}, {"GPU-1": "5"}):
        assert parse(json.dumps(VERSION_1 | {key: value}).encode()) is None, value


@pytest.mark.parametrize("data", [b"", b"[]", b"7", b"\xff\xfe{", b"[" * 60000], ids=range(5))
def test_what_is_no_record_is_none(data):
    assert parse(data) is None


def test_strange_files_are_left_alone_and_forged_text_stays_text(simulated, tmp_path):
    machine, claims, precious = simulated(8192), tmp_path / "claims", tmp_path / "precious"
    uuid = machine.run("from memkit.machine import nvml; tell(uuid=nvml.cards()[0][0].uuid)")["uuid"]
    claims.mkdir()
    precious.write_text(json.dumps(VERSION_1 | {"cards": {uuid: 8 << 30}}))
    (claims / NAME(0)).symlink_to(precious)
    os.link(precious, claims / NAME(1))
    os.mkfifo(claims / NAME(2))
    (claims / NAME(3)).mkdir()
    (claims / NAME(4)).write_text("{damaged")
    forged = {"cards": {uuid: 1 << 30}, "command": "\x1b[2J$(touch ran)\n[red]\ud800", "pid": 1 << 61}
    (claims / NAME(5)).write_text(json.dumps(VERSION_1 | forged))
    before = sorted(os.listdir(claims)), precious.read_text()
    with open(precious) as linked, open(claims / NAME(4)) as damaged, open(claims / NAME(5)) as strange:
        for file in (linked, damaged, strange):
            fcntl.flock(file, fcntl.LOCK_EX)
        machine.command(*MEMKIT, "run", "--max-memory", "6GiB", "--devices", "auto", "--", "true")
        refusal = machine.command(*MEMKIT, "run", "--devices", "auto", "--", "true", status=2).stderr
        status = machine.command(*MEMKIT, "status").stdout
    assert all(r"\x1b[2J$(touch ran)\n[red]\ud800" in text for text in (refusal, status))
    assert f"{NAME(4)} is damaged" in status
    assert before == (sorted(os.listdir(claims)), precious.read_text())
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_a_link_is_refused(simulated, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "claims").symlink_to(tmp_path / "elsewhere")
    result = simulated(8192).command(*MEMKIT, "run", "--devices", "auto", "--", "echo", "ran", status=2)
    assert (result.stdout, os.listdir(tmp_path / "elsewhere")) == ("", [])
    assert "MEMKIT_CLAIMS" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start jobs as two users")
def test_two_users_see_each_others_claims_and_remove_only_their_own(simulated, tmp_path):
    result = simulated(8192).run("""
        from tenants import *
        share_with_all_users()
        os.umask(0o077)
        first = Job(place, 5, uid=54321)
        first.answer()
        tell(refused=Job(place, 5, uid=54322).answer())
        second = Job(place, 5, wait=True, uid=54322)
        queue_of(1)
        first.kill()
        tell(second=second.answer(), root=place(1))
    """)
    assert "(uid 54321, process" in result["refused"]
    assert (result["second"], result["root"]) == ("0", "0")
    records = [path.stat() for path in (tmp_path / "claims").glob("*.json")]
    assert sorted(one.st_uid for one in records) == [0, 54321, 54322]
    assert {stat.S_IMODE(one.st_mode) for one in records} == {0o644}
    assert stat.S_IMODE((tmp_path / "claims").stat().st_mode) == 0o1777
