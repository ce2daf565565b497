"""The stages of a sharded lookup, each a function from one record to the next.

    forward:   requests -exchange_keys-> ExchangedKeys -gather-> GatheredRows
               -return_vectors-> ReturnedVectors
    backward:  the outputs' gradients -return_gradients-> ShardGradients -update-> stepped rows

The last of the five is in update/sharded.py. However many tables there are, the forward pass has three
collectives and the backward pass one. The two of `exchange_keys` can run a step early, and the gradients
travel beside the dense all-reduce. Those of replicated tables travel in it.
A lone worker exchanges nothing, and goes through `_gather_locally` and `_keep_gradients` instead.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.messages import OUT_OF_STEP, Activity
from densedemo.embedding import checks, phases
from densedemo.embedding.lookup.counts import LookupCounts
from densedemo.embedding.lookup.exchange import ExchangedKeys, Headers, KeyExchange
from densedemo.embedding.lookup.lookahead import Lookahead, current_lookahead
from densedemo.embedding.lookup.protocol import LookupResult, ReplicatedGradients, RowGradients
from densedemo.embedding.profiler import Counts
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.table import Table
from densedemo.kernels import buffers
from densedemo.kernels.interface import (
    Asked,
    CoreKernels,
    Kernels,
    LocalRequests,
    ReceivedKeys,
    RowNumbers,
)
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.requests import AnyRequest, Request, tables_in
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.shard import Shard

NO_KEY = np.int64(-(2**63))  # It is outside every fixed table.


@dataclass(frozen=True)
class GatheredRows:
    """An owner's reply to the keys that it has received."""

    keys: ExchangedKeys
    query: ReceivedKeys
    rows: RowNumbers
    vectors: Tensor
    version: int  # The row numbers hold at this version of the store.


@dataclass(frozen=True)
class ReturnedVectors(LookupResult):
    gathered: GatheredRows
    vectors: Tensor  # These are the owners' replies.
    wire: tf.DType  # They came in this type, and their gradients will go in it.


@dataclass(frozen=True)
class LocalVectors(LookupResult):
    """The result of a lone worker, which has read its own shards."""

    kernels: CoreKernels
    query: LocalRequests[Table]
    rows: RowNumbers
    version: int
    guards: list[tf.Operation]  # These raise at a key outside its table.


@dataclass(frozen=True)
class ShardGradients(RowGradients):
    """The gradients of the rows that one owner was asked for.

    Attributes:
        rows_before, rows: the keys' rows before the missing ones were created, and after.
        gradients: that of the reply, or one for each local output. While they travel, it is the function
            that waits for them.
        pooled: the tables for which the owner may have been sent bags.
    """

    query: ReceivedKeys | LocalRequests[Table]
    rows_before: RowNumbers
    rows: RowNumbers
    gradients: Nest
    pooled: Collection[Table] = ()

    def arrived(self) -> "ShardGradients":
        return replace(self, gradients=self.gradients()) if callable(self.gradients) else self


