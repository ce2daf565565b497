"""A bare core as a set of kernels: what `compiled.py` and the ops are to TensorFlow, for arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from densedemo.embedding.placement.replicated import reduced_floats
from densedemo.embedding.request import AnyRequest, PackedRequest, Refusal, Request, Tensor
from densedemo.embedding.table import Table
from densedemo.kernels.conformance.job import Subject
from densedemo.kernels.interface import (
    VERDICT_FIELDS,
    Evidence,
    Kernels,
    Local,
    Received,
    Route,
    Routing,
    Shard,
    ShardSpec,
)
from densedemo.kernels.rules import RowStep
from tools.gpu_check import ctypes_core as c
from tools.gpu_check.array_shard import ArrayShard, handles, result
from tools.gpu_check.ctypes_core import Core, array_of


def subject_of(core: Core, name: str) -> Subject:
    return Subject(ArrayKernels(core, name), core.xp.array, core.to_host, core.xp.array)


def _outputs(core: Core, requests: Sequence[AnyRequest]) -> list[Tensor]:
    bags = [
        len(r.keys) // sum(r.bag_sizes) if r.splits is None else len(r.splits) - 1 for r in requests
    ]
    widths = [sum(table.width for table in request.tables) for request in requests]
    return [result(core, np.float32, *shape) for shape in zip(bags, widths, strict=True)]


def _features(
    core: Core,
    requests: Sequence[AnyRequest],
    numbers: dict[Table, int],
    **arrays: Sequence[Tensor],
) -> list[c.Feature]:
    features = []
    for i, request in enumerate(requests):
        own = {name: each[i] for name, each in arrays.items()}
        if isinstance(request, PackedRequest):
            features += core.packed([numbers[table] for table in request.tables], request, **own)
        else:
            features.append(core.feature(numbers[request.table], request, **own))
    return features


def _segments(
    core: Core, counts: Tensor, widths: list[int], **arrays: Tensor
) -> Iterator[c.Feature]:
    """A feature for each segment of an exchanged buffer."""
    word = first_float = 0
    for of_worker in core.to_host(counts):
        for table, (words, vectors) in enumerate(of_worker.T):
            at = {
                n: core.address(a[first_float if n == "vectors" else word :])
                for n, a in arrays.items()
            }
            if words == vectors:
                yield c.Feature(table, words, words, 1, distinct=1, **at)
            else:
                keys = words - vectors - 1
                yield c.Feature(
                    table, keys, vectors, splits=core.address(arrays["keys"][word + keys :]), **at
                )
            word, first_float = word + words, first_float + vectors * widths[table]


class ArrayRoute(Route):
    def __init__(self, core: Core, requests: Sequence[Request], routing: Routing) -> None:
        tables, workers, self._replicated = routing.tables, routing.workers, routing.replicated
        self._core, self._requests, self._tables = core, requests, tables
        fields = zip(tables, routing.fields(requests), strict=True)
        specs = [c.TableSpec(table.width, workers, *own) for table, own in fields]
        self._specs = array_of(c.TableSpec, specs)
        self._positions = [result(core, np.int32, len(request.keys)) for request in requests]
        self._keys = result(core, np.int64, 2 * sum(map(len, self._positions)))
        self.counts = result(core, np.int64, workers, 2, len(tables))
        self.bounds = result(core, np.int64, len(tables), 2)
        batch = self._batch(routing.as_routed(requests), positions=self._positions)
        core.run("route", self._specs, batch, self._keys, self.counts, self.bounds)

    def keys(self, counts: Tensor) -> Tensor:
        return self._keys[: self._core.to_host(counts)[:, 0].sum()]

    def expand(self, vectors: Tensor) -> list[Tensor]:
        return self._expand(self._requests, self._positions, vectors)

    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        plain = self._requests[request].unpooled()
        return self._expand([plain], [self._positions[request]], vectors)[0]

    def collapse(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        host = self._core.to_host(counts)
        sums = result(self._core, np.float32, (host[:, 1] * [t.width for t in self._tables]).sum())
        batch = self._batch(self._requests, positions=self._positions, vectors=gradients)
        self._core.run("collapse", self._specs, batch, c_void_p(host.ctypes.data), sums)
        return sums

    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        core, widths = self._core, [table.width for table in self._tables]
        dense = result(core, np.float32, sum(map(reduced_floats, self._replicated)))
        features = list(_segments(core, counts, widths, keys=self._keys, vectors=sums))
        core.run("densify", self._specs, core.batch(features, len(widths)), dense)
        return dense

    def _expand(self, requests: Sequence[Request], positions: Any, reply: Tensor) -> list[Tensor]:
        outputs = _outputs(self._core, requests)
        batch = self._batch(requests, positions=positions, vectors=outputs)
        self._core.run("expand", self._specs, batch, reply, len(reply))
        return outputs

    def _batch(self, requests: Sequence[AnyRequest], **arrays: Sequence[Tensor]) -> c.Batch:
        numbers = {table: i for i, table in enumerate(self._tables)}
        features = _features(self._core, requests, numbers, **arrays)
        return self._core.batch(features, len(self._tables))


class ArrayKernels(Kernels):
    packs = pools = is_core = True

    def __init__(self, core: Core, name: str) -> None:
        self.core, self.name = core, name

    def new_shard(self, spec: ShardSpec) -> Shard:
        return ArrayShard(self.core, spec)

    def route(self, requests: Sequence[Request], routing: Routing) -> Route:
        return ArrayRoute(self.core, requests, routing)

    def unpack_keys(self, packed: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        keys, sizes = result(self.core, np.int64, packed.size), array_of(c_int64, bag_sizes)
        self.core.run("unpack_keys", packed, len(packed), sizes, len(bag_sizes), keys)
        return keys

    def serve(self, asked: Received) -> tuple[Tensor, Any]:
        floats = (
            self.core.to_host(asked.counts)[:, 1] * [s.spec.width for s in asked.shards]
        ).sum()
        reply = result(self.core, np.float32, floats)
        rows = result(self.core, np.int64, len(asked.keys))
        self._run("lookup", asked, None, rows=rows, vectors=reply)
        return reply, rows

    def suits_local(self, tables: list[Table]) -> bool:
        return True

    def serve_locally(self, asked: Local) -> tuple[list[Tensor], Any, Tensor]:
        outputs, rows = _outputs(self.core, asked.requests), self._rows(asked)
        bounds = result(self.core, np.int64, len(asked.shards), 2)
        self._run("lookup", asked, bounds, rows=rows, vectors=outputs)
        return outputs, rows, bounds

    def claim(self, asked: Received | Local, found: Any) -> tuple[Any, Tensor]:
        rows = self._rows(asked)
        refusals = result(self.core, np.float32, len(asked.shards), len(Refusal))
        self._run("claim", asked, refusals, found=found, rows=rows)
        return rows, refusals

    def discard(self, asked: Received | Local, found: Any) -> None:
        for feature in self.describe(asked, asked.shards, found=found):
            if (shard := asked.shards[feature.table]).spec.grows:
                arrays = c_void_p(feature.keys), c_void_p(feature.found)
                self.core.run("erase", shard.handle, *arrays, feature.count)

    def probe(self, arrays: Sequence[Tensor]) -> Tensor:
        verdict = result(self.core, np.float32)
        self.core.run("probe", self._described(arrays), len(arrays), verdict)
        return verdict

    def update(
        self,
        lookups: Sequence[tuple[Any, Any, Any]],
        step_of: Callable[[Any], RowStep],
        scale: Tensor,
    ) -> None:
        shards = list(dict.fromkeys(shard for asked, _, _ in lookups for shard in asked.shards))
        features = [
            feature
            for asked, rows, gradients in lookups
            for feature in self.describe(asked, shards, rows=rows, vectors=gradients)
        ]
        optimizers = array_of(c.Optimizer, [c.Optimizer.of(step_of(shard)) for shard in shards])
        batch = self.core.batch(features, len(shards))
        self.core.run("update", handles(shards), optimizers, batch, self._scalar(scale))

    def take_back(self, lookups: Sequence[tuple[Any, Any]], when: Tensor) -> None:
        if when:
            for shard in dict.fromkeys(shard for asked, _ in lookups for shard in asked.shards):
                (clock,) = shard.call("clock", np.array([-1, 0]))
                shard.call("clock", np.array([clock - 1, 0]))
            for asked, found in lookups:
                self.discard(asked, found)

    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        core, from_host = self.core, np.array(from_host, np.float32)
        starts = np.cumsum([0, *(tensor.size for tensor in tensors)]).tolist()
        joined = result(core, np.float32, starts[-1] + len(from_host))
        pieces = [
            c.Piece(
                core.address(t if i >= zeroed else None), core.address(joined[starts[i] :]), t.size
            )
            for i, t in enumerate(tensors)
        ]
        last = c.Piece(from_host.ctypes.data, core.address(joined[starts[-1] :]), len(from_host))
        core.run("copy", array_of(c.Piece, pieces), len(pieces), last)
        return joined

    def assign(self, variables: Sequence[Tensor], values: Tensor) -> None:
        core, starts = self.core, np.cumsum([0, *(each.size for each in variables)]).tolist()
        pieces = [
            c.Piece(core.address(values[start:]), core.address(variable), variable.size)
            for variable, start in zip(variables, starts, strict=False)
        ]
        core.run("copy", array_of(c.Piece, pieces), len(pieces), None)

    def judge(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        scale = result(self.core, np.float32)
        verdict = result(self.core, np.float32, VERDICT_FIELDS + len(evidence.summary))
        described = c.Evidence(
            *(self._described(evidence.gradients), len(evidence.gradients)),
            *(self._described(evidence.failed), len(evidence.failed)),
            self._described([evidence.summary])[0],
            *(evidence.totals, evidence.stops, evidence.halted, evidence.loss_factor),
        )
        self.core.run("judge", described, scale, verdict)
        return scale, verdict

    def step_dense(
        self,
        weights: Sequence[Tensor],
        states: Sequence[Sequence[Tensor]],
        gradients: Sequence[Tensor],
        step: RowStep,
        scale: Tensor,
    ) -> None:
        core, flat = self.core, self.concatenate(gradients)
        starts = np.cumsum([0, *(weight.size for weight in weights)]).tolist()
        described = [
            c.DenseWeight(*map(core.address, (w, *(*state, None, None)[:2], flat[start:])), w.size)
            for w, state, start in zip(weights, states, starts, strict=False)
        ]
        arrays = array_of(c.DenseWeight, described), len(described)
        core.run("step_dense", c.Optimizer.of(step), len(states[0]), *arrays, self._scalar(scale))

    def bag_factors(self, request: Request) -> Tensor:
        feature = self.core.feature(0, request)
        factors = result(self.core, np.float32, feature.bags)
        self.core.run("bag_factors", feature, factors)
        return factors

    def narrow(self, values: Tensor, wire: str) -> Tensor:
        bits = result(self.core, np.float16, len(values))
        self.core.run("narrow", c.WIRE_TYPES.index(wire), values, len(values), bits)
        return bits

    def widen(self, bits: Tensor, wire: str) -> Tensor:
        values = result(self.core, np.float32, len(bits))
        self.core.run("widen", c.WIRE_TYPES.index(wire), bits, len(bits), values)
        return values

    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        core, samples, width = self.core, len(vectors[0]), vectors[0].shape[-1]

        def columns(tensors: Sequence[Tensor]) -> Any:
            found = [
                c.Columns(core.address(tensor.reshape(-1)[first:]), pitch)
                for tensor in tensors
                for pitch in [math.prod(tensor.shape[1:])]
                for first in range(0, pitch, width)
            ]
            return array_of(c.Columns, found)

        def backward(upstream: Tensor) -> list[Tensor]:
            gradients = [result(core, np.float32, *each.shape) for each in vectors]
            inputs = c.VectorList(columns(vectors), count, samples, width)
            core.run("pair_dots_gradient", inputs, upstream, columns(gradients))
            return gradients

        count = len(columns(vectors))
        dots = result(core, np.float32, samples, count * (count - 1) // 2)
        core.run("pair_dots", c.VectorList(columns(vectors), count, samples, width), dots)
        return dots, backward

    def describe(
        self, asked: Received | Local, shards: Sequence[Shard], **arrays: Any
    ) -> list[c.Feature]:
        """The core's features, for a call on `shards`. Local keys take a list for each array."""
        numbers = [shards.index(shard) for shard in asked.shards]
        if isinstance(asked, Received):
            widths = [shard.spec.width for shard in asked.shards]
            found = _segments(self.core, asked.counts, widths, keys=asked.keys, **arrays)
            features = [feature for feature in found if feature.table not in asked.left_out]
            for feature in features:
                feature.table = numbers[feature.table]
            return features
        tables = dict(zip(asked.tables, numbers, strict=True))
        return _features(self.core, asked.requests, tables, **arrays)

    def _described(self, arrays: Sequence[Tensor]) -> Any:
        return array_of(c.Floats, [c.Floats(self.core.address(a), a.size) for a in arrays])

    def _scalar(self, number: Tensor) -> Tensor:
        return self.core.xp.asarray(number, np.float32)

    def _rows(self, asked: Received | Local) -> Any:
        if isinstance(asked, Received):
            return result(self.core, np.int64, len(asked.keys))
        return [result(self.core, np.int64, len(request.keys)) for request in asked.requests]

    def _run(self, name: str, asked: Received | Local, found_out: Tensor, **arrays: Any) -> None:
        features = self.describe(asked, asked.shards, **arrays)
        batch = self.core.batch(features, len(asked.shards), int(asked.training))
        self.core.run(name, handles(asked.shards), batch, found_out)
