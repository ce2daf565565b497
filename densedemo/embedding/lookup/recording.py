"""Keeps the gradients of lookups from the backward pass until the optimizer takes them.

A program may take several gradients, and apply only some, or their sum. So each backward pass gives
the anchor a gradient of its own, its tag, and the optimizer reads from the anchor's gradient which
passes went into it. Tags are too small to count in any norm. Anything but a sum of tags is refused.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.embedding.request import Lookup
from densedemo.errors import DenseDemoError

# Their sums are exact in float32 and all differ, and none is a small multiple of another.
_CODES = [2 ** (15 + i) + 499 * (i + 1) ** 2 % 2039 for i in range(8)]
_TAGS = np.ldexp(np.array(_CODES, np.float32), -110)
CHANGED_GRADIENTS = (
    "the tape's gradients were scaled, clipped or all-reduced before optimizer.apply, which cannot reach "
    "the tables. Scale the loss, and clip with Optimizer(global_clipnorm=...). Use a plain "
    "tf.GradientTape, also under Horovod: densedemo.Optimizer averages over the workers itself."
)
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
        self._passes: dict[int, list[tuple[tf.Tensor, Record]]] = {}  # by worker, with their tags

    def add(self, forward: ForwardPass, gradients: list[tf.Tensor]) -> tf.Tensor:
        """Returns the tag."""
        passes = self._of(forward.worker)
        tag = tf.constant(_TAGS[len(passes) % len(_TAGS)])
        self._passes[forward.worker] = [*passes, (tag, Record(forward, gradients))]
        return tag

    def take(self, worker: int, anchor_gradient: tf.Tensor) -> list[Record]:
        """One record for each lookup, with the sum of its gradients. The rest is forgotten."""
        passes = self._of(worker)
        self._passes.pop(worker, None)
        if not passes:
            raise DenseDemoError(
                "the gradients of an Embedding layer did not reach the optimizer. The model's call, "
                "tape.gradient and optimizer.apply must be in the same tf.function, with no nested "
                "tf.function, tf.cond or LossScaleOptimizer between them."
            )
        tags, records = zip(*passes, strict=True)
        find = _terms_by_value if tf.executing_eagerly() else _terms_in_graph
        by_lookup: dict[ForwardPass, list[list[tf.Tensor]]] = {}
        for i in sorted(find(anchor_gradient, tags)):
            by_lookup.setdefault(records[i].forward, []).append(records[i].gradients)
        return [
            Record(forward, [tf.add_n(terms) for terms in zip(*gradients, strict=True)])
            for forward, gradients in by_lookup.items()
        ]

    def _of(self, worker: int) -> list[tuple[tf.Tensor, Record]]:
        graph = checks.current_graph()
        return [p for p in self._passes.get(worker, []) if getattr(p[0], "graph", None) is graph]


def _terms_in_graph(gradient: tf.Tensor, tags: Sequence[tf.Tensor]) -> list[int]:
    """The numbers of the tags that a traced gradient is the sum of."""
    if found := [i for i, tag in enumerate(tags) if tag is gradient]:
        return found
    if gradient.op.type in ("Identity", "AddN", "AddV2"):
        return [i for term in gradient.op.inputs for i in _terms_in_graph(term, tags)]
    if gradient.op.type == "Const" and not tf.get_static_value(gradient):
        return []  # the start of a sum
    raise DenseDemoError(CHANGED_GRADIENTS)


def _terms_by_value(gradient: tf.Tensor, tags: Sequence[tf.Tensor]) -> Sequence[int]:
    """The same for an eager one. A tag alone must be the very tensor, as clipping would keep its value."""
    if found := [i for i, tag in enumerate(tags) if tag is gradient]:
        return found
    numbers = range(len(tags))
    sizes = range(2, len(tags) + 1) if len(tags) <= len(_TAGS) else [len(tags)]
    for terms in (each for size in sizes for each in itertools.combinations(numbers, size)):
        total = _TAGS[np.mod(terms, len(_TAGS))].sum(dtype=float)
        if math.isclose(gradient, total, rel_tol=1e-6):
            return terms
    raise DenseDemoError(CHANGED_GRADIENTS)
