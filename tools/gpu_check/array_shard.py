"""A core's shard on NumPy's or CuPy's arrays."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_float, c_int64, c_void_p
from dataclasses import astuple

import numpy as np

from densedemo.arrays import Array, Tensor
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.core_shard import COUNTERS, DIGITS, CoreShard, Purpose
from densedemo.kernels.interface import all_of
from densedemo.kernels.shard import Refusal, Shard, ShardRows, ShardSpec
from tools.gpu_check import ctypes_core as c
from tools.gpu_check.ctypes_core import Core, array_of, on_host


def handles(shards: Sequence[Shard]) -> "ctypes.Array[c_void_p]":
    return array_of(c_void_p, [shard.handle for shard in all_of(ArrayShard, shards)])


class ArrayShard(CoreShard):
    def __init__(self, core: Core, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._core, self.handle = core, c_void_p()
        table, cache = c.TableSpec(*spec.core_fields(), spec.table.unit), None
        if spec.cache:
            cache = c.CacheSpec(*astuple(spec.cache)[:3], os.fsencode(spec.cache.folder))
        core.run("create", table, cache, ctypes.byref(self.handle))
        weakref.finalize(self, core.library.dd_destroy, self.handle).atexit = False

    def erase(self, keys: Array) -> None:
        self._run("erase", self._core.xp.array(keys), None, len(keys))

    def undo_insert(self, feature: c.Feature) -> None:
        """Removes the rows that were inserted for the feature's keys that were not `found`."""
        self._run("erase", c_void_p(feature.keys), c_void_p(feature.found), feature.count)

    def check_cache(self) -> None:
        self._run("check_cache")

    def take_traffic(self) -> CacheTraffic:
        counts = np.zeros(len(CacheTraffic._fields), np.int64)
        self._core.run("take_cache_counts", handles([self]), 1, on_host(counts))
        return CacheTraffic(*counts.tolist())

    def row_count(self) -> int:
        return int(self._fetch("row_count", 1)[0])

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._run("reset_state", array_of(c_int64, widths), len(widths), c_float(fill))
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._run("clear")

    def reseed(self, spec: ShardSpec) -> None:
        self._run("reseed", spec.table.signed_seed, c_float(spec.table.unit))
        self.spec = spec

    def clock(self) -> int:
        return int(self._fetch("clock", 1)[0])

    def set_clock(self, clock: int) -> None:
        self._run("set_clock", clock)

    def track_access(self) -> None:
        self._run("track_access")

    def counters(self) -> Array:
        return self._fetch("counters", len(COUNTERS) + 1)

    def histogram(self, place: Tensor, rank: Tensor, waiting: bool = False) -> Array:
        return self._fetch("histogram", DIGITS + 2, c_bool(waiting), place, array_of(c_int64, rank))

    def evict(self, threshold: Tensor, waiting: bool = False) -> None:
        self._run("evict", c_bool(waiting), array_of(c_int64, threshold))

    def read_matrix(self, matrix: int, width: int, start: int, count: int) -> tuple[Array, Array]:
        core = self._core
        keys, values = core.result(np.int64, count), core.result(np.float32, count, width)
        self._run("read", matrix, width, start, count, keys, values)
        return core.to_host(keys), core.to_host(values)

    def find_in_matrix(self, matrix: int, width: int, keys: Array) -> tuple[Array, Array]:
        core, count = self._core, len(keys)
        found, values = core.result(bool, count), core.result(np.float32, count, width)
        self._run("find", matrix, width, core.xp.array(keys), count, found, values)
        return core.to_host(found), core.to_host(values)

    def write_matrices(
        self, keys: Array, matrices: Mapping[int, Array], purpose: Purpose
    ) -> Refusal | None:
        core, count = self._core, len(keys)
        rows, refusals = core.result(np.int64, count), core.result(np.float32, len(Refusal))
        arrays = {
            "keys": core.xp.array(keys),
            "found": core.xp.full(count, -1, np.int64),
            "rows": rows,
        }
        feature = c.Feature(0, count, count, 1, **{n: core.address(a) for n, a in arrays.items()})
        core.insert_missing(handles([self]), c.Batch.of([feature], 1, purpose), refusals)
        if reasons := np.flatnonzero(core.to_host(refusals)).tolist():
            if self.spec.table.has_lifetimes:  # whose cap is checked after the insertion
                self.undo_insert(feature)
                core.synchronize()  # while the arrays still live
            return Refusal(reasons[0])
        for number, values in matrices.items():
            self._run("write", number, values.shape[1], rows, count, core.xp.array(values))
        return None

    def keep_rows(self, wanted: Array, piece_rows: int, budget: int) -> None:
        self._run("snapshot", on_host(wanted), len(wanted), piece_rows, budget)

    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[Array, ShardRows]:
        floats, count = sum(self.widths), c_int64()
        numbers, keys = np.zeros((2, piece_rows), np.int64)
        values = np.zeros(piece_rows * floats, np.float32)
        outputs = ctypes.byref(count), on_host(numbers), on_host(keys), on_host(values)
        self._run("read_snapshot", c_bool(only_copies), piece_rows, floats, *outputs)
        return self._unpack_piece(count.value, numbers, keys, values)

    def _run(self, name: str, *arguments: object) -> None:
        self._core.run(name, self.handle, *arguments)

    def _fetch(self, name: str, count: int, *arguments: object) -> Array:
        """Calls a function whose last argument receives so many integers on the host."""
        numbers = np.zeros(count, np.int64)
        self._run(name, *arguments, on_host(numbers))
        return numbers
