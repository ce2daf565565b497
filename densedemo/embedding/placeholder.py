"""Answers lookups without an engine, while a model is built, examined or traced for export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import keras

from densedemo.arrays import Tensor
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request

Answer: TypeAlias = Callable[[Request[Table]], Tensor]
Listener: TypeAlias = Callable[[keras.Layer, list[Request[Table]]], None]


@dataclass(frozen=True)
class Placeholder:
    """Takes the engine's place. `answer` gives each request's output, and `listener` hears of each call."""

    answer: Answer
    listener: Listener | None

    def look_up(self, layer: keras.Layer, requests: list[Request[Table]]) -> list[Tensor]:
        if self.listener:
            self.listener(layer, requests)
        return list(map(self.answer, requests))


_placeholder: ContextVar[Placeholder | None] = ContextVar("placeholder", default=None)


@contextmanager
def answered_by(answer: Answer, listener: Listener | None = None) -> Iterator[None]:
    """Makes the layers that are called within the block ask this function, and no engine."""
    token = _placeholder.set(Placeholder(answer, listener))
    try:
        yield
    finally:
        _placeholder.reset(token)


def current_placeholder() -> Placeholder | None:
    return _placeholder.get()
