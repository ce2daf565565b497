"""The native and the CUDA kernels, through the TensorFlow ops of `csrc/ops`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.request import AnyRequest, Refusal, Request, Rows, tables_in
from densedemo.embedding.table import Table
from densedemo.kernels.interface import (
    VERDICT_FIELDS,
    CoreShard,
    Evidence,
    Kernels,
    Local,
    Purpose,
    Received,
    Route,
    Routing,
    Shard,
    ShardSpec,
)
from densedemo.kernels.rules import RowStep
from densedemo.runtime.devices import HOST

_NARROWEST_LOCAL_ROW = 16  # on a CPU, narrower ones are better gathered into a compact buffer first


class Ops:
    """The ops on one core: `ops.route(...)` runs DenseDemoRoute."""

    def __init__(self, module: Any, core: str) -> None:
        self._module, self.core = module, core

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._module, f"dense_demo_{name}"), core=self.core)


def _layout(requests: Sequence[AnyRequest], tables: Sequence[Table]) -> dict[str, Any]:
    """The attributes that `RequestLayout` in csrc/ops/requests.h reads."""
    numbers = {table: i for i, table in enumerate(tables)}
    return {
        "parts": [len(request.tables) for request in requests],
        "table_of": [numbers[table] for request in requests for table in request.tables],
        "bag_sizes": [size for request in requests for size in request.bag_sizes],
        "widths": [table.width for table in tables],
    }


def _bags(requests: Sequence[AnyRequest]) -> dict[str, Any]:
    no_splits, no_weights = tf.zeros([0], tf.int64), tf.zeros([0])
    return {
        "splits": [no_splits if all(r.bag_sizes) else r.splits for r in requests],
        "weights": [no_weights if r.weights is None else r.weights for r in requests],
        "combiners": [request.combiner for request in requests],
    }


def _on_host(value: Any, dtype: tf.DType) -> tf.Tensor:
    """For an argument named host_*. A constant would otherwise be made on the GPU, and copied back."""
    with tf.device(HOST):
        return tf.convert_to_tensor(value, dtype)


def _settings(steps: Sequence[RowStep]) -> tf.Tensor:
    with tf.device(HOST):
        return tf.stack([tf.cast(field, tf.float32) for step in steps for field in step.settings()])


class _Groups:
    """Gives an op its shards in one handle, which is kept until one of them is freed."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._groups: dict[tuple[int, ...], tf.Tensor] = {}  # by the shards' ids
        self._orders: dict[tuple[int, str], tf.Tensor] = {}  # by worker and device

    def of(self, shards: Sequence["CompiledShard"]) -> dict[str, tf.Tensor]:
        key, spec = tuple(map(id, shards)), shards[0].spec
        worker = spec.owner, spec.device
        if key not in self._groups:
            with tf.init_scope(), tf.device(spec.device):
                self._groups[key] = self._ops.group([shard.handle for shard in shards])
                self._orders.setdefault(worker, self._ops.group([]))
            for shard in shards:
                weakref.finalize(shard, self._groups.pop, key, None).atexit = False
        return {"shard_group": self._groups[key], "shard_order": self._orders[worker]}


