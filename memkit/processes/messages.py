"""Values between memkit's processes, as JSON: unlike a pickle, it runs nothing when it is read."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs

T = TypeVar("T")


def encode(value: object) -> bytes:
    """One line of JSON for any attrs value, or for lists, mappings and scalars of them."""
    return json.dumps(value, default=_members).encode()


def _members(value: Any) -> dict[str, Any]:
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else dict(value)


def decode(data: bytes | str, kind: type[T]) -> T:
    """The value that ``encode`` wrote, or ``ValueError``. Keys that ``kind`` does not have are passed over."""
    import cattrs  # slow to import, and most runs send no value

    try:
        return cattrs.structure(json.loads(data), kind)
    except (cattrs.BaseValidationError, TypeError, KeyError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from error


class Mailbox:
    """A private folder that holds each process's latest message on each subject, even after a kill."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def leave(self, subject: str, value: object = None) -> None:
        """Never raises for the folder's sake: the sender is the user's job, which may have outlived the reader."""
        with suppress(OSError):
            if not self._is_private():
                return
            descriptor, draft = tempfile.mkstemp(dir=self.folder)
            with open(descriptor, "wb") as file:
                file.write(encode(value))
            os.replace(draft, os.path.join(self.folder, f"{os.getpid()}.{subject}"))

    def senders(self, subject: str) -> dict[int, Path]:
        """The file of each process that wrote on this subject, oldest first."""
        with suppress(OSError):
            paths = Path(self.folder).glob(f"*.{subject}") if self._is_private() else ()
            by_age = sorted(paths, key=lambda path: path.stat().st_mtime_ns)
            return {int(path.stem): path for path in by_age if path.stem.isdecimal()}
        return {}

    def read(self, subject: str, kind: type[T]) -> list[T]:
        """The messages on a subject, oldest first, without any that is damaged."""
        values = []
        for path in self.senders(subject).values():
            with suppress(OSError, ValueError):
                values.append(decode(path.read_bytes(), kind))
        return values

    def _is_private(self) -> bool:
        """Once the folder has been removed, another user can make one of the same name."""
        if sys.platform == "win32":  # where each user has a temporary folder of their own
            return True
        status = os.lstat(self.folder)
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077


@contextmanager
def new_mailbox() -> Iterator[Mailbox]:
    """A mailbox for the length of the block. Give its ``folder`` to the child."""
    with tempfile.TemporaryDirectory(prefix="memkit-", ignore_cleanup_errors=True) as folder:
        yield Mailbox(folder)
