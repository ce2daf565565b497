"""Finds where a step's numbers stopped being finite: in a feature, a label, a weight or a layer.

The failed step has changed nothing, so its batch is run once more, in a graph that also gives the size of
every tensor. From the loss or a gradient, the search then goes back along the tensors that are not finite.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.embedding import checks
from densedemo.errors import DivergedError
from densedemo.layers.preprocessing import layers_in
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner
from densedemo.training.step.gradients import run_tape
from densedemo.training.step.statistics import Statistics

_LAYER_TAG = re.compile(r"diagnosed_([0-9]+)_layer")
_HUGE = 1e5  # From this size on, an input or a weight is named as a likely cause of an overflow.
_TOO_LARGE_TO_SQUARE = 1e18


@dataclass(frozen=True)
class _Pass:
    """One worker's forward and backward pass, as tensors of the graph."""

    samples: Tensor
    loss: Tensor
    task_losses: Mapping[str, Tensor]
    gradients: Sequence[Tensor]
    lookups: Sequence[tuple[Tensor, str, Tensor | None]]  # Each output, its tables and its weights.


@contextmanager
def diagnosing(learner: Learner, batch: Nest) -> Iterator[None]:
    """Wraps a step on this batch. If that is not finite, all processes add to its error where that began."""
    try:
        yield
    except DivergedError as error:
        with watchdog.phase("diagnosing a step"):
            sentence = _diagnose(learner, batch)
        raise DivergedError(f"{error} {sentence}".rstrip()) from None


def _diagnose(learner: Learner, batch: Nest) -> str:
    """A collective that returns a sentence on where the trouble began, or "" if that is not found."""
    comm, graph = learner.context.comm, _Graph(learner)
    try:
        function = tf.function(graph.trace, autograph=False).get_concrete_function(
            batches.spec_of(batch)
        )
    except (AttributeError, TypeError, NotImplementedError):  # The model runs only eagerly.
        return ""
    sizes, samples = function(batch)
    search = _Search(graph, batch, sizes.numpy().tolist())
    found = comm.gather(
        lambda: search.earliest([p for p, n in zip(graph.passes, samples, strict=True) if n])
    )
    _, _, sentence = min(filter(None, found), default=(0, 0, ""))
    return sentence


