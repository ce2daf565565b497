"""The asking worker's side of a lookup, in stock TensorFlow ops. Owners never pool.

Indices are int64 throughout, because TensorFlow keeps most int32 tensors on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.kernels import buffers, pooling
from densedemo.kernels.requests import Request
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.tables import TableShape

_XLA_WIDEST = 8
_XLA_FEWEST_KEYS = 1 << 17
_MAX_MARKED_ROWS = 1 << 16
_compiled_sum = tf.function(tf.math.unsorted_segment_sum, jit_compile=True, autograph=False)


def length(tensor: Tensor) -> Tensor:
    return tf.shape(tensor, tf.int64)[0]


def _split_like(joined: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    if len(parts) == 1:
        return [joined]
    return list(int64_ops.split(joined, tf.stack([length(part) for part in parts]), num=len(parts)))


class _Routed(NamedTuple):
    keys: list[Tensor]  # by table
    counts: Tensor  # [owner, table]
    positions: dict[int, Tensor]  # by request, into its table's keys


class PortableRoute(Route):
    def __init__(self, requests: Sequence[Request], routing: Routing) -> None:
        self._requests = requests
        self._tables = routing.tables
        self._replicated = routing.replicated
        self._members = [_requests_for(table, requests) for table in self._tables]
        by_request: dict[int, Tensor] = {}
        routed, counts, bounds = [], [], []
        for members, table in zip(self._members, self._tables, strict=True):
            parts = [requests[i].keys for i in members]
            dense = all(requests[i].splits is None for i in members)
            keys, positions, extremes = _distinct(tf.concat(parts, axis=0), table, dense)
            bounds.append(extremes)
            groups, placement = [keys], routing.placements[table]
            if placement.workers > 1:
                numbers = tf.range(length(keys))
                owners = tf.cast(placement.owner_of(keys), tf.int32)
                groups = tf.dynamic_partition(numbers, owners, placement.workers)
                order = tf.concat(groups, axis=0)
                places = tf.scatter_nd(order[:, tf.newaxis], numbers, tf.shape(keys, tf.int64))
                keys, positions = tf.gather(keys, order), tf.gather(places, positions)
            by_request.update(zip(members, _split_like(positions, parts), strict=True))
            routed.append(keys)
            counts.append(tf.stack([length(group) for group in groups]))
        self.tensors = _Routed(routed, tf.stack(counts, axis=1), by_request)
        self.counts = tf.stack([self.tensors.counts] * 2, axis=1)
        self.bounds = tf.stack(bounds)
        self._bags = {
            i: pooling.bag_of_key(r) for i, r in enumerate(requests) if r.splits is not None
        }

    def keys(self, counts: Tensor) -> Tensor:
        return buffers.by_worker(self.tensors.keys, self.tensors.counts)

    def expand(self, vectors: Tensor) -> list[Tensor]:
        outputs = []
        for i, (request, rows) in enumerate(zip(self._requests, self._rows(vectors), strict=True)):
            if request.splits is None:
                outputs.append(rows)
            else:
                bags = length(request.splits) - 1
                sums = tf.math.unsorted_segment_sum(
                    pooling.weighted(rows, request), self._bags[i], bags
                )
                outputs.append(pooling.combine(sums, request))
        return outputs

    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        return self._rows(vectors)[request]

    def reduce_gradients(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        gradients = list(map(pooling.combine, gradients, self._requests))
        per_key = [
            pooling.weighted(tf.gather(gradient, self._bags[i]), request)
            if i in self._bags
            else gradient
            for i, (request, gradient) in enumerate(zip(self._requests, gradients, strict=True))
        ]
        routed, sums = self.tensors, []
        for members, keys, table in zip(self._members, routed.keys, self._tables, strict=True):
            values = tf.concat([per_key[i] for i in members], axis=0)
            positions = tf.concat([routed.positions[i] for i in members], axis=0)
            narrow = table.width <= _XLA_WIDEST and not any(i in self._bags for i in members)
            add = _sum_narrow_rows if narrow else tf.math.unsorted_segment_sum
            sums.append(add(values, positions, length(keys)))
        return buffers.by_worker(sums, routed.counts)

    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        matrices = buffers.matrices(sums, self.tensors.counts, [t.width for t in self._tables])
        gradients, flags = [], []
        for table, keys, own in zip(self._tables, self.tensors.keys, matrices, strict=True):
            if table in self._replicated:  # a key outside it fails the step, by its bounds
                first, count = table.fixed_keys.start, len(table.fixed_keys)
                rows = (tf.clip_by_value(keys, *table.valid_keys) - first)[:, tf.newaxis]
                gradients.append(tf.reshape(tf.scatter_nd(rows, own, [count, table.width]), [-1]))
                flags.append(tf.scatter_nd(rows, tf.ones_like(keys, tf.float32), [count]))
        return tf.concat([*gradients, *flags], axis=0)

    def _rows(self, vectors: Tensor) -> list[Tensor]:
        """Returns for each request a vector for each of its keys."""
        widths = [table.width for table in self._tables]
        matrices = buffers.matrices(vectors, self.tensors.counts, widths)
        return [
            tf.gather(matrices[self._tables.index(request.table)], self.tensors.positions[i])
            for i, request in enumerate(self._requests)
        ]


def _requests_for(table: TableShape, requests: Sequence[Request]) -> list[int]:
    return [i for i, request in enumerate(requests) if request.table is table]


def _distinct(keys: Tensor, table: TableShape, dense: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the distinct keys, each key's position among them, and the smallest and largest key.

    Where keys far outnumber a fixed table's rows, marking rows beats hashing keys. That is
    compiled, and so is for dense keys only, like `_sum_narrow_rows`.
    """
    first, rows = table.fixed_keys.start, len(table.fixed_keys)

    def by_hashing() -> tuple[Tensor, Tensor, Tensor]:
        distinct, positions = tf.unique(keys, out_idx=tf.int64)
        return distinct, positions, _extremes(distinct)

    def by_marking() -> tuple[Tensor, Tensor, Tensor]:
        used, positions, extremes = _mark_rows(
            keys, tf.constant(first, tf.int64), tf.constant(rows, tf.int64)
        )
        return tf.where(used)[:, 0] + first, positions, extremes

    if not (dense and 0 < rows <= _MAX_MARKED_ROWS):
        return by_hashing()
    return tuple(tf.cond(length(keys) >= max(8 * rows, _XLA_FEWEST_KEYS), by_marking, by_hashing))


