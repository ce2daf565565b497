"""A core as a set of kernels on NumPy's or CuPy's arrays, in the place of `kernels/compiled` and its ops."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64

import numpy as np

from densedemo.arrays import Nest, Tensor
from densedemo.kernels.conformance.subject import Subject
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
    all_of,
)
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.requests import AnyRequest, PackedRequest, Request
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Refusal, Shard, ShardSpec
from densedemo.kernels.tables import TableShape
from tools.gpu_check import ctypes_core as c
from tools.gpu_check.array_shard import ArrayShard, handles
from tools.gpu_check.ctypes_core import Batch, Core, array_of, on_host


def subject_of(core: Core, name: str) -> Subject:
    """Returns the core as the conformance suite takes it."""
    return Subject(ArrayKernels(core, name), core.xp.array, core.to_host, core.xp.array)


def _outputs(core: Core, requests: Sequence[AnyRequest]) -> list[Tensor]:
    """Allocates each request's output."""
    bags = [
        len(r.keys) // sum(r.bag_sizes) if r.splits is None else len(r.splits) - 1 for r in requests
    ]
    widths = [sum(table.width for table in request.tables) for request in requests]
    return [core.result(np.float32, *shape) for shape in zip(bags, widths, strict=True)]


def _features(
    core: Core,
    requests: Sequence[AnyRequest],
    numbers: dict[TableShape, int],
    **arrays: Sequence[Tensor],
) -> list[c.Feature]:
    """Describes the requests, with these of a feature's arrays for each. `numbers` has the tables' places."""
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
    """Yields a feature for each segment of an exchanged buffer."""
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
    def __init__(self, core: Core, requests: Sequence[AnyRequest], routing: Routing) -> None:
        tables, workers = routing.tables, routing.workers
        self._core, self._requests, self._routing = core, requests, routing
        fields = zip(tables, routing.core_fields(requests), strict=True)
        specs = [c.TableSpec(table.width, workers, *own) for table, own in fields]
        self._specs = array_of(c.TableSpec, specs)
        self._positions = [core.result(np.int32, len(request.keys)) for request in requests]
        self._keys = core.result(np.int64, 2 * sum(map(len, self._positions)))
        self.counts = core.result(np.int64, workers, 2, len(tables))
        self.bounds = core.result(np.int64, len(tables), 2)
        batch = self._batch(routing.as_routed(requests), positions=self._positions)
        core.run("route", self._specs, batch, self._keys, self.counts, self.bounds)

    def keys(self, counts: Tensor) -> Tensor:
        return self._keys[: self._core.to_host(counts)[:, 0].sum()]

    def expand(self, vectors: Tensor) -> list[Tensor]:
        return self._expand(self._requests, self._positions, vectors)

    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        plain = all_of(Request, [self._requests[request]])[0].unpooled()
        return self._expand([plain], [self._positions[request]], vectors)[0]

    def reduce_gradients(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        host = self._core.to_host(counts)
        sums = self._core.result(
            np.float32, (host[:, 1] * [t.width for t in self._routing.tables]).sum()
        )
        batch = self._batch(self._requests, positions=self._positions, vectors=gradients)
        self._core.run("reduce_gradients", self._specs, batch, on_host(host), sums)
        return sums

    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        core, widths = self._core, [table.width for table in self._routing.tables]
        dense = core.result(np.float32, sum(map(reduced_floats, self._routing.replicated)))
        features = list(_segments(core, counts, widths, keys=self._keys, vectors=sums))
        core.run("densify", self._specs, Batch.of(features, len(widths)), dense)
        return dense

    def _expand(
        self, requests: Sequence[AnyRequest], positions: list[Tensor], reply: Tensor
    ) -> list[Tensor]:
        outputs = _outputs(self._core, requests)
        batch = self._batch(requests, positions=positions, vectors=outputs)
        self._core.run("expand", self._specs, batch, reply, len(reply))
        return outputs

    def _batch(self, requests: Sequence[AnyRequest], **arrays: Sequence[Tensor]) -> Batch:
        numbers = {table: i for i, table in enumerate(self._routing.tables)}
        features = _features(self._core, requests, numbers, **arrays)
        return Batch.of(features, len(self._routing.tables))


class ArrayKernels(CoreKernels):
    def __init__(self, core: Core, name: str) -> None:
        self.core, self.name = core, name
        self.on_gpu = hasattr(core.library, "dd_synchronize")

    def new_shard(self, spec: ShardSpec) -> ArrayShard:
        return ArrayShard(self.core, spec)

    def route(self, requests: Sequence[AnyRequest], routing: Routing) -> Route:
        return ArrayRoute(self.core, requests, routing)

    def unpack_keys(self, packed: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        keys, sizes = self.core.result(np.int64, packed.size), array_of(c_int64, bag_sizes)
        self.core.run("unpack_keys", packed, len(packed), sizes, len(bag_sizes), keys)
        return keys

    def lookup(self, asked: ReceivedKeys) -> tuple[Tensor, RowNumbers]:
        vectors = self.core.to_host(asked.counts)[:, 1]
        reply = self.core.result(np.float32, (vectors * [s.spec.width for s in asked.shards]).sum())
        rows = self._rows(asked)
        self.core.lookup(handles(asked.shards), self._batch(asked, rows=rows, vectors=reply), None)
        return reply, rows

    def lookup_local(self, asked: LocalRequests) -> tuple[list[Tensor], RowNumbers, Tensor]:
        outputs, rows = _outputs(self.core, asked.requests), self._rows(asked)
        bounds = self.core.result(np.int64, len(asked.shards), 2)
        self.core.lookup(
            handles(asked.shards), self._batch(asked, rows=rows, vectors=outputs), bounds
        )
        return outputs, rows, bounds

    def prefetch(self, asked: Asked) -> None:
        self.core.run("prefetch", handles(asked.shards), self._batch(asked))

    def insert_missing(self, asked: Asked, found: RowNumbers) -> tuple[RowNumbers, Tensor]:
        rows = self._rows(asked)
        refusals = self.core.result(np.float32, len(asked.shards), len(Refusal))
        batch = self._batch(asked, found=found, rows=rows)
        self.core.insert_missing(handles(asked.shards), batch, refusals)
        return rows, refusals

    def undo_insert(self, asked: Asked, found: RowNumbers) -> None:
        shards = all_of(ArrayShard, asked.shards)
        for feature in self.describe(asked, shards, found=found):
            if shards[feature.table].spec.grows:
                shards[feature.table].undo_insert(feature)

    def all_finite(self, arrays: Sequence[Tensor]) -> Tensor:
        verdict = self.core.result(np.float32)
        self.core.run("all_finite", self._floats(arrays), len(arrays), verdict)
        return verdict

    def update(
        self,
        lookups: Sequence[LookupGradients],
        step_of: Callable[[Shard], RowStep],
        scale: Tensor,
    ) -> None:
        shards = list(dict.fromkeys(shard for each in lookups for shard in each.asked.shards))
        features = []
        for asked, rows, gradients in lookups:
            features += self.describe(asked, shards, rows=rows, vectors=gradients)
        optimizers = array_of(c.Optimizer, [c.Optimizer.of(step_of(shard)) for shard in shards])
        batch = Batch.of(features, len(shards))
        self.core.update(handles(shards), optimizers, batch, self._scalar(scale))

    def roll_back(self, lookups: Sequence[tuple[Asked, RowNumbers]], when: Tensor) -> None:
        if when:
            shards = dict.fromkeys(shard for asked, _ in lookups for shard in asked.shards)
            for shard in all_of(ArrayShard, list(shards)):
                shard.set_clock(shard.clock() - 1)
            for asked, found in lookups:
                self.undo_insert(asked, found)

    def take_update_sums(self, shards: Sequence[Shard]) -> list[UpdateSums]:
        sums = np.zeros((len(shards), 2))
        self.core.run("take_update_sums", handles(shards), len(shards), on_host(sums))
        return [UpdateSums(int(rows), squares) for rows, squares in sums.tolist()]

    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        core, from_host = self.core, np.array(from_host, np.float32)
        starts = np.cumsum([0, *(tensor.size for tensor in tensors)]).tolist()
        joined = core.result(np.float32, starts[-1] + len(from_host))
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

    def check_step(self, checks: StepChecks) -> tuple[Tensor, Tensor]:
        scale = self.core.result(np.float32)
        verdict = self.core.result(np.float32, VERDICT_FIELDS + len(checks.summary))
        described = c.StepChecks(
            *(self._floats(checks.gradients), len(checks.gradients)),
            *(self._floats(checks.failed), len(checks.failed)),
            self._floats([checks.summary])[0],
            *(checks.totals, checks.stops, checks.halted, checks.loss_factor),
        )
        self.core.run("check_step", described, scale, verdict)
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
        factors = self.core.result(np.float32, feature.bags)
        self.core.run("bag_factors", feature, factors)
        return factors

    def narrow(self, values: Tensor, wire: str) -> Tensor:
        bits = self.core.result(np.float16, len(values))
        self.core.run("narrow", c.WIRE_TYPES.index(wire), values, len(values), bits)
        return bits

    def widen(self, bits: Tensor, wire: str) -> Tensor:
        values = self.core.result(np.float32, len(bits))
        self.core.run("widen", c.WIRE_TYPES.index(wire), bits, len(bits), values)
        return values

    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        core, samples, width = self.core, len(vectors[0]), vectors[0].shape[-1]

        def columns(tensors: Sequence[Tensor]) -> "ctypes.Array[c.Columns]":
            matrices: list[c.Columns] = []
            for tensor in tensors:
                flat, pitch = tensor.reshape(-1), math.prod(tensor.shape[1:])
                matrices += (
                    c.Columns(core.address(flat[i:]), pitch) for i in range(0, pitch, width)
                )
            return array_of(c.Columns, matrices)

        def backward(upstream: Tensor) -> list[Tensor]:
            gradients = [core.result(np.float32, *each.shape) for each in vectors]
            inputs = c.VectorList(columns(vectors), count, samples, width)
            core.run("pairwise_dots_gradient", inputs, upstream, columns(gradients))
            return gradients

        count = len(columns(vectors))
        dots = core.result(np.float32, samples, count * (count - 1) // 2)
        core.run("pairwise_dots", c.VectorList(columns(vectors), count, samples, width), dots)
        return dots, backward

    def describe(self, asked: Asked, shards: Sequence[Shard], **arrays: Nest) -> list[c.Feature]:
        """Returns the core's features, for a call on `shards`. Local requests take a list for each array."""
        numbers = [shards.index(shard) for shard in asked.shards]
        if isinstance(asked, ReceivedKeys):
            widths = [shard.spec.width for shard in asked.shards]
            found = _segments(self.core, asked.counts, widths, keys=asked.keys, **arrays)
            features = [feature for feature in found if feature.table not in asked.left_out]
            for feature in features:
                feature.table = numbers[feature.table]
            return features
        tables = dict(zip(asked.tables, numbers, strict=True))
        return _features(self.core, asked.requests, tables, **arrays)

    def _floats(self, arrays: Sequence[Tensor]) -> "ctypes.Array[c.Floats]":
        return array_of(c.Floats, [c.Floats(self.core.address(a), a.size) for a in arrays])

    def _scalar(self, number: Tensor) -> Tensor:
        return self.core.xp.asarray(number, np.float32)

    def _rows(self, asked: Asked) -> RowNumbers:
        if isinstance(asked, ReceivedKeys):
            return self.core.result(np.int64, len(asked.keys))
        return [self.core.result(np.int64, len(request.keys)) for request in asked.requests]

    def _batch(self, asked: Asked, **arrays: Nest) -> Batch:
        features = self.describe(asked, asked.shards, **arrays)
        return Batch.of(features, len(asked.shards), int(asked.training))
