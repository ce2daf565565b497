"""A core's kernels, each as one TensorFlow op."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.kernels.compiled.ops import Ops, bags_of, layout_of, on_host
from densedemo.kernels.compiled.route import CompiledRoute
from densedemo.kernels.compiled.shard import CompiledShard, ShardGroups
from densedemo.kernels.interface import (
    VERDICT_FIELDS,
    Asked,
    CoreKernels,
    LocalRequests,
    LookupGradients,
    ReceivedKeys,
    RowNumbers,
    StepChecks,
    UpdateSums,
)
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Refusal, Shard, ShardSpec
from densedemo.kernels.tables import TableShape
from densedemo.runtime.devices import HOST

_NARROWEST_LOCAL_ROW = 16  # on a CPU, narrower ones are better gathered into a compact buffer first


class CompiledKernels(CoreKernels):
    def __init__(self, module: ModuleType, core: str) -> None:
        self.name, self.on_gpu = core, core != "native"
        self._ops = Ops(module, core)
        self.layers = FusedLayers(self._ops)
        self._groups = ShardGroups(self._ops)

    def new_shard(self, spec: ShardSpec) -> CompiledShard:
        return CompiledShard(self._ops, self._groups, spec)

    def unpack_keys(self, packed: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        return self._ops.unpack_keys(packed, bag_sizes=list(bag_sizes))

    def route(self, requests: Sequence[AnyRequest], routing: Routing) -> Route:
        return CompiledRoute(self._ops, requests, routing)

    def lookup(self, asked: ReceivedKeys) -> tuple[Tensor, RowNumbers]:
        return self._ops.lookup(purpose=int(asked.training), **self._arguments(asked))

    def prefers_local(self, tables: Sequence[TableShape]) -> bool:
        return self.on_gpu or max(t.width for t in tables) >= _NARROWEST_LOCAL_ROW

    def lookup_local(self, asked: LocalRequests) -> tuple[list[Tensor], RowNumbers, Tensor]:
        inputs = self._arguments(asked) | bags_of(asked.requests)
        vectors, rows, bounds = self._ops.local_lookup(purpose=int(asked.training), **inputs)
        return vectors, rows, bounds

    def prefetch(self, asked: Asked) -> None:
        op = self._ops.local_prefetch if isinstance(asked, LocalRequests) else self._ops.prefetch
        op(**self._arguments(asked))

    def insert_missing(self, asked: Asked, found: RowNumbers) -> tuple[RowNumbers, Tensor]:
        if not any(shard.spec.grows for shard in asked.shards):
            return found, tf.zeros([len(asked.shards), len(Refusal)])
        is_local = isinstance(asked, LocalRequests)
        op = self._ops.local_insert_missing if is_local else self._ops.insert_missing
        rows, refusals = op(found=found, **self._arguments(asked))
        return rows, refusals

    def undo_insert(self, asked: Asked, found: RowNumbers, when: Tensor = True) -> None:
        if any(shard.spec.grows for shard in asked.shards):
            is_local = isinstance(asked, LocalRequests)
            op = self._ops.local_undo_insert if is_local else self._ops.undo_insert
            op(found=found, host_when=on_host(when, tf.bool), **self._arguments(asked))

    def roll_back(self, lookups: Sequence[tuple[Asked, RowNumbers]], when: Tensor) -> None:
        shards = list(dict.fromkeys(shard for asked, _ in lookups for shard in asked.shards))
        self._ops.rewind_clocks(host_when=when, **self._groups.arguments(shards))
        for asked, found in lookups:
            self.undo_insert(asked, found, when)

    def take_update_sums(self, shards: Sequence[Shard]) -> list[UpdateSums]:
        with tf.device(shards[0].spec.device):
            sums = self._ops.take_update_sums(**self._groups.arguments(shards))
        return [UpdateSums(int(rows), squares) for rows, squares in sums.numpy().tolist()]

    def all_finite(self, arrays: Sequence[Tensor]) -> Tensor:
        return self._ops.all_finite(list(arrays))

    def update(
        self,
        lookups: Sequence[LookupGradients],
        step_of: Callable[[Shard], RowStep],
        scale: Tensor,
    ) -> None:
        shards = list(dict.fromkeys(shard for each in lookups for shard in each.asked.shards))
        numbers = {shard: i for i, shard in enumerate(shards)}
        steps = list(dict.fromkeys(map(step_of, shards)))
        self._ops.update(
            rules=[step.rule.name for step in steps],
            rule_of=[steps.index(step_of(shard)) for shard in shards],
            host_settings=_settings(steps),
            scale=scale,
            **_local_gradients(lookups, numbers),
            **_received_gradients(lookups, numbers),
            **self._groups.arguments(shards),
        )

    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        return self._ops.concatenate(
            list(tensors), on_host(from_host, tf.float32), on_host(zeroed, tf.int64)
        )

    def check_step(self, checks: StepChecks) -> tuple[Tensor, Tensor]:
        scale, verdict = self._ops.check_step(
            list(checks.gradients),
            list(checks.failed),
            checks.summary,
            on_host(checks.halted, tf.bool),
            on_host(checks.loss_factor, tf.float32),
            totals=checks.totals,
            stops=checks.stops,
        )
        verdict.set_shape([VERDICT_FIELDS + checks.summary.shape[0]])
        return scale, verdict

    def step_dense(
        self,
        weights: Sequence[tf.Variable],
        states: Sequence[Sequence[tf.Variable]],
        gradients: Sequence[Tensor],
        step: RowStep,
        scale: Tensor,
    ) -> None:
        pairs = zip(weights, states, strict=True)
        handles = [variable.handle for weight, state in pairs for variable in (weight, *state)]
        self._ops.step_dense(
            handles,
            list(gradients),
            _settings([step]),
            scale,
            rule=step.rule.name,
            states=len(states[0]),
        )

    def assign(self, variables: Sequence[tf.Variable], values: Tensor) -> None:
        self._ops.assign([variable.handle for variable in variables], values)

    def bag_factors(self, request: Request) -> Tensor:
        layout = layout_of([request], request.tables)
        return self._ops.bag_factors([request.keys], **bags_of([request]), **layout)

    def narrow(self, values: Tensor, wire: str) -> Tensor:
        return self._ops.narrow(values, wire=wire)

    def widen(self, bits: Tensor, wire: str) -> Tensor:
        return self._ops.widen(bits, wire=wire)

    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        inputs = list(vectors)
        return self._ops.pairwise_dots(inputs), partial(self._ops.pairwise_dots_gradient, inputs)

    def _arguments(self, asked: Asked) -> dict[str, Nest]:
        """Returns the arguments that give an owner's op its shards and keys."""
        shards = self._groups.arguments(asked.shards)
        if isinstance(asked, ReceivedKeys):
            return {"keys": asked.keys, "host_counts": asked.counts, **shards}
        keys = [request.keys for request in asked.requests]
        return {"keys": keys, **layout_of(asked.requests, asked.tables), **shards}