class _Graph:
    """The traced step, with the tensors that its loss and gradients depend on. Tensors go by their names."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.layers = [
            each for each in layers_in(learner.model) if _may_be_renamed(each, learner.model)
        ]
        self.passes: list[_Pass] = []
        self.tensors: dict[str, Tensor] = {}
        self.positions: dict[str, int] = {}  # Of each op, in the order of their making.
        self.inputs: list[Tensor] = []  # As `tf.nest.flatten` gives the batch's.
        self.lookups: dict[str, tuple[str, Tensor | None]] = {}

    def trace(self, batch: Nest) -> tuple[Tensor, list[Tensor]]:
        """Returns the size of each of `tensors`, and each local worker's count of samples."""
        learner, comm = self._learner, self._learner.context.comm
        statistics, objective = Statistics(comm, learner.model), learner.objective.uncompiled()
        is_placed = isinstance(batch, batches.OnDevices)
        parts = [] if is_placed else batches.divide(batch, len(comm.local_ranks))

        def work() -> _Pass:
            part = batch.part(comm.local_index()) if is_placed else parts[comm.local_index()]
            with checks.collected([], lockstep=True):
                taped = run_tape(
                    learner.context.engine, objective, part, learner.optimizer.apply_loss_scale
                )
            gradients = [gradient for gradient, _ in taped.gradients.dense]
            lookups = []
            for record in taped.gradients.lookups:
                gradients += record.gradients
                result = record.forward.result
                for request, output in zip(result.requests, result.outputs, strict=True):
                    tables = " or ".join(
                        dict.fromkeys(repr(table.name) for table in request.tables)
                    )
                    lookups.append((output, tables, request.weights))
            dense = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
            return _Pass(taped.samples, taped.loss, taped.task_losses, dense, lookups)

        with _tagged(self.layers):
            self.passes = comm.run(work)
        statistics.restore()
        self.inputs = tf.nest.flatten(batch, expand_composites=True)
        self.lookups = {
            t.name: (tables, weights) for p in self.passes for t, tables, weights in p.lookups
        }
        self.positions = {
            op.name: i for i, op in enumerate(self.passes[0].loss.graph.get_operations())
        }
        ends = [tensor for each in self.passes for tensor in (each.loss, *each.gradients)]
        self.tensors = self.reached_from(ends, self.sources)
        return tf.stack(list(map(_size, self.tensors.values()))), [
            each.samples for each in self.passes
        ]

    def sources(self, tensor: Tensor) -> list[Tensor]:
        """Returns the floats that a tensor was computed from. A lookup's rows count as a beginning."""
        if tensor.name in self.lookups:
            inputs = [self.lookups[tensor.name][1]]
        elif tensor.op.type == "IdentityN":
            inputs = [tensor.op.inputs[tensor.value_index]]
        else:
            inputs = list(tensor.op.inputs)
        return [each for each in inputs if each is not None and each.dtype.is_floating]

    @staticmethod
    def reached_from(
        ends: Iterable[Tensor], step: Callable[[Tensor], list[Tensor]]
    ) -> dict[str, Tensor]:
        reached: dict[str, Tensor] = {}
        pending = list(ends)
        while pending:
            if (tensor := pending.pop()).name not in reached:
                reached[tensor.name] = tensor
                pending += step(tensor)
        return reached

    def position(self, tensor: Tensor) -> int:
        return self.positions[tensor.op.name]

    def layer_of(self, tensor: Tensor) -> str | None:
        """Returns the name of the innermost layer that has made a tensor."""
        tags = _LAYER_TAG.findall(tensor.op.name)
        return self.layers[int(tags[-1])].name if tags else None


class _Search:
    """Reads the sizes that one run of the graph has given."""

    def __init__(self, graph: _Graph, batch: Nest, sizes: Sequence[float]) -> None:
        self._graph = graph
        self._sizes = dict(zip(graph.tensors, sizes, strict=True))
        parts = batch.parts if isinstance(batch, batches.OnDevices) else [batch]
        entries = [entry for part in parts for entry in _entries(part)]
        self._inputs = {
            t.name: entry for t, entry in zip(graph.inputs, entries, strict=True) if t is not None
        }

    def earliest(self, passes: Sequence[_Pass]) -> tuple[int, int, str] | None:
        """Returns the first origin's rank, its position and a sentence. Data ranks before all else."""
        graph, ends = (
            self._graph,
            [tensor for each in passes for tensor in (each.loss, *each.gradients)],
        )
        bad = graph.reached_from(
            [t for t in ends if not math.isfinite(self._sizes[t.name])], self._bad_sources
        )
        origins = [tensor for tensor in bad.values() if not self._bad_sources(tensor)]
        if not origins:
            large = [tensor for tensor in ends if self._sizes[tensor.name] > _TOO_LARGE_TO_SQUARE]
            return (2, 0, f"A gradient is too large{self._huge_cause(large)}.") if large else None
        origin = min(
            origins,
            key=lambda t: (t.name not in self._inputs, not self._stored(t), graph.position(t)),
        )
        if stored := self._stored(origin):
            sentence = f"It began in {stored}, with {self._sizes[origin.name]}."
        else:
            sentence = f"It began in {self._place(origin, passes)}{self._huge_cause([origin])}."
        return (
            (0 if origin.name in self._inputs else 1 if stored else 2),
            graph.position(origin),
            sentence,
        )

    def _bad_sources(self, tensor: Tensor) -> list[Tensor]:
        """An infinity beside a NaN is not followed, since masks have such on purpose."""
        sources = self._graph.sources(tensor)
        nans = [each for each in sources if math.isnan(self._sizes[each.name])]
        return nans or [each for each in sources if math.isinf(self._sizes[each.name])]

    def _stored(self, tensor: Tensor) -> str | None:
        """Returns what to call a tensor that the step has not computed, but was given."""
        if tensor.name in self._inputs:
            name, values = self._inputs[tensor.name]
            return name + _worst_column(values.numpy())
        if tensor.name in self._graph.lookups:
            return f"the rows of table {self._graph.lookups[tensor.name][0]}"
        if tensor.op.type in ("ReadVariableOp", "ResourceGather") and (
            layer := self._graph.layer_of(tensor)
        ):
            return f"the weights of layer {layer!r}"
        return None

    def _place(self, origin: Tensor, passes: Sequence[_Pass]) -> str:
        """Returns where in the model a computed tensor lies."""
        graph = self._graph
        forward = graph.reached_from([each.loss for each in graph.passes], graph.sources)
        layer = graph.layer_of(origin)
        if (
            origin.name not in forward
        ):  # A fused layer's gradient has no name, but it reads the layer's tensors.
            nearby = sorted(graph.sources(origin), key=graph.position, reverse=True)
            layer = layer or next(filter(None, map(graph.layer_of, nearby)), None)
            return f"the gradient of layer {layer!r}" if layer else "the gradient of the loss"
        if layer:
            return f"layer {layer!r}"
        for label, loss in (item for each in passes for item in each.task_losses.items()):
            if origin.name in graph.reached_from([loss], self._bad_sources):
                return f"the loss of label {label!r}"
        return "the loss"

    def _huge_cause(self, ends: Sequence[Tensor]) -> str:
        """Returns a clause on the largest input or weight from which huge numbers lead to these tensors."""

        def huge_sources(tensor: Tensor) -> list[Tensor]:
            return [
                t for t in self._graph.sources(tensor) if _HUGE < self._sizes[t.name] < math.inf
            ]

        causes = [
            t for t in self._graph.reached_from(ends, huge_sources).values() if self._stored(t)
        ]
        if not causes:
            return ""
        cause = max(causes, key=lambda tensor: self._sizes[tensor.name])
        return f", after a value of size {self._sizes[cause.name]:.3g} in {self._stored(cause)}"


