"""Becomes a command that can change no file outside a few folders, and neither can any process that it starts.

Run as ``python -I guard.py SCRATCH CACHE... -- COMMAND...``, since a namespace takes a process with a single thread.
Where the kernel allows a mount namespace, the command sees its own writes through overlays whose upper layers are in
SCRATCH. Otherwise Landlock refuses them. ``SCRATCH/guard`` says which it was, or why the command did not start.
"""

import ctypes
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

RECORD = "guard"
OVERLAYS, LANDLOCK = "overlays", "landlock"

# Numbers from the kernel's interface for x86-64.
_UNSHARE, _MOUNT, _PRCTL, _MOUNT_SETATTR = 272, 165, 157, 442
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_RULE_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
# With removing, making, moving and truncating. A kernel before 6.2 lacks the last, and rejects the set.
_EVERY_CHANGE = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))

# An overlay would hide the devices and sockets in these. They hold no user's files, and stay read-only.
_KERNEL_FOLDERS = ("/dev", "/proc", "/run", "/sys")
_SHARED_MEMORY = "/dev/shm"


def _call(number: int, *arguments: int | str | bytes | None) -> int:
    encoded = (os.fsencode(value) if isinstance(value, str) else value for value in arguments)
    passed = [ctypes.c_long(value) if isinstance(value, int) else value for value in encoded]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, *passed)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _handle(folder: str) -> str:
    """A path that still leads to the folder once a mount covers it, and needs no quoting among mount options."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _enter_namespace() -> bool:
    """Return whether it took a user namespace."""
    with suppress(PermissionError):
        _call(_UNSHARE, _CLONE_NEWNS)
        return False
    user, group = os.geteuid(), os.getegid()
    _call(_UNSHARE, _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    return True


def _folders_without_mounts(folder: str, mounts: set[str]) -> Iterator[str]:
    """An overlay shows one file system, so a folder with a mount inside is covered piece by piece."""
    if not any(mount != folder and Path(mount).is_relative_to(folder) for mount in mounts):
        yield folder
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and entry.path not in _KERNEL_FOLDERS:
                yield from _folders_without_mounts(entry.path, mounts)


def _mount_points() -> set[str]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in escaped}


def _use_overlays(scratch: str, caches: Sequence[str]) -> None:
    home = os.getcwd()
    is_unprivileged = _enter_namespace()
    _call(_MOUNT, None, "/", None, _MS_REC | _MS_PRIVATE, None)  # so that no other process sees what follows
    mounts = _mount_points()
    folders = [*_folders_without_mounts("/", mounts), _SHARED_MEMORY]
    if is_unprivileged:  # such an overlay cannot copy up a parent folder that another user owns
        folders += _folders_without_mounts(home, mounts)
    layers = _handle(tempfile.mkdtemp(dir=scratch))
    kept = {folder: _handle(folder) for folder in (*caches, scratch)}
    lower = {folder: _handle(folder) for folder in folders if os.access(folder, os.X_OK)}
    writable = []
    for folder, handle in lower.items():
        upper, work = (f"{layers}/{os.path.basename(handle)}{suffix}" for suffix in ("", "-work"))
        os.mkdir(upper)
        os.mkdir(work)
        options = f"lowerdir={handle},upperdir={upper},workdir={work},"
        with suppress(OSError):  # then the folder stays read-only
            shutil.copymode(handle, upper)
            _call(
                _MOUNT,
                "overlay",
                folder,
                "overlay",
                0,
                options + ("userxattr" if is_unprivileged else "redirect_dir=on"),
            )
            writable.append(folder)
    if _SHARED_MEMORY not in writable:
        raise OSError("overlays cannot be mounted")
    for folder, handle in kept.items():
        _call(_MOUNT, handle, folder, None, _MS_BIND, None)
    _call(_MOUNT_SETATTR, _AT_FDCWD, "/", _AT_RECURSIVE, struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0), 32)
    for folder in (*writable, *kept):
        _call(_MOUNT_SETATTR, _AT_FDCWD, folder, 0, struct.pack("4Q", 0, _MOUNT_ATTR_RDONLY, 0, 0), 32)
    os.chdir(home)


def _overlays_work(scratch: str, caches: Sequence[str]) -> bool:
    """Tried in a fork, since a process cannot leave a namespace that turns out to be useless."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        _use_overlays(scratch, caches)
        os._exit(0)
    finally:
        os._exit(1)


def _use_landlock(scratch: str, caches: Sequence[str]) -> None:
    ruleset = _call(_LANDLOCK_CREATE_RULESET, struct.pack("Q", _EVERY_CHANGE), 8, 0)
    rights = dict.fromkeys((scratch, _SHARED_MEMORY, *caches), _EVERY_CHANGE) | {os.devnull: _WRITE_FILE}
    for path, allowed in rights.items():
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
        _call(_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
    _call(_PRCTL, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.environ["TMPDIR"] = tempfile.mkdtemp(dir=scratch)
    os.chdir(_mirror(Path.cwd(), Path(tempfile.mkdtemp(dir=scratch))))


def _mirror(home: Path, root: Path) -> Path:
    """A working folder of links to the real one's entries and its parents', in which the job can make new files."""
    for folder in (home, *home.parents):
        copy = root / folder.relative_to("/")
        copy.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):
            for name in set(os.listdir(folder)) - set(os.listdir(copy)):
                (copy / name).symlink_to(folder / name)
    return root / home.relative_to("/")


def _main(scratch: str, *arguments: str) -> None:
    caches, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    record = Path(scratch, RECORD)
    means, use = (OVERLAYS, _use_overlays) if _overlays_work(scratch, caches) else (LANDLOCK, _use_landlock)
    try:
        use(scratch, caches)
    except OSError as error:
        record.write_text(
            "the job was not run, because your files could not be protected from it. That takes user namespaces and "
            f"Linux 5.12, or Landlock and Linux 6.2 ({error})"
        )
        return
    record.write_text(means)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        record.write_text(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
