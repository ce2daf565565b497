"""The `mpi` transport: data moves by MPI and not by gRPC. GPUs still gather and sum by NCCL."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.comm.collectives import Splits
from densedemo.comm.multiworker import MultiWorkerCommunicator
from densedemo.comm.ordering import Started
from densedemo.runtime.devices import Devices

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request


class _Buffers(NamedTuple):
    """The two arguments of MPI's all-to-all, each an array with the lengths of its runs."""

    sent: tuple[Array, Array]
    received: tuple[Array, Array]

    @classmethod
    def of(cls, values: Array, sent_lengths: Array, received_lengths: Array) -> "_Buffers":
        """Makes room for what arrives. All types travel as integers, because MPI has no float16."""
        integers = np.dtype(f"i{values.itemsize}")
        room = _aligned(int(received_lengths.sum()), integers)
        return cls((values.view(integers), sent_lengths), (room, received_lengths))

    def result(self, dtype: tf.DType) -> Array:
        return self.received[0].view(dtype.as_numpy_dtype)


class MpiTransportCommunicator(MultiWorkerCommunicator):
    """Calls MPI from Python ops. They run in one order, so MPI never sees two threads at once."""

    name = "MultiWorkerMirroredStrategy, data by MPI"

    def __init__(
        self, devices: Devices, strategy: tf.distribute.Strategy, world: "Intracomm"
    ) -> None:
        self._world = world
        self._under_way: dict[int, tuple[Request, _Buffers]] = {}  # by lane
        super().__init__(devices, strategy)

    def _all_gather(self, value: Tensor, size_class: Tensor | int = 0) -> Tensor:
        if self.devices.gpus:
            return super()._all_gather(value, size_class)

        def gather(local: Array) -> Array:
            gathered = np.empty((self.size, *local.shape[1:]), local.dtype)
            self._world.Allgather(local, gathered)
            return gathered

        return tf.numpy_function(gather, [value], value.dtype)

    def _all_reduce(self, value: Tensor, size_class: Tensor | int = 0) -> Tensor:
        if self.devices.gpus:
            return super()._all_reduce(value, size_class)

        def add(local: Array) -> Array:
            total = _aligned(len(local), local.dtype)
            self._world.Allreduce(local, total)
            return total

        return tf.numpy_function(add, [value], value.dtype)

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        dtype = values.dtype

        def exchange(*arrays: Array) -> Array:
            buffers = _Buffers.of(*arrays)
            self._world.Alltoallv(*buffers)
            return buffers.result(dtype)

        return tf.numpy_function(exchange, [values, splits.sent, splits.received], dtype)

    def _start_all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Started:
        dtype = values.dtype

        def start(*arrays: Array) -> np.bool_:
            buffers = _Buffers.of(*arrays)
            self._under_way[lane] = self._world.Ialltoallv(*buffers), buffers
            return np.True_

        def finish() -> Array:
            request, buffers = self._under_way.pop(lane)
            request.Wait()
            return buffers.result(dtype)

        started = tf.numpy_function(start, [values, splits.sent, splits.received], tf.bool)
        return Started([started], lambda: tf.numpy_function(finish, [], dtype))


def _aligned(count: int, dtype: np.dtype) -> Array:
    """Returns an array that starts on a multiple of 64 bytes, which TensorFlow takes without a copy."""
    room = np.empty(count + 64 // dtype.itemsize, dtype)
    return room[-room.ctypes.data % 64 // dtype.itemsize :][:count]
