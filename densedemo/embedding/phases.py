"""Splits the compiled step into phases, for `--profile` and for NVTX.

A mark is an op that calls back into Python when its inputs are ready, and that the next phase's
inputs wait for. It ends one phase and begins the next. Outside `profiled_step` there are no marks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TypeVar

import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.embedding.checks import current_graph
from densedemo.embedding.profiler import Counts, Profiler
from densedemo.kernels.requests import AnyRequest

RequestT = TypeVar("RequestT", bound=AnyRequest)
_profiler: ContextVar[Profiler | None] = ContextVar("profiler", default=None)


@contextmanager
def profiled_step(profiler: Profiler) -> Iterator[None]:
    """Times the block as one step. Graphs that are traced within it get marks."""
    token = _profiler.set(profiler)
    profiler.begin_step()
    try:
        yield
    finally:
        profiler.end_step()
        _profiler.reset(token)


def enter(phase: str) -> None:
    """Begins a phase outside the step's graph."""
    if profiler := _profiler.get():
        profiler.enter_all(phase)


def mark(phase: str, values: Nest, counts: Callable[[], Counts] = dict) -> Nest:
    """Begins `phase` on the calling worker once `values` exist, and returns them for it to use."""
    profiler = _profiler.get()
    return profiler.mark(phase, values, (), counts(), everyone=False) if profiler else values


def mark_keys(
    phase: str, requests: Sequence[RequestT], counts: Callable[[], Counts] = dict
) -> list[RequestT]:
    """Does what `mark` does, for the keys of these requests."""
    marked = mark(phase, [request.keys for request in requests], counts)
    return [replace(request, keys=keys) for request, keys in zip(requests, marked, strict=True)]


def mark_after(phase: str, values: Nest, effects: Sequence[tf.Operation]) -> Nest:
    """Begins `phase` on all of this process's workers once these ops have run."""
    profiler = _profiler.get()
    return profiler.mark(phase, values, effects, {}, everyone=True) if profiler else values


@contextmanager
def noting_effects() -> Iterator[list[tf.Operation]]:
    """Yields a list that, at the end of the block, gets the stateful ops that were traced within it."""
    effects: list[tf.Operation] = []
    graph = current_graph()
    first = len(graph.get_operations()) if graph else 0
    yield effects
    if graph:
        effects += [op for op in graph.get_operations()[first:] if op.op_def.is_stateful]