class CompiledShard(CoreShard):
    def __init__(self, ops: Ops, groups: _Groups, spec: ShardSpec) -> None:
        self._ops, self._groups, self.spec, self.widths = ops, groups, spec, [spec.width]
        with tf.device(spec.device):
            self.handle = ops.create(np.array(spec.integers(), np.int64), spec.unit)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._ops.reset_state(self.handle, np.array(widths, np.int64), fill)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._ops.clear(self.handle)

    def reseed(self, spec: ShardSpec) -> None:
        self._ops.reseed(self.handle, np.int64(spec.seed), spec.unit)
        self.spec = spec

    def row_count(self) -> int:
        return int(self._ops.row_count(self.handle))

    def call(self, function: str, words: Any) -> tf.Tensor:
        words, shards = tf.cast(words, tf.int64), self._groups.of([self])
        with tf.device(self.spec.device):
            result = getattr(self._ops, function)(
                host_words=words, widths=[self.spec.width], **shards
            )
        result.set_shape([self.RESULTS[function]])
        return result

    def read_matrix(
        self, matrix: int, width: int, start: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        keys, values = self._ops.read(
            self.handle, np.array([matrix, width, start, count], np.int64)
        )
        return keys.numpy(), values.numpy()

    def write_matrices(
        self, keys: np.ndarray, matrices: Mapping[int, np.ndarray], purpose: Purpose
    ) -> Refusal | None:
        layout = {"parts": [1], "table_of": [0], "bag_sizes": [1], "widths": [self.spec.width]}
        asked = {
            "keys": [keys],
            "found": [np.full(len(keys), -1, np.int64)],
            **layout,
            **self._groups.of([self]),
        }
        (rows,), refusals = self._ops.local_claim(purpose=purpose.value, **asked)
        for reason in np.flatnonzero(refusals):
            if self.spec.admit_after:
                self._ops.local_discard(host_when=True, **asked)
            return Refusal(int(reason))
        for number, values in matrices.items():
            self._ops.write(self.handle, number, rows, values)
        return None

    def freeze(self, wanted: np.ndarray, piece_rows: int = 0, budget: int = 0) -> None:
        self._ops.snapshot(self.handle, wanted, np.array([piece_rows, budget], np.int64))

    def take(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, Rows]:
        sizes = np.array([only_copies, piece_rows, sum(self.widths)], np.int64)
        count, *arrays = self._ops.take(self.handle, sizes)
        rows, keys, values = (np.asarray(memoryview(each)) for each in arrays)  # not copied
        return self._taken(int(count), rows, keys, values)

    def erase(self, keys: tf.Tensor) -> None:
        self._ops.erase(self.handle, keys)


class _Routed(NamedTuple):
    keys: tf.Tensor
    positions: list[tf.Tensor]  # by request


class CompiledRoute(Route):
    def __init__(self, ops: Ops, requests: Sequence[AnyRequest], routing: Routing) -> None:
        self._ops, self._requests, self._layout = ops, requests, _layout(requests, routing.tables)
        names = (
            "placements",
            "first_owners",
            "owners",
            "lowest_keys",
            "highest_keys",
            "vector_bytes",
        )
        columns = map(list, zip(*routing.fields(requests), strict=True))
        self._placing = {"workers": routing.workers, **dict(zip(names, columns, strict=True))}
        routed = routing.as_routed(requests)
        keys, self.counts, self.bounds, positions = ops.route(
            [request.keys for request in routed],
            **_bags(routed),
            **_layout(routed, routing.tables),
            **self._placing,
        )
        self.tensors = _Routed(keys, list(positions))

    def keys(self, counts: tf.Tensor) -> tf.Tensor:
        with tf.device(counts.device):
            start, size = tf.zeros([1], tf.int64), tf.reduce_sum(counts[:, 0])[tf.newaxis]
        return tf.slice(self.tensors.keys, start, size)

    def expand(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        bags = _bags(self._requests)
        return self._ops.expand(self.tensors.positions, reply=vectors, **bags, **self._layout)

    def unpooled(self, vectors: tf.Tensor, request: int) -> tf.Tensor:
        pooled, positions = self._requests[request], self.tensors.positions[request]
        assert isinstance(pooled, Request)
        plain = [pooled.unpooled()]
        layout = _layout(plain, pooled.tables)
        return self._ops.expand([positions], reply=vectors, **_bags(plain), **layout)[0]

    def collapse(self, gradients: list[tf.Tensor], counts: tf.Tensor) -> tf.Tensor:
        inputs = {"gradients": gradients, "host_counts": counts, **_bags(self._requests)}
        return self._ops.collapse(self.tensors.positions, **inputs, **self._layout)

    def densify(self, sums: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        widths = self._layout["widths"]
        return self._ops.densify(self.tensors.keys, sums, counts, widths=widths, **self._placing)


class CompiledKernels(Kernels):
    packs = pools = is_core = True

    def __init__(self, module: Any, core: str) -> None:
        self.name, self._ops = core, Ops(module, core)
        self._groups = _Groups(self._ops)

    def new_shard(self, spec: ShardSpec) -> Shard:
        return CompiledShard(self._ops, self._groups, spec)

    def unpack_keys(self, packed: tf.Tensor, bag_sizes: Sequence[int]) -> tf.Tensor:
        return self._ops.unpack_keys(packed, bag_sizes=list(bag_sizes))

    def route(self, requests: Sequence[AnyRequest], routing: Routing) -> Route:
        return CompiledRoute(self._ops, requests, routing)

    def serve(self, asked: Received) -> tuple[tf.Tensor, Any]:
        return self._ops.serve(purpose=int(asked.training), **self._describe(asked))

    def suits_local(self, tables: list[Table]) -> bool:
        return self.name != "native" or max(t.width for t in tables) >= _NARROWEST_LOCAL_ROW

    def serve_locally(self, asked: Local) -> tuple[list[tf.Tensor], Any, tf.Tensor]:
        inputs = self._describe(asked) | _bags(asked.requests)
        vectors, rows, bounds = self._ops.local_lookup(purpose=int(asked.training), **inputs)
        return vectors, rows, bounds

    def claim(self, asked: Received | Local, found: Any) -> tuple[Any, tf.Tensor]:
        if not any(shard.spec.grows for shard in asked.shards):
            return found, checks.no_refusals(len(asked.shards))
        op = self._ops.claim if isinstance(asked, Received) else self._ops.local_claim
        rows, refusals = op(found=found, **self._describe(asked))
        return rows, refusals

    def discard(self, asked: Received | Local, found: Any, when: tf.Tensor | bool = True) -> None:
        if any(shard.spec.grows for shard in asked.shards):
            op = self._ops.discard if isinstance(asked, Received) else self._ops.local_discard
            op(found=found, host_when=_on_host(when, tf.bool), **self._describe(asked))

    def take_back(self, lookups: Sequence[tuple[Received | Local, Any]], when: tf.Tensor) -> None:
        shards = list(dict.fromkeys(shard for asked, _ in lookups for shard in asked.shards))
        widths = [shard.spec.width for shard in shards]
        self._ops.rewind(host_when=when, widths=widths, **self._groups.of(shards))
        for asked, found in lookups:
            self.discard(asked, found, when)

    def probe(self, arrays: Sequence[tf.Tensor]) -> tf.Tensor:
        return self._ops.probe(list(arrays))

    def update(
        self,
        lookups: Sequence[tuple[Received | Local, Any, Any]],
        step_of: Callable[[Any], RowStep],
        scale: tf.Tensor,
    ) -> None:
        shards = list(dict.fromkeys(shard for asked, _, _ in lookups for shard in asked.shards))
        numbers = {shard: i for i, shard in enumerate(shards)}
        local = [(a, rows, gradients) for a, rows, gradients in lookups if isinstance(a, Local)]
        received = [(a, rows, sums) for a, rows, sums in lookups if isinstance(a, Received)]
        requests = [request for asked, _, _ in local for request in asked.requests]
        shard_of = {t: s for a, _, _ in local for t, s in zip(a.tables, a.shards, strict=True)}
        among_all = {
            "table_of": [numbers[shard_of[t]] for request in requests for t in request.tables],
            "widths": [shard.spec.width for shard in shards],
        }
        steps = list(dict.fromkeys(map(step_of, shards)))
        self._ops.update(
            rules=[step.rule.name for step in steps],
            rule_of=[steps.index(step_of(shard)) for shard in shards],
            host_settings=_settings(steps),
            scale=scale,
            keys=[request.keys for request in requests],
            rows=[each for _, rows, _ in local for each in rows],
            gradients=[each for _, _, gradients in local for each in gradients],
            members=[
                -1 if i in asked.left_out else numbers[shard]
                for asked, _, _ in received
                for i, shard in enumerate(asked.shards)
            ],
            member_widths=[shard.spec.width for asked, _, _ in received for shard in asked.shards],
            received_keys=[asked.keys for asked, _, _ in received],
            received_rows=[rows for _, rows, _ in received],
            received_gradients=[gradients for _, _, gradients in received],
            host_counts=[asked.counts for asked, _, _ in received],
            **(_layout(requests, tables_in(requests)) | among_all),
            **_bags(requests),
            **self._groups.of(shards),
        )

    def concatenate(
        self, tensors: Sequence[tf.Tensor], from_host: Any = (), zeroed: Any = 0
    ) -> tf.Tensor:
        return self._ops.concatenate(
            list(tensors), _on_host(from_host, tf.float32), _on_host(zeroed, tf.int64)
        )

    def judge(self, evidence: Evidence) -> tuple[tf.Tensor, tf.Tensor]:
        scale, verdict = self._ops.judge(
            list(evidence.gradients),
            list(evidence.failed),
            evidence.summary,
            _on_host(evidence.halted, tf.bool),
            _on_host(evidence.loss_factor, tf.float32),
            totals=evidence.totals,
            stops=evidence.stops,
        )
        verdict.set_shape([VERDICT_FIELDS + evidence.summary.shape[0]])
        return scale, verdict

    def step_dense(
        self,
        weights: Sequence[tf.Variable],
        states: Sequence[Sequence[tf.Variable]],
        gradients: Sequence[tf.Tensor],
        step: RowStep,
        scale: tf.Tensor,
    ) -> None:
        pairs = zip(weights, states, strict=True)
        self._ops.step_dense(
            [variable.handle for weight, state in pairs for variable in (weight, *state)],
            list(gradients),
            _settings([step]),
            scale,
            rule=step.rule.name,
            states=len(states[0]),
        )

    def assign(self, variables: Sequence[tf.Variable], values: tf.Tensor) -> None:
        self._ops.assign([variable.handle for variable in variables], values)

    def bag_factors(self, request: Request) -> tf.Tensor:
        layout = _layout([request], request.tables)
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

    def _describe(self, asked: Received | Local) -> dict[str, Any]:
        """The arguments that give an owner's op its shards and keys."""
        group = self._groups.of(asked.shards)
        if isinstance(asked, Local):
            keys = [request.keys for request in asked.requests]
            return {"keys": keys, **_layout(asked.requests, asked.tables), **group}
        widths = [shard.spec.width for shard in asked.shards]
        return {"keys": asked.keys, "host_counts": asked.counts, "widths": widths, **group}
