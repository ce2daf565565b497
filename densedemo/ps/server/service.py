"""The methods that a server offers to the chief and the workers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding import checks
from densedemo.embedding.store.best_rows import Search, best_rows
from densedemo.embedding.store.key_ring import KeyRing
from densedemo.embedding.store.rows import rows_per_piece
from densedemo.errors import DenseDemoError
from densedemo.kernels.caches import ROW_BYTES_BESIDE_A_DISK, CacheSpec
from densedemo.kernels.core_shard import CoreShard
from densedemo.kernels.interface import CoreKernels, ReceivedKeys
from densedemo.kernels.shard import ShardSpec
from densedemo.kernels.tables import TableSpec
from densedemo.ps.cluster.encoding import as_array
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.cluster.membership import threads_for
from densedemo.ps.cluster.rpc import Method, Service, read_arguments
from densedemo.ps.communicator import FollowerCommunicator
from densedemo.ps.messages import (
    DenseSlice,
    Gradients,
    PlacementSpec,
    PushReply,
    RoundStart,
    ServerKeys,
    ServerSums,
)
from densedemo.ps.server.updater import BatchUpdater
from densedemo.runtime.host import machine

# The methods of `CoreShard` that `call_shard` runs.
_SHARD_METHODS = frozenset(
    {
        *("clear", "erase", "row_count", "read_matrix", "find_in_matrix", "write_matrices"),
        *("clock", "set_clock", "track_access", "counters", "histogram", "evict"),
        *("keep_rows", "read_snapshot", "check_cache", "take_traffic"),
    }
)


def serve(comm: FollowerCommunicator, kernels: CoreKernels) -> NoReturn:
    """Answers calls until the follower ends the process."""
    pod, follower = comm.pod, comm.follower
    server = Server(pod.name, kernels, comm.devices.memory_limit_gb)
    on_tables: list[Method] = [server.reseed, server.reset_state, server.call_shard, server.look_up]
    on_tables += [server.sample_keys, server.best_rows]
    others: list[Method] = [server.create_shard, server.begin_round, server.push, server.pull]
    others += [server.commit, server.roll_back, server.take_sums]
    needing_tables = {method.__name__ for method in on_tables}

    @contextmanager
    def guard(session: str, method: str) -> Iterator[None]:
        if session != follower.session or (method in needing_tables and not server.shards):
            raise UnreachableError(f"{pod.name} was started again, and has lost its rows.")
        with checks.memory_for(f"its rows, on {pod.name}", "Use more servers, or smaller tables"):
            yield

    _service = Service(pod.address, on_tables + others, comm.credentials, threads_for(pod), guard)
    follower.defer_sigterm()
    follower.join()
    follower.idle()


class Server:
    """A server's state. Lookups run side by side, and batches are applied one at a time.

    The chief calls the methods that change a shard only while no batch is in flight.
    """

    def __init__(self, name: str, kernels: CoreKernels, memory_limit_gb: float | None) -> None:
        self._name = name
        self.shards: dict[int, CoreShard] = {}  # By the numbers of their tables.
        self._kernels = kernels
        self._memory_limit_gb = memory_limit_gb
        self._lock = threading.Lock()
        self._updater: BatchUpdater | None = None
        # They hold for a round, in which shards only gain rows.
        self._rings: dict[int, KeyRing] = {}

    def create_shard(
        self,
        number: int,
        table: TableSpec,
        placement: PlacementSpec,
        owner: int,
        cache: CacheSpec | None,
    ) -> None:
        spec = ShardSpec(table, placement.build(), owner, "/device:CPU:0", cache)
        self._check_fits(spec, ROW_BYTES_BESIDE_A_DISK if cache else table.value_bytes)
        self.shards[number] = self._kernels.new_shard(spec)

    def reseed(self, number: int, table: TableSpec) -> None:
        shard = self.shards[number]
        shard.reseed(replace(shard.spec, table=table))

    def reset_state(self, number: int, widths: list[int], fill: float) -> None:
        spec = self.shards[number].spec
        self._check_fits(spec, 0 if spec.cache else 4 * sum(widths))
        self.shards[number].reset_state(widths, fill)

    def call_shard(self, number: int, method: str, arguments: list[object]) -> object:
        """Runs one of a shard's own methods, whose annotations give the types of its arguments."""
        if method not in _SHARD_METHODS:
            raise DenseDemoError(f"a shard has no method {method!r} for other pods.")
        typed = read_arguments(getattr(CoreShard, method), arguments)
        return getattr(self.shards[number], method)(*typed)

    def look_up(self, request: ServerKeys, training: bool) -> Array:
        """Returns the keys' vectors, end to end. It creates no row."""
        shards = [self.shards[number] for number in request.tables]
        keys = ReceivedKeys(shards, request.keys, request.counts, training=training)
        vectors, _ = self._kernels.lookup(keys)
        return as_array(vectors)

    def sample_keys(self, number: int, point: int) -> Array:
        with self._lock:
            return self._rings.setdefault(number, KeyRing(self.shards[number])).keys_after(point)

    def best_rows(self, number: int, search: Search) -> Array:
        """Returns the bytes of the best matches among this server's rows of a table."""
        shard = self.shards[number]
        pieces = shard.scan(rows_per_piece(shard.spec.table), state=False)
        return best_rows(pieces, search).view(np.uint8)

    def begin_round(self, start: RoundStart) -> None:
        with self._lock:
            self._rings.clear()
            if self._updater and self._updater.can_continue_with(start):
                self._updater.begin_round(start)
            else:
                self._updater = BatchUpdater(start, self._kernels, self.shards)

    def push(self, gradients: Gradients) -> PushReply:
        with self._locked_updater() as updater:
            return updater.push(gradients)

    def pull(self, with_state: bool) -> DenseSlice:
        with self._locked_updater() as updater:
            return updater.dense_slice(with_state)

    def commit(self) -> None:
        with self._locked_updater() as updater:
            updater.commit()

    def roll_back(self) -> None:
        with self._locked_updater() as updater:
            updater.roll_back()

    def take_sums(self) -> ServerSums:
        with self._locked_updater() as updater:
            return updater.take_sums()

    @contextmanager
    def _locked_updater(self) -> Iterator[BatchUpdater]:
        with self._lock:
            if not self._updater:
                raise UnreachableError(f"{self._name} was started again, and has lost its weights.")
            yield self._updater

    def _check_fits(self, spec: ShardSpec, row_bytes: int) -> None:
        """Refuses to add so many bytes to each row of a fixed table, if memory would not hold them."""
        needed = machine.rss_mb() * 2**20 + len(spec.fixed_rows) * row_bytes
        limit = machine.memory_limit_bytes(self._memory_limit_gb)
        if needed > limit:
            raise DenseDemoError(
                f"table {spec.table.name!r} does not fit: with it a server needs {needed / 2**30:,.1f} GB, "
                f"and has {limit / 2**30:,.1f} GB. Use more servers, or smaller tables or optimizer state."
            )
