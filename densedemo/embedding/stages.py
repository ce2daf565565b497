"""The five stages of a sharded lookup, each a function from one record to the next.

    forward:   requests -exchange_keys-> ExchangedKeys -gather-> GatheredRows
               -return_vectors-> ReturnedVectors
    backward:  the outputs' gradients -return_gradients-> ShardGradients -update-> stepped rows

However many tables there are, the forward pass has three collectives and the backward pass one.
A lone worker exchanges nothing, and goes through `gather_locally` and `keep_gradients` instead.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.comm.base import OUT_OF_STEP, Activity, Communicator
from densedemo.embedding import checks, phases, pooling
from densedemo.embedding.kernels import buffers
from densedemo.embedding.kernels.interface import Kernels, Local, Received, Route, RowNumbers, Shard
from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import KeyGradients, Lookup, Request, RowGradients, tables_in
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table


@dataclass(frozen=True)
class ExchangedKeys:
    route: Route  # from this worker's requests to its distinct keys, and back
    requests: Sequence[Request]
    sent_counts: tf.Tensor  # [owner, table]
    received_counts: tf.Tensor  # [sender, table]
    received_keys: tf.Tensor
    gradient_splits: tf.Tensor  # [sender, owner], in floats
    vector_splits: tf.Tensor  # [owner, sender]


@dataclass(frozen=True)
class GatheredRows:
    keys: ExchangedKeys
    asked: Received
    rows: RowNumbers
    vectors: tf.Tensor  # one for each received key


@dataclass(frozen=True)
class ReturnedVectors(Lookup):
    gathered: GatheredRows
    vectors: tf.Tensor  # one for each sent key
    wire: tf.DType  # in which they came, and their gradients will go
    version: int = 0  # the engine's, at which the row numbers held


@dataclass(frozen=True)
class LocalVectors(Lookup):
    asked: Local
    rows: RowNumbers
    guards: list[Any]  # the ops that raise at a key outside its table
    version: int = 0


@dataclass(frozen=True)
class ShardGradients(RowGradients):
    asked: Received | Local
    found: RowNumbers  # before the missing rows were created
    rows: RowNumbers  # all of which exist now
    gradients: tf.Tensor | list[tf.Tensor]  # for each received key, or of each local output

    def by_key(self) -> list[KeyGradients]:
        """For each table."""
        asked = self.asked
        if isinstance(asked, Received):
            keys = buffers.by_table(asked.keys, asked.counts)
            values = buffers.matrices(self.gradients, asked.counts, [t.width for t in self.tables])
        else:
            unpooled = list(map(pooling.unpool, self.gradients, asked.requests))
            keys = buffers.join_by_table(asked.requests, [r.keys for r in asked.requests])
            values = buffers.join_by_table(asked.requests, unpooled)
        return list(map(KeyGradients, keys, values))


@dataclass(frozen=True)
class Stages:
    """Every worker calls these in the same order. Each begins a phase of the profile."""

    comm: Communicator
    placement: Placement
    kernels: Kernels
    casts: Kernels  # the ones that round to 16 bits, beside the dense layers

    def exchange_keys(self, requests: Sequence[Request], training: bool) -> ExchangedKeys:
        """Sends each distinct key to its owner. It reads no weight."""
        comm, tables = self.comm, tables_in(requests)
        route = self.kernels.route(requests, tables, self.placement)
        counts, guards = self._exchange_counts(route, requests, training)
        with comm.on_host():
            sent, received = counts[comm.rank()], counts[:, comm.rank()]
            key_splits = tf.reduce_sum(counts, axis=2)
            float_splits = tf.reduce_sum(counts * [table.width for table in tables], axis=2)
            reply_splits = tf.transpose(float_splits)
        keys = phases.mark(
            "lookup",
            comm.all_to_all(_after(guards, route.keys(sent)), key_splits),
            lambda: _key_counts(requests, route, 8 * self._sent_to_others(key_splits)),
        )
        return ExchangedKeys(route, requests, sent, received, keys, float_splits, reply_splits)

    def gather(self, keys: ExchangedKeys, shards: Sequence[Shard]) -> GatheredRows:
        """Reads the rows that were asked of this worker. It creates none."""
        asked = Received(shards, keys.received_keys, keys.received_counts)
        with self._beside_rows():
            vectors, rows = self.kernels.serve(asked)
        return GatheredRows(keys, asked, rows, vectors)

    def return_vectors(self, gathered: GatheredRows, wire: tf.DType) -> ReturnedVectors:
        """Sends the vectors to the workers that asked, which repeat and pool them."""
        keys, vectors = gathered.keys, phases.mark("vector_exchange", gathered.vectors)
        vectors = self._send_floats(vectors, keys.vector_splits, wire)
        return ReturnedVectors(keys.requests, keys.route.expand(vectors), gathered, vectors, wire)

    def return_gradients(
        self, lookup: ReturnedVectors, gradients: list[tf.Tensor]
    ) -> ShardGradients:
        """Sends each distinct key's summed gradient to its owner, which creates missing rows."""
        gathered, keys, wire = lookup.gathered, lookup.gathered.keys, lookup.wire

        def traffic() -> dict[str, tf.Tensor]:
            floats = map(self._sent_to_others, (keys.gradient_splits, keys.vector_splits))
            return {"vector_bytes": wire.size * sum(floats)}

        sums = keys.route.collapse(gradients, keys.sent_counts)
        sums = self._send_floats(sums, keys.gradient_splits, wire)
        sums, arrived = phases.mark("embedding_update", (sums, keys.received_keys), traffic)
        marked = replace(gathered.asked, keys=arrived)
        with self._beside_rows():
            rows, refusals = self.kernels.claim(marked, gathered.rows)
        tables, total = tables_in(keys.requests), tf.reduce_sum(sums)
        return ShardGradients(tables, refusals, total, gathered.asked, gathered.rows, rows, sums)

    def update(
        self, arrived: Sequence[ShardGradients], rule: Rule, rate: tf.Tensor, scale: tf.Tensor
    ) -> None:
        """Steps each row once, by its gradients from all lookups of the step."""
        self.kernels.update([(a.asked, a.rows, a.gradients) for a in arrived], rule, rate, scale)

    def discard(self, arrived: Sequence[ShardGradients]) -> None:
        """In place of `update`: removes the rows that `return_gradients` created."""
        for each in arrived:
            shards = each.asked.shards
            if any(shard.spec.grows for shard in shards):
                missing = self.kernels.missing_keys(each.asked, each.found)
                for shard, keys in zip(shards, missing, strict=True):
                    if shard.spec.grows:
                        shard.erase(keys)

    def find_again(self, lookup: ReturnedVectors | LocalVectors) -> ReturnedVectors | LocalVectors:
        """For a lookup whose tables have changed before its gradients came."""
        if isinstance(lookup, LocalVectors):
            return replace(lookup, rows=self.kernels.serve_locally(lookup.asked)[1])
        gathered = lookup.gathered
        return replace(lookup, gathered=self.gather(gathered.keys, gathered.asked.shards))

    def from_keys(
        self, gradients: Mapping[Table, KeyGradients], shards: Sequence[Shard]
    ) -> ShardGradients:
        """Gradients that an owner has kept, as if one worker had just sent them."""
        parts = gradients.values()
        with self.comm.on_host():
            counts = tf.cast([[tf.size(part.keys) for part in parts]], tf.int64)
        asked = Received(shards, tf.concat([part.keys for part in parts], 0), counts)
        flat = tf.concat([tf.reshape(part.values, [-1]) for part in parts], 0)
        _, found = self.kernels.serve(asked)
        rows, refusals = self.kernels.claim(asked, found)
        total = tf.reduce_sum(flat)
        return ShardGradients(list(gradients), refusals, total, asked, found, rows, flat)

    def gather_locally(self, requests: Sequence[Request], shards: Sequence[Shard]) -> LocalVectors:
        """A lone worker's whole forward pass, in which no size has to come back from a GPU."""
        tables = tables_in(requests)
        keys = phases.mark(
            "lookup",
            [request.keys for request in requests],
            lambda: _key_counts(requests, self.kernels.route(requests, tables, self.placement), 0),
        )
        requests = [replace(r, keys=each) for r, each in zip(requests, keys, strict=True)]
        asked = Local(shards, tables, requests)
        outputs, rows, bounds = self.kernels.serve_locally(asked)
        guards = checks.report_keys_outside(tables, bounds[tf.newaxis])
        if flags := checks.misfit_flags(requests):
            guards += checks.report_misfits(requests, tf.stack([flags]))
        return LocalVectors(asked.requests, _after(guards, outputs), asked, rows, guards)

    def keep_gradients(self, lookup: LocalVectors, gradients: list[tf.Tensor]) -> ShardGradients:
        """A lone worker's `return_gradients`."""
        asked, guards = lookup.asked, lookup.guards
        gradients, found = phases.mark("embedding_update", (gradients, lookup.rows))
        rows, refusals = self.kernels.claim(asked, _after(guards, found))
        total = _after(guards, tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))
        return ShardGradients(asked.tables, refusals, total, asked, lookup.rows, rows, gradients)

    def _beside_rows(self) -> AbstractContextManager[Any]:
        """Places the owner's work on the host, if the rows are kept there."""
        devices = self.comm.devices
        return tf.device(devices.table_names[0]) if devices.table_device == "cpu" else nullcontext()

    def _send_floats(self, values: tf.Tensor, splits: tf.Tensor, wire: Any) -> tf.Tensor:
        if wire.size >= 4 or self.comm.size == 1:
            return self.comm.all_to_all(values, splits)
        bits = self.comm.all_to_all(self.casts.narrow(values, wire.name), splits)
        return self.casts.widen(bits, wire.name)

    def _sent_to_others(self, splits: tf.Tensor) -> tf.Tensor:
        rank = self.comm.rank()
        return tf.reduce_sum(splits[rank]) - splits[rank, rank]

    def _exchange_counts(
        self, route: Route, requests: Sequence[Request], training: bool
    ) -> tuple[tf.Tensor, list[Any]]:
        """Tells all workers everyone's counts, and with them whether anyone has bad input.

        Returns the counts, as [sender, owner, table], and the ops that raise at bad input. The counts
        are on the host: this is the one time that a lookup waits for a GPU.
        """
        tables, flags = tables_in(requests), checks.misfit_flags(requests)
        workers, width = self.comm.size, len(tables)
        guards = []
        if self.comm.process_count > 1 and not checks.in_lockstep():
            strayed = self.comm.out_of_step(Activity.TRAINING if training else Activity.EVALUATING)
            guards = checks.enforce(strayed[tf.newaxis], [checks.Problem(OUT_OF_STEP)])
        with tf.control_dependencies(guards):
            words = tf.concat(
                [tf.reshape(t, [-1]) for t in (route.counts, route.bounds, *flags)], 0
            )
        everyone = self.comm.all_gather(words)
        with self.comm.on_host():
            sizes = [workers * width, 2 * width, len(flags)]
            counts, bounds, misfits = int64_ops.split(everyone, sizes, 3, axis=1)
            guards = checks.report_keys_outside(tables, tf.reshape(bounds, [workers, width, 2]))
            guards += checks.report_misfits(requests, misfits)
            return tf.reshape(counts, [workers, workers, width]), guards


def _after(guards: list[Any], values: Any) -> Any:
    """So that nothing goes on past a failed check. Grappler drops the dependencies of some other ops."""
    with tf.control_dependencies(guards):
        return tf.nest.map_structure(tf.identity, values) if guards else values


def _key_counts(requests: Sequence[Request], route: Route, sent_bytes: Any) -> dict[str, Any]:
    """For the profile."""
    return {
        "key_bytes": sent_bytes,
        "keys": tf.add_n([tf.size(request.keys) for request in requests]),
        "distinct_keys": tf.reduce_sum(route.counts),
    }
