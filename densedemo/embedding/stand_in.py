"""Answers lookups without an engine: while a model is built, probed or traced for export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

from densedemo.embedding.request import Request

StandIn = Callable[[Request], tf.Tensor]
_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


@contextmanager
def answered_by(function: StandIn) -> Iterator[None]:
    """Within the block, layers ask this function and no engine."""
    token = _stand_in.set(function)
    try:
        yield
    finally:
        _stand_in.reset(token)


def current_stand_in() -> StandIn | None:
    return _stand_in.get()
