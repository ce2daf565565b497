"""Messages of any length between the processes of a job, sent through the collectives on tensors."""

import enum
from collections.abc import Callable
from functools import cached_property

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.comm.collectives import Collectives, Splits
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog

OUT_OF_STEP = (
    "the workers are out of step: some went on while others did not. All must make the same calls. "
    "Under model.fit they need the same number of batches: pass datasets through "
    "densedemo.same_length(), or use densedemo.Trainer."
)
_WORDS_IN_A_PIECE = 1 << 20  # A message travels in pieces of so many int64 words.


class Activity(enum.Enum):
    """What a worker is doing. The values are negative, so that none is the length of a message."""

    TRAINING = -1
    EVALUATING = -2
    LEAVING = -3


class Messages:
    """Gathers arrays from all processes, and notices when they have gone different ways.

    Every method begins with the same all-gather of one number, which is a message's length or an
    `Activity`. So processes that call different methods meet there, and do not wait for ever.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def gather(self, array: Array, to: int | None) -> list[Array]:
        """Implements `ProcessGroup.gather_arrays`."""
        comm = self._collectives
        if comm.process_count == 1:
            return [array]
        data = array.tobytes()
        words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
        with watchdog.waiting_for_peers():
            byte_counts = self._gather_number(len(data))
        if byte_counts.min() < 0:
            raise DenseDemoError(OUT_OF_STEP)

        word_counts = (byte_counts + 7) // 8
        is_receiver = np.full(comm.size, True) if to is None else np.arange(comm.size) == to
        index = comm.process_index
        pieces_by_sender: list[list[bytes]] = [[] for _ in byte_counts]
        for start in range(0, word_counts.max(), _WORDS_IN_A_PIECE):
            counts = np.clip(word_counts - start, 0, _WORDS_IN_A_PIECE)
            copies = np.tile(words[start : start + _WORDS_IN_A_PIECE], is_receiver.sum())
            splits = Splits(counts[index] * is_receiver, counts * is_receiver[index], counts.max())
            with comm.on_host():
                received = np.split(
                    self._all_to_all(copies, splits).numpy(), np.cumsum(counts)[:-1]
                )
            for pieces, piece in zip(pieces_by_sender, received, strict=True):
                pieces.append(piece.tobytes())
            watchdog.progressed()
        if not is_receiver[index]:
            return []
        return [
            np.frombuffer(b"".join(pieces)[:count], array.dtype).reshape(-1, *array.shape[1:])
            for pieces, count in zip(pieces_by_sender, byte_counts, strict=True)
        ]

    def out_of_step(self, activity: Activity) -> Tensor:
        """Returns whether some worker is doing something else. Each worker calls it within a step."""
        with self._collectives.on_host():
            activities = self._collectives.all_gather(tf.constant(activity.value, tf.int64))
            return tf.reduce_any(tf.not_equal(activities, activity.value))

    def all_are_leaving(self) -> bool:
        """Returns whether every process has come to the end of its program."""
        return bool((self._gather_number(Activity.LEAVING.value) == Activity.LEAVING.value).all())

    def _gather_number(self, number: int) -> Array:
        with self._collectives.on_host():
            return self._all_gather(tf.constant(number, tf.int64)).numpy()

    @cached_property
    def _all_gather(self) -> Callable[[Tensor], Tensor]:
        return tf.function(lambda number: self._collectives.all_gather(number), autograph=False)

    @cached_property
    def _all_to_all(self) -> Callable[[Array, Splits], Tensor]:
        lengths = tf.TensorSpec([self._collectives.size], tf.int64)
        specs = [
            tf.TensorSpec([None], tf.int64),
            Splits(lengths, lengths, tf.TensorSpec([], tf.int64)),
        ]
        return tf.function(
            lambda *args: self._collectives.all_to_all(*args), specs, autograph=False
        )
