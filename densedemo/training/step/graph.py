"""Runs a step as one graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import tensorflow as tf

from densedemo import console
from densedemo.arrays import Nest, Tensor
from densedemo.embedding import checks, phases
from densedemo.embedding.lookup.carried import CarriedTensors
from densedemo.embedding.lookup.lookahead import Lookahead
from densedemo.runtime import watchdog
from densedemo.runtime.devices import HOST
from densedemo.runtime.host import onednn
from densedemo.training.inputs import batches
from densedemo.training.step.verdict import Flags

_CURE = "Use a smaller batch, more workers or smaller tables"


@dataclass(frozen=True)
class StepResult:
    """What a step of all workers has given: their joint flags, and a loss or this process's predictions.

    `figures` are further numbers that come with the loss.
    """

    flags: Flags
    loss: float = 0.0
    predictions: Nest = None
    figures: Sequence[float] = ()


class Step:
    """A graph for batches of any size, which raises what its checks find.

    Args:
        build: takes a batch and its `Flags` as a vector, and returns a nest of tensors and the checks.
        eager: whether to call `build` for each batch, with no graph.
        name: what messages call the step.
    """

    def __init__(
        self, build: Callable[..., tuple[Nest, list[checks.Check]]], eager: bool, name: str
    ) -> None:
        self._build = build
        self._eager = eager
        self._name = name
        self._pace = watchdog.Pace.LONG  # A graph's first run optimises and compiles it.
        self._specs: Nest = None
        self._pads = False  # Whether the graph makes sequences as long as each batch's longest.
        self._checks: list[checks.Check] = []
        uses_onednn = not (eager or tf.config.get_visible_devices("GPU"))
        self._shape_budget = onednn.ShapeBudget() if uses_onednn else None
        self.function: tf.types.experimental.ConcreteFunction = None  # The latest trace.

    def traced(self, batch: Nest) -> tf.types.experimental.ConcreteFunction:
        """Returns the function for such batches, and traces it if need be."""
        specs = self._specs_for(batch)
        if specs != self._specs:
            function = tf.function(lambda *args: self._graph(*args), autograph=False)
            flags = tf.TensorSpec([len(Flags._fields)])
            with watchdog.phase(f"tracing the {self._name}"):
                self.function = function.get_concrete_function(specs, flags)
            self._specs = specs
            self._pace = watchdog.Pace.LONG
            self._pads = self._has_op("RaggedTensorToTensor")
        return self.function

    def __call__(self, batch: Nest, flags: Flags) -> Nest:
        """Runs the step, and returns the values of what `build` has returned."""
        return self._run(self._graph if self._eager else self.traced(batch), batch, flags)

    def _run(self, function: Callable[..., Nest], batch: Nest, flags: Flags) -> Nest:
        with (
            watchdog.phase(self._name, self._pace),
            checks.memory_for(f"the {self._name}", _CURE),
            self._within_shape_budget(batch),
        ):
            outputs = function(batch, _as_tensor(flags))
        self._pace = watchdog.Pace.BRIEF
        return self._result_of(outputs)

    def _graph(self, *args: Nest) -> Nest:
        result, self._checks = self._build(*args)
        return result, [(check.failed, check.values) for check in self._checks]

    def _result_of(self, outputs: Nest) -> Nest:
        result, findings = outputs
        self._raise_what_failed(findings)
        return result

    def _raise_what_failed(self, findings: Iterable[Nest]) -> None:
        for check, (failed, values) in zip(self._checks, findings, strict=True):
            replace(check, failed=failed, values=values).raise_if_failed()

    def _specs_for(self, batch: Nest) -> Nest:
        """Returns specs that also cover earlier batches, so that padded sequences retrace only once."""
        specs = batches.spec_of(batch)
        if self._specs is None or specs == self._specs:
            return specs

        def cover(new: tf.TypeSpec | None, old: tf.TypeSpec | None) -> tf.TypeSpec | None:
            if new is None or old is None or new.shape.rank != old.shape.rank:
                return new
            return new.most_specific_common_supertype([old]) or new

        try:
            return tf.nest.map_structure(cover, specs, self._specs)
        except (ValueError, TypeError):  # They differ in more than sizes.
            return specs

    def _has_op(self, *prefixes: str) -> bool:
        return any(op.type.startswith(prefixes) for op in self.function.graph.get_operations())

    @contextmanager
    def _within_shape_budget(self, batch: Nest) -> Iterator[None]:
        """Limits the memory that oneDNN keeps for each shape that it has seen."""
        if not (budget := self._shape_budget):
            yield
            return
        was_spent = budget.is_spent
        with budget.running(_dense_shapes(batch) + (_longest_lists(batch) if self._pads else ())):
            yield
        if budget.is_spent and not was_spent and self._has_op("BatchMatMul", "Einsum"):
            console.warn(onednn.GROWING_CACHE)


class TrainingStep(Step):
    """A step that returns a `StepResult`. `build` gives the loss, `is_sound`, the flags and the figures.

    With a GPU, its graph leaves those in variables in host memory. TensorFlow gives a graph's outputs only
    once all of its ops have run, so the host would wait for the update, where it can queue the next step.
    """

    _numbers: CarriedTensors | None
    _findings: list[list[CarriedTensors]]

    def _graph(self, *args: Nest) -> Nest:
        result, findings = super()._graph(*args)
        if self._eager:
            return result, findings
        loss, is_sound, flags, figures = result
        has_gpus = tf.config.get_visible_devices("GPU")
        with tf.device(HOST):
            numbers = tf.concat([flags, [loss, tf.cast(is_sound, tf.float32), *figures]], axis=0)
            self._numbers = CarriedTensors.holding(numbers) if has_gpus else None
        self._findings = [list(map(CarriedTensors.holding, finding)) for finding in findings]
        return None if has_gpus else numbers

    def _result_of(self, outputs: Nest) -> StepResult:
        if self._eager:
            loss, _, flags, figures = super()._result_of(outputs)
        else:
            numbers = self._numbers.read() if self._numbers else outputs
            values = numbers.numpy().tolist()
            flags, (loss, is_sound, *figures) = (
                values[: len(Flags._fields)],
                values[len(Flags._fields) :],
            )
            if not is_sound:  # Some checks are on a GPU, and reading each takes a copy.
                self._raise_what_failed(map(CarriedTensors.read, pair) for pair in self._findings)
        return StepResult(Flags(*map(bool, flags)), float(loss), figures=list(map(float, figures)))


class LookaheadStep(TrainingStep):
    """A step that exchanges the next batch's keys. `build` takes a `Lookahead` as its last argument."""

    lookahead: Lookahead
    _staged_loop: object = None  # The loop whose next keys have been exchanged.

    def run_before(self, upcoming: Nest, batch: Nest, flags: Flags, loop: object) -> StepResult:
        """Steps on `batch`. `upcoming` must be the `batch` of the next call that names the same `loop`."""
        function = self.traced(batch)
        phases.enter("key_exchange")
        with watchdog.phase(self._name, self._pace), checks.memory_for(f"the {self._name}", _CURE):
            if self._staged_loop is not loop:
                self.lookahead.stage(batch)
                self.lookahead.catch_up()
            self._staged_loop = None
            is_behind = not self._try_to_stage(upcoming)
            if is_behind:
                self.lookahead.stage(batch)  # The others expect keys all the same.
        result = self._run(function, batch, flags._replace(is_behind=is_behind))
        self._staged_loop = None if result.flags.is_behind else loop
        return result

    def _try_to_stage(self, upcoming: Nest) -> bool:
        """Stages a batch, unless it needs another graph, or fails, as it will again in its own step."""
        if self._specs_for(upcoming) != self._specs:
            return False
        try:
            self.lookahead.stage(upcoming)
        except tf.errors.OpError:
            return False
        return True

    def _graph(self, *args: Nest) -> Nest:
        self.lookahead = Lookahead(args[0])
        return super()._graph(*args, self.lookahead)


@cache
def _as_tensor(flags: Flags) -> Tensor:
    with tf.device(HOST):
        return tf.constant(list(map(float, flags)))


def _dense_shapes(batch: Nest) -> tuple[object, ...]:
    """Returns the shapes that reach the dense layers. Of pooled lists, only their number does."""
    dense = [tuple(t.shape) for t in tf.nest.flatten(batch) if isinstance(t, tf.Tensor)]
    return tuple(dense) or (int(batches.size_of(batch)),)


def _longest_lists(batch: Nest) -> tuple[int, ...]:
    lists = [t for t in tf.nest.flatten(batch) if isinstance(t, tf.RaggedTensor)]
    return tuple(int(np.diff(ragged.row_splits).max(initial=0)) for ragged in lists)
