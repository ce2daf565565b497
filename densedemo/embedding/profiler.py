"""Times the phases of each worker's steps. `phases.py` says where they begin."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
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
Counts: TypeAlias = Mapping[str, Tensor | float]  # A mark adds these to its step's figures.
_CALIBRATION_MARKS = 50


class Timeline:
    """One worker's steps, each with its milliseconds by phase and with what its marks have counted."""

    def __init__(self) -> None:
        self.steps: list[Counter[str]] = []
        self._lock = threading.Lock()
        self._open: tuple[str, float, Callable[[], None]] | None = None

    def enter(self, phase: str | None, counts: Mapping[str, float]) -> None:
        """Ends the phase that is open, and begins the next one, if any."""
        with self._lock:
            now = time.perf_counter()
            if self._open:
                name, started, end_range = self._open
                self.steps[-1].update({name: 1000 * (now - started)})
                end_range()
            self._open = (phase, now, open_nvtx_range(phase)) if phase else None
            self.steps[-1].update(counts)


class Profiler:
    """The timelines of this process's workers, and the ops that write to them."""

    def __init__(self, comm: Communicator) -> None:
        def new_token() -> tf.Variable:
            return tf.Variable(0.0, dtype=tf.float64, trainable=False)

        self.comm = comm
        self.timelines = [Timeline() for _ in comm.local_ranks]
        self._in_step = False
        # A worker's marks read and write one variable, which keeps them in order and unpruned.
        self._order_tokens = [outside_scopes(new_token, HOST) for _ in self.timelines]

    def begin_step(self) -> None:
        for timeline in self.timelines:
            timeline.steps.append(Counter())
        self._in_step = True
        self.enter_all("input_wait")

    def end_step(self) -> None:
        self.enter_all(None)
        self._in_step = False

    def enter_all(self, phase: str | None) -> None:
        for timeline in self.timelines:
            timeline.enter(phase, {})

    def mark(
        self,
        phase: str,
        values: Nest,
        after: Sequence[tf.Operation],
        counts: Counts,
        everyone: bool,
    ) -> Nest:
        """Adds an op that begins `phase` on the calling worker or on `everyone`, and returns `values`.

        The op waits for the values and for `after`, and the values that are returned wait for it.
        """
        index = 0 if everyone else self.comm.local_index()
        timelines = self.timelines if everyone else [self.timelines[index]]
        zero = self._order_tokens[index]
        names = ["marks", *counts]

        def arrive(numbers: Array) -> Array:
            if self._in_step:
                for timeline in timelines:
                    timeline.enter(phase, dict(zip(names, numbers.tolist(), strict=True)))
            return np.zeros(())

        with tf.device(HOST), tf.control_dependencies([*tf.nest.flatten(values), *after]):
            numbers = zero + tf.stack([tf.cast(n, tf.float64) for n in (1, *counts.values())])
            # It is stateless, or TensorFlow would line up the marks of different workers.
            arrived = tf.numpy_function(arrive, [numbers], tf.float64, stateful=False)
            done = zero.assign(tf.reshape(arrived, []), read_value=False)
        with tf.control_dependencies([done]):
            return tf.nest.map_structure(tf.identity, values)

    def cost_of_a_mark_ms(self) -> float:
        """Returns the time of one mark, measured on a chain of marks with nothing between them."""

        @tf.function(autograph=False)
        def chain(value: Tensor) -> Tensor:
            for _ in range(_CALIBRATION_MARKS):
                value = self.mark("other", value, (), {}, everyone=True)
            return value

        times = []
        for _ in range(6):
            started = time.perf_counter()
            chain(tf.constant(0.0)).numpy()
            times.append(time.perf_counter() - started)
        return 1000 * float(np.median(times[1:])) / _CALIBRATION_MARKS
