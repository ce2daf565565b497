"""Keeps the gradients of lookups from the backward pass until the optimizer takes them.

A program may take several gradients, and apply only some, or their sum. So each backward pass gives
the anchor a gradient of its own, its tag, and the optimizer reads from the anchor's gradient which
passes went into it. Tags are too small to count in any norm.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.request import Lookup
from densedemo.errors import DenseDemoError

# Their sums are exact in float32 and all differ, and none is a small multiple of another.
_CODES = [2 ** (15 + i) + 499 * (i + 1) ** 2 % 2039 for i in range(8)]
_TAGS = np.ldexp(np.array(_CODES, np.float32), -110)
_lookup_numbers = itertools.count()  # all workers must return their gradients in one order
_latest_samples: list[tuple[tf.Graph | None, tf.Tensor]] = []


@dataclass(frozen=True, eq=False)
class ForwardPass:
    number: int
    worker: int  # among this process's
    lookup: Lookup
    samples: tf.Tensor  # the batch dimension of the layer's first input

    @classmethod
    def of(cls, engine: Engine, lookup: Lookup, samples: tf.Tensor) -> "ForwardPass":
        if engine.comm.process_count > 1 and not checks.in_lockstep():
            _latest_samples[:] = [(checks.current_graph(), samples)]
        return cls(next(_lookup_numbers), engine.comm.local_index(), lookup, samples)


def latest_samples() -> tf.Tensor | None:
    """The size of the batch in a program's own loop, if all its Embedding layers are frozen."""
    return next((n for graph, n in _latest_samples if graph is checks.current_graph()), None)


@dataclass(frozen=True)
class Record:
    forward: ForwardPass
    gradients: list[tf.Tensor]  # of its outputs


class Recorder:
    def __init__(self) -> None:
        self._records: dict[int, list[tuple[tf.Graph | None, Record]]] = {}  # by worker

    def add(self, forward: ForwardPass, gradients: list[tf.Tensor]) -> tf.Tensor:
        """Returns the tag."""
        records, graph = self._of(forward.worker), checks.current_graph()
        self._records[forward.worker] = [(graph, r) for r in (*records, Record(forward, gradients))]
        return tf.constant(_TAGS[len(records) % len(_TAGS)])

    def take(self, worker: int, anchor_gradient: tf.Tensor) -> list[Record]:
        """One record for each lookup, with the sum of its gradients. The rest is forgotten."""
        records = self._of(worker)
        self._records.pop(worker, None)
        if not records:
            raise DenseDemoError(
                "the gradients of an Embedding layer did not reach the optimizer. The model's call, "
                "tape.gradient and optimizer.apply must be in the same tf.function, with no nested "
                "tf.function, tf.cond or LossScaleOptimizer between them."
            )
        by_lookup: dict[ForwardPass, list[list[tf.Tensor]]] = {}
        for record in _those_in(anchor_gradient, records):
            by_lookup.setdefault(record.forward, []).append(record.gradients)
        return [
            Record(forward, [tf.add_n(terms) for terms in zip(*passes, strict=True)])
            for forward, passes in by_lookup.items()
        ]

    def _of(self, worker: int) -> list[Record]:
        return [r for graph, r in self._records.get(worker, []) if graph is checks.current_graph()]


def _those_in(anchor_gradient: tf.Tensor, records: list[Record]) -> list[Record]:
    """All records, if the gradient is no sum of tags: the program has then scaled or clipped it."""
    count = len(records)
    if not 1 < count <= len(_TAGS):
        return records
    left_out = np.array(list(itertools.product([False, True], repeat=count))[:-1])
    matches = tf.equal(tf.cast(anchor_gradient, tf.float32), ~left_out @ _TAGS[:count])
    unused = tf.reduce_any(matches[:, tf.newaxis] & left_out, axis=0)
    if tf.executing_eagerly():  # where their rows can be left alone altogether
        return [record for record, out in zip(records, unused, strict=True) if not out]
    return [
        Record(record.forward, [tf.where(out, tf.zeros_like(g), g) for g in record.gradients])
        for record, out in zip(records, tf.unstack(unused), strict=True)
    ]
