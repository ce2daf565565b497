"""MultiWorkerMirroredStrategy with MPI in the place of gRPC. GPUs still gather and sum by NCCL."""

from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.multiworker import MultiWorkerCommunicator
from densedemo.runtime.devices import Devices


class MpiTransportCommunicator(MultiWorkerCommunicator):
    """`in_order` runs one collective at a time, so MPI never sees two threads at once."""

    name = "MultiWorkerMirroredStrategy, data by MPI"

    def __init__(self, devices: Devices, addresses: list[str], world: Any) -> None:
        self._world = world
        super().__init__(devices, world.rank, addresses)

    def _all_gather(self, value: tf.Tensor, choice: Any = 0) -> tf.Tensor:
        if self.devices.gpus:
            return super()._all_gather(value, choice)

        def gather(mine: np.ndarray) -> np.ndarray:
            everyone = np.empty((self.size, *mine.shape[1:]), mine.dtype)
            self._world.Allgather(mine, everyone)
            return everyone

        return tf.numpy_function(gather, [value], value.dtype)

    def _all_reduce(self, value: tf.Tensor, choice: Any = 0) -> tf.Tensor:
        if self.devices.gpus:
            return super()._all_reduce(value, choice)

        def add(mine: np.ndarray) -> np.ndarray:
            total = _aligned(len(mine), mine.dtype)
            self._world.Allreduce(mine, total)
            return total

        return tf.numpy_function(add, [value], value.dtype)

    def _all_to_all(self, values: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
        def swap(sent: np.ndarray, counts: np.ndarray) -> np.ndarray:
            outgoing, incoming = counts[self.process_index], counts[:, self.process_index]
            received = _aligned(int(incoming.sum()), sent.dtype)
            bits = f"i{sent.itemsize}"  # MPI has no float16
            self._world.Alltoallv([sent.view(bits), outgoing], [received.view(bits), incoming])
            return received

        return tf.numpy_function(swap, [values, splits], values.dtype)


def _aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """TensorFlow takes an array over without a copy if it starts on a multiple of 64 bytes."""
    room = np.empty(count + 64 // dtype.itemsize, dtype)
    return room[-room.ctypes.data % 64 // dtype.itemsize :][:count]
