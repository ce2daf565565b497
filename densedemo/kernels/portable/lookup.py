"""A lookup in stock TensorFlow ops. Owners never pool.

Indices are int64 throughout, because TensorFlow keeps most int32 tensors on the host.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.embedding import pooling
from densedemo.embedding.request import Refusal, Request
from densedemo.embedding.table import Table
from densedemo.kernels import buffers
from densedemo.kernels.interface import (
    Evidence,
    Kernels,
    Received,
    Route,
    Routing,
    Shard,
    ShardSpec,
)
from densedemo.kernels.portable.shard import PortableShard
from densedemo.kernels.rules import RowStep

_XLA_WIDEST = 8
_XLA_FEWEST_KEYS = 1 << 17
_MOST_MARKED_ROWS = 1 << 16
_compiled_sum = tf.function(tf.math.unsorted_segment_sum, jit_compile=True, autograph=False)


def _length(tensor: tf.Tensor) -> tf.Tensor:
    return tf.shape(tensor, tf.int64)[0]


def _split_like(joined: tf.Tensor, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if len(parts) == 1:
        return [joined]
    return list(
        int64_ops.split(joined, tf.stack([_length(part) for part in parts]), num=len(parts))
    )


class _Routed(NamedTuple):
    keys: list[tf.Tensor]  # by table
    counts: tf.Tensor  # [owner, table]
    positions: dict[int, tf.Tensor]  # by request, into its table's keys


class PortableRoute(Route):
    def __init__(self, requests: Sequence[Request], routing: Routing) -> None:
        tables, self._replicated = routing.tables, routing.replicated
        self._requests, self._tables = requests, tables
        self._members = [[i for i, r in enumerate(requests) if r.table is t] for t in tables]
        by_request: dict[int, tf.Tensor] = {}
        routed, counts, bounds = [], [], []
        for members, table in zip(self._members, tables, strict=True):
            parts = [requests[i].keys for i in members]
            dense = all(requests[i].splits is None for i in members)
            keys, positions, extremes = _distinct(tf.concat(parts, axis=0), table, dense)
            bounds.append(extremes)
            groups, placement = [keys], routing.placements[table]
            if placement.workers > 1:
                numbers = tf.range(_length(keys))
                owners = tf.cast(placement.owner_of(keys), tf.int32)
                groups = tf.dynamic_partition(numbers, owners, placement.workers)
                order = tf.concat(groups, axis=0)
                places = tf.scatter_nd(order[:, tf.newaxis], numbers, tf.shape(keys, tf.int64))
                keys, positions = tf.gather(keys, order), tf.gather(places, positions)
            by_request.update(zip(members, _split_like(positions, parts), strict=True))
            routed.append(keys)
            counts.append(tf.stack([_length(group) for group in groups]))
        self.tensors = _Routed(routed, tf.stack(counts, axis=1), by_request)
        self.counts = tf.stack([self.tensors.counts] * 2, axis=1)
        self.bounds = tf.stack(bounds)
        self._bags = {
            i: pooling.bag_of_key(r) for i, r in enumerate(requests) if r.splits is not None
        }

    def keys(self, counts: tf.Tensor) -> tf.Tensor:
        return buffers.by_worker(self.tensors.keys, self.tensors.counts)

    def expand(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        outputs = []
        for i, (request, rows) in enumerate(zip(self._requests, self._rows(vectors), strict=True)):
            if request.splits is None:
                outputs.append(rows)
            else:
                bags = _length(request.splits) - 1
                sums = tf.math.unsorted_segment_sum(_weighted(rows, request), self._bags[i], bags)
                outputs.append(pooling.combine(sums, request))
        return outputs

    def unpooled(self, vectors: tf.Tensor, request: int) -> tf.Tensor:
        return self._rows(vectors)[request]

    def collapse(self, gradients: list[tf.Tensor], counts: tf.Tensor) -> tf.Tensor:
        gradients = list(map(pooling.combine, gradients, self._requests))
        per_key = [
            _weighted(tf.gather(gradient, self._bags[i]), request) if i in self._bags else gradient
            for i, (request, gradient) in enumerate(zip(self._requests, gradients, strict=True))
        ]
        routed, sums = self.tensors, []
        for members, keys, table in zip(self._members, routed.keys, self._tables, strict=True):
            values = tf.concat([per_key[i] for i in members], axis=0)
            positions = tf.concat([routed.positions[i] for i in members], axis=0)
            narrow = table.width <= _XLA_WIDEST and not any(i in self._bags for i in members)
            add = _sum_narrow_rows if narrow else tf.math.unsorted_segment_sum
            sums.append(add(values, positions, _length(keys)))
        return buffers.by_worker(sums, routed.counts)

    def densify(self, sums: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        matrices = buffers.matrices(sums, self.tensors.counts, [t.width for t in self._tables])
        gradients, flags = [], []
        for table, keys, own in zip(self._tables, self.tensors.keys, matrices, strict=True):
            if table in self._replicated:  # a key outside it fails the step, by its bounds
                rows = (tf.clip_by_value(keys, *table.valid_keys) - table.first_key)[:, tf.newaxis]
                gradients.append(
                    tf.reshape(tf.scatter_nd(rows, own, [table.rows, table.width]), [-1])
                )
                flags.append(tf.scatter_nd(rows, tf.ones_like(keys, tf.float32), [table.rows]))
        return tf.concat([*gradients, *flags], axis=0)

    def _rows(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        widths = [table.width for table in self._tables]
        matrices = buffers.matrices(vectors, self.tensors.counts, widths)
        return [
            tf.gather(matrices[self._tables.index(request.table)], self.tensors.positions[i])
            for i, request in enumerate(self._requests)
        ]


def _distinct(keys: tf.Tensor, table: Table, dense: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The distinct keys, each key's position among them, and the smallest and largest key.

    Where keys far outnumber a fixed table's rows, marking rows beats hashing keys. That is
    compiled, and so is for dense keys only, like `_sum_narrow_rows`.
    """

    def by_hashing() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        distinct, positions = tf.unique(keys, out_idx=tf.int64)
        return distinct, positions, _extremes(distinct)

    def by_marking() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        used, positions, extremes = _mark_rows(
            keys, *(tf.constant(n, tf.int64) for n in (table.first_key, table.rows))
        )
        return tf.where(used)[:, 0] + table.first_key, positions, extremes

    if not (dense and table.rows and table.rows <= _MOST_MARKED_ROWS):
        return by_hashing()
    return tuple(
        tf.cond(_length(keys) >= max(8 * table.rows, _XLA_FEWEST_KEYS), by_marking, by_hashing)
    )


