"""Calls a core with no TensorFlow, on NumPy's arrays or CuPy's. It mirrors `csrc/common/core.h`."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char_p, c_float, c_int64, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densedemo.embedding.request import COMBINERS, PackedRequest, Request, Tensor
from densedemo.kernels.rules import RowStep

Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_bool)
Release = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
WIRE_TYPES = ("float16", "bfloat16")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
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
        *_fields(c_int64, "storage admit_after expire_after by_count most_alive clock normal"),
        ("unit", c_float),
    )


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


class Optimizer(Structure):
    _fields_ = (("rule", c_char_p), ("settings", ctypes.POINTER(c_float)))

    @classmethod
    def of(cls, step: RowStep) -> "Optimizer":
        return cls(step.rule.name.encode(), array_of(c_float, list(map(float, step.settings()))))


class Floats(Structure):
    _fields_ = (("values", c_void_p), ("count", c_int64))


class Piece(Structure):
    _fields_ = (*_fields(c_void_p, "source target"), ("count", c_int64))


class Evidence(Structure):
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


class CoreError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Activity(NamedTuple):
    launches: int
    copies: int
    waits: int


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


class Core:
    """`xp` is NumPy, or CuPy for a GPU's core. `call` is what every call is lent."""

    def __init__(self, path: Path, xp: Any = np, call: Call | None = None) -> None:
        self.library, self.xp, self.call = ctypes.CDLL(str(path)), xp, call or Call()
        self.library.dd_last_error.restype, self.library.dd_on_gpu.restype = c_char_p, c_bool
        if self.library.dd_on_gpu() == (xp is np):
            raise ValueError(f"{path} cannot use the memory of {xp.__name__}'s arrays")
        # Arrays are kept alive from when their address is taken until the call on them is done.
        self._addressed: list[Tensor] = []
        self._queued: list[Tensor] = []

    def run(self, name: str, *arguments: Any) -> None:
        """Calls dd_<name>. An int stands for an int64, and an array for its address."""
        self._call(name, *map(self._argument, arguments))
        self._queued += self._addressed
        self._addressed.clear()

    def address(self, array: Tensor | None) -> int | None:
        if array is None:
            return None
        assert isinstance(array, self.xp.ndarray) and array.flags.c_contiguous
        self._addressed.append(array)
        return int(array.ctypes.data if self.xp is np else array.data.ptr)

    def feature(self, table: int, request: Request, **arrays: Tensor) -> Feature:
        count, splits = len(request.keys), request.splits
        bags, size = (count, 1) if splits is None else (len(splits) - 1, request.bag_size or 0)
        arrays |= {"keys": request.keys, "weights": request.weights}
        addresses = {name: self.address(array) for name, array in arrays.items()}
        addresses["splits"] = None if size else self.address(splits)
        return Feature(table, count, bags, size, COMBINERS.index(request.combiner), **addresses)

    def packed(
        self, tables: Sequence[int], request: PackedRequest, **arrays: Tensor
    ) -> list[Feature]:
        bags, widths = (
            request.keys.size // sum(request.bag_sizes),
            [t.width for t in request.tables],
        )
        features, first_key, first_column = [], 0, 0
        for table, size, width in zip(tables, request.bag_sizes, widths, strict=True):
            addresses = {
                name: self.address(
                    array.reshape(-1)[first_column if name == "vectors" else first_key :]
                )
                for name, array in (arrays | {"keys": request.keys}).items()
            }
            combiner = COMBINERS.index(request.combiner)
            features.append(
                Feature(table, bags * size, bags, size, combiner, pitch=sum(widths), **addresses)
            )
            first_key, first_column = first_key + bags * size, first_column + width
        return features

    def batch(self, features: Sequence[Feature], tables: int, purpose: int = 0) -> Batch:
        return Batch(array_of(Feature, features), len(features), tables, purpose)

    def to_host(self, array: Tensor) -> np.ndarray:
        self.synchronize()
        return np.array(array if self.xp is np else array.get())

    def synchronize(self) -> None:
        if hasattr(self.library, "dd_synchronize"):
            self._call("synchronize")
        self._queued.clear()

    def activity(self) -> Activity:
        """Of a CUDA core, since it was loaded."""
        totals = array_of(c_int64, [0, 0, 0])
        self.library.dd_activity(totals)
        return Activity(*totals)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, f"dd_{name}")(ctypes.byref(self.call), *arguments):
            raise CoreError(Status(status), self.library.dd_last_error().decode())

    def _argument(self, value: Any) -> Any:
        if isinstance(value, int):
            return c_int64(value)
        if isinstance(value, Structure):
            return ctypes.byref(value)
        return c_void_p(self.address(value)) if isinstance(value, self.xp.ndarray) else value
