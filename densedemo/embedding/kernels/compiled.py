"""The native and the CUDA kernels, through the TensorFlow ops of `csrc/ops`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.kernels import buffers
from densedemo.embedding.kernels.interface import Kernels, Local, Received, Route, Shard, ShardSpec
from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Refusal, Request, Rows
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table

_NARROWEST_LOCAL_ROW = 16  # on a CPU, narrower ones are better gathered into a compact buffer first


class Ops:
    """The ops on one core: `ops.route(...)` runs DenseDemoRoute."""

    def __init__(self, module: Any, core: str) -> None:
        self._module, self.core = module, core

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._module, f"dense_demo_{name}"), core=self.core)


def _shards(shards: Sequence["CompiledShard"]) -> dict[str, Any]:
    return {"shards": [s.handle for s in shards], "widths": [s.spec.width for s in shards]}


def _table_of(requests: Sequence[Request], tables: list[Table]) -> list[int]:
    numbers = {table: i for i, table in enumerate(tables)}
    return [numbers[request.table] for request in requests]


def _bags(requests: Sequence[Request]) -> dict[str, Any]:
    no_splits, no_weights = tf.zeros([0], tf.int64), tf.zeros([0])
    sizes = [1 if r.splits is None else r.bag_size or 0 for r in requests]
    return {
        "bag_sizes": sizes,
        "splits": [no_splits if n else r.splits for r, n in zip(requests, sizes, strict=True)],
        "weights": [no_weights if r.weights is None else r.weights for r in requests],
        "combiners": [request.combiner for request in requests],
    }


class CompiledShard(Shard):
    def __init__(self, ops: Ops, spec: ShardSpec) -> None:
        self._ops, self.spec, self._widths = ops, spec, [spec.width]
        with tf.device(spec.device):
            self.handle = ops.create(np.array(spec.integers(), np.int64), spec.unit)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._ops.reset_state(self.handle, np.array(widths, np.int64), fill)
        self._widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._ops.clear(self.handle)

    def reseed(self, spec: ShardSpec) -> None:
        self._ops.reseed(self.handle, np.int64(spec.seed), spec.unit)
        self.spec = spec

    def row_count(self) -> int:
        return int(self._ops.row_count(self.handle))

    def read(self, start: int, stop: int, matrices: int) -> Rows:
        parts = [[i, self._widths[i], start, stop - start] for i in range(matrices)]
        found = [self._ops.read(self.handle, np.array(part, np.int64)) for part in parts]
        return found[0].keys.numpy(), [each.values.numpy() for each in found]

    def write(self, keys: np.ndarray, matrices: Sequence[np.ndarray]) -> Refusal | None:
        unknown = np.full(len(keys), -1, np.int64)
        (rows,), refusals = self._ops.local_claim(
            keys=[keys], found=[unknown], table_of=[0], **_shards([self])
        )
        for reason in np.flatnonzero(refusals):
            return Refusal(int(reason))
        for number, values in enumerate(matrices):
            self._ops.write(self.handle, number, rows, values)
        return None

    def erase(self, keys: tf.Tensor) -> None:
        self._ops.erase(self.handle, keys)


class CompiledRoute(Route):
    def __init__(
        self, ops: Ops, requests: Sequence[Request], tables: list[Table], workers: int
    ) -> None:
        self._ops, self._requests = ops, requests
        self._layout = {
            "table_of": _table_of(requests, tables),
            "widths": [table.width for table in tables],
        }
        self._keys, self.counts, self.bounds, self._positions = ops.route(
            [request.keys for request in requests],
            workers=workers,
            lowest_keys=[table.valid_keys[0] for table in tables],
            highest_keys=[table.valid_keys[1] for table in tables],
            **self._layout,
        )

    def keys(self, counts: tf.Tensor) -> tf.Tensor:
        with tf.device(counts.device):
            start, size = tf.zeros([1], tf.int64), tf.reduce_sum(counts)[tf.newaxis]
        return tf.slice(self._keys, start, size)

    def expand(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        bags = _bags(self._requests)
        return self._ops.expand(self._positions, reply=vectors, **bags, **self._layout)

    def unpooled(self, vectors: tf.Tensor, request: int) -> tf.Tensor:
        plain = self._requests[request].unpooled()
        layout = {"table_of": [0], "widths": [plain.table.width]}
        positions = [self._positions[request]]
        return self._ops.expand(positions, reply=vectors, **_bags([plain]), **layout)[0]

    def collapse(self, gradients: list[tf.Tensor], counts: tf.Tensor) -> tf.Tensor:
        inputs = {"gradients": gradients, "host_counts": counts, **_bags(self._requests)}
        return self._ops.collapse(self._positions, **inputs, **self._layout)


class CompiledKernels(Kernels):
    def __init__(self, module: Any, core: str) -> None:
        self.name, self._ops = core, Ops(module, core)

    def new_shard(self, spec: ShardSpec) -> Shard:
        return CompiledShard(self._ops, spec)

    def route(
        self, requests: Sequence[Request], tables: list[Table], placement: Placement
    ) -> Route:
        return CompiledRoute(self._ops, requests, tables, placement.owners)

    def serve(self, asked: Received) -> tuple[tf.Tensor, Any]:
        return self._ops.serve(keys=asked.keys, host_counts=asked.counts, **_shards(asked.shards))

    def suits_local(self, tables: list[Table]) -> bool:
        return self.name != "native" or max(t.width for t in tables) >= _NARROWEST_LOCAL_ROW

    def serve_locally(self, asked: Local) -> tuple[list[tf.Tensor], Any, tf.Tensor]:
        vectors, rows, bounds = self._ops.local_lookup(
            keys=[request.keys for request in asked.requests],
            table_of=_table_of(asked.requests, asked.tables),
            **_bags(asked.requests),
            **_shards(asked.shards),
        )
        return vectors, rows, bounds

    def claim(self, asked: Received | Local, found: Any) -> tuple[Any, tf.Tensor]:
        if not any(shard.spec.grows for shard in asked.shards):
            return found, checks.no_refusals(len(asked.shards))
        inputs = {"found": found, **_shards(asked.shards)}
        if isinstance(asked, Received):
            rows, refusals = self._ops.claim(keys=asked.keys, host_counts=asked.counts, **inputs)
        else:
            keys, tables = [r.keys for r in asked.requests], _table_of(asked.requests, asked.tables)
            rows, refusals = self._ops.local_claim(keys=keys, table_of=tables, **inputs)
        return rows, refusals

    def missing_keys(self, asked: Received | Local, found: Any) -> list[tf.Tensor]:
        if isinstance(asked, Received):
            keys, rows = (buffers.by_table(flat, asked.counts) for flat in (asked.keys, found))
        else:
            keys = buffers.join_by_table(asked.requests, [r.keys for r in asked.requests])
            rows = buffers.join_by_table(asked.requests, found)
        return [tf.gather(k, tf.where(r < 0)[:, 0]) for k, r in zip(keys, rows, strict=True)]

    def update(
        self,
        lookups: Sequence[tuple[Received | Local, Any, Any]],
        rule: Rule,
        rate: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        shards = list(dict.fromkeys(shard for asked, _, _ in lookups for shard in asked.shards))
        numbers = {shard: i for i, shard in enumerate(shards)}
        local = [(a, rows, gradients) for a, rows, gradients in lookups if isinstance(a, Local)]
        received = [(a, rows, sums) for a, rows, sums in lookups if isinstance(a, Received)]
        settings = tf.stack(rule.settings(rate, scale))
        self._ops.update(
            rules=[rule.name] * len(shards),
            settings=[settings] * len(shards),
            table_of=[
                numbers[asked.shards[i]]
                for asked, _, _ in local
                for i in _table_of(asked.requests, asked.tables)
            ],
            rows=[each for _, rows, _ in local for each in rows],
            gradients=[each for _, _, gradients in local for each in gradients],
            members=[numbers[shard] for asked, _, _ in received for shard in asked.shards],
            received_rows=[rows for _, rows, _ in received],
            received_gradients=[gradients for _, _, gradients in received],
            host_counts=[asked.counts for asked, _, _ in received],
            **_bags([request for asked, _, _ in local for request in asked.requests]),
            **_shards(shards),
        )

    def bag_factors(self, request: Request) -> tf.Tensor:
        layout = {"table_of": [0], "widths": [request.table.width]}
        return self._ops.bag_factors([request.keys], **_bags([request]), **layout)

    def narrow(self, values: tf.Tensor, wire: str) -> tf.Tensor:
        return self._ops.narrow(values, wire=wire)

    def widen(self, bits: tf.Tensor, wire: str) -> tf.Tensor:
        return self._ops.widen(bits, wire=wire)

    def pairwise_dots(
        self, vectors: Sequence[tf.Tensor]
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        inputs = list(vectors)
        return self._ops.pair_dots(inputs), partial(self._ops.pair_dots_gradient, inputs)
