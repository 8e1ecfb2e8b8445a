"""NumPy's messages and arrays."""

from collections.abc import Sequence
from typing import Any

from memkit.model import Failure
from memkit.plugins import Format, imported


class NumpyBackend:
    name = "numpy"
    module = "numpy"
    contract = 1
    formats = (
        Format(
            name="numpy-array",
            versions="NumPy 1.17 and later",
            sample="Unable to allocate 74.5 GiB for an array with shape (100000, 100000) and data type float64",
            keywords="Unable to allocate",
            pattern=r"""
                Unable to allocate (?:{requested} for an )?array
                (?: with shape \({shape}\)(?: and data type {dtype})?)?
            """,
            facts=Failure(framework="numpy", memory="host"),
        ),
    )

    def is_array(self, value: object) -> bool:
        return isinstance(value, imported("numpy").ndarray)

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return imported("numpy").concatenate(arrays)

    def wait_for(self, array: Any) -> None:
        """NumPy defers nothing."""


backend = NumpyBackend()