class ShardedLookup:
    """The `Lookup` of a sharded store. Every worker calls its stages in the same order.

    Args:
        row_kernels: those of the owners, on the device of the rows.
        dense_kernels: those on the device of the dense layers, which only distinct keys and rows leave.
    """

    def __init__(self, store: ShardedStore, row_kernels: Kernels, dense_kernels: Kernels) -> None:
        self._store = store
        self._comm = store.catalog.comm
        self._row_kernels = row_kernels
        self._dense_kernels = dense_kernels
        self.counts = LookupCounts(self._comm)
        self.pools_bags = self._comm.size > 1 and all(
            isinstance(kernels, CoreKernels) for kernels in (row_kernels, dense_kernels)
        )

    def forward(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ReturnedVectors | LocalVectors:
        tables = tables_in(requests)
        self._store.allocate(tables)
        lookahead = current_lookahead()
        if self._comm.size == 1:
            # This comes first, so that the disk has work while this batch's rows are put in place.
            if lookahead and self._reads_a_disk(tables):
                self._prefetch_alone(lookahead, requests)
            return self._look_up_alone(requests, training, wire)
        if early := lookahead and lookahead.register(*self._route(requests, wire)):
            # The next batch's headers travel beside the vectors, and its keys beside the dense layers.
            keys = self._mark_lookup(early.exchanged())
            early.send_headers()
            result = self.return_vectors(self.gather(keys, training), wire)
            early.send_keys()
            if self._reads_a_disk(tables):
                self._prefetch(self._asked_of_owner(early.upcoming(), training))
        else:
            keys = self.exchange_keys(requests, training, wire)
            result = self.return_vectors(self.gather(keys, training), wire)
        if training:
            self.counts.add(keys)
        return result

    def exchange_keys(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ExchangedKeys:
        """Sends each owner its distinct keys, or its part of each bag. It reads no weight."""
        exchange, route = self._route(phases.mark_keys("key_exchange", requests), wire)
        guards = []
        if self._comm.process_count > 1 and not checks.in_lockstep():
            activity = Activity.TRAINING if training else Activity.EVALUATING
            strayed = self._comm.messages.out_of_step(activity)
            guards = checks.enforce(strayed[tf.newaxis], [checks.Problem(OUT_OF_STEP)])
        with tf.control_dependencies(guards):
            sent = exchange.write_headers(route)
        headers = Headers(sent, self._comm.start_host_all_to_all(sent)())
        guards = exchange.report_bad_input(headers)
        keys, splits = exchange.outgoing_keys(route, headers)
        keys = self._comm.all_to_all(_after(guards, keys), splits)
        return self._mark_lookup(exchange.result(route, headers, keys))

    def gather(self, keys: ExchangedKeys, training: bool) -> GatheredRows:
        """Reads the rows that were asked of this worker. It creates none."""
        return self._read(keys, self._asked_of_owner(keys, training))

    def return_vectors(self, gathered: GatheredRows, wire: tf.DType) -> ReturnedVectors:
        """Sends the vectors to the workers that asked, which repeat and pool them."""
        keys = gathered.keys
        reply = self._narrow(phases.mark("vector_exchange", gathered.vectors), wire)
        vectors = self._widen(self._comm.all_to_all(reply, keys.float_splits.for_reply()), wire)
        return ReturnedVectors(keys.requests, keys.route.expand(vectors), gathered, vectors, wire)

    def return_gradients(
        self, result: ReturnedVectors | LocalVectors, gradients: list[Tensor]
    ) -> ShardGradients:
        """Starts the gradient of each vector of the replies on its way to the vector's owner.

        No verdict waits for them. The owner creates missing rows from the keys alone, and the sender
        tests the gradients as they will arrive.
        """
        if isinstance(result, LocalVectors):
            return self._keep_gradients(result, gradients)
        gathered, wire = result.gathered, result.wire
        keys = gathered.keys
        if gathered.version != self._store.version:
            gathered = self._read(keys, gathered.query)
        sums = keys.route.reduce_gradients(gradients, keys.sent_counts)
        sent = self._narrow(sums, wire)
        arrival = self._comm.start_all_to_all(sent, keys.float_splits)
        finiteness = self._dense_kernels.all_finite([self._widen(sent, wire)])
        with self._on_row_device():
            rows, refusals = self._row_kernels.insert_missing(gathered.query, gathered.rows)

        def traffic() -> Counts:
            floats = sum(map(self._sum_of_others, keys.float_splits[:2]))
            return {"vector_bytes": wire.size * floats}

        def arrive() -> Tensor:
            phases.mark("vector_exchange", finiteness)
            return phases.mark("embedding_update", self._widen(arrival(), wire), traffic)

        tables, replicated = keys.routing.tables, keys.routing.replicated
        places = [tables.index(table) for table in replicated]
        in_all_reduce = None
        if replicated:
            dense = keys.route.densify(sums, keys.sent_counts)
            dense.set_shape([sum(map(reduced_floats, replicated))])
            shards = [gathered.query.shards[i] for i in places]
            in_all_reduce = ReplicatedGradients(
                dense, partial(self._from_all_reduce, replicated, shards, finiteness)
            )
        query = replace(gathered.query, left_out=frozenset(places))
        pooled = keys.routing.pooled(keys.requests)
        return ShardGradients(
            tables,
            refusals,
            finiteness,
            query,
            gathered.rows,
            rows,
            arrive,
            pooled,
            replicated=in_all_reduce,
        )

    def unpooled(self, result: ReturnedVectors | LocalVectors, i: int) -> Tensor:
        if isinstance(result, ReturnedVectors):
            return result.gathered.keys.route.unpooled(result.vectors, i)
        request = result.requests[i]
        assert isinstance(request, Request)
        outputs, _, _ = result.kernels.lookup_local(
            replace(result.query, requests=[request.unpooled()])
        )
        return outputs[0]

    def _look_up_alone(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ReturnedVectors | LocalVectors:
        if kernels := self._kernels_of_lone_worker(tables_in(requests)):
            return self._gather_locally(kernels, requests, training)
        keys = self.exchange_keys(requests, training, wire)
        return self.return_vectors(self.gather(keys, training), wire)

    def _asked_of_owner(self, keys: ExchangedKeys, training: bool) -> ReceivedKeys:
        shards = self._own_shards(keys.routing.tables)
        return ReceivedKeys(shards, keys.received_keys, keys.received_counts, training=training)

    def _reads_a_disk(self, tables: Sequence[Table]) -> bool:
        return self._store.catalog.caches.any_on_disk(tables)

    def _prefetch(self, asked: Asked) -> None:
        assert isinstance(self._row_kernels, CoreKernels)
        with self._on_row_device():
            self._row_kernels.prefetch(asked)

    def _prefetch_alone(self, lookahead: Lookahead, requests: Sequence[AnyRequest[Table]]) -> None:
        device, tables = self._comm.devices.table_names[0], tables_in(requests)
        if keys := lookahead.upcoming([request.keys for request in requests], device):
            upcoming = [replace(r, keys=own) for r, own in zip(requests, keys, strict=True)]
            self._prefetch(LocalRequests(self._own_shards(tables), tables, upcoming))

    def _read(self, keys: ExchangedKeys, query: ReceivedKeys) -> GatheredRows:
        with self._on_row_device():
            vectors, rows = self._row_kernels.lookup(query)
        return GatheredRows(keys, query, rows, vectors, self._store.version)

    def _from_all_reduce(
        self, tables: Sequence[Table], shards: Sequence[Shard], finiteness: Tensor, summed: Tensor
    ) -> ShardGradients:
        """Returns the gradients of replicated tables, as if one worker had asked for all touched rows."""
        sizes = [len(table.fixed_keys) for table in tables]
        with tf.init_scope(), self._on_row_device():
            all_keys = tf.constant(
                np.concatenate([t.first_key + np.arange(len(t.fixed_keys)) for t in tables])
            )
        with self._comm.on_host():
            counts = tf.constant([[sizes, sizes]], tf.int64)
        gradients, touched = tf.split(summed, [-1, sum(sizes)])
        with self._on_row_device():
            query = ReceivedKeys(shards, tf.where(touched > 0, all_keys, NO_KEY), counts)
            _, rows = self._row_kernels.lookup(query)
        refusals = checks.no_refusals(len(tables))
        return ShardGradients(tables, refusals, finiteness, query, rows, rows, gradients)

    def _kernels_of_lone_worker(self, tables: Sequence[Table]) -> CoreKernels | None:
        """Returns the kernels, if they can move rows straight between these tables and the outputs."""
        kernels, devices = self._row_kernels, self._comm.devices
        if devices.gpus and devices.tables_on_host:
            return None
        if isinstance(kernels, CoreKernels) and kernels.prefers_local(tables):
            return kernels
        return None

    def _gather_locally(
        self, kernels: CoreKernels, requests: Sequence[AnyRequest[Table]], training: bool
    ) -> LocalVectors:
        """Runs a lone worker's whole forward pass, in which no size has to come back from a GPU."""
        tables = tables_in(requests)
        requests = phases.mark_keys("key_exchange", requests)

        def counts() -> Counts:
            _, route = self._route(requests, tf.float32)
            return _key_counts(requests, route.counts, route.counts, 0)

        marked = phases.mark_keys("lookup", requests, counts)
        query = LocalRequests(self._own_shards(tables), tables, marked, training)
        outputs, rows, bounds = kernels.lookup_local(query)
        guards = checks.report_bad_keys(requests, bounds)
        outputs = _after(guards, outputs)
        return LocalVectors(marked, outputs, kernels, query, rows, self._store.version, guards)

    def _keep_gradients(self, result: LocalVectors, gradients: list[Tensor]) -> ShardGradients:
        """Does `return_gradients` for a lone worker."""
        kernels, query, rows_before = result.kernels, result.query, result.rows
        if result.version != self._store.version:
            _, rows_before, _ = kernels.lookup_local(query)
        gradients, marked = phases.mark("embedding_update", (gradients, rows_before))
        rows, refusals = kernels.insert_missing(query, _after(result.guards, marked))
        finiteness = _after(result.guards, kernels.all_finite(gradients))
        return ShardGradients(
            query.tables, refusals, finiteness, query, rows_before, rows, gradients
        )

    def _own_shards(self, tables: Sequence[Table]) -> list[Shard]:
        return [self._store.shards(table)[self._comm.local_index()] for table in tables]

    def _on_row_device(self) -> AbstractContextManager[object]:
        """Places the owner's work on the host, if the rows are kept there."""
        devices = self._comm.devices
        return tf.device(devices.table_names[0]) if devices.table_device == "cpu" else nullcontext()

    def _route(
        self, requests: Sequence[AnyRequest[Table]], wire: tf.DType
    ) -> tuple[KeyExchange, Route]:
        """Groups the requests' keys by their owners."""
        tables, placements = tables_in(requests), self._store.catalog.placements
        by_table = {table: placements[table].seen_from(self._comm.rank()) for table in tables}
        routing = Routing(by_table, min(wire.size, 4) if self.pools_bags else 0)
        exchange = KeyExchange(self._comm, requests, routing, placements.fingerprint(tables))
        return exchange, self._dense_kernels.route(requests, routing)

    def _mark_lookup(self, keys: ExchangedKeys) -> ExchangedKeys:
        """Begins the profile's phase "lookup" once the keys have arrived."""

        def counts() -> Counts:
            sent = self._sum_of_others(tf.reduce_sum(keys.sent_counts[:, 0], axis=1))
            return _key_counts(keys.requests, keys.sent_counts, keys.received_counts, 8 * sent)

        return replace(keys, received_keys=phases.mark("lookup", keys.received_keys, counts))

    def _narrow(self, values: Tensor, wire: tf.DType) -> Tensor:
        narrows = wire.size < 4 and self._comm.size > 1
        return self._dense_kernels.narrow(values, wire.name) if narrows else values

    def _widen(self, values: Tensor, wire: tf.DType) -> Tensor:
        return values if values.dtype.size >= 4 else self._dense_kernels.widen(values, wire.name)

    def _sum_of_others(self, by_worker: Tensor) -> Tensor:
        return tf.reduce_sum(by_worker) - by_worker[self._comm.rank()]


def _after(guards: list[tf.Operation], values: Nest) -> Nest:
    """Returns the values, made to wait for some checks. Grappler drops the dependencies of other ops."""
    if not guards:
        return values
    with tf.control_dependencies(guards):
        return tf.nest.pack_sequence_as(values, tf.identity_n(tf.nest.flatten(values)))


def _key_counts(
    requests: Sequence[AnyRequest[Table]], sent: Tensor, received: Tensor, key_bytes: Tensor | int
) -> Counts:
    """Returns what the profile counts of a lookup's keys."""
    return {
        "key_bytes": key_bytes,
        "keys": tf.add_n([tf.size(request.keys) for request in requests]),
        "distinct_keys": tf.reduce_sum(sent[:, 1]),
        "lookups": tf.reduce_sum(buffers.keys_in(received)),
    }
