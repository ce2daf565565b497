"""The five stages of a sharded lookup, each a function from one record to the next.

    forward:   requests -exchange_keys-> ExchangedKeys -gather-> GatheredRows
               -return_vectors-> ReturnedVectors
    backward:  the outputs' gradients -return_gradients-> ShardGradients -update-> stepped rows

However many tables there are, the forward pass has three collectives and the backward pass one. The
two of `exchange_keys` can run a step early, and the gradients travel beside the dense all-reduce.
Those of replicated tables travel in it, and come back through `replicas_from`.
A lone worker exchanges nothing, and goes through `gather_locally` and `keep_gradients` instead.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.comm.messages import OUT_OF_STEP, Activity
from densedemo.embedding import checks, phases
from densedemo.embedding.lookup.exchange import ExchangedKeys, Headers, KeyExchange
from densedemo.embedding.lookup.lookahead import EarlyKeys, current_lookahead
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.request import KeyGradients, Lookup, RowGradients
from densedemo.embedding.table import Table
from densedemo.kernels import buffers, pooling
from densedemo.kernels.interface import (
    Asked,
    CoreKernels,
    Kernels,
    LocalRequests,
    LookupGradients,
    ReceivedKeys,
    RowNumbers,
)
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.requests import AnyRequest, tables_in
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Shard

_NO_KEY = np.int64(-(2**63))  # outside every fixed table


@dataclass(frozen=True)
class GatheredRows:
    keys: ExchangedKeys
    asked: ReceivedKeys
    rows: RowNumbers
    vectors: tf.Tensor  # the reply


@dataclass(frozen=True)
class ReturnedVectors(Lookup):
    gathered: GatheredRows
    vectors: tf.Tensor  # the owners' replies
    wire: tf.DType  # in which they came, and their gradients will go
    version: int = 0  # the engine's, at which the row numbers held


@dataclass(frozen=True)
class LocalVectors(Lookup):
    asked: LocalRequests[Table]
    rows: RowNumbers
    guards: list[Any]  # the ops that raise at a key outside its table
    version: int = 0


@dataclass(frozen=True)
class ShardGradients(RowGradients):
    asked: Asked
    found: RowNumbers  # before the missing rows were created
    rows: RowNumbers  # all of which exist now
    gradients: Any  # of the reply; of each local output; or, on their way, an `Arrival`
    pooled: Collection[Table] = ()  # whose segments may be bags

    def arrived(self) -> "ShardGradients":
        return replace(self, gradients=self.gradients()) if callable(self.gradients) else self

    def by_key(self) -> dict[Table, KeyGradients]:
        asked = self.asked
        if isinstance(asked, ReceivedKeys):
            return dict(self._received_by_key(asked))
        parts = [p for ps in map(pooling.unpack, asked.requests, self.gradients) for p in ps]
        requests = [request for request, _ in parts]
        keys = buffers.join_by_table(requests, [request.keys for request in requests])
        values = buffers.join_by_table(requests, [pooling.unpool(g, r) for r, g in parts])
        return dict(zip(self.tables, map(KeyGradients, keys, values), strict=True))

    def _received_by_key(self, asked: ReceivedKeys) -> Iterator[tuple[Table, KeyGradients]]:
        words = buffers.by_table(asked.keys, asked.counts[:, 0])
        vectors = buffers.matrices(
            self.gradients, asked.counts[:, 1], [t.width for t in self.tables]
        )
        for i, table in enumerate(self.tables):
            if i in asked.left_out:
                continue
            keys, values = words[i], vectors[i]
            if table in self.pooled:
                keys, values = buffers.unpool(keys, values, asked.counts[:, :, i : i + 1])
            if asked.shards[i].spec.placement.is_replicated:
                touched = tf.where(tf.not_equal(keys, _NO_KEY))[:, 0]
                keys, values = tf.gather(keys, touched), tf.gather(values, touched)
            yield table, KeyGradients(keys, values)


@dataclass(frozen=True)
class Stages:
    """Every worker calls these in the same order. Each begins a phase of the profile."""

    comm: Communicator
    placements: Placements
    kernels: Kernels  # of the owners, beside the rows
    asking_kernels: Kernels  # beside the dense layers, which only distinct keys and rows leave

    @property
    def pools(self) -> bool:
        both = self.kernels, self.asking_kernels
        return self.comm.size > 1 and all(isinstance(each, CoreKernels) for each in both)

    @property
    def core(self) -> CoreKernels:
        """The owners' kernels, for what only the native and CUDA ones do."""
        assert isinstance(self.kernels, CoreKernels)
        return self.kernels

    def exchange_keys(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType = tf.float32
    ) -> ExchangedKeys:
        """Sends each owner its distinct keys, or its part of each bag. It reads no weight."""
        requests = phases.mark_keys("key_exchange", requests)
        (exchange, route), guards = self._route(requests, wire), []
        if self.comm.process_count > 1 and not checks.in_lockstep():
            strayed = self.comm.messages.out_of_step(
                Activity.TRAINING if training else Activity.EVALUATING
            )
            guards = checks.enforce(strayed[tf.newaxis], [checks.Problem(OUT_OF_STEP)])
        with tf.control_dependencies(guards):
            sent = exchange.write_headers(route)
        headers = Headers(sent, exchange.start_headers(sent)())
        guards = exchange.report_bad_input(headers)
        keys, splits = exchange.outgoing_keys(route, headers)
        keys = self.comm.all_to_all(_after(guards, keys), splits)
        return self._begin_lookup(exchange.result(route, headers, keys))

    def early_keys(self, requests: Sequence[AnyRequest[Table]], wire: tf.DType) -> EarlyKeys | None:
        """In place of `exchange_keys`, if this step looks ahead and these keys allow it."""
        if (lookahead := current_lookahead()) is None:
            return None
        return lookahead.take_up(*self._route(requests, wire))

    def look_up_early(
        self, early: EarlyKeys, shards: Sequence[Shard], training: bool, wire: tf.DType
    ) -> ReturnedVectors:
        """The next batch's headers travel beside the vectors, and its keys beside the dense layers."""
        keys = self._begin_lookup(early.exchanged())
        early.send_headers()
        lookup = self.return_vectors(self.gather(keys, shards, training), wire)
        early.send_keys()
        return lookup

    def gather(
        self, keys: ExchangedKeys, shards: Sequence[Shard], training: bool = False
    ) -> GatheredRows:
        """Reads the rows that were asked of this worker. It creates none."""
        asked = ReceivedKeys(shards, keys.received_keys, keys.received_counts, training=training)
        with self._beside_rows():
            vectors, rows = self.kernels.lookup(asked)
        return GatheredRows(keys, asked, rows, vectors)

    def return_vectors(self, gathered: GatheredRows, wire: tf.DType) -> ReturnedVectors:
        """Sends the vectors to the workers that asked, which repeat and pool them."""
        keys, vectors = gathered.keys, phases.mark("vector_exchange", gathered.vectors)
        vectors = self.comm.all_to_all(self._narrow(vectors, wire), keys.float_splits.for_reply())
        vectors = self._widen(vectors, wire)
        outputs = keys.route.expand(vectors)
        return ReturnedVectors(keys.requests, outputs, gathered, vectors, wire)

    def return_gradients(
        self, lookup: ReturnedVectors, gradients: list[tf.Tensor]
    ) -> ShardGradients:
        """Starts the gradient of each vector of the replies on its way to the vector's owner.

        No verdict waits for them. The owner creates missing rows from the keys alone, and the sender
        tests the gradients as they will arrive.
        """
        gathered, keys, wire = lookup.gathered, lookup.gathered.keys, lookup.wire
        sums = keys.route.reduce_gradients(gradients, keys.sent_counts)
        sent = self._narrow(sums, wire)
        arrival = self.comm.start_all_to_all(sent, keys.float_splits)
        probe = self.asking_kernels.all_finite([self._widen(sent, wire)])
        with self._beside_rows():
            rows, refusals = self.kernels.insert_missing(gathered.asked, gathered.rows)

        def traffic() -> dict[str, tf.Tensor]:
            return {"vector_bytes": wire.size * sum(map(self._of_others, keys.float_splits[:2]))}

        def arrive() -> tf.Tensor:
            phases.mark("vector_exchange", probe)
            return phases.mark("embedding_update", self._widen(arrival(), wire), traffic)

        tables, replicated, dense = keys.routing.tables, keys.routing.replicated, None
        if replicated:
            dense = keys.route.densify(sums, keys.sent_counts)
            dense.set_shape([sum(map(reduced_floats, replicated))])
        asked = replace(gathered.asked, left_out=frozenset(map(tables.index, replicated)))
        pooled = keys.routing.pooled(keys.requests)
        return ShardGradients(
            tables, refusals, probe, asked, gathered.rows, rows, arrive, pooled, to_reduce=dense
        )

    def replicas_from(self, sent: ShardGradients, summed: tf.Tensor) -> ShardGradients:
        """The all-reduced `to_reduce`, as if one worker had asked for the rows that any has touched."""
        assert isinstance(sent.asked, ReceivedKeys)
        places = sorted(sent.asked.left_out)
        tables, shards = [sent.tables[i] for i in places], [sent.asked.shards[i] for i in places]
        sizes = [len(table.fixed_keys) for table in tables]
        with tf.init_scope(), self._beside_rows():
            all_keys = tf.constant(
                np.concatenate([t.first_key + np.arange(len(t.fixed_keys)) for t in tables])
            )
        with self.comm.on_host():
            counts = tf.constant([[sizes, sizes]], tf.int64)
        gradients, touched = tf.split(summed, [-1, sum(sizes)])
        with self._beside_rows():
            asked = ReceivedKeys(shards, tf.where(touched > 0, all_keys, _NO_KEY), counts)
            _, rows = self.kernels.lookup(asked)
        refusals = checks.no_refusals(len(tables))
        return ShardGradients(tables, refusals, sent.probe, asked, rows, rows, gradients)

    def update(
        self,
        arrived: Sequence[ShardGradients],
        step_of: Callable[[Shard], RowStep],
        scale: tf.Tensor,
    ) -> None:
        """Steps each row once, by its gradients from all lookups of the step."""
        lookups = [LookupGradients(a.asked, a.rows, a.gradients) for a in arrived]
        self.kernels.update(lookups, step_of, scale)

    def discard(self, arrived: Sequence[ShardGradients]) -> None:
        """In place of `update`: removes the rows that `return_gradients` created."""
        for each in arrived:
            self.kernels.undo_insert(each.asked, each.found)

    def find_again(self, lookup: ReturnedVectors | LocalVectors) -> ReturnedVectors | LocalVectors:
        """For a lookup whose tables have changed before its gradients came."""
        if isinstance(lookup, LocalVectors):
            return replace(lookup, rows=self.core.lookup_local(lookup.asked)[1])
        gathered = lookup.gathered
        return replace(
            lookup,
            gathered=self.gather(gathered.keys, gathered.asked.shards, gathered.asked.training),
        )

    def from_keys(
        self, gradients: Mapping[Table, KeyGradients], shards: Sequence[Shard]
    ) -> ShardGradients:
        """Gradients that an owner has kept, as if one worker had just sent them."""
        parts = gradients.values()
        with self.comm.on_host():
            counts = tf.cast([[[tf.size(part.keys) for part in parts]] * 2], tf.int64)
        asked = ReceivedKeys(shards, tf.concat([part.keys for part in parts], 0), counts)
        flat = tf.concat([tf.reshape(part.values, [-1]) for part in parts], 0)
        _, found = self.kernels.lookup(asked)
        rows, refusals = self.kernels.insert_missing(asked, found)
        probe = self.kernels.all_finite([flat])
        return ShardGradients(list(gradients), refusals, probe, asked, found, rows, flat)

    def gather_locally(
        self, requests: Sequence[AnyRequest[Table]], shards: Sequence[Shard], training: bool = False
    ) -> LocalVectors:
        """A lone worker's whole forward pass, in which no size has to come back from a GPU."""
        tables = tables_in(requests)
        requests = phases.mark_keys("key_exchange", requests)

        def counts() -> dict[str, Any]:
            return _key_counts(
                requests, routed := self._route(requests, tf.float32)[1].counts, routed, 0
            )

        asked = LocalRequests(
            shards, tables, phases.mark_keys("lookup", requests, counts), training
        )
        outputs, rows, bounds = self.core.lookup_local(asked)
        guards = checks.report_keys_outside(tables, bounds[tf.newaxis])
        if flags := checks.misfit_flags(requests):
            guards += checks.report_misfits(requests, tf.stack([flags]))
        return LocalVectors(asked.requests, _after(guards, outputs), asked, rows, guards)

    def keep_gradients(self, lookup: LocalVectors, gradients: list[tf.Tensor]) -> ShardGradients:
        """A lone worker's `return_gradients`."""
        asked, guards = lookup.asked, lookup.guards
        gradients, found = phases.mark("embedding_update", (gradients, lookup.rows))
        rows, refusals = self.kernels.insert_missing(asked, _after(guards, found))
        probe = _after(guards, self.kernels.all_finite(gradients))
        return ShardGradients(asked.tables, refusals, probe, asked, lookup.rows, rows, gradients)

    def _beside_rows(self) -> AbstractContextManager[Any]:
        """Places the owner's work on the host, if the rows are kept there."""
        devices = self.comm.devices
        return tf.device(devices.table_names[0]) if devices.table_device == "cpu" else nullcontext()

    def _route(
        self, requests: Sequence[AnyRequest[Table]], wire: tf.DType
    ) -> tuple[KeyExchange, Route]:
        comm, tables = self.comm, tables_in(requests)
        placements = {table: self.placements[table].seen_from(comm.rank()) for table in tables}
        routing = Routing(placements, min(wire.size, 4) * self.pools)
        exchange = KeyExchange(comm, requests, routing, self.placements.fingerprint(tables))
        return exchange, self.asking_kernels.route(requests, routing)

    def _begin_lookup(self, keys: ExchangedKeys) -> ExchangedKeys:
        def counts() -> dict[str, Any]:
            sent = self._of_others(tf.reduce_sum(keys.sent_counts[:, 0], axis=1))
            return _key_counts(keys.requests, keys.sent_counts, keys.received_counts, 8 * sent)

        return replace(keys, received_keys=phases.mark("lookup", keys.received_keys, counts))

    def _narrow(self, values: tf.Tensor, wire: tf.DType) -> tf.Tensor:
        narrows = wire.size < 4 and self.comm.size > 1
        return self.asking_kernels.narrow(values, wire.name) if narrows else values

    def _widen(self, values: tf.Tensor, wire: tf.DType) -> tf.Tensor:
        return values if values.dtype.size >= 4 else self.asking_kernels.widen(values, wire.name)

    def _of_others(self, by_worker: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(by_worker) - by_worker[self.comm.rank()]


def _after(guards: list[Any], values: Any) -> Any:
    """So that nothing goes on past a failed check. Grappler drops the dependencies of some other ops."""
    if not guards:
        return values
    with tf.control_dependencies(guards):
        return tf.nest.pack_sequence_as(values, tf.identity_n(tf.nest.flatten(values)))


def _key_counts(
    requests: Sequence[AnyRequest[Table]], sent: tf.Tensor, received: tf.Tensor, key_bytes: Any
) -> dict[str, Any]:
    """For the profile."""
    return {
        "key_bytes": key_bytes,
        "keys": tf.add_n([tf.size(request.keys) for request in requests]),
        "distinct_keys": tf.reduce_sum(sent[:, 1]),
        "lookups": tf.reduce_sum(buffers.keys_in(received)),
    }
