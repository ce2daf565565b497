"""Keeps the gradients of lookups from the backward pass until the optimizer takes them.

A program may take several gradients, and apply only some, or their sum. So each backward pass gives the
anchor a tensor of its own as the gradient, its tag, and the optimizer learns from the anchor's gradient
which passes went into it. Anything but a sum of tags is refused. In a graph all tags are zero, and the
ops show what was added up.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.lookup.protocol import LookupResult
from densedemo.errors import DenseDemoError

CHANGED_GRADIENTS = (
    "the tape's gradients were scaled, clipped or all-reduced before optimizer.apply, which cannot reach "
    "the tables. Scale the loss, and clip with Optimizer(global_clipnorm=...). Use a plain "
    "tf.GradientTape, also under Horovod: densedemo.Optimizer averages over the workers itself."
)


class EagerTags(Protocol):
    """Tells backward passes apart where there is no graph to read."""

    def tag(self, number: int) -> Tensor:
        """Returns a new tensor for the anchor's gradient in the pass with this number."""

    def terms_of(self, gradient: Tensor, passes: int) -> Sequence[int] | None:
        """Returns the numbers of the passes whose tags add up to `gradient`, or None if none do."""


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """One call of an Embedding layer on one worker."""

    number: int  # All workers return their gradients in this order.
    local_index: int
    result: LookupResult
    samples: Tensor  # This is the batch dimension of the layer's first input.


class ForwardPasses:
    """Numbers the forward passes of a process's Embedding layers, and remembers the last batch's size."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._numbers = itertools.count()
        self._latest: tuple[tf.Graph | None, Tensor | None] = None, None

    def add(self, result: LookupResult, samples: Tensor) -> ForwardPass:
        if self._comm.process_count > 1 and not checks.in_lockstep():
            self._latest = checks.current_graph(), samples
        return ForwardPass(next(self._numbers), self._comm.local_index(), result, samples)

    def latest_samples(self) -> Tensor | None:
        """Returns the batch size of this graph's last lookup, in a user's loop on several processes."""
        graph, samples = self._latest
        return samples if graph is checks.current_graph() else None


@dataclass(frozen=True)
class Record:
    """A forward pass with the gradients of its outputs."""

    forward: ForwardPass
    gradients: list[Tensor]


class Recorder:
    """Holds the backward passes of one Embedding layer."""

    def __init__(self) -> None:
        # Each worker has tags and records.
        self._passes: dict[int, list[tuple[Tensor, Record]]] = {}
        self._eager_tags: EagerTags  # The first pass brings them.

    def add(self, record: Record, eager_tags: EagerTags) -> Tensor:
        """Keeps a backward pass, and returns its tag."""
        worker = record.forward.local_index
        passes = self._passes_in_this_graph(worker)
        self._eager_tags = eager_tags
        # A traced tag is no constant, so that a forgotten one cannot pass for the start of a sum.
        tag = eager_tags.tag(len(passes)) if tf.executing_eagerly() else tf.stop_gradient(0.0)
        self._passes[worker] = [*passes, (tag, record)]
        return tag

    def take(self, local_index: int, anchor_gradient: Tensor) -> list[Record]:
        """Returns a record for each forward pass that went into the gradient, and forgets all others."""
        passes = self._passes_in_this_graph(local_index)
        self._passes.pop(local_index, None)
        if not passes:
            raise DenseDemoError(
                "the gradients of an Embedding layer did not reach the optimizer. The model's call, "
                "tape.gradient and optimizer.apply must be in the same tf.function, with no nested "
                "tf.function, tf.cond or LossScaleOptimizer between them."
            )
        tags, records = zip(*passes, strict=True)
        by_forward: dict[ForwardPass, list[list[Tensor]]] = {}
        for i in sorted(self._terms_of(anchor_gradient, tags)):
            by_forward.setdefault(records[i].forward, []).append(records[i].gradients)
        return [
            Record(forward, [tf.add_n(terms) for terms in zip(*gradients, strict=True)])
            for forward, gradients in by_forward.items()
        ]

    def _passes_in_this_graph(self, worker: int) -> list[tuple[Tensor, Record]]:
        graph = checks.current_graph()
        passes = self._passes.get(worker, [])
        return [(tag, record) for tag, record in passes if getattr(tag, "graph", None) is graph]

    def _terms_of(self, gradient: Tensor, tags: Sequence[Tensor]) -> Sequence[int]:
        """Returns the numbers of the tags that the gradient is the sum of."""
        if itself := [i for i, tag in enumerate(tags) if tag is gradient]:
            return itself
        if tf.executing_eagerly():
            if terms := self._eager_tags.terms_of(gradient, len(tags)):
                return terms
        elif gradient.op.type in ("Identity", "AddN", "AddV2"):
            return [i for term in gradient.op.inputs for i in self._terms_of(term, tags)]
        elif gradient.op.type == "Const" and not tf.get_static_value(gradient):
            return []  # This zero is the start of a sum.
        raise DenseDemoError(CHANGED_GRADIENTS)
