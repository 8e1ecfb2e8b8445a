"""Writes a report so that a kill never leaves half of one."""

import os
from pathlib import Path


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Fail now rather than after hours. The result is absolute, since the program may change its folder."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write the report to {str(path)!r}: give the name of an ordinary file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write the report to {str(path)!r}: make its folder first.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write the report to {str(path)!r}: choose a folder that you may write to.")
    return target


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
