"""What every value has in common."""

from collections.abc import Mapping
from typing import Any

import attrs


class Value:
    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, as types that JSON can hold."""
        fields = attrs.fields(type(self))  # type: ignore[arg-type]
        return {field.name: _plain(getattr(self, field.name)) for field in fields}

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """What IPython shows for a cell's value. It would pass over a base class's ``_repr_pretty_``."""
        return {"text/plain": str(self)}


def _plain(item: object) -> object:
    if isinstance(item, Value):
        return item.to_dict()
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [_plain(value) for value in item]
    return item
