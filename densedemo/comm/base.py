"""The interface that every back end has. By itself it serves a job of one worker."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TypeVar

import keras
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.comm.collectives import Collectives
from densedemo.comm.messages import Messages
from densedemo.runtime.group import ProcessGroup

T = TypeVar("T")


class Communicator(Collectives, ProcessGroup):
    """A process's connection to its job: it runs code as each local worker, and has all collectives.

    Every worker calls those of `Collectives` inside `run`. Every process calls those of `ProcessGroup`
    outside `run`. Which worker holds which rows is not decided here.

    Attributes:
        name: the back end, as a run's output names it.
        independent_rank: this process's number among workers that take their steps without each other.
    """

    name = "one process"
    independent_rank: int | None = None

    @property
    def leads(self) -> bool:
        """Whether this is the one process of the whole job that prints and writes files."""
        return self.is_first

    @cached_property
    def messages(self) -> Messages:
        return Messages(self)

    def gather_arrays(self, array: Array, to: int | None = None) -> list[Array]:
        return self.messages.gather(array, to)

    def scope(self) -> AbstractContextManager[object]:
        """Returns the block in which to build models, so that each local device has their weights."""
        return nullcontext()

    def run(self, function: Callable[[], T]) -> list[T]:
        """Calls `function` as each of this process's workers, and returns their results."""
        return [function()]

    def in_worker(self) -> bool:
        """Returns whether the calling code runs as a worker, and so may call collectives on tensors."""
        return True

    def copies(self, variable: keras.Variable) -> Sequence[tf.Variable]:
        """Returns the variables that hold a Keras variable on this process's devices."""
        return [variable.value]

    def broadcast(self, variables: Sequence[keras.Variable | tf.Variable]) -> None:
        """Gives these float variables the first process's values, in every process."""
        if self.process_count == 1 or not variables:
            return
        flat = tf.concat([tf.cast(tf.reshape(v, [-1]), tf.float32) for v in variables], 0)
        flat = self.all_reduce(flat if self.is_first else tf.zeros_like(flat))
        pieces = tf.split(flat, [math.prod(variable.shape) for variable in variables])
        for variable, piece in zip(variables, pieces, strict=True):
            variable.assign(tf.cast(tf.reshape(piece, variable.shape), variable.dtype))
