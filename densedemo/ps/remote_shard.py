"""The chief's handle on a shard that a server holds."""

from collections.abc import Callable, Mapping
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.kernels.caches import CacheTraffic
from densedemo.kernels.core_shard import CoreShard, Purpose
from densedemo.kernels.shard import Refusal, ShardRows, ShardSpec
from densedemo.ps.cluster.rpc import Peer, read_result
from densedemo.ps.server.service import Server

P = ParamSpec("P")
R = TypeVar("R")


class RemoteShard(CoreShard):
    """A shard whose every method is a call to the server, where it has the table's `number`."""

    def __init__(self, server: Peer, number: int, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._server = server
        self._number = number

    def _call(
        self, method: Callable[Concatenate[CoreShard, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Runs a method on the server's own shard."""
        assert not kwargs, "arguments travel by position"
        result = self._server.call(Server.call_shard, self._number, method.__name__, list(args))
        return read_result(method, result)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._server.call(Server.reset_state, self._number, widths, fill)
        self.widths = [self.spec.width, *widths]

    def reseed(self, spec: ShardSpec) -> None:
        self._server.call(Server.reseed, self._number, spec.table)
        self.spec = spec

    def clear(self) -> None:
        self._call(CoreShard.clear)

    def row_count(self) -> int:
        return self._call(CoreShard.row_count)

    def erase(self, keys: Array) -> None:
        self._call(CoreShard.erase, keys)

    def clock(self) -> Tensor:
        return tf.constant(self._call(CoreShard.clock))

    def set_clock(self, clock: int) -> None:
        self._call(CoreShard.set_clock, int(clock))

    def track_access(self) -> None:
        self._call(CoreShard.track_access)

    def counters(self) -> Array:
        return self._call(CoreShard.counters)

    def check_cache(self) -> None:
        self._call(CoreShard.check_cache)

    def take_traffic(self) -> CacheTraffic:
        return self._call(CoreShard.take_traffic)

    def histogram(self, place: Tensor, rank: Tensor, waiting: bool = False) -> Tensor:
        return tf.constant(self._call(CoreShard.histogram, int(place), np.asarray(rank), waiting))

    def evict(self, threshold: Tensor, waiting: bool = False) -> None:
        self._call(CoreShard.evict, np.asarray(threshold), waiting)

    def keep_rows(self, wanted: Array, piece_rows: int, budget: int) -> None:
        self._call(CoreShard.keep_rows, wanted, piece_rows, budget)

    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[Array, ShardRows]:
        return self._call(CoreShard.read_snapshot, only_copies, piece_rows)

    def find_in_matrix(self, matrix: int, width: int, keys: Array) -> tuple[Array, Array]:
        return self._call(CoreShard.find_in_matrix, matrix, width, keys)

    def write_matrices(
        self, keys: Array, matrices: Mapping[int, Array], purpose: Purpose
    ) -> Refusal | None:
        return self._call(CoreShard.write_matrices, keys, matrices, purpose)

    def read_matrix(self, matrix: int, width: int, start: int, count: int) -> tuple[Array, Array]:
        keys, values = self._call(CoreShard.read_matrix, matrix, width, start, count)
        return keys, values.copy()  # The reply is read-only, and the caller may change this.
