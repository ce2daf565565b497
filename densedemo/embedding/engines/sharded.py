"""The sharded engine: send keys to their owners, look up, return the vectors; and the way back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.comm.base import OUT_OF_STEP, Activity, Communicator, outside_scopes
from densedemo.embedding import checks, phases
from densedemo.embedding.engines.base import Delivery, Engine, Lookup, Request, Rows, rows_per_piece
from densedemo.embedding.kernels.choice import choose_kernels
from densedemo.embedding.kernels.interface import Local, Received, Route, Shard, ShardSpec
from densedemo.embedding.kernels.portable.lookup import PortableKernels
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError


class ShardedEngine(Engine):
    """A lookup of any number of tables costs three collectives, and its gradients one more."""

    name = "sharded"

    def __init__(
        self,
        cluster: Communicator,
        seed: int = 0,
        kernels: str = "auto",
        announce: Callable[[str], None] = print,
    ) -> None:
        super().__init__(cluster, seed)
        self._kernels = choose_kernels(kernels, cluster, announce)
        self.kernels = self._kernels.name
        apart = cluster.devices.gpus and cluster.devices.tables_on_host
        self.dense_kernels = None if apart else self._kernels
        self._shards: WeakKeyDictionary[Table, list[Shard]] = WeakKeyDictionary()

    def lookup(self, requests: Sequence[Request], training: bool, wire: Any = tf.float32) -> Lookup:
        cluster, kernels = self.cluster, self._kernels
        tables = list(dict.fromkeys(request.table for request in requests))
        if not all(table in self._shards for table in tables):
            self.check_fits(tables)
        shards = [self._shards_of(table)[cluster.local_index()] for table in tables]

        if cluster.size == 1 and self.dense_kernels and kernels.suits_local(tables):
            return self._local_lookup(Local(shards, tables, requests))

        # Send
        route = kernels.route(requests, tables, cluster.size)
        counts, guards = self._exchange_counts(route, tables, training)
        with cluster.on_host():
            sent, received = counts[cluster.rank()], counts[:, cluster.rank()]
            key_splits = tf.reduce_sum(counts, axis=2)
            float_splits = tf.reduce_sum(counts * [table.width for table in tables], axis=2)
            reply_splits = tf.transpose(float_splits)
        keys = phases.mark(
            "lookup",
            cluster.all_to_all(_after(guards, route.keys(sent)), key_splits),
            lambda: _key_counts(requests, route, 8 * self._sent(key_splits)),
        )
        asked = Received(shards, keys, received)
        # Look up
        with self._beside_rows():
            vectors, found = kernels.serve(asked)
        # Return
        vectors = phases.mark("vector_exchange", vectors)
        vectors = self._send_floats(vectors, reply_splits, wire)

        def both_ways() -> dict[str, tf.Tensor]:
            floats = self._sent(float_splits) + self._sent(reply_splits)
            return {"vector_bytes": wire.size * floats}

        def send_back(gradients: list[tf.Tensor]) -> Delivery:
            sums = self._send_floats(route.collapse(gradients, sent), float_splits, wire)
            sums, arrived = phases.mark("embedding_update", (sums, keys), both_ways)
            with self._beside_rows():
                rows, refusals = kernels.claim(replace(asked, keys=arrived), found)
            return Delivery(tables, refusals, tf.reduce_sum(sums), (asked, rows, sums))

        unpooled = partial(route.unpooled, vectors)
        return Lookup(route.expand(vectors), unpooled, send_back, kernels.bag_factors)

    def _local_lookup(self, asked: Local) -> Lookup:
        """With one worker nothing is exchanged, and no size has to come back from a GPU."""
        kernels, tables = self._kernels, asked.tables
        keys = phases.mark(
            "lookup",
            [request.keys for request in asked.requests],
            lambda: _key_counts(asked.requests, kernels.route(asked.requests, tables, 1), 0),
        )
        requests = [replace(r, keys=each) for r, each in zip(asked.requests, keys, strict=True)]
        asked = replace(asked, requests=requests)
        outputs, found, bounds = kernels.serve_locally(asked)
        guards = checks.report_keys_outside(tables, bounds[tf.newaxis])

        def unpooled(i: int) -> tf.Tensor:
            return kernels.serve_locally(replace(asked, requests=[requests[i].unpooled()]))[0][0]

        def send_back(gradients: list[tf.Tensor]) -> Delivery:
            gradients, marked = phases.mark("embedding_update", (gradients, found))
            rows, refusals = kernels.claim(asked, _after(guards, marked))
            total = _after(guards, tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))
            return Delivery(tables, refusals, total, (asked, rows, gradients))

        return Lookup(outputs, unpooled, send_back, kernels.bag_factors)

    def _beside_rows(self) -> AbstractContextManager[Any]:
        """Places the owner's work on the host, if the rows are kept there."""
        devices = self.cluster.devices
        return tf.device(devices.table_names[0]) if devices.table_device == "cpu" else nullcontext()

    def _send_floats(self, values: tf.Tensor, splits: tf.Tensor, wire: Any) -> tf.Tensor:
        if wire.size >= 4 or self.cluster.size == 1:
            return self.cluster.all_to_all(values, splits)
        casts = self.dense_kernels or PortableKernels()
        bits = self.cluster.all_to_all(casts.narrow(values, wire.name), splits)
        return casts.widen(bits, wire.name)

    def _sent(self, splits: tf.Tensor) -> tf.Tensor:
        rank = self.cluster.rank()
        return tf.reduce_sum(splits[rank]) - splits[rank, rank]

    def _exchange_counts(
        self, route: Route, tables: list[Table], training: bool
    ) -> tuple[tf.Tensor, list[Any]]:
        """Tells all workers everyone's counts, and with them whether anyone has a bad key.

        Returns the counts, as [sender, owner, table], and the ops that raise at a bad key. The counts
        are on the host: this is the one time that a lookup waits for a GPU.
        """
        workers, width = self.cluster.size, len(tables)
        guards = []
        if (
            self.cluster.process_count > 1 and not checks.are_collected()
        ):  # Trainer keeps step itself
            strayed = self.cluster.out_of_step(
                Activity.TRAINING if training else Activity.EVALUATING
            )
            guards = checks.report(strayed[tf.newaxis], [OUT_OF_STEP])
        with tf.control_dependencies(guards):
            words = tf.concat([tf.reshape(route.counts, [-1]), tf.reshape(route.bounds, [-1])], 0)
        everyone = self.cluster.all_gather(words)
        with self.cluster.on_host():
            counts, bounds = int64_ops.split(everyone, [workers * width, 2 * width], 2, axis=1)
            guards = checks.report_keys_outside(tables, tf.reshape(bounds, [workers, width, 2]))
            return tf.reshape(counts, [workers, workers, width]), guards

    def attach(self, table: Table, rule: Rule) -> None:
        for shard in self._shards_of(table):
            shard.reset_state(rule.state_widths(table.width), rule.state_fill)
        self.rules[table] = rule

    def update(
        self,
        local_index: int,
        deliveries: Sequence[Delivery],
        rule: Rule,
        rate: tf.Tensor,
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        if rule.is_adam:
            count = tf.cast(step, tf.float32)
            rate *= tf.sqrt(1 - tf.pow(rule.beta_2, count)) / (1 - tf.pow(rule.beta_1, count))
        self._kernels.update([delivery.payload for delivery in deliveries], rule, rate, scale)

    def row_counts(self, table: Table) -> list[int]:
        return [shard.row_count() for shard in self._shards_of(table)]

    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        shard, step = self._shards_of(table)[local_index], rows_per_piece(table)
        rows, matrices = shard.row_count(), 1 + state * len(self.state_of(table))
        for start in range(0, rows, step):
            yield shard.read(start, min(start + step, rows), matrices)

    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        step = rows_per_piece(table)
        for rank, shard in zip(self.cluster.local_ranks, self._shards_of(table), strict=True):
            mine = np.flatnonzero(keys % self.cluster.size == rank)
            for piece in np.split(mine, range(step, len(mine), step)):
                with checks.memory_for(f"the rows of table {table.name!r}"):
                    refused = shard.write(keys[piece], [matrix[piece] for matrix in matrices])
                if refused is not None:
                    raise DenseDemoError(checks.refusal(table, refused))

    def clear(self, table: Table) -> None:
        for shard in self._shards.get(table, []):
            shard.clear()

    def _shards_of(self, table: Table) -> list[Shard]:
        """This process's shards of a table, allocated at its first use."""

        def allocate(rank: int, device: str) -> Shard:
            spec = ShardSpec.of(table, rank, self.cluster.size, self.stream_of(table), device)
            with checks.memory_for(f"table {table.name!r}"):
                return self._kernels.new_shard(spec)

        if table not in self._shards:
            self.check_fits([table])
            places = self.cluster.local_ranks, self.cluster.devices.table_names
            self._shards[table] = outside_scopes(lambda: list(map(allocate, *places)))
        return self._shards[table]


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
