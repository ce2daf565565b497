"""Answers lookups without an engine: while a model is built, examined or traced for export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request

Listener = Callable[[Any, list[Request[Table]]], None]  # hears of each call of a layer


@dataclass(frozen=True)
class StandIn:
    answer: Callable[[Request[Table]], tf.Tensor]
    listener: Listener | None

    def look_up(self, layer: Any, requests: list[Request[Table]]) -> list[tf.Tensor]:
        if self.listener:
            self.listener(layer, requests)
        return list(map(self.answer, requests))


_stand_in: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


@contextmanager
def answered_by(
    function: Callable[[Request[Table]], tf.Tensor], listener: Listener | None = None
) -> Iterator[None]:
    """Within the block, layers ask this function and no engine."""
    token = _stand_in.set(StandIn(function, listener))
    try:
        yield
    finally:
        _stand_in.reset(token)


def current_stand_in() -> StandIn | None:
    return _stand_in.get()
