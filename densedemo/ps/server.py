"""A parameter server: it holds shards of the tables and a slice of the dense weights, and knows no model."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, cast

import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.table import Table, spec_of
from densedemo.errors import DenseDemoError, UnreachableError
from densedemo.kernels.core_shard import CoreShard, Purpose
from densedemo.kernels.interface import Kernels, ReceivedKeys
from densedemo.kernels.shard import Refusal, ShardSpec
from densedemo.ps import messages
from densedemo.ps.applying import Applier
from densedemo.ps.cluster.membership import Follower, threads_for
from densedemo.ps.cluster.rpc import Service
from densedemo.ps.messages import Asked, Dense, Gradients, Receipt, Round
from densedemo.runtime import watchdog
from densedemo.runtime.host import machine

_SHARD_METHODS = (
    "reset_state",
    "clear",
    "row_count",
    "erase",
    "clock",
    "set_clock",
    "track_access",
    "counters",
    "histogram",
    "evict",
    "read_matrix",
    "find_in_matrix",
    "keep_rows",
    "read_snapshot",
)

_NEED_TABLES = ("reseed", "write", "shard", "look_up")
_METHODS = (*_NEED_TABLES, "create", "begin", "push", "commit", "roll_back", "pull")


def serve(follower: Follower, kernels: Kernels, memory_limit_gb: float | None) -> NoReturn:
    """Until the follower ends the process."""
    server = Server(kernels, memory_limit_gb)

    def in_session(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(session: str, *arguments: Any) -> Any:
            is_empty = not server.tables and method.__name__ in _NEED_TABLES
            if session != follower.session or is_empty:
                raise UnreachableError(f"{follower.pod} was started again, and has lost its rows.")
            with checks.memory_for(
                f"its rows, on {follower.pod}", "Use more servers, or smaller tables"
            ):
                return method(*arguments)

        return call

    methods = {name: in_session(getattr(server, name)) for name in _METHODS}
    _service = Service(
        follower.pod.address, methods, follower.credentials, threads_for(follower.pod)
    )
    follower.hold_on_at_sigterm()
    follower.join()
    while True:
        watchdog.progressed()
        time.sleep(1)


class Server:
    """Lookups run side by side, and batches are applied one at a time."""

    def __init__(self, kernels: Kernels, memory_limit_gb: float | None) -> None:
        self._memory_limit_gb = memory_limit_gb
        self._kernels, self._lock = kernels, threading.Lock()
        self.tables: dict[int, Table] = {}
        self._shards: dict[int, CoreShard] = {}
        self._applier: Applier | None = None

    def create(
        self, number: int, table: dict[str, Any], placement: Any, owner: int, seed: int
    ) -> None:
        self.tables[number] = own = Table(**table)
        spec = ShardSpec(
            spec_of(own, seed), messages.placement_from(*placement), owner, "/device:CPU:0"
        )
        self._check_room(own, len(spec.fixed_rows) * own.value_bytes)
        self._shards[number] = cast(CoreShard, self._kernels.new_shard(spec))

    def reseed(self, number: int, seed: int, scale: float) -> None:
        spec = self._shards[number].spec
        table = replace(spec.table, seed=seed, init_scale=scale)
        self._shards[number].reseed(replace(spec, table=table))

    def write(self, number: int, keys: Any, matrices: Any, purpose: int) -> Refusal | None:
        return self._shards[number].write_matrices(keys, matrices, Purpose(purpose))

    def shard(self, number: int, method: str, *arguments: Any) -> Any:
        """The chief calls those that change a shard only while no batch is in flight."""
        assert method in _SHARD_METHODS
        shard = self._shards[number]
        if method == "reset_state":
            self._check_room(
                self.tables[number], 4 * len(shard.spec.fixed_rows) * sum(arguments[0])
            )
        return getattr(shard, method)(*arguments)

    def look_up(self, fields: Any, training: bool) -> tf.Tensor:
        asked = messages.read(Asked, fields)
        shards = [self._shards[number] for number in asked.tables]
        return self._kernels.lookup(
            ReceivedKeys(shards, asked.keys, asked.counts, training=training)
        )[0]

    def begin(self, fields: Any) -> None:
        with self._lock:
            given = messages.read(Round, fields)
            if self._applier and self._applier.suits(given):
                self._applier.begin(given)
            else:
                self._applier = Applier(given, self._kernels, self._shards, self.tables)

    def push(self, fields: Any) -> Receipt:
        with self._lock:
            return self._begun().take(messages.read(Gradients, fields))

    def commit(self) -> None:
        with self._lock:
            self._begun().commit()

    def roll_back(self) -> None:
        with self._lock:
            self._begun().roll_back()

    def pull(self, with_state: bool) -> Dense:
        with self._lock:
            return self._begun().dense(with_state)

    def _begun(self) -> Applier:
        if not self._applier:
            raise UnreachableError("a server was started again, and has lost its weights.")
        return self._applier

    def _check_room(self, table: Table, more_bytes: int) -> None:
        needed = machine.rss_mb() * 2**20 + more_bytes
        limit = machine.memory_limit_bytes(self._memory_limit_gb)
        if needed > limit:
            raise DenseDemoError(
                f"table {table.name!r} does not fit: with it a server needs {needed / 2**30:,.1f} GB, and "
                f"has {limit / 2**30:,.1f} GB. Use more servers, or smaller tables or optimizer state."
            )
