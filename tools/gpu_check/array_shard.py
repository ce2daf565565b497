"""A bare core's shard, for arrays."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from densedemo.embedding.request import Refusal, Rows, Tensor
from densedemo.kernels.interface import CoreShard, Purpose, ShardSpec
from tools.gpu_check import ctypes_core as c
from tools.gpu_check.ctypes_core import Core, array_of

_UNWRITTEN = 77  # what results hold beforehand, so that a gap in them shows


def result(core: Core, dtype: Any, *shape: int) -> Tensor:
    return core.xp.full(shape, _UNWRITTEN, dtype)


def handles(shards: Sequence["ArrayShard"]) -> Any:
    return array_of(c_void_p, [shard.handle for shard in shards])


def _on_host(array: np.ndarray) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


class ArrayShard(CoreShard):
    def __init__(self, core: Core, spec: ShardSpec) -> None:
        self._core, self.spec, self.handle, self.widths = core, spec, c_void_p(), [spec.width]
        core.run("create", c.TableSpec(*spec.integers(), spec.unit), ctypes.byref(self.handle))
        weakref.finalize(self, core.library.dd_destroy, self.handle).atexit = False

    def reset_state(self, widths: list[int], fill: float) -> None:
        state = array_of(c_int64, widths), len(widths), c_float(fill)
        self._core.run("reset_state", self.handle, *state)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._core.run("clear", self.handle)

    def reseed(self, spec: ShardSpec) -> None:
        self._core.run("reseed", self.handle, spec.seed, c_float(spec.unit))
        self.spec = spec

    def row_count(self) -> int:
        count = c_int64()
        self._core.run("row_count", self.handle, ctypes.byref(count))
        return count.value

    def erase(self, keys: np.ndarray) -> None:
        self._core.run("erase", self.handle, self._core.xp.array(keys), None, len(keys))

    def call(self, function: str, words: Any) -> np.ndarray:
        found = np.zeros(self.RESULTS[function], np.int64)
        self._core.run(function, self.handle, _on_host(np.array(words, np.int64)), _on_host(found))
        return found

    def read_matrix(
        self, matrix: int, width: int, start: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        core = self._core
        keys, values = result(core, np.int64, count), result(core, np.float32, count, width)
        core.run("read", self.handle, matrix, width, start, count, keys, values)
        return core.to_host(keys), core.to_host(values)

    def write_matrices(
        self, keys: np.ndarray, matrices: Mapping[int, np.ndarray], purpose: Purpose
    ) -> Refusal | None:
        core, count = self._core, len(keys)
        rows, refusals = result(core, np.int64, count), result(core, np.float32, len(Refusal))
        arrays = {"keys": core.xp.array(keys), "found": core.xp.full(count, -1, np.int64)}
        addresses = {name: core.address(a) for name, a in (arrays | {"rows": rows}).items()}
        batch = core.batch([c.Feature(0, count, count, 1, **addresses)], 1, purpose)
        core.run("claim", handles([self]), batch, refusals)
        for reason in np.flatnonzero(core.to_host(refusals)):
            return Refusal(int(reason))
        for number, values in matrices.items():
            core.run(
                "write", self.handle, number, values.shape[1], rows, count, core.xp.array(values)
            )
        return None

    def freeze(self, wanted: np.ndarray, piece_rows: int = 0, budget: int = 0) -> None:
        self._core.run("snapshot", self.handle, _on_host(wanted), len(wanted), piece_rows, budget)

    def take(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, Rows]:
        count, rows, keys = (
            c_int64(),
            np.zeros(piece_rows, np.int64),
            np.zeros(piece_rows, np.int64),
        )
        values = np.zeros(piece_rows * sum(self.widths), np.float32)
        sizes = c_bool(only_copies), piece_rows, sum(self.widths)
        self._core.run(
            "take",
            self.handle,
            *sizes,
            ctypes.byref(count),
            _on_host(rows),
            _on_host(keys),
            _on_host(values),
        )
        return self._taken(count.value, rows, keys, values)
