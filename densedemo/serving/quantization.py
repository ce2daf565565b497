"""The types in which an export stores rows."""

import numpy as np

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError

_LEVELS = 255  # of a value in int8


def encode(values: Array, quantize: str | None, table: str) -> list[Array]:
    """Returns the matrices that store these rows. In int8, each row has a minimum and a scale."""
    if quantize == "fp16":
        if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
            raise DenseDemoError(
                f"table {table!r} has values up to {largest:g}, too large for fp16. Use int8."
            )
        return [values.astype(np.float16)]
    if quantize == "int8":
        lowest = values.min(axis=1, keepdims=True)
        scale = (values.max(axis=1, keepdims=True) - lowest) / np.float32(_LEVELS)
        levels = np.rint((values - lowest) / np.where(scale > 0, scale, 1))
        return [levels.clip(0, _LEVELS).astype(np.uint8), np.hstack([lowest, scale])]
    return [values]
