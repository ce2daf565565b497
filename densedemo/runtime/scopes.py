"""Runs code outside the graph and the strategy that TensorFlow has entered in the calling thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

import tensorflow as tf

T = TypeVar("T")


def outside_scopes(function: Callable[[], T], device: str | None = None) -> T:
    """Calls `function` eagerly and under no strategy, so that it creates plain variables on `device`.

    TensorFlow has no public way to leave a strategy's scope. But graphs, strategies and variable
    creators all belong to a thread, so the call is made in a new one.
    """

    def on_device() -> T:
        with tf.device(device) if device else nullcontext():
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_device).result()