def _extremes(keys: Tensor) -> Tensor:
    return tf.stack([int64_ops.reduce_min(keys), tf.reduce_max(keys)])


@tf.function(jit_compile=True, autograph=False)
def _mark_rows(keys: Tensor, first: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns which rows are used, each key's position among those, and the extremes of the keys.

    A key outside the table counts as its nearest row, and shows in the extremes.
    """
    rows = tf.clip_by_value(keys, first, first + count - 1) - first
    used = tf.math.unsorted_segment_sum(tf.ones_like(rows, tf.float32), rows, count) > 0
    places = tf.cumsum(tf.cast(used, tf.int64), exclusive=True)
    return used, tf.gather(places, rows), _extremes(keys)


def _sum_narrow_rows(values: Tensor, positions: Tensor, count: Tensor) -> Tensor:
    """Returns a segment sum, by XLA if there are many rows.

    On a CPU that is over ten times as fast as the stock kernel, but XLA compiles anew for every shape. So
    it gets dense keys only, whose number follows the batch size, and the count of sums is rounded up to a
    power of four.
    """

    def compiled() -> Tensor:
        sizes = tf.constant([4**n for n in range(5, 17)], tf.int64)
        padded = int64_ops.reduce_min(tf.where(sizes >= count, sizes, sizes[-1]))
        return _compiled_sum(values, positions, padded)[:count]

    return tf.cond(
        length(positions) >= _XLA_FEWEST_KEYS,
        compiled,
        lambda: tf.math.unsorted_segment_sum(values, positions, count),
    )
