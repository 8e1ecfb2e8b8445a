"""A message format as data, and how its placeholders become facts."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any, Literal, TypeAlias

from attrs import evolve, field, frozen

from memkit.model import Allocator, Device, Failure, Tensor, parse_size

Role: TypeAlias = Literal["error", "detail", "attempt", "warning", "aftermath", "lookalike", "signature", "context"]

_NUMBER = r"(?<![\d.])(?:\d{1,3}(?:[, ]\d{3}){1,6}(?!\d)|\d{1,22}(?:\.\d{0,6})?)"
_SIZE = _NUMBER + r"(?:\s?(?:[KMGTPE]i?B|kB|[Bb]ytes?|B(?![a-z]))|[KMGT]i?(?![A-Za-z])|(?<=\.\d\d)[KMGT])?"
_PLACEHOLDERS = {
    "index": r"\d{1,3}(?![\d-])",
    "shape": r"[\d,\s]{0,200}",
    "dtype": r"[A-Za-z]{1,12}\d{0,3}",
    "operation": r"[\w./:-]{1,400}",
    "allocator": r"\w{1,60}",
}
# Where each placeholder's fact goes: the part of the failure, and the attribute.
_HOMES = {
    "requested": ("", "requested_bytes"),
    "operation": ("", "operation"),
    "shape": ("tensor", "shape"),
    "dtype": ("tensor", "dtype"),
    "index": ("device", "index"),
    "total": ("device", "total_bytes"),
    "free": ("device", "free_bytes"),
    "allocator": ("allocator", "name"),
    "allocated": ("allocator", "allocated_bytes"),
    "reserved": ("allocator", "reserved_bytes"),
    "limit": ("allocator", "limit_bytes"),
    "peak": ("allocator", "peak_bytes"),
    "largest_free": ("allocator", "largest_free_bytes"),
}
FACTS = frozenset(_HOMES)
_PARTS: dict[str, Any] = {"tensor": Tensor, "device": Device, "allocator": Allocator}
# Drivers print a wrapped-around integer for "unknown". No capacity comes near 2**60.
_NOT_A_CAPACITY = 1 << 60


@frozen(kw_only=True)
class Excerpt:
    """A matched message and its surroundings, with paste damage undone."""

    fields: Mapping[str, str]
    """The text of each placeholder and named group that matched."""
    before: str
    """What leads up to the message, such as its traceback."""
    text: str
    """The message and what follows it, up to the next message of the same format."""

    @property
    def traceback(self) -> str:
        """The part of ``before`` from the start of its last traceback."""
        return self.before[max(self.before.rfind("Traceback (most"), 0) :]

    def size(self, name: str) -> int | None:
        """The bytes in a placeholder, if it matched."""
        return _read_size(self.fields[name]) if name in self.fields else None

    def find_all(self, pattern: str) -> "list[Excerpt]":
        """Each match of a further pattern in ``text``, as an excerpt that holds only that match."""
        matches = compiled(pattern).finditer(self.text)
        return [Excerpt(fields=fields_of(match), before="", text=match[0]) for match in matches]


def _several(items: str | Sequence[str]) -> tuple[str, ...]:
    return (items,) if isinstance(items, str) else tuple(items)


@frozen(kw_only=True)
class Format:
    """One message that a framework prints.

    A pattern is a regular expression with two additions. A space matches a space, a line break or nothing, and a line
    break in the pattern is only layout. A placeholder in braces reads a fact: ``{requested}``, ``{total}``, ``{free}``,
    ``{allocated}``, ``{reserved}``, ``{limit}``, ``{peak}``, ``{largest_free}``, ``{index}``, ``{shape}``, ``{dtype}``,
    ``{operation}`` or ``{allocator}``. Any other name reads a size for ``refine``.
    """

    name: str
    pattern: str
    keywords: tuple[str, ...] = field(converter=_several)
    """Literals, one of which is in every such message. Large logs are searched for them, so prefer rare ones."""
    sample: str
    """One message that matches, for the conformance suite and the manual."""
    versions: str = "all"
    details: tuple[str, ...] = field(default=(), converter=_several)
    """Patterns for facts that may follow in any order, or be cut off."""
    facts: Failure = field(factory=Failure)
    """What holds for every such message."""
    role: Role = "error"
    reach: int = 300
    """How many lines later a message may still describe the same failure."""
    refine: Callable[[Failure, Excerpt], Failure | None] | None = None
    """Adds what patterns cannot, or returns ``None`` to reject the match."""


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    serial = count()  # a placeholder may stand in several alternatives, a group name only once

    def group(match: re.Match[str]) -> str:
        return f"(?P<{match[1]}__{next(serial)}>{_PLACEHOLDERS.get(match[1], _SIZE)})"

    spaced = re.sub(" +", r"\\s?", re.sub(r"\n\s*", "", pattern))
    return re.compile(re.sub(r"(?<!\\)\{([a-z_]+)\}", group, spaced))


def fields_of(match: re.Match[str]) -> dict[str, str]:
    return {name.partition("__")[0]: text for name, text in match.groupdict().items() if text is not None}


def with_fields(failure: Failure, fields: Mapping[str, str], message: str, format_name: str) -> Failure:
    """The failure with each placeholder's fact in its place."""
    changes: dict[str, dict[str, Any]] = {"": {"message": message, "format": format_name}}
    for name in fields.keys() & _HOMES.keys():
        part, attribute = _HOMES[name]
        if (fact := _fact(name, attribute, fields[name])) is not None:
            changes.setdefault(part, {})[attribute] = fact
    own = changes.pop("")
    for part, facts in changes.items():
        own[part] = evolve(getattr(failure, part) or _PARTS[part](), **facts)
    return evolve(failure, **own)


def _fact(name: str, attribute: str, text: str) -> object:
    if attribute.endswith("_bytes"):
        size = _read_size(text)
        return None if size is None or (size >= _NOT_A_CAPACITY and name != "requested") else size
    if name == "shape":
        return tuple(map(int, re.findall(r"\d+", "".join(text.split()))))
    return int(text) if name == "index" else text


def _read_size(text: str) -> int | None:
    try:
        return parse_size(re.sub(r"[,\s]|\.(?!\d)", "", text), binary=True)
    except ValueError:  # a number whose unit was cut off
        return None
