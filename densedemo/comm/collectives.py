"""The collectives on tensors: all-gather, all-reduce and all-to-all."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.ordering import Arrival, CollectiveOrder, Started
from densedemo.runtime.devices import HOST, Devices

T = TypeVar("T")


class Splits(NamedTuple):
    """The lengths of an all-to-all's runs, as int64 tensors in host memory."""

    sent: Tensor  # to each worker
    received: Tensor  # from each worker
    longest: Tensor  # between any two workers

    @classmethod
    def equal(cls, workers: int, length: int) -> "Splits":
        lengths = tf.constant(length, tf.int64, [workers])
        return cls(lengths, lengths, tf.constant(length, tf.int64))

    def for_reply(self) -> "Splits":
        """Returns the splits of an all-to-all that sends each run back to where it came from."""
        return Splits(self.received, self.sent, self.longest)


class Collectives:
    """The workers of a job, and the collectives on tensors that all of them call in the same order.

    A worker is one device. A process has one worker, or all of them. A back end implements
    `_all_gather`, `_all_reduce` and `_all_to_all`, none of which a job of one worker needs.

    Attributes:
        size: the number of workers.
        local_ranks: the ranks of this process's workers.
    """

    def __init__(self, devices: Devices, process_index: int = 0, process_count: int = 1) -> None:
        self.devices = devices
        self.process_index = process_index
        self.process_count = process_count
        self.size = process_count * devices.count
        self.local_ranks = range(process_index * devices.count, (process_index + 1) * devices.count)
        self._order = CollectiveOrder()

    def local_index(self) -> int:
        """Returns the calling worker's place among this process's workers."""
        return 0

    def rank(self) -> int:
        """Returns the calling worker's place among all workers."""
        return self.local_ranks[self.local_index()]

    def on_host(self) -> AbstractContextManager[object]:
        """Returns a block for arithmetic on sizes. On a GPU, the host would have to wait for them."""
        return tf.device(HOST) if self.devices.gpus else nullcontext()

    def is_on_host(self, tensor: Tensor) -> bool:
        """Returns whether a tensor was computed under `on_host`, and so apart from the dense layers."""
        return bool(self.devices.gpus) and tensor.device.endswith(HOST)

    def all_gather(self, value: Tensor) -> Tensor:
        """Returns every worker's `value`, stacked by rank. All have the same static shape."""
        if self.size == 1:
            return value[tf.newaxis]
        gathered = self.in_order(lambda: self._all_gather(value[tf.newaxis]))
        return tf.ensure_shape(gathered, [self.size, *value.shape])

    def all_reduce(self, value: Tensor) -> Tensor:
        """Returns the sum of every worker's `value`. All are vectors of the same static length."""
        if self.size == 1:
            return value
        return tf.ensure_shape(self.in_order(lambda: self._all_reduce(value)), value.shape)

    def all_to_all(self, values: Tensor, splits: Splits | Tensor) -> Tensor:
        """Sends consecutive runs of a vector to the workers, and returns the runs received, joined.

        `splits` may also be a matrix, the same on all workers, of what worker i sends to worker j.
        """
        if self.size == 1:
            return values
        if not isinstance(splits, Splits):
            splits = Splits(splits[self.rank()], splits[:, self.rank()], tf.reduce_max(splits))
        return tf.ensure_shape(self.in_order(lambda: self._all_to_all(values, splits, 0)), [None])

    def start_all_to_all(self, values: Tensor, splits: Splits) -> Arrival:
        """Starts an all-to-all. Later collectives do not wait for it until its arrival is called."""
        if tf.executing_eagerly() or self.process_count == 1:
            received = self.all_to_all(values, splits)
            return lambda: received
        return self._order.start(lambda lane: self._start_all_to_all(values, splits, lane))

    def start_host_all_to_all(self, rows: Tensor) -> Arrival:
        """Starts to send row i of a matrix to worker i. The matrix is in host memory, of a static shape."""
        with self.on_host():
            arrival = self.start_all_to_all(tf.reshape(rows, [-1]), Splits.equal(*rows.shape))

        def arrive() -> Tensor:
            with self.on_host():
                return tf.reshape(arrival(), rows.shape)

        return arrive

    def in_order(self, collective: Callable[[], T]) -> T:
        """Runs a collective after the one that was traced before it, whatever the data flow says."""
        return collective() if self.process_count == 1 else self._order.run(collective)

    def _all_gather(self, value: Tensor) -> Tensor:
        """Returns every worker's `value`, joined along the first axis."""
        raise NotImplementedError

    def _all_reduce(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        """Returns the runs received. All-to-alls that are under way together have different lanes."""
        raise NotImplementedError

    def _start_all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Started:
        """Starts an all-to-all. This default suits ops that TensorFlow runs asynchronously."""
        received = self._all_to_all(values, splits, lane)
        return Started([], lambda: received)
