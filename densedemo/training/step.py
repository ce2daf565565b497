"""Runs a step as one graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from densedemo import console
from densedemo.embedding import checks
from densedemo.runtime import watchdog
from densedemo.runtime.host import onednn
from densedemo.training.inputs import batches

_CURE = "Use a smaller batch, more workers or smaller tables"


class Step:
    """A graph for batches of any size, which raises what its checks find."""

    def __init__(self, build: Callable[..., Any], eager: bool, name: str) -> None:
        self._build, self._eager, self._name = build, eager, name
        self._pace = watchdog.Pace.LONG  # a graph's first run optimises and compiles it
        self._specs: Any = None
        self._function: Any = None
        self._checks: list[checks.Check] = []
        self._shapes = (
            None if eager or tf.config.get_visible_devices("GPU") else onednn.ShapeBudget()
        )

    def traced(self, batch: Any) -> Any:
        specs = batches.spec_of(batch)
        if self._specs is not None and specs != self._specs:
            specs = _covering(specs, self._specs)
        if specs != self._specs:
            flag = tf.TensorSpec([])
            function = tf.function(lambda *args: self._graph(*args), autograph=False)
            with watchdog.phase(f"tracing the {self._name}"):
                self._function = function.get_concrete_function(specs, flag, flag)
            self._specs, self._pace = specs, watchdog.Pace.LONG
        return self._function

    def __call__(self, batch: Any, active: float, failed: float) -> dict[str, Any]:
        function = self._graph if self._eager else self.traced(batch)
        with (
            watchdog.phase(self._name, self._pace),
            checks.memory_for(f"the {self._name}", _CURE),
            self._within_shape_budget(batch),
        ):
            result, verdicts = function(batch, tf.constant(active), tf.constant(failed))
        self._pace = watchdog.Pace.BRIEF
        for check, (verdict, values) in zip(self._checks, verdicts, strict=True):
            replace(check, failed=verdict, values=values).raise_if_failed()
        return dict(result)

    @contextmanager
    def _within_shape_budget(self, batch: Any) -> Iterator[None]:
        if not (budget := self._shapes):
            yield
            return
        was_spent = budget.is_spent
        with budget.running(_dense_shapes(batch)):
            yield
        if budget.is_spent and not was_spent:
            ops = self._function.graph.get_operations()
            if any(op.type.startswith(("BatchMatMul", "Einsum")) for op in ops):
                console.warn(onednn.GROWING_CACHE)

    def _graph(self, *args: Any) -> Any:
        result, self._checks = self._build(*args)
        return result, [(check.failed, check.values) for check in self._checks]


def _dense_shapes(batch: Any) -> tuple[Any, ...]:
    """Ragged and sparse keys are pooled, so only their count of samples reaches the dense layers."""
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
