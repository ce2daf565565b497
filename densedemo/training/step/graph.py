"""Runs a step as one graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from densedemo import console
from densedemo.embedding import checks, phases
from densedemo.embedding.lookup.carried import CarriedTensors
from densedemo.embedding.lookup.lookahead import Lookahead
from densedemo.runtime import watchdog
from densedemo.runtime.devices import HOST
from densedemo.runtime.host import onednn
from densedemo.training.inputs import batches

_CURE = "Use a smaller batch, more workers or smaller tables"


class Flags(NamedTuple):
    """What a process tells the others in a step. Each comes back true if it is so for any."""

    active: bool = True  # it has a batch
    failed: bool = False  # its input raised
    is_behind: bool = False  # it could not stage its next batch's keys


class Step:
    """A graph for batches of any size, which raises what its checks find."""

    def __init__(self, build: Callable[..., Any], eager: bool, name: str) -> None:
        self._build, self._eager, self._name = build, eager, name
        self._pace = watchdog.Pace.LONG  # a graph's first run optimises and compiles it
        self._specs: Any = None
        self._function: Any = None
        self._pads = False  # whether it makes sequences as long as each batch's longest
        self._checks: list[checks.Check] = []
        self._shapes = (
            None if eager or tf.config.get_visible_devices("GPU") else onednn.ShapeBudget()
        )

    def traced(self, batch: Any) -> Any:
        specs = batches.spec_of(batch)
        if self._specs is not None and specs != self._specs:
            specs = _covering(specs, self._specs)
        if specs != self._specs:
            function = tf.function(lambda *args: self._graph(*args), autograph=False)
            with watchdog.phase(f"tracing the {self._name}"):
                self._function = function.get_concrete_function(specs, tf.TensorSpec([3]))
            self._specs, self._pace = specs, watchdog.Pace.LONG
            ops = self._function.graph.get_operations()
            self._pads = any(op.type == "RaggedTensorToTensor" for op in ops)
        return self._function

    def __call__(self, batch: Any, flags: Flags) -> dict[str, Any]:
        return self._run(self._graph if self._eager else self.traced(batch), batch, flags)

    def _run(self, function: Any, batch: Any, flags: Flags) -> dict[str, Any]:
        with (
            watchdog.phase(self._name, self._pace),
            checks.memory_for(f"the {self._name}", _CURE),
            self._within_shape_budget(batch),
        ):
            outputs = function(batch, _as_tensor(flags))
        self._pace = watchdog.Pace.BRIEF
        return self._result_of(outputs)

    def _result_of(self, outputs: Any) -> dict[str, Any]:
        result, verdicts = outputs
        self._raise_what_failed(verdicts)
        return {**result, "flags": Flags(*result["flags"].numpy().astype(bool))}

    def _raise_what_failed(self, verdicts: Iterable[Any]) -> None:
        for check, (failed, values) in zip(self._checks, verdicts, strict=True):
            replace(check, failed=failed, values=values).raise_if_failed()

    @contextmanager
    def _within_shape_budget(self, batch: Any) -> Iterator[None]:
        if not (budget := self._shapes):
            yield
            return
        was_spent = budget.is_spent
        with budget.running(_dense_shapes(batch) + self._padded_lengths(batch)):
            yield
        if budget.is_spent and not was_spent:
            ops = self._function.graph.get_operations()
            if any(op.type.startswith(("BatchMatMul", "Einsum")) for op in ops):
                console.warn(onednn.GROWING_CACHE)

    def _padded_lengths(self, batch: Any) -> tuple[int, ...]:
        lists = (
            [t for t in tf.nest.flatten(batch) if isinstance(t, tf.RaggedTensor)]
            if self._pads
            else []
        )
        return tuple(int(np.diff(each.row_splits).max(initial=0)) for each in lists)

    def _graph(self, *args: Any) -> Any:
        result, self._checks = self._build(*args)
        return result, [(check.failed, check.values) for check in self._checks]


class TrainingStep(Step):
    """A step whose result is a "loss", "flags" and "is_sound", all in host memory.

    Its graph leaves them in variables. TensorFlow gives a graph's outputs only once all of its ops have
    run, so the host would wait for a GPU's update, where it can queue the next step meanwhile.
    """

    _numbers: CarriedTensors
    _verdicts: list[list[CarriedTensors]]

    def _graph(self, *args: Any) -> Any:
        result, verdicts = super()._graph(*args)
        if self._eager:
            return result, verdicts
        with tf.device(HOST):
            first = [result["loss"], tf.cast(result["is_sound"], tf.float32)]
            self._numbers = CarriedTensors.holding(tf.concat([first, result["flags"]], axis=0))
        self._verdicts = [list(map(CarriedTensors.holding, verdict)) for verdict in verdicts]
        return None

    def _result_of(self, outputs: Any) -> dict[str, Any]:
        if self._eager:
            return super()._result_of(outputs)
        loss, is_sound, *flags = self._numbers.read().numpy()
        if not is_sound:  # some checks are on a GPU, and each takes a copy
            self._raise_what_failed([slots.read() for slots in pair] for pair in self._verdicts)
        return {"loss": loss, "flags": Flags(*map(bool, flags))}


class LookaheadStep(TrainingStep):
    """A step that exchanges the next batch's keys. `build` takes a `Lookahead` as its last argument."""

    _lookahead: Lookahead
    _is_ready_for: object = None

    def run_before(self, upcoming: Any, batch: Any, flags: Flags, loop: object) -> dict[str, Any]:
        """`upcoming` must be the `batch` of the next call that names the same `loop`."""
        function = self.traced(batch)
        phases.enter("key_exchange")
        with watchdog.phase(self._name, self._pace), checks.memory_for(f"the {self._name}", _CURE):
            if self._is_ready_for is not loop:
                self._lookahead.stage(batch)
                self._lookahead.catch_up()
            self._is_ready_for = None
            if is_behind := not self._try_to_stage(upcoming):
                self._lookahead.stage(batch)  # the others expect keys all the same
        result = self._run(function, batch, flags._replace(is_behind=is_behind))
        self._is_ready_for = None if result["flags"].is_behind else loop
        return result

    def _try_to_stage(self, upcoming: Any) -> bool:
        """Not a batch that needs another graph, nor one that fails: it will, in its own step."""
        specs = batches.spec_of(upcoming)
        if specs != self._specs and _covering(specs, self._specs) != self._specs:
            return False
        try:
            self._lookahead.stage(upcoming)
        except tf.errors.OpError:
            return False
        return True

    def _graph(self, *args: Any) -> Any:
        self._lookahead = Lookahead(args[0])
        return super()._graph(*args, self._lookahead)


@cache
def _as_tensor(flags: Flags) -> tf.Tensor:
    with tf.device(HOST):
        return tf.constant(list(map(float, flags)))


def _dense_shapes(batch: Any) -> tuple[Any, ...]:
    """Of ragged and sparse keys that are pooled, only the count of samples reaches the dense layers."""
    dense = [tuple(t.shape) for t in tf.nest.flatten(batch) if isinstance(t, tf.Tensor)]
    return tuple(dense) or (int(batches.size_of(batch)),)


def _covering(new: Any, old: Any) -> Any:
    """Specs for both, where only sizes differ, so that padded sequences retrace only once."""

    def cover(a: Any, b: Any) -> Any:
        same_rank = a and b and a.shape.rank == b.shape.rank
        return (same_rank and a.most_specific_common_supertype([b])) or a

    try:
        return tf.nest.map_structure(cover, new, old)
    except (ValueError, TypeError):
        return new
