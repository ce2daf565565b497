"""Splits the compiled step into phases, for `--profile` and for NVTX.

A mark is an op that calls back into Python when its inputs are ready, and that the next phase's
inputs wait for. It ends one phase and begins the next. With no profiler active there are no marks.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.runtime.devices import HOST
from densedemo.runtime.scopes import outside_scopes
from densedemo.runtime.tracing import open_nvtx_range

PHASES = (
    "input_wait",
    "key_exchange",
    "lookup",
    "vector_exchange",
    "dense_forward_backward",
    "all_reduce",
    "embedding_update",
    "dense_update",
    "other",
)
_CALIBRATION_MARKS = 50


class Timeline:
    """One worker's steps: milliseconds by phase, and what the marks counted."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = []
        self._lock = threading.Lock()
        self._open: tuple[str, float, Callable[[], None]] | None = None

    def enter(self, phase: str | None, counts: dict[str, float]) -> None:
        with self._lock:
            now, step = time.perf_counter(), self.steps[-1]
            if self._open:
                name, started, end_range = self._open
                step.update({name: 1000 * (now - started)})
                end_range()
            self._open = (phase, now, open_nvtx_range(phase)) if phase else None
            step.update(counts)


class Profiler:
    def __init__(self, comm: Communicator) -> None:
        self.comm, self.timelines = comm, [Timeline() for _ in comm.local_ranks]
        self._in_step = False

        def create() -> tf.Variable:
            with tf.device(HOST):
                return tf.Variable(0.0, dtype=tf.float64, trainable=False)

        # A worker's marks read and write one variable, which keeps them in order and unpruned.
        self._order_tokens = [outside_scopes(create) for _ in self.timelines]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Graphs traced within it get marks."""
        for timeline in self.timelines:
            timeline.steps.append(Counter())
        _active.append(self)
        self._in_step = True
        self.enter_all("input_wait")
        try:
            yield
        finally:
            self.enter_all(None)
            self._in_step = False
            _active.pop()

    def enter_all(self, phase: str | None) -> None:
        for timeline in self.timelines:
            timeline.enter(phase, {})

    def mark(
        self, phase: str, values: Any, after: Sequence[Any], counts: dict[str, Any], everyone: bool
    ) -> Any:
        index = 0 if everyone else self.comm.local_index()
        timelines = self.timelines if everyone else [self.timelines[index]]
        zero = self._order_tokens[index]

        def arrive(numbers: np.ndarray) -> np.ndarray:
            for timeline in timelines if self._in_step else []:
                timeline.enter(phase, dict(zip(["marks", *counts], numbers.tolist(), strict=True)))
            return np.zeros(())

        with tf.device(HOST), tf.control_dependencies([*tf.nest.flatten(values), *after]):
            numbers = zero + tf.stack([tf.cast(n, tf.float64) for n in (1, *counts.values())])
            # Stateless, or TensorFlow would line up the marks of different workers.
            arrived = tf.numpy_function(arrive, [numbers], tf.float64, stateful=False)
            done = zero.assign(tf.reshape(arrived, []), read_value=False)
        with tf.control_dependencies([done]):
            return tf.nest.map_structure(tf.identity, values)

    def cost_of_a_mark_ms(self) -> float:
        """Times a chain of marks with nothing between them."""

        @tf.function(autograph=False)
        def chain(value: tf.Tensor) -> tf.Tensor:
            for _ in range(_CALIBRATION_MARKS):
                value = self.mark("other", value, (), {}, everyone=True)
            return value

        times = []
        for _ in range(6):
            started = time.perf_counter()
            chain(tf.constant(0.0)).numpy()
            times.append(time.perf_counter() - started)
        return 1000 * float(np.median(times[1:])) / _CALIBRATION_MARKS


_active: list[Profiler] = []


def mark(phase: str, values: Any, counts: Callable[[], dict[str, Any]] = dict) -> Any:
    """Begins `phase` on the calling worker once `values` exist, and returns them for it to use."""
    return _active[-1].mark(phase, values, (), counts(), everyone=False) if _active else values


def mark_keys(phase: str, requests: Sequence[Any], counts: Callable[[], Any] = dict) -> list[Any]:
    """`mark`, for the keys of these requests."""
    keys = mark(phase, [request.keys for request in requests], counts)
    return [replace(request, keys=each) for request, each in zip(requests, keys, strict=True)]


def mark_after(phase: str, values: Any, effects: Sequence[Any]) -> Any:
    """Begins `phase` on all of this process's workers once these ops have run."""
    return _active[-1].mark(phase, values, effects, {}, everyone=True) if _active else values


@contextmanager
def noting_effects() -> Iterator[list[Any]]:
    """At the end of the block, the list gets the stateful ops that were traced within it."""
    effects: list[Any] = []
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    first = len(graph.get_operations()) if graph else 0
    yield effects
    if graph:
        effects += [op for op in graph.get_operations()[first:] if op.op_def.is_stateful]


def enter(phase: str) -> None:
    """Begins a phase outside the step's graph."""
    if _active:
        _active[-1].enter_all(phase)
