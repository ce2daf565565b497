"""The fifth stage of a sharded lookup, in which each owner steps its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.lookup.protocol import KeyGradients
from densedemo.embedding.lookup.stages import NO_KEY, ShardGradients
from densedemo.embedding.store.sharded import ShardedStore
from densedemo.embedding.table import Table
from densedemo.kernels import buffers, pooling
from densedemo.kernels.interface import (
    CoreKernels,
    Kernels,
    LocalRequests,
    LookupGradients,
    ReceivedKeys,
    UpdateSums,
)
from densedemo.kernels.rules import RowStep, Rule
from densedemo.kernels.shard import Shard


@dataclass(frozen=True)
class ShardedUpdater:
    """The `Updater` of a sharded store, on the kernels that hold its rows."""

    store: ShardedStore
    kernels: Kernels

    def update(
        self,
        arrived: Sequence[ShardGradients],
        rules: Mapping[Table, tuple[Rule, Tensor]],
        step: Tensor,
        scale: Tensor,
    ) -> None:
        shared: dict[tuple[Rule, int], RowStep] = {}  # Tables with one rule and rate share its ops.
        by_shard: dict[Shard, RowStep] = {}
        for table, (rule, rate) in rules.items():
            if (rule, id(rate)) not in shared:
                with self.store.catalog.comm.on_host():
                    number = tf.cast(step, tf.float32)
                    shared[rule, id(rate)] = RowStep.of(tf.math, rule, rate, number)
            by_shard |= dict.fromkeys(self.store.shards(table), shared[rule, id(rate)])
        lookups = [LookupGradients(sent.query, sent.rows, sent.gradients) for sent in arrived]
        self.kernels.update(lookups, by_shard.__getitem__, scale)
        self.store.version += 1

    def take_sums(self, tables: Sequence[Table]) -> dict[Table, UpdateSums]:
        """A collective that returns the sums of all owners' updates since the last call."""
        catalog, own = self.store.catalog, np.zeros((1, len(tables), 2))
        for i, shards in enumerate(zip(*map(self.store.shards, tables), strict=True)):
            are_primary = [catalog.is_primary(table, i) for table in tables]
            own[0, are_primary] += np.array(self.kernels.take_update_sums(shards))[are_primary]
        totals = (
            np.concatenate(catalog.comm.gather_arrays(own)).sum(axis=0).tolist() if tables else []
        )
        return {
            t: UpdateSums(int(rows), squares)
            for t, (rows, squares) in zip(tables, totals, strict=True)
        }

    def discard(self, arrived: Sequence[ShardGradients]) -> None:
        for sent in arrived:
            self.kernels.undo_insert(sent.query, sent.rows_before)
        self.store.version += 1

    def by_key(self, arrived: ShardGradients) -> dict[Table, KeyGradients]:
        if isinstance(arrived.query, ReceivedKeys):
            return _received_by_key(arrived, arrived.query)
        return _local_by_key(arrived, arrived.query)

    def from_keys(
        self, local_index: int, gradients: Mapping[Table, KeyGradients]
    ) -> ShardGradients:
        """Returns the gradients as if one worker had just sent them, and creates their missing rows."""
        parts = gradients.values()
        shards = [self.store.shards(table)[local_index] for table in gradients]
        with self.store.catalog.comm.on_host():
            counts = tf.cast([[[tf.size(part.keys) for part in parts]] * 2], tf.int64)
        query = ReceivedKeys(shards, tf.concat([part.keys for part in parts], 0), counts)
        flat = tf.concat([tf.reshape(part.values, [-1]) for part in parts], 0)
        _, rows_before = self.kernels.lookup(query)
        rows, refusals = self.kernels.insert_missing(query, rows_before)
        finiteness = self.kernels.all_finite([flat])
        return ShardGradients(list(gradients), refusals, finiteness, query, rows_before, rows, flat)


@dataclass(frozen=True)
class ShardedRollback:
    """The `Rollback` of a sharded store on the native or CUDA kernels."""

    kernels: CoreKernels

    def roll_back(self, arrived: Sequence[ShardGradients], when: Tensor) -> None:
        if arrived:
            self.kernels.roll_back([(sent.query, sent.rows_before) for sent in arrived], when)


def _local_by_key(arrived: ShardGradients, query: LocalRequests) -> dict[Table, KeyGradients]:
    features = []
    for request, gradient in zip(query.requests, arrived.gradients, strict=True):
        features += pooling.unpack(request, gradient)
    requests = [request for request, _ in features]
    keys = buffers.join_by_table(requests, [request.keys for request in requests])
    unpooled = [pooling.unpool(gradient, request) for request, gradient in features]
    values = buffers.join_by_table(requests, unpooled)
    return dict(zip(arrived.tables, map(KeyGradients, keys, values), strict=True))


def _received_by_key(arrived: ShardGradients, query: ReceivedKeys) -> dict[Table, KeyGradients]:
    words = buffers.by_table(query.keys, query.counts[:, 0])
    widths = [table.width for table in arrived.tables]
    vectors = buffers.matrices(arrived.gradients, query.counts[:, 1], widths)
    by_table = {}
    for i, table in enumerate(arrived.tables):
        if i in query.left_out:
            continue
        keys, values = words[i], vectors[i]
        if table in arrived.pooled:
            keys, values = buffers.unpool(keys, values, query.counts[:, :, i : i + 1])
        if query.shards[i].spec.placement.is_replicated:
            touched = tf.where(tf.not_equal(keys, NO_KEY))[:, 0]
            keys, values = tf.gather(keys, touched), tf.gather(values, touched)
        by_table[table] = KeyGradients(keys, values)
    return by_table
