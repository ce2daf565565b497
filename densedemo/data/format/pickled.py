"""The SOK tutorial's data files: three pickles in a row (the integer 2, keys, labels).

A pickle can name any function to call. Here the few names that NumPy arrays use lead to
substitutes that only wrap bytes as numbers, so not even NumPy's own unpickling code runs.
"""

import pickle
import pickletools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, BinaryIO, Literal

import numpy as np

from densedemo.arrays import Array
from densedemo.data.format.stored_schema import MOST_COLUMNS_OF_A_KIND
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema, narrowest_type, positional_schema
from densedemo.errors import DenseDemoError

# A pickle states no key range. Keys that all lie in [0, this) are taken to index a table.
_LARGEST_IMPLIED_TABLE = 1 << 24
_MOST_OPCODES = 1000  # the pickle of an array has about 50


class _Forbidden(Exception):
    """The pickle holds something other than arrays of numbers."""


class _Dtype:
    """Stands for `numpy.dtype`, and admits only numbers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise _Forbidden(f"an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands for `numpy.ndarray`."""

    values: Array

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C").values


def _from_buffer(
    data: bytes,
    dtype: _Dtype,
    shape: tuple[int, ...],
    order: Literal["C", "F"],
    axes: tuple[int, ...] = (),
) -> _Array:
    array, flat = _Array(), np.frombuffer(data, dtype.dtype)
    array.values = flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)
    return array


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        substitutes: dict[str, Callable[..., object]] = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.numeric._frombuffer": lambda *args: _from_buffer(*args),
        }
        substitute = substitutes.get(f"{module.replace('._core', '.core')}.{name}")
        if substitute is None:
            raise _Forbidden(repr(f"{module}.{name}"))
        return substitute


def load(file: BinaryIO, path: str) -> tuple[Schema, Samples]:
    """Returns the schema and all samples of a pickled file."""
    keys, labels = _read_arrays(file, path)
    has_slots = keys.ndim == 3 and keys.size and keys.shape[1] <= MOST_COLUMNS_OF_A_KIND
    if not has_slots or keys.dtype.kind not in "iu" or labels.size != len(keys):
        raise DenseDemoError(
            f"{path} holds {keys.dtype} keys {keys.shape} and labels {labels.shape}; a tutorial "
            "file has integer keys [samples, slots, nnz] and labels [samples, 1]. Generate it again."
        )
    if not np.isin(labels, (0, 1)).all():
        raise DenseDemoError(f"{path} has labels other than 0 and 1. Generate it again.")
    keys = keys.astype(np.int64, copy=False)
    lows, highs = keys.min(axis=(0, 2)).tolist(), keys.max(axis=(0, 2)).tolist()
    schema = positional_schema(keys.shape[1], keys.shape[2], source={"kind": "tutorial"})
    if min(lows) >= 0 and max(highs) < _LARGEST_IMPLIED_TABLE:
        schema = schema.with_ranges([(0, high + 1) for high in highs])
    else:
        schema = replace(schema, key_type=narrowest_type(min(lows), max(highs)))
    return schema, {
        "keys": np.ascontiguousarray(keys, schema.key_type),
        "labels": labels.reshape(-1).astype(np.uint8),
    }


def _load_next(file: BinaryIO) -> object:
    """Returns the file's next pickle.

    Its opcodes are checked first, because five bytes can make the unpickler fill gigabytes.
    """
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        is_far_in_memo = opcode.name.endswith("PUT") and int(argument or 0) > _MOST_OPCODES
        if count > _MOST_OPCODES or is_far_in_memo:
            raise _Forbidden("far more objects than an array is made of")
    file.seek(start)
    return _Unpickler(file).load()


def _read_arrays(file: BinaryIO, path: str) -> tuple[Array, Array]:
    try:
        count = _load_next(file)
        if type(count) is not int or count != 2:
            raise _Forbidden("something else than the tutorial's count of arrays, 2, at its start")
        keys, labels = _load_next(file), _load_next(file)
        if not (isinstance(keys, _Array) and isinstance(labels, _Array)):
            raise _Forbidden("objects that are not arrays")
        return keys.values, labels.values
    except _Forbidden as error:
        raise DenseDemoError(
            f"{path} is a pickle that holds {error}. Only the tutorial's files, with NumPy arrays "
            "of numbers, are read; make one with `densedemo gen-data`."
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DenseDemoError(
            f"{path} is a pickle that is cut short or corrupt ({error!r}). "
            "Copy or generate it again."
        ) from error
