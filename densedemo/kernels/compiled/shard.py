"""A core's shard behind a TensorFlow resource."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.errors import DenseDemoError
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.compiled.ops import Ops, on_host
from densedemo.kernels.core_shard import CoreShard, Purpose
from densedemo.kernels.interface import all_of
from densedemo.kernels.shard import Refusal, Shard, ShardRows, ShardSpec


class ShardGroups:
    """Gives an op any number of shards in one handle, which is kept until one of them is freed."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._groups: dict[tuple[int, ...], Tensor] = {}  # by the shards' ids
        # All of a worker's ops also take one empty group, so that TensorFlow keeps them in program order.
        self._orders: dict[tuple[int, str], Tensor] = {}

    def arguments(self, shards: Sequence[Shard]) -> dict[str, Nest]:
        """Returns the arguments that give an op these shards, which must be one worker's."""
        key, spec = tuple(map(id, shards)), shards[0].spec
        worker = spec.owner, spec.device
        if key not in self._groups:
            handles = [shard.handle for shard in all_of(CompiledShard, shards)]
            with tf.init_scope(), tf.device(spec.device):
                self._groups[key] = self._ops.group(handles)
                self._orders.setdefault(worker, self._ops.group([]))
            for shard in shards:
                weakref.finalize(shard, self._groups.pop, key, None).atexit = False
        return {
            "shard_group": self._groups[key],
            "shard_order": self._orders[worker],
            "widths": [shard.spec.width for shard in shards],
        }


class CompiledShard(CoreShard):
    def __init__(self, ops: Ops, groups: ShardGroups, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._ops, self._groups = ops, groups
        fields, cache = np.array(spec.core_fields(), np.int64), spec.cache
        sizes = np.array([cache.number, cache.size, cache.host_size] if cache else [], np.int64)
        folder = np.frombuffer(_made(cache.folder) if cache and cache.folder else b"", np.uint8)
        with tf.device(spec.device):
            self.handle = ops.create(fields, spec.table.unit, sizes, folder)

    def erase(self, keys: Array) -> None:
        self._ops.erase(self.handle, keys)

    def row_count(self) -> int:
        return int(self._ops.row_count(self.handle))

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._ops.reset_state(self.handle, np.array(widths, np.int64), fill)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._ops.clear(self.handle)

    def reseed(self, spec: ShardSpec) -> None:
        self._ops.reseed(self.handle, np.int64(spec.table.signed_seed), spec.table.unit)
        self.spec = spec

    def clock(self) -> Tensor:
        return self._on_device(self._ops.clock)

    def set_clock(self, clock: int) -> None:
        self._on_device(self._ops.set_clock, host_clock=on_host(clock, tf.int64))

    def track_access(self) -> None:
        self._on_device(self._ops.track_access)

    def counters(self) -> Array:
        return self._on_device(self._ops.counters).numpy()

    def check_cache(self) -> None:
        self._ops.check_cache(self.handle)

    def take_traffic(self) -> CacheTraffic:
        return CacheTraffic(*self._on_device(self._ops.take_cache_counts).numpy()[0].tolist())

    def histogram(self, place: Tensor, rank: Tensor, waiting: bool = False) -> Tensor:
        place, rank = on_host(place, tf.int64), on_host(rank, tf.int64)
        return self._on_device(
            self._ops.histogram, host_place=place, host_rank=rank, waiting=waiting
        )

    def evict(self, threshold: Tensor, waiting: bool = False) -> None:
        self._on_device(self._ops.evict, host_rank=on_host(threshold, tf.int64), waiting=waiting)

    def read_matrix(self, matrix: int, width: int, start: int, count: int) -> tuple[Array, Array]:
        part = np.array([matrix, width, start, count], np.int64)
        keys, values = self._ops.read(self.handle, part)
        return keys.numpy(), values.numpy()

    def find_in_matrix(self, matrix: int, width: int, keys: Array) -> tuple[Array, Array]:
        found, values = self._ops.find(self.handle, np.array([matrix, width], np.int64), keys)
        return found.numpy(), values.numpy()

    def write_matrices(
        self, keys: Array, matrices: Mapping[int, Array], purpose: Purpose
    ) -> Refusal | None:
        one_feature = {
            "parts": [1],
            "table_of": [0],
            "bag_sizes": [1],
            **self._groups.arguments([self]),
        }
        asked = {"keys": [keys], "found": [np.full(len(keys), -1, np.int64)], **one_feature}
        (rows,), refusals = self._ops.local_insert_missing(purpose=purpose.value, **asked)
        if reasons := np.flatnonzero(refusals).tolist():
            if self.spec.table.has_lifetimes:  # whose cap is checked after the insertion
                self._ops.local_undo_insert(host_when=True, **asked)
            return Refusal(reasons[0])
        for number, values in matrices.items():
            self._ops.write(self.handle, number, rows, values)
        return None

    def keep_rows(self, wanted: Array, piece_rows: int, budget: int) -> None:
        self._ops.snapshot(self.handle, wanted, np.array([piece_rows, budget], np.int64))

    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[Array, ShardRows]:
        sizes = np.array([only_copies, piece_rows, sum(self.widths)], np.int64)
        count, *buffers = self._ops.read_snapshot(self.handle, sizes)
        # Unlike `numpy()`, a memoryview does not copy.
        return self._unpack_piece(int(count), *(np.asarray(memoryview(b)) for b in buffers))

    def _on_device(self, op: Callable[..., Nest], **arguments: Nest) -> Nest:
        """Runs an op that takes a group of shards, on this shard alone."""
        with tf.device(self.spec.device):
            return op(**arguments, **self._groups.arguments([self]))


def _made(folder: str) -> bytes:
    """Creates the folder of a cache's files, and returns its whole path."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise DenseDemoError(
            f"cannot keep rows in {folder}: {error.strerror}. Give --table_dir a folder on a local disk."
        ) from error
    return os.fsencode(os.path.abspath(folder))
