"""The engine of the chief and of the workers, whose rows are all on the servers.

The chief stands for all owners. Its sharded store holds a `RemoteShard` for each server, so it saves and
restores as one process with several devices does. A worker stands for no owner, and learns from the
chief where the tables are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import LookupResult, RowGradients
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.store import key_ring
from densedemo.embedding.store.best_rows import MATCH, Search, best_matches
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.lifetimes import ShardedLifetimes
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.store.snapshots import ShardedSnapshots
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.choice import choose_kernels
from densedemo.kernels.interface import Kernels
from densedemo.kernels.placement import Placement, RowWise
from densedemo.kernels.requests import AnyRequest, tables_in
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.shard import ShardSpec
from densedemo.ps.cluster.rpc import Peer
from densedemo.ps.communicator import PodCommunicator
from densedemo.ps.messages import PlacementSpec, ServerKeys
from densedemo.ps.remote_shard import RemoteShard
from densedemo.ps.server.service import Server
from densedemo.runtime import watchdog
from densedemo.runtime.devices import HOST
from densedemo.runtime.settings import Settings

R = TypeVar("R")


class Servers:
    """This pod's connections to the job's servers.

    Attributes:
        directory: each table's number on the servers, and its placement.
    """

    def __init__(self, comm: PodCommunicator, session: str) -> None:
        self.directory: WeakKeyDictionary[Table, tuple[int, Placement]] = WeakKeyDictionary()
        self.peers = [
            Peer(address, f"server {i}", watchdog.timeout(), comm.credentials, session)
            for i, address in enumerate(comm.pod.cluster["ps"])
        ]

    def __len__(self) -> int:
        return len(self.peers)

    def number_of(self, table: Table) -> int:
        return self.directory[table][0]

    def call_all(self, start: Callable[[int, Peer], Callable[[], R]]) -> list[R]:
        """Calls all servers side by side. `start` takes a server's number and peer, and starts its call.

        If a server fails, this still waits for the others, so that no request is left under way.
        """
        calls = [start(i, peer) for i, peer in enumerate(self.peers)]
        replies, errors = [], []
        for await_reply in calls:
            try:
                replies.append(await_reply())
            except DenseDemoError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies

    def divide(
        self, tables: Sequence[Table], counts: Array, keys: Array, sums: Array | None = None
    ) -> list[ServerKeys]:
        """Returns each server's part of a lookup's keys, and of their gradients if those are given."""
        numbers = [self.number_of(table) for table in tables]
        keys_by_server = np.split(keys, np.cumsum(counts[:-1, 0].sum(axis=1)))
        ends = np.cumsum(counts[:-1, 1] @ [table.width for table in tables])
        sums_by_server = [None] * len(self) if sums is None else np.split(sums, ends)
        return [
            ServerKeys(numbers, counts[i : i + 1], keys_by_server[i], sums_by_server[i])
            for i in range(len(self))
        ]


class ServerHost:
    """The `ShardHost` that keeps each of a table's shards on one server."""

    def __init__(self, servers: Servers, catalog: Catalog, drain: Callable[[], object]) -> None:
        self.devices = [HOST] * len(catalog.local_owners)
        self._servers = servers
        self._catalog = catalog
        self._drain = drain
        self._tables_created = 0

    def new_shards(self, table: Table, specs: Sequence[ShardSpec]) -> list[RemoteShard]:
        if not specs:  # Only the chief creates tables.
            return []
        if (requested := self._catalog.placements.requested(table)) in ("replicated", "auto"):
            raise DenseDemoError(
                f"parameter servers place tables by rows, hashed or whole, and {table.name!r} asks for "
                f"{requested}. Use hashed."
            )
        self._tables_created += 1
        number, placement = self._tables_created, specs[0].placement
        self._servers.directory[table] = number, placement
        where, shards = PlacementSpec.of(placement), []
        for spec in specs:
            peer = self._servers.peers[spec.owner]
            peer.call(Server.create_shard, number, spec.table, where, spec.owner, spec.cache)
            shards.append(RemoteShard(peer, number, spec))
        return shards

    def drain(self) -> None:
        self._drain()


@dataclass(frozen=True)
class ServedVectors(LookupResult):
    route: Route
    keys: Tensor  # These are the distinct keys, by server and table.
    vectors: Tensor  # These are the servers' replies.


@dataclass(frozen=True)
class OutgoingGradients(RowGradients):
    """The gradients of a lookup's distinct keys. They leave once the whole step is known to be sound."""

    counts: Tensor
    keys: Tensor
    sums: Tensor