def _extremes(keys: tf.Tensor) -> tf.Tensor:
    return tf.stack([int64_ops.reduce_min(keys), tf.reduce_max(keys)])


@tf.function(jit_compile=True, autograph=False)
def _mark_rows(
    keys: tf.Tensor, first: tf.Tensor, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A key outside the table counts as its nearest row, and shows in the extremes."""
    rows = tf.clip_by_value(keys, first, first + count - 1) - first
    used = tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.float32), rows, count) > 0
    places = tf.cumsum(tf.cast(used, tf.int64), exclusive=True)
    return used, tf.gather(places, rows), _extremes(keys)


def _sum_narrow_rows(values: tf.Tensor, positions: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """On the CPU, XLA sums many narrow rows over ten times as fast as the stock kernel.

    It compiles anew for every shape. So it gets dense keys only, whose number follows the batch
    size, and the count of sums is rounded up to a power of four.
    """

    def compiled() -> tf.Tensor:
        sizes = tf.constant([4**n for n in range(5, 17)], tf.int64)
        padded = int64_ops.reduce_min(tf.where(sizes >= count, sizes, sizes[-1]))
        return _compiled_sum(values, positions, padded)[:count]

    return tf.cond(
        _length(positions) >= _XLA_FEWEST_KEYS,
        compiled,
        lambda: tf.math.unsorted_segment_sum(values, positions, count),
    )


def _weighted(rows: tf.Tensor, request: Request) -> tf.Tensor:
    return rows if request.weights is None else rows * request.weights[:, tf.newaxis]


@dataclass(frozen=True)
class _Found:
    """The distinct keys asked of one shard."""

    keys: tf.Tensor
    rows: tf.Tensor
    positions: tf.Tensor | None  # of the keys as received; None if they came distinct


class PortableKernels(Kernels):
    name = "portable"

    def new_shard(self, spec: ShardSpec) -> Shard:
        return PortableShard(spec)

    def route(self, requests: Sequence[Request], routing: Routing) -> Route:
        return PortableRoute(requests, routing)

    def serve(self, asked: Received) -> tuple[tf.Tensor, Any]:
        found, vectors, counts = [], [], asked.counts[:, 0]
        for shard, received in zip(asked.shards, buffers.by_table(asked.keys, counts), strict=True):
            several = shard.spec.placement.workers > 1
            keys, positions = tf.unique(received, out_idx=tf.int64) if several else (received, None)
            found.append(_Found(keys, shard.find(keys), positions))
            distinct = shard.gather(keys, found[-1].rows)
            vectors.append(tf.gather(distinct, positions) if several else distinct)
        return buffers.by_worker(vectors, counts), found

    def claim(self, asked: Received, found: Any) -> tuple[Any, tf.Tensor]:
        claims = [s.claim(f.keys, f.rows) for s, f in zip(asked.shards, found, strict=True)]
        claimed = [_Found(f.keys, c[0], f.positions) for f, c in zip(found, claims, strict=True)]
        full = tf.stack([full for _, full in claims])
        return claimed, full[:, tf.newaxis] * [float(r is Refusal.TABLE_FULL) for r in Refusal]

    def discard(self, asked: Received, found: Any) -> None:
        for shard, each in zip(asked.shards, found, strict=True):
            if shard.spec.grows:
                shard.erase(tf.gather(each.keys, tf.where(each.rows < 0)[:, 0]))

    def probe(self, arrays: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.add_n([tf.reduce_sum(array) for array in arrays])

    def update(
        self,
        lookups: Sequence[tuple[Received, Any, tf.Tensor]],
        step_of: Callable[[Any], RowStep],
        scale: tf.Tensor,
    ) -> None:
        parts: dict[PortableShard, list[tuple[tf.Tensor, tf.Tensor]]] = {}
        for asked, claimed, flat in lookups:
            matrices = buffers.matrices(
                flat, asked.counts[:, 0], [shard.spec.width for shard in asked.shards]
            )
            for i, (shard, found, received) in enumerate(
                zip(asked.shards, claimed, matrices, strict=True)
            ):
                if i in asked.left_out:
                    continue
                sums = received
                if found.positions is not None:
                    sums = tf.math.unsorted_segment_sum(sums, found.positions, _length(found.rows))
                parts.setdefault(shard, []).append((found.rows, sums))
        for shard, pairs in parts.items():
            rows, sums = (tf.concat(column, axis=0) for column in zip(*pairs, strict=True))
            if len(pairs) > 1:
                rows, positions = tf.unique(rows, out_idx=tf.int64)
                sums = tf.math.unsorted_segment_sum(sums, positions, _length(rows))
            if shard.spec.placement.is_replicated:  # untouched rows come with a key that has none
                touched = tf.where(rows >= 0)[:, 0]
                rows, sums = tf.gather(rows, touched), tf.gather(sums, touched)
            shard.step(rows, sums * scale, step_of(shard))

    def concatenate(
        self, tensors: Sequence[tf.Tensor], from_host: Any = (), zeroed: Any = 0
    ) -> tf.Tensor:
        flat = [tf.reshape(tensor, [-1]) for tensor in tensors]

        def with_zeros() -> list[tf.Tensor]:
            return [tf.where(i < zeroed, tf.zeros_like(t), t) for i, t in enumerate(flat)]

        if tf.is_tensor(zeroed) or zeroed:
            flat = tf.nest.flatten(tf.cond(zeroed > 0, with_zeros, lambda: flat))
        return tf.concat([*flat, tf.convert_to_tensor(from_host, tf.float32)], 0)

    def judge(self, evidence: Evidence) -> tuple[tf.Tensor, tf.Tensor]:
        totals, stops, rest = tf.split(evidence.summary, [evidence.totals, evidence.stops, -1])
        # Zero times what is not finite is NaN.
        overflowed = ~tf.math.is_finite(self.probe([0.0 * totals, *evidence.gradients]))
        flags = [stops > 0, [evidence.halted], *(tf.reshape(f, [-1]) for f in evidence.failed)]
        stopped, samples = tf.reduce_any(tf.concat(flags, 0)), rest[0]
        steps = ~overflowed & ~stopped & (samples > 0)
        scale = tf.where(steps, 1 / (samples * evidence.loss_factor), 0.0)
        fields = tf.cast([overflowed, stopped], tf.float32)
        return scale, tf.concat([[scale], fields, evidence.summary], 0)

    def bag_factors(self, request: Request) -> tf.Tensor:
        return pooling.bag_factors(request)

    def narrow(self, values: tf.Tensor, wire: str) -> tf.Tensor:
        return tf.bitcast(tf.cast(values, wire), tf.float16)

    def widen(self, bits: tf.Tensor, wire: str) -> tf.Tensor:
        return tf.cast(tf.bitcast(bits, wire), tf.float32)

    def pairwise_dots(
        self, vectors: Sequence[tf.Tensor]
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        """The gradient is one product with a symmetric matrix; TensorFlow's own takes two."""
        width = vectors[0].shape[-1]
        sizes = [math.prod(each.shape[1:]) for each in vectors]
        count = sum(sizes) // width
        rows, columns = np.tril_indices(count, -1)
        pair_at = np.full((count, count), len(rows))  # the diagonal reads a column of zeros
        pair_at[rows, columns] = pair_at[columns, rows] = np.arange(len(rows))
        flat = [tf.reshape(each, [-1, size]) for each, size in zip(vectors, sizes, strict=True)]
        stacked = tf.reshape(tf.concat(flat, axis=1), [-1, count, width])

        def backward(upstream: tf.Tensor) -> list[tf.Tensor]:
            slopes = tf.gather(tf.pad(upstream, [[0, 0], [0, 1]]), pair_at, axis=1)
            parts = tf.split(tf.reshape(slopes @ stacked, [-1, count * width]), sizes, axis=1)
            return [tf.reshape(p, [-1, *v.shape[1:]]) for p, v in zip(parts, vectors, strict=True)]

        products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, count * count])
        return tf.gather(products, rows * count + columns, axis=1), backward
