"""The base of the back ends that send data straight from GPU to GPU."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.comm.ordering import Arrival, CollectiveOrder

T = TypeVar("T")


class GpuCommunicator(Communicator):
    """Keeps keys, vectors and gradients on the GPUs, and sends what is in host memory through `hosts`.

    Each of the two keeps an order of its own. An op on the host that came after one on a GPU, or the
    reverse, would make the host wait until the GPU had caught up with it.
    """

    def __init__(self, hosts: Communicator) -> None:
        super().__init__(hosts.devices, hosts.process_index, hosts.process_count)
        self._hosts = hosts
        self._order = CollectiveOrder(self.devices.names[0])
        self.messages = hosts.messages

    def run(self, function: Callable[[], T]) -> list[T]:
        return self._hosts.run(function)

    def all_gather(self, value: Tensor) -> Tensor:
        """Gathers floats on the GPUs, as a sum in which each worker has zeros in the others' places.

        Floats come from layers. Other types are sizes and flags, which go through the hosts.
        """
        if value.dtype != tf.float32:
            return self._hosts.all_gather(value)
        padding = [[self.rank(), self.size - 1 - self.rank()], [0, 0]]
        rows = tf.pad(tf.reshape(value, [1, -1]), padding)
        flat = tf.reshape(rows, [self.size * value.shape.num_elements()])
        return tf.reshape(self.all_reduce(flat), [self.size, *value.shape])

    def start_host_all_to_all(self, rows: Tensor) -> Arrival:
        return self._hosts.start_host_all_to_all(rows)

    def _on_gpu(self) -> tf.device:
        return tf.device(self.devices.names[0])