class ServedLookup:
    """A `Lookup` that routes keys as any worker does, and calls the servers in place of an all-to-all."""

    pools_bags = False

    def __init__(self, servers: Servers, store: ShardedStore, kernels: Kernels) -> None:
        self._servers = servers
        self._store = store
        self._kernels = kernels
        self._failure: DenseDemoError | None = None

    def forward(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ServedVectors:
        """A worker that is still building its model knows no table yet, and reads zeros."""
        tables, directory = tables_in(requests), self._servers.directory
        if self._store.catalog.local_owners:
            self._store.allocate(tables)
        is_known = all(table in directory for table in tables)
        placements = {
            table: directory[table][1] if is_known else RowWise(len(self._servers))
            for table in tables
        }
        routing = Routing(placements)
        route = self._kernels.route(requests, routing)
        with tf.control_dependencies(checks.report_bad_keys(requests, route.bounds)):
            keys = route.keys(route.counts)
        if is_known:
            fetch = partial(self._fetch, tables, training)
            vectors = tf.numpy_function(fetch, [route.counts, keys], tf.float32)
        else:
            widths = [table.width for table in tables]
            vectors = tf.zeros([tf.reduce_sum(route.counts[:, 1] * widths)])
        return ServedVectors(requests, route.expand(vectors), route, keys, vectors)

    def unpooled(self, result: ServedVectors, i: int) -> Tensor:
        return result.route.unpooled(result.vectors, i)

    def return_gradients(self, result: ServedVectors, gradients: list[Tensor]) -> OutgoingGradients:
        tables, counts = tables_in(result.requests), result.route.counts
        sums = result.route.reduce_gradients(gradients, counts)
        finiteness = self._kernels.all_finite([sums])
        refusals = checks.no_refusals(len(tables))
        return OutgoingGradients(tables, refusals, finiteness, counts, result.keys, sums)

    def sample_keys(self, table: Table, point: Tensor) -> Tensor:
        """Implements `Engine.sample_keys`. A worker that knows no table yet gets no keys."""
        if table not in self._servers.directory:
            return tf.zeros([0], tf.int64)

        def sample(start: Array) -> Array:
            asked = self._servers.number_of(table), int(start)
            keys = self._call_all(lambda _, peer: peer.start(Server.sample_keys, *asked))
            return key_ring.nearest(keys, int(start))

        return tf.ensure_shape(tf.numpy_function(sample, [point], tf.int64), [None])

    def take_failure(self) -> DenseDemoError | None:
        """Returns and forgets the last error of a call inside a graph, whose type TensorFlow hides."""
        failure, self._failure = self._failure, None
        return failure

    def _fetch(self, tables: Sequence[Table], training: bool, counts: Array, keys: Array) -> Array:
        parts = self._servers.divide(tables, counts, keys)
        return self._call_all(lambda i, peer: peer.start(Server.look_up, parts[i], training))

    def _call_all(self, start: Callable[[int, Peer], Callable[[], Array]]) -> Array:
        """Returns the servers' replies end to end, for a call from inside a graph."""
        try:
            return np.concatenate(self._servers.call_all(start))
        except DenseDemoError as error:
            self._failure = error
            raise


class RefusingUpdater:
    """The `Updater` of a pod that holds no rows. The servers step them, so it refuses every call."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise DenseDemoError(
            "on parameter servers, train with densedemo.Trainer, and not with fit or apply."
        )

    update = discard = by_key = from_keys = _refuse


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedEngine(Engine):
    """An engine with the connections that its parts share."""

    lookup: ServedLookup
    lifetimes: ShardedLifetimes
    servers: Servers


def served_engine(
    comm: PodCommunicator,
    session: str,
    settings: Settings,
    announce: Callable[[str], None],
    drain: Callable[[], object],
) -> ServedEngine:
    """Returns the chief's or a worker's engine. Before its store touches rows, it calls `drain`."""
    kernels = choose_kernels("native", comm, announce)
    servers = Servers(comm, session)
    count = len(servers)
    owners = range(count if comm.pod.role == "chief" else 0)
    placements, caches = Placements(count, warn=announce), Caches(settings.tiers)
    catalog = Catalog(comm, settings.seed, placements, owners, in_own_memory=False, caches=caches)
    store = ShardedStore(catalog, ServerHost(servers, catalog, drain))
    noun = "servers" if count > 1 else "server"
    lookup = ServedLookup(servers, store, kernels)

    def best_rows(table: Table, search: Search) -> Array:
        drain()
        store.allocate([table])
        asked = servers.number_of(table), search
        replies = servers.call_all(lambda _, peer: peer.start(Server.best_rows, *asked))
        return best_matches((reply.view(MATCH) for reply in replies), search.k)

    return ServedEngine(
        name="servers",
        kernels=kernels.name,
        description=f"densedemo's native kernels, with {count} {noun},",
        lookup=lookup,
        store=store,
        updater=RefusingUpdater(),
        dense_kernels=kernels,
        snapshots=ShardedSnapshots(store),
        lifetimes=ShardedLifetimes(store),
        cache_traffic=store.take_traffic,
        sample_keys=lookup.sample_keys,
        best_rows=best_rows,
        servers=servers,
    )
