"""MultiWorkerMirroredStrategy with MPI in the place of gRPC. GPUs still gather and sum by NCCL."""

from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Splits, Started
from densedemo.comm.multiworker import MultiWorkerCommunicator
from densedemo.runtime.devices import Devices


class MpiTransportCommunicator(MultiWorkerCommunicator):
    """`in_order` makes one call at a time, so MPI never sees two threads at once."""

    name = "MultiWorkerMirroredStrategy, data by MPI"

    def __init__(self, devices: Devices, strategy: Any, world: Any) -> None:
        self._world = world
        self._in_flight: dict[int, tuple[Any, np.ndarray, Any]] = {}  # by lane
        super().__init__(devices, strategy)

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

    def _all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> tf.Tensor:
        def swap(*arrays: np.ndarray) -> np.ndarray:
            received, buffers = _buffers(*arrays)
            self._world.Alltoallv(*buffers)
            return received

        return tf.numpy_function(swap, [values, splits.sent, splits.received], values.dtype)

    def _start_all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> Started:
        def start(*arrays: np.ndarray) -> np.bool_:
            received, buffers = _buffers(*arrays)
            self._in_flight[lane] = self._world.Ialltoallv(*buffers), received, buffers
            return np.True_

        def finish() -> np.ndarray:
            request, received, _ = self._in_flight.pop(lane)
            request.Wait()
            return received

        started = tf.numpy_function(start, [values, splits.sent, splits.received], tf.bool)
        return [started], lambda: tf.numpy_function(finish, [], values.dtype)


def _buffers(
    sent: np.ndarray, outgoing: np.ndarray, incoming: np.ndarray
) -> tuple[np.ndarray, Any]:
    """Room for what arrives, and the arguments of MPI's all-to-all."""
    received = _aligned(int(incoming.sum()), sent.dtype)
    bits = f"i{sent.itemsize}"  # MPI has no float16
    return received, ([sent.view(bits), outgoing], [received.view(bits), incoming])


def _aligned(count: int, dtype: np.dtype) -> np.ndarray:
    """TensorFlow takes an array over without a copy if it starts on a multiple of 64 bytes."""
    room = np.empty(count + 64 // dtype.itemsize, dtype)
    return room[-room.ctypes.data % 64 // dtype.itemsize :][:count]
