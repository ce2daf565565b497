"""Keeps the collectives of a graph in the order in which they were traced.

TensorFlow runs ops in any order that the data flow allows, and drops stateless ones whose results are
unused. Workers that then started different collectives would wait for each other for ever.
"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.runtime.devices import HOST
from densedemo.runtime.scopes import outside_scopes

T = TypeVar("T")
# Finishes a collective that was started earlier, and returns what was received. Every worker calls it
# once, at the same place among its collectives.
Arrival = Callable[[], tf.Tensor]


class Started(NamedTuple):
    """A collective that is under way. The next one waits for `ops`, and not for its `arrival`."""

    ops: list[Tensor | tf.Operation]
    arrival: Arrival


def new_token(device: str = HOST) -> tf.Variable:
    """Returns a variable that serves only to order ops."""
    return outside_scopes(lambda: tf.Variable(0.0, False, name="collective_order"), device)


class CollectiveOrder:
    """One sequence of collectives, held together by a token on `device`.

    TensorFlow keeps writes to one variable in program order, even across nested functions, and never
    drops them. So each collective is put between two writes to the token.
    """

    def __init__(self, device: str = HOST) -> None:
        self._device = device
        self._busy_lanes: WeakKeyDictionary[tf.Graph, set[int]] = WeakKeyDictionary()

    @cached_property
    def token(self) -> tf.Variable:
        return new_token(self._device)

    def run(self, collective: Callable[[], T]) -> T:
        """Traces a collective that runs after the one traced before it, and returns its result."""
        if tf.executing_eagerly():
            return collective()
        with tf.control_dependencies([self._write_token()]):
            result = collective()
        self._write_token_after(result)
        return result

    def start(self, start_in_lane: Callable[[int], Started]) -> Arrival:
        """Traces the start of a collective that later ones may overtake, and returns its arrival.

        A lane is a number from 1 up that tells apart the collectives which are under way together.
        """
        busy = self._busy_lanes.setdefault(tf.compat.v1.get_default_graph(), set())
        lane = next(number for number in itertools.count(1) if number not in busy)
        busy.add(lane)
        with tf.control_dependencies([self._write_token()]):
            started = start_in_lane(lane)
        self._write_token_after(started.ops)

        def arrive() -> Tensor:
            busy.remove(lane)
            return tf.ensure_shape(self.run(started.arrival), [None])

        return arrive

    def _write_token(self) -> tf.Operation:
        with tf.device(self.token.device):
            return self.token.assign(0.0, read_value=False)

    def _write_token_after(self, results: object) -> None:
        with tf.control_dependencies(tf.nest.flatten(results)):
            self._write_token()