def _may_be_renamed(layer: keras.Layer, model: keras.Model) -> bool:
    return layer is not model and not isinstance(layer, keras.layers.InputLayer)


@contextmanager
def _tagged(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Gives the layers names by which their ops can be told. TensorFlow adds numbers to their own."""
    names = [layer.name for layer in layers]
    for number, layer in enumerate(layers):
        layer.name = f"diagnosed_{number}_layer"
    try:
        yield
    finally:
        for layer, name in zip(layers, names, strict=True):
            layer.name = name


def _size(tensor: Tensor) -> Tensor:
    """Returns the largest magnitude in a tensor, or NaN if it has one."""
    values = tf.cast(tensor, tf.float32)
    largest = tf.maximum(tf.reduce_max(tf.abs(values)), 0.0)
    return tf.where(tf.reduce_any(tf.math.is_nan(values)), math.nan, largest)


def _entries(batch: Nest) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor of `(x, y, weights)` as `tf.nest.flatten` does, with what to call it."""
    words = (
        ("feature", "the input"),
        ("label", "the label"),
        ("the sample weights of", "the sample weights"),
    )
    for part, (noun, unnamed) in zip(batch, words, strict=True):
        is_mapping = isinstance(part, Mapping)
        named = (
            [(f"{noun} {name!r}", part[name]) for name in sorted(part)]
            if is_mapping
            else [(unnamed, part)]
        )
        if isinstance(part, list | tuple):
            named = [(f"{noun} number {i + 1}", each) for i, each in enumerate(part)]
        for name, value in named:
            yield from ((name, tensor) for tensor in tf.nest.flatten(value, expand_composites=True))


def _worst_column(values: Array) -> str:
    """Returns a remark on which column of a matrix has a NaN, or else the largest magnitude."""
    if values.ndim != 2 or values.shape[1] < 2:
        return ""
    return f" (column {int(np.abs(values).max(axis=0).argmax())}, counted from 0)"