def _settings(steps: Sequence[RowStep]) -> Tensor:
    with tf.device(HOST):
        return tf.stack([tf.cast(field, tf.float32) for step in steps for field in step.settings()])


def _local_gradients(
    lookups: Sequence[LookupGradients], numbers: dict[Shard, int]
) -> dict[str, Nest]:
    """Returns the arguments of the update for the local requests. `numbers` has each shard's place."""
    requests: list[AnyRequest] = []
    arguments: dict[str, Nest] = {"rows": [], "gradients": [], "table_of": []}
    for asked, rows, gradients in lookups:
        if isinstance(asked, LocalRequests):
            requests += asked.requests
            arguments["rows"] += rows
            arguments["gradients"] += gradients
            own_tables = layout_of(asked.requests, asked.tables)["table_of"]
            arguments["table_of"] += [numbers[asked.shards[i]] for i in own_tables]
    return arguments | {
        "keys": [request.keys for request in requests],
        "parts": [len(request.tables) for request in requests],
        "bag_sizes": [size for request in requests for size in request.bag_sizes],
        **bags_of(requests),
    }


def _received_gradients(
    lookups: Sequence[LookupGradients], numbers: dict[Shard, int]
) -> dict[str, Nest]:
    """Returns the arguments of the update for the keys that came in exchanges."""
    received = [(a, rows, sums) for a, rows, sums in lookups if isinstance(a, ReceivedKeys)]
    return {
        "members": [
            -1 if i in asked.left_out else numbers[shard]
            for asked, _, _ in received
            for i, shard in enumerate(asked.shards)
        ],
        "member_widths": [shard.spec.width for asked, _, _ in received for shard in asked.shards],
        "received_keys": [asked.keys for asked, _, _ in received],
        "received_rows": [rows for _, rows, _ in received],
        "received_gradients": [sums for _, _, sums in received],
        "host_counts": [asked.counts for asked, _, _ in received],
    }
