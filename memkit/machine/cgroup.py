"""The memory controller of this process's cgroup, version 1 or 2. It is only ever read."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED = 1 << 60


class Cgroup(NamedTuple):
    limit_bytes: int | None = None
    used_bytes: int | None = None
    kills: int | None = None
    """Counted since the cgroup was made."""


def read(process: Path = Path("/proc/self")) -> Cgroup:
    """The tightest limit on the way to the root, the use that counts against it, and this cgroup's own kills."""
    folders = _folders(process)
    if not folders:
        return Cgroup()
    kills = counter(folders[0] / "memory.events") or counter(folders[0] / "memory.oom_control")
    limits = [(_number(folder, "memory.max", "memory.limit_in_bytes"), folder) for folder in folders]
    limit, folder = min(
        ((limit, at) for limit, at in limits if limit and limit < _UNLIMITED), default=(None, folders[0])
    )
    return Cgroup(limit, _used(folder), int(kills) if kills else None)


def kills_all(process: Path = Path("/proc/self")) -> bool:
    """Whether an OOM kill ends every process of the container, as it does from Kubernetes 1.28."""
    return any(_number(folder, "memory.oom.group") == 1 for folder in _folders(process))


def _used(folder: Path) -> int | None:
    """The usage counts the page cache, whose inactive part the kernel takes back before it kills."""
    usage = _number(folder, "memory.current", "memory.usage_in_bytes")
    statistics = dict(re.findall(r"(\w+) (\d+)", _text(folder / "memory.stat")))
    reclaimable = statistics.get("total_inactive_file") or statistics.get("inactive_file") or 0
    return None if usage is None else max(usage - int(reclaimable), 0)


def counter(path: Path) -> str | None:
    found = re.search(r"^oom_kill (\d+)", _text(path), re.MULTILINE)
    return found[1] if found else None


def _folders(process: Path) -> list[Path]:
    groups = [line.split(":", 2) for line in _text(process / "cgroup").splitlines() if line.count(":") >= 2]
    # A hybrid host lists a version 2 group too, while memory is still on version 1.
    old = [path for _, controllers, path in groups if "memory" in controllers.split(",")]
    paths = old or [path for _, controllers, path in groups if not controllers]
    for root, mount in _mounts(process, "cgroup" if old else "cgroup2") if paths else ():
        group = PurePosixPath(paths[0])
        inside = group.relative_to(root) if group.is_relative_to(root) and ".." not in group.parts else PurePosixPath()
        return [Path(mount, part) for part in (inside, *inside.parents)]
    return []


def _mounts(process: Path, kind: str) -> Iterator[tuple[str, str]]:
    for line in _text(process / "mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) > 4 and system[:1] == [kind] and (kind == "cgroup2" or "memory" in system[-1].split(",")):
            yield mount[3], mount[4].replace("\\040", " ")


def _number(folder: Path, *names: str) -> int | None:
    return next((int(text) for name in names if (text := _text(folder / name).strip()).isdigit()), None)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
