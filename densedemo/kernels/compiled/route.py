"""The asking worker's side of a lookup, on a core."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.kernels.compiled.ops import Ops, bags_of, layout_of
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.routing import Route, Routing

# The attributes that take the columns of `Routing.core_fields`.
_PLACING = ("placements", "first_owners", "owners", "lowest_keys", "highest_keys", "vector_bytes")


class _Routed(NamedTuple):
    words: Tensor  # longer than the counts say, since only the device knows those
    positions: list[Tensor]  # by request: where each key's vector lies in the reply


class CompiledRoute(Route):
    def __init__(self, ops: Ops, requests: Sequence[AnyRequest], routing: Routing) -> None:
        self._ops, self._requests = ops, requests
        self._layout = layout_of(requests, routing.tables)
        columns = map(list, zip(*routing.core_fields(requests), strict=True))
        self._placing = {"workers": routing.workers, **dict(zip(_PLACING, columns, strict=True))}
        routed = routing.as_routed(requests)
        words, self.counts, self.bounds, positions = ops.route(
            [request.keys for request in routed],
            **bags_of(routed),
            **layout_of(routed, routing.tables),
            **self._placing,
        )
        self.tensors = _Routed(words, list(positions))

    def keys(self, counts: Tensor) -> Tensor:
        with tf.device(counts.device):
            start, size = tf.zeros([1], tf.int64), tf.reduce_sum(counts[:, 0])[tf.newaxis]
        return tf.slice(self.tensors.words, start, size)

    def expand(self, vectors: Tensor) -> list[Tensor]:
        bags = bags_of(self._requests)
        return self._ops.expand(self.tensors.positions, reply=vectors, **bags, **self._layout)

    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        pooled, positions = self._requests[request], self.tensors.positions[request]
        assert isinstance(pooled, Request)
        plain = [pooled.unpooled()]
        layout = layout_of(plain, pooled.tables)
        return self._ops.expand([positions], reply=vectors, **bags_of(plain), **layout)[0]

    def reduce_gradients(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        inputs = {"gradients": gradients, "host_counts": counts, **bags_of(self._requests)}
        return self._ops.reduce_gradients(self.tensors.positions, **inputs, **self._layout)

    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        widths = self._layout["widths"]
        return self._ops.densify(self.tensors.words, sums, counts, widths=widths, **self._placing)
