"""The Python face of the C++ ops in `cc/`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.embedding.engine import Request, Rows
from densedemo.embedding.kernels.interface import Kernels, Received, Route, Shard, ShardSpec
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table


def _shaped(tensor: tf.Tensor, *shape: int | None) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor


class NativeShard(Shard):
    def __init__(self, ops: Any, spec: ShardSpec) -> None:
        self._ops, self.spec = ops, spec
        rows = -1 if spec.grows else len(spec.fixed_keys)
        fields = [spec.width, spec.workers, spec.fixed_keys.start, rows, spec.max_rows]
        with tf.device(spec.device):
            self.handle = ops.dense_demo_shard(np.array([*fields, spec.stream]), spec.unit)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._ops.dense_demo_reset_state(self.handle, np.array(widths, np.int64), fill)

    def clear(self) -> None:
        self._ops.dense_demo_clear(self.handle)

    def row_count(self) -> int:
        return int(self._ops.dense_demo_read(self.handle, [0, 0], 0).rows)

    def read(self, start: int, stop: int, matrices: int) -> Rows:
        found = [self._ops.dense_demo_read(self.handle, [start, stop], i) for i in range(matrices)]
        return found[0].keys.numpy(), [each.values.numpy() for each in found]

    def write(self, keys: np.ndarray, matrices: Sequence[np.ndarray]) -> bool:
        write = self._ops.dense_demo_write
        return not any(write(self.handle, keys, values, i) for i, values in enumerate(matrices))


class NativeRoute(Route):
    def __init__(
        self, ops: Any, requests: Sequence[Request], tables: list[Table], workers: int
    ) -> None:
        self._ops = ops
        self._widths = [request.table.width for request in requests]
        # Narrow rows are better gathered into a compact buffer first, and weights need that buffer.
        self.suits_direct = max(self._widths) >= 16 and all(r.weights is None for r in requests)
        self._layout = {
            "tables": [tables.index(request.table) for request in requests],
            "widths": [table.width for table in tables],
        }
        keys, counts, bounds, self._positions = ops.dense_demo_route(
            [request.keys for request in requests], workers=workers, **self._layout
        )
        self.keys, self.counts = _shaped(keys, None), _shaped(counts, workers, len(tables))
        self.bounds = _shaped(bounds, len(tables), 2)
        self._none = no_splits, no_weights = tf.zeros([0], tf.int64), tf.zeros([0])
        self._splits = [no_splits if r.splits is None else r.splits for r in requests]
        self._weights = [no_weights if r.weights is None else r.weights for r in requests]

    def direct_inputs(self, asked: Received) -> dict[str, Any]:
        return {
            "shards": [shard.handle for shard in asked.shards],
            "positions": self._positions,
            "splits": self._splits,
            "counts": asked.counts,
            "table_of": self._layout["tables"],
        }

    def with_shapes(self, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return [_shaped(out, None, width) for out, width in zip(outputs, self._widths, strict=True)]

    def expand(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        outputs = self._ops.dense_demo_expand(
            self._positions, self._splits, self._weights, vectors, widths=self._widths
        )
        return self.with_shapes(outputs)

    def unpooled(self, vectors: tf.Tensor, request: int) -> tf.Tensor:
        inputs = [[self._positions[request]], [self._none[0]], [self._none[1]], vectors]
        width = self._widths[request]
        return _shaped(self._ops.dense_demo_expand(*inputs, widths=[width])[0], None, width)

    def collapse(self, gradients: list[tf.Tensor]) -> tf.Tensor:
        inputs = [self._positions, self._splits, self._weights, gradients, self.counts]
        return _shaped(self._ops.dense_demo_collapse(*inputs, **self._layout), None)


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, ops: Any) -> None:
        self._ops = self.native_ops = ops

    def new_shard(self, spec: ShardSpec) -> Shard:
        return NativeShard(self._ops, spec)

    def route(self, requests: Sequence[Request], tables: list[Table], workers: int) -> Route:
        return NativeRoute(self._ops, requests, tables, workers)

    def serve(self, asked: Received) -> tuple[tf.Tensor, Any]:
        handles = [shard.handle for shard in asked.shards]
        vectors, rows = self._ops.dense_demo_serve(handles, asked.keys, asked.counts)
        return _shaped(vectors, None), rows

    def serve_directly(self, asked: Received, route: Route) -> tuple[list[tf.Tensor], Any] | None:
        assert isinstance(route, NativeRoute)
        if not route.suits_direct:
            return None
        outputs, rows = self._ops.dense_demo_local_lookup(
            keys=asked.keys, **route.direct_inputs(asked)
        )
        return route.with_shapes(outputs), rows

    def claim(self, asked: Received, found: Any) -> tuple[Any, tf.Tensor]:
        handles = [shard.handle for shard in asked.shards]
        if not any(shard.spec.grows for shard in asked.shards):
            return found, tf.zeros([len(handles)])
        rows, full = self._ops.dense_demo_claim(handles, asked.keys, asked.counts, found)
        return rows, _shaped(full, len(handles))

    def update(
        self,
        lookups: Sequence[tuple[Received, Any, Any]],
        rule: Rule,
        rate: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        step = tf.stack([rate, scale, 1 - rule.beta_1, 1 - rule.beta_2, rule.epsilon])
        uses = Counter(shard for asked, _, _ in lookups for shard in asked.shards)
        collapsed = []
        for asked, rows, gradients in lookups:
            if tf.is_tensor(gradients):
                collapsed.append((asked, rows, gradients))
                continue
            route, of_outputs = gradients
            if any(uses[shard] > 1 for shard in asked.shards):
                collapsed.append((asked, rows, route.collapse(of_outputs)))
            else:
                self._ops.dense_demo_local_update(
                    rows=rows,
                    step=step,
                    gradients=of_outputs,
                    rule=rule.name,
                    **route.direct_inputs(asked),
                )
        members = [shard for asked, _, _ in collapsed for shard in asked.shards]
        if shards := list(dict.fromkeys(members)):
            self._ops.dense_demo_update(
                [shard.handle for shard in shards],
                [rows for _, rows, _ in collapsed],
                [asked.counts for asked, _, _ in collapsed],
                [gradients for _, _, gradients in collapsed],
                step,
                members=[shards.index(shard) for shard in members],
                rule=rule.name,
            )
