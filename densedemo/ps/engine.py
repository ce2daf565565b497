"""The engine of the chief and of the workers, whose rows are all on the servers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.request import Lookup, RowGradients, Rows
from densedemo.embedding.sharded import Past, ShardedEngine
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.placement import Placement
from densedemo.kernels.requests import AnyRequest, tables_in
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import Rule
from densedemo.kernels.shard import Shard
from densedemo.ps import messages
from densedemo.ps.cluster.communicator import PodCommunicator
from densedemo.ps.cluster.rpc import Peer
from densedemo.ps.messages import Asked
from densedemo.ps.remote_shard import RemoteShard
from densedemo.runtime import watchdog


@dataclass(frozen=True)
class ServedLookup(Lookup):
    route: Route
    keys: tf.Tensor  # the distinct ones, by server and table
    vectors: tf.Tensor  # the servers' replies


@dataclass(frozen=True)
class OutgoingGradients(RowGradients):
    """Those of a lookup's distinct keys. They leave once the whole step is known to be sound."""

    counts: tf.Tensor
    keys: tf.Tensor
    sums: tf.Tensor


class ServedEngine(ShardedEngine):
    """The chief stands for all owners, and so saves and restores as one process with several devices does.

    A worker stands for none, and learns from the chief where the tables are.
    """

    name, is_remote = "servers", True

    def __init__(self, comm: PodCommunicator, seed: int, announce: Callable[[str], None]) -> None:
        super().__init__(comm, seed, "native", announce)
        assert comm.pod
        addresses, self.is_chief = comm.pod.addresses["ps"], comm.pod.role == "chief"
        self.description = (
            f"densedemo's native kernels, with {len(addresses)} server{'s' * (len(addresses) > 1)},"
        )
        self.placements, self.pools = Placements(len(addresses), warn=announce), False
        self.local_owners = range(len(addresses) * self.is_chief)
        self.directory: WeakKeyDictionary[Table, tuple[int, Placement]] = WeakKeyDictionary()
        self.flags: dict[str, str] = {}  # a runner's, on which the chief and the workers must agree
        self.failure: Exception | None = None  # that a lookup has met inside a graph
        self._servers = [
            Peer(a, f"server {i}", watchdog.timeout(), comm.credentials)
            for i, a in enumerate(addresses)
        ]
        self._side, self._created = comm.chief if self.is_chief else comm.follower, 0

    def on_servers(self, method: str, arguments: Callable[[int], Sequence[Any]]) -> list[Any]:
        """One request to each, side by side. `arguments` takes a server's number.

        If a server fails, this still waits for the others, so that no request is left under way.
        """
        calls = [
            peer.start(method, self._side.session, *arguments(i))
            for i, peer in enumerate(self._servers)
        ]
        results, errors = [], []
        for result in calls:
            try:
                results.append(result())
            except DenseDemoError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    def lookup(self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType) -> Any:
        tables = tables_in(requests)
        for table in tables if self.is_chief else ():
            self._shards_of(table)
        is_known = all(
            table in self.directory for table in tables
        )  # not while a worker builds its model
        placements = {
            t: self.directory[t][1] if is_known else Placements(len(self._servers))[t]
            for t in tables
        }
        routing = Routing(placements)
        route = self._kernels.route(requests, routing)
        guards = checks.report_keys_outside(tables, route.bounds[tf.newaxis])
        if flags := checks.misfit_flags(requests):
            guards += checks.report_misfits(requests, tf.stack([flags]))
        with tf.control_dependencies(guards):
            keys = route.keys(route.counts)
        if is_known:
            vectors = tf.numpy_function(
                partial(self._fetch, tables, training), [route.counts, keys], tf.float32
            )
        else:
            vectors = tf.zeros(
                [tf.reduce_sum(route.counts[:, 1] * [table.width for table in tables])]
            )
        return ServedLookup(requests, route.expand(vectors), route, keys, vectors)

    def unpooled(self, lookup: Any, i: int) -> tf.Tensor:
        return lookup.route.unpooled(lookup.vectors, i)

    def return_gradients(self, lookup: Any, gradients: list[tf.Tensor]) -> Any:
        tables, counts = tables_in(lookup.requests), lookup.route.counts
        sums = lookup.route.reduce_gradients(gradients, counts)
        refusals, probe = checks.no_refusals(len(tables)), self._kernels.all_finite([sums])
        return OutgoingGradients(tables, refusals, probe, counts, lookup.keys, sums)

    def divide(
        self, tables: Sequence[Table], counts: np.ndarray, keys: np.ndarray, sums: Any = None
    ) -> list[Asked]:
        """A lookup's arrays, by server."""
        numbers = [self.directory[table][0] for table in tables]
        own_keys = np.split(keys, np.cumsum(counts[:-1, 0].sum(axis=1)))
        ends = np.cumsum(counts[:-1, 1] @ [table.width for table in tables])
        own_sums = [None] * len(counts) if sums is None else np.split(sums, ends)
        return [
            Asked(numbers, counts[i : i + 1], own_keys[i], own_sums[i]) for i in range(len(counts))
        ]

    def check_fits(self, tables: Sequence[Table], rule: Rule | None = None) -> None:
        """Each server does."""

    def read_own(self, table: Table, state: bool = False) -> Rows:
        self.settle()
        return super().read_own(table, state)

    def _fetch(
        self, tables: Sequence[Table], training: bool, counts: np.ndarray, keys: np.ndarray
    ) -> np.ndarray:
        asked = self.divide(tables, counts, keys)
        try:
            return np.concatenate(self.on_servers("look_up", lambda i: (asked[i], training)))
        except DenseDemoError as error:
            self.failure = error
            raise

    def _edit(self, table: Table) -> Past:
        self.settle()
        return super()._edit(table)

    def _device_of(self, local_index: int) -> str:
        return "/device:CPU:0"

    def _new_shard(self, table: Table, local_index: int) -> Shard:
        if self.placements.asked_for(table) in ("replicated", "auto"):
            raise DenseDemoError(
                f"parameter servers place tables by rows, hashed or whole, and {table.name!r} asks for "
                f"{self.placements.asked_for(table)}. Use hashed."
            )
        self._created += local_index == 0
        number, placement = self.directory[table] = self._created, self.placements[table]
        initializer, peer = self.initializer_of(table), self._servers[local_index]

        def call(method: str, *arguments: Any) -> Any:
            return peer.call(method, self._side.session, *arguments)

        fields = asdict(initializer.given_to(table))
        call(
            "create", number, fields, messages.describe(placement), local_index, initializer.stream
        )
        return RemoteShard(call, number, self._spec(table, local_index))
