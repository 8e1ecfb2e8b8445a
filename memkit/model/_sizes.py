"""Byte counts to text and back."""

import re
from decimal import Decimal

MIB = 1 << 20
GIB = 1 << 30

_PREFIXES = "KMGTPE"
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([KMGTPE])(i?)(B?)|B|bytes?)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str, *, binary: bool = False) -> int:
    """Read a size such as ``"6GiB"``, ``"1.5 GB"`` or ``"4096"``, or raise ``ValueError``.

    ``GiB`` and a bare ``G`` are powers of 1024. ``GB`` is a power of 1000, unless ``binary`` is true: allocators
    print ``GB`` and mean ``GiB``.
    """
    match = _SIZE.fullmatch(text.strip())
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not a size: give whole bytes, or a number and a unit, such as '6GiB'")
    number, prefix, is_binary, byte = match.groups()
    base = 1000 if byte and not (is_binary or binary) else 1024
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return round(Decimal(number) * int(base**power))


def format_size(count: int) -> str:
    """Write a byte count to three digits, such as ``"2.01 GiB"``."""
    if abs(count) < 1024:
        return f"{count} B"
    power = min((abs(count).bit_length() - 1) // 10, len(_PREFIXES))
    value = Decimal(count) / (1 << 10 * power)
    decimals = 2 if abs(value) < Decimal("9.995") else 1 if abs(value) < Decimal("99.95") else 0
    return f"{value:.{decimals}f} {_PREFIXES[power - 1]}iB"
