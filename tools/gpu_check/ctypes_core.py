"""Calls a core with no TensorFlow, on NumPy's arrays or CuPy's. It mirrors `csrc/common/core.h`."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char_p, c_float, c_int64, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from densedemo.arrays import Array, Tensor
from densedemo.kernels.requests import COMBINERS, PackedRequest, Request
from densedemo.kernels.rules import RowStep

Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_bool)
Release = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
WIRE_TYPES = ("float16", "bfloat16")
_UNWRITTEN = 77  # what results hold beforehand, so that a gap in them shows


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Call(Structure):
    _fields_ = (
        *_fields(c_void_p, "stream allocator"),
        ("allocate", Allocate),
        ("release", Release),
        ("pool", c_void_p),
        ("threads", c_int64),
        ("run", c_void_p),
    )


class TableSpec(Structure):
    _fields_ = (
        *_fields(c_int64, "width workers placement first_owner owners lowest_key highest_key"),
        *_fields(c_int64, "vector_bytes worker first_key fixed_rows max_rows seed"),
        *_fields(c_int64, "storage admit_after expire_after by_count max_alive clock normal"),
        ("unit", c_float),
    )


class CacheSpec(Structure):
    _fields_ = (*_fields(c_int64, "number bytes host_bytes"), ("folder", c_char_p))


class Feature(Structure):
    _fields_ = (
        *_fields(c_int64, "table count bags bag_size combiner distinct"),
        *_fields(c_void_p, "splits weights keys positions found rows vectors"),
        ("pitch", c_int64),
    )


class Batch(Structure):
    _fields_ = (
        ("features", ctypes.POINTER(Feature)),
        *_fields(c_int64, "feature_count table_count purpose"),
    )

    @classmethod
    def of(cls, features: Sequence[Feature], tables: int, purpose: int = 0) -> "Batch":
        return cls(array_of(Feature, features), len(features), tables, purpose)


class Optimizer(Structure):
    _fields_ = (("rule", c_char_p), ("settings", ctypes.POINTER(c_float)))

    @classmethod
    def of(cls, step: RowStep) -> "Optimizer":
        return cls(step.rule.name.encode(), array_of(c_float, list(map(float, step.settings()))))


class Floats(Structure):
    _fields_ = (("values", c_void_p), ("count", c_int64))


class Piece(Structure):
    _fields_ = (*_fields(c_void_p, "source target"), ("count", c_int64))


class StepChecks(Structure):
    """Its checks are `Flags`, which are laid out as `Floats` are."""

    _fields_ = (
        ("gradients", ctypes.POINTER(Floats)),
        ("gradient_count", c_int64),
        ("checks", ctypes.POINTER(Floats)),
        ("check_count", c_int64),
        ("summary", Floats),
        *_fields(c_int64, "totals stops halted"),
        ("loss_factor", c_float),
    )


class DenseWeight(Structure):
    _fields_ = (*_fields(c_void_p, "values first_state second_state gradient"), ("count", c_int64))


class Columns(Structure):
    _fields_ = (("values", c_void_p), ("pitch", c_int64))


class VectorList(Structure):
    _fields_ = (("matrices", ctypes.POINTER(Columns)), *_fields(c_int64, "count samples width"))


class Status(IntEnum):
    INVALID_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    WRONG_STATE = 3
    INTERNAL = 4
    CACHE_FAILED = 5


class CoreError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Activity(NamedTuple):
    launches: int
    copies: int
    waits: int


def array_of(kind: Any, items: Sequence[object]) -> "ctypes.Array[Any]":
    """Returns a C array of the items."""
    return (kind * len(items))(*items)


def on_host(array: Array) -> c_void_p:
    """Returns the address of a NumPy array, for an argument that is on the host with any core."""
    return array.ctypes.data_as(c_void_p)


class Core:
    """A loaded core. `xp` is NumPy, or CuPy for a GPU's core. `call` has the stream, memory and threads."""

    def __init__(self, path: Path, xp: ModuleType = np, call: Call | None = None) -> None:
        self.xp, self.call = xp, call or Call()
        self.library = ctypes.CDLL(str(path))
        self.library.dd_last_error.restype = c_char_p
        self.library.dd_on_gpu.restype = c_bool
        if self.library.dd_on_gpu() == (xp is np):
            raise ValueError(f"{path} cannot use the memory of {xp.__name__}'s arrays")
        # Arrays are kept alive from when their address is taken until the call on them is done.
        self._addressed: list[Tensor] = []
        self._queued: list[Tensor] = []

    def run(self, name: str, *arguments: object) -> None:
        """Calls dd_<name>. An int stands for an int64, and an array for its address."""
        self._call(name, *map(self._argument, arguments))
        self._queued += self._addressed
        self._addressed.clear()

    def lookup(self, shards: "ctypes.Array[c_void_p]", batch: Batch, bounds: Tensor | None) -> None:
        self.run("lookup", shards, batch, bounds)

    def insert_missing(
        self, shards: "ctypes.Array[c_void_p]", batch: Batch, refusals: Tensor
    ) -> None:
        self.run("insert_missing", shards, batch, refusals)

    def update(
        self,
        shards: "ctypes.Array[c_void_p]",
        optimizers: "ctypes.Array[Optimizer]",
        batch: Batch,
        scale: Tensor,
    ) -> None:
        self.run("update", shards, optimizers, batch, scale)

    def address(self, array: Tensor | None) -> int | None:
        if array is None:
            return None
        assert isinstance(array, self.xp.ndarray) and array.flags.c_contiguous
        self._addressed.append(array)
        return int(array.ctypes.data if self.xp is np else array.data.ptr)

    def feature(self, table: int, request: Request, **arrays: Tensor) -> Feature:
        """Describes a request to table number `table`, with these of a feature's other arrays."""
        count, splits = len(request.keys), request.splits
        bags, size = (count, 1) if splits is None else (len(splits) - 1, request.bag_size or 0)
        arrays |= {"keys": request.keys, "weights": request.weights}
        addresses = {name: self.address(array) for name, array in arrays.items()}
        addresses["splits"] = None if size else self.address(splits)
        return Feature(table, count, bags, size, COMBINERS.index(request.combiner), **addresses)

    def packed(
        self, tables: Sequence[int], request: PackedRequest, **arrays: Tensor
    ) -> list[Feature]:
        """Describes each of a packed request's features, whose arrays are parts of these."""
        bags = request.keys.size // sum(request.bag_sizes)
        widths = [table.width for table in request.tables]
        combiner, pitch = COMBINERS.index(request.combiner), sum(widths)
        flat = {
            name: array.reshape(-1) for name, array in (arrays | {"keys": request.keys}).items()
        }
        features, first_key, first_column = [], 0, 0
        for table, size, width in zip(tables, request.bag_sizes, widths, strict=True):
            at = {
                n: self.address(a[first_column if n == "vectors" else first_key :])
                for n, a in flat.items()
            }
            features.append(Feature(table, bags * size, bags, size, combiner, pitch=pitch, **at))
            first_key += bags * size
            first_column += width
        return features

    def result(self, dtype: DTypeLike, *shape: int) -> Tensor:
        """Returns an array in the core's memory, for a call to write."""
        return self.xp.full(shape, _UNWRITTEN, dtype)

    def to_host(self, array: Tensor) -> Array:
        self.synchronize()
        return np.array(array if self.xp is np else array.get())

    def synchronize(self) -> None:
        if hasattr(self.library, "dd_synchronize"):
            self._call("synchronize")
        self._queued.clear()

    def activity(self) -> Activity:
        """Returns what a CUDA core has asked of the driver since it was loaded."""
        totals = array_of(c_int64, [0, 0, 0])
        self.library.dd_activity(totals)
        return Activity(*totals)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"dd_{name}")(ctypes.byref(self.call), *arguments):
            raise CoreError(Status(status), self.library.dd_last_error().decode())

    def _argument(self, value: object) -> object:
        if isinstance(value, int):
            return c_int64(value)
        if isinstance(value, Structure):
            return ctypes.byref(value)
        return c_void_p(self.address(value)) if isinstance(value, self.xp.ndarray) else value
