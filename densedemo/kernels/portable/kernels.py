"""The kernels in stock TensorFlow ops."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.kernels import buffers, pooling
from densedemo.kernels.interface import (
    Asked,
    Kernels,
    LookupGradients,
    ReceivedKeys,
    RowNumbers,
    StepChecks,
    UpdateSums,
    all_of,
)
from densedemo.kernels.portable.route import PortableRoute, length
from densedemo.kernels.portable.shard import PortableShard
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Refusal, Shard, ShardSpec


class _Found(NamedTuple):
    """The distinct keys asked of one shard. These kernels' `RowNumbers` are a list of them."""

    keys: Tensor
    rows: Tensor
    positions: Tensor | None  # of the keys as received; None if they came distinct


class PortableKernels(Kernels):
    name = "portable"

    def new_shard(self, spec: ShardSpec) -> Shard:
        return PortableShard(spec)

    def route(self, requests: Sequence[AnyRequest], routing: Routing) -> Route:
        return PortableRoute(all_of(Request, requests), routing)

    def lookup(self, asked: ReceivedKeys) -> tuple[Tensor, RowNumbers]:
        counts = asked.counts[:, 0]
        found, vectors = [], []
        for shard, received in zip(
            _shards(asked), buffers.by_table(asked.keys, counts), strict=True
        ):
            several = shard.spec.placement.workers > 1
            keys, positions = tf.unique(received, out_idx=tf.int64) if several else (received, None)
            found.append(_Found(keys, shard.rows_of(keys), positions))
            distinct = shard.gather(keys, found[-1].rows)
            vectors.append(tf.gather(distinct, positions) if several else distinct)
        return buffers.by_worker(vectors, counts), found

    def insert_missing(self, asked: Asked, found: RowNumbers) -> tuple[RowNumbers, Tensor]:
        inserted, full = [], []
        for shard, own in zip(_shards(asked), found, strict=True):
            rows, is_full = shard.insert_missing(own.keys, own.rows)
            inserted.append(own._replace(rows=rows))
            full.append(is_full)
        reasons = [float(reason is Refusal.TABLE_FULL) for reason in Refusal]
        return inserted, tf.stack(full)[:, tf.newaxis] * reasons

    def undo_insert(self, asked: Asked, found: RowNumbers) -> None:
        for shard, own in zip(_shards(asked), found, strict=True):
            if shard.spec.grows:
                shard.erase(tf.gather(own.keys, tf.where(own.rows < 0)[:, 0]))

    def all_finite(self, arrays: Sequence[Tensor]) -> Tensor:
        return tf.add_n([tf.reduce_sum(array) for array in arrays])

    def update(
        self,
        lookups: Sequence[LookupGradients],
        step_of: Callable[[Shard], RowStep],
        scale: Tensor,
    ) -> None:
        parts: dict[PortableShard, list[tuple[Tensor, Tensor]]] = {}
        for asked, found, flat in lookups:
            assert isinstance(asked, ReceivedKeys)
            shards = _shards(asked)
            matrices = buffers.matrices(flat, asked.counts[:, 0], [s.spec.width for s in shards])
            for i, shard in enumerate(shards):
                if i in asked.left_out:
                    continue
                (_, rows, positions), sums = found[i], matrices[i]
                if positions is not None:
                    sums = tf.math.unsorted_segment_sum(sums, positions, length(rows))
                parts.setdefault(shard, []).append((rows, sums))
        for shard, pairs in parts.items():
            rows, sums = (tf.concat(column, axis=0) for column in zip(*pairs, strict=True))
            if len(pairs) > 1:
                rows, positions = tf.unique(rows, out_idx=tf.int64)
                sums = tf.math.unsorted_segment_sum(sums, positions, length(rows))
            if shard.spec.placement.is_replicated:  # untouched rows come with a key that has none
                touched = tf.where(rows >= 0)[:, 0]
                rows, sums = tf.gather(rows, touched), tf.gather(sums, touched)
            shard.step(rows, sums * scale, step_of(shard))

    def take_update_sums(self, shards: Sequence[Shard]) -> list[UpdateSums]:
        return [shard.take_update_sums() for shard in all_of(PortableShard, shards)]

    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        flat = [tf.reshape(tensor, [-1]) for tensor in tensors]

        def with_zeros() -> list[Tensor]:
            return [tf.where(i < zeroed, tf.zeros_like(t), t) for i, t in enumerate(flat)]

        if tf.is_tensor(zeroed) or zeroed:
            flat = tf.nest.flatten(tf.cond(zeroed > 0, with_zeros, lambda: flat))
        return tf.concat([*flat, tf.convert_to_tensor(from_host, tf.float32)], 0)

    def check_step(self, checks: StepChecks) -> tuple[Tensor, Tensor]:
        totals, stops, rest = tf.split(checks.summary, [checks.totals, checks.stops, -1])
        squares = 2 * tf.add_n([tf.constant(0.0), *map(tf.nn.l2_loss, checks.gradients)])
        # Zero times what is not finite is NaN.
        overflowed = ~tf.math.is_finite(tf.reduce_sum(0.0 * totals) + squares)
        flags = [stops > 0, [checks.halted], *(tf.reshape(f, [-1]) for f in checks.failed)]
        stopped, samples = tf.reduce_any(tf.concat(flags, 0)), rest[0]
        steps = ~overflowed & ~stopped & (samples > 0)
        scale = tf.where(steps, 1 / (samples * checks.loss_factor), 0.0)
        fields = tf.cast([overflowed, stopped], tf.float32)
        return scale, tf.concat([[scale], fields, [squares], checks.summary], 0)

    def bag_factors(self, request: Request) -> Tensor:
        return pooling.bag_factors(request)

    def narrow(self, values: Tensor, wire: str) -> Tensor:
        return tf.bitcast(tf.cast(values, wire), tf.float16)

    def widen(self, bits: Tensor, wire: str) -> Tensor:
        return tf.cast(tf.bitcast(bits, wire), tf.float32)

    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        width = vectors[0].shape[-1]
        sizes = [math.prod(each.shape[1:]) for each in vectors]
        count = sum(sizes) // width
        rows, columns = np.tril_indices(count, -1)
        pair_at = np.full((count, count), len(rows))  # the diagonal reads a column of zeros
        pair_at[rows, columns] = pair_at[columns, rows] = np.arange(len(rows))
        flat = [tf.reshape(each, [-1, size]) for each, size in zip(vectors, sizes, strict=True)]
        stacked = tf.reshape(tf.concat(flat, axis=1), [-1, count, width])

        # This is one product with a symmetric matrix, where TensorFlow's own gradient takes two.
        def backward(upstream: Tensor) -> list[Tensor]:
            slopes = tf.gather(tf.pad(upstream, [[0, 0], [0, 1]]), pair_at, axis=1)
            parts = tf.split(tf.reshape(slopes @ stacked, [-1, count * width]), sizes, axis=1)
            return [tf.reshape(p, [-1, *v.shape[1:]]) for p, v in zip(parts, vectors, strict=True)]

        products = tf.reshape(tf.matmul(stacked, stacked, transpose_b=True), [-1, count * count])
        return tf.gather(products, rows * count + columns, axis=1), backward


def _shards(asked: Asked) -> list[PortableShard]:
    return all_of(PortableShard, asked.shards)
