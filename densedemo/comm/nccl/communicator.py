"""Keys, vectors and gradients go from GPU to GPU. What is in host memory stays with TensorFlow's ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Arrival, Communicator, Splits, Started
from densedemo.comm.multiworker import MultiWorkerCommunicator
from densedemo.comm.nccl.library import NcclOps
from densedemo.errors import DenseDemoError

T = TypeVar("T")


class NcclCommunicator(Communicator):
    """Creating one is a collective, which ends in an exchange whose answer is known.

    Two NCCL communicators at work on one GPU can deadlock, so `hosts` must keep off the GPUs.
    """

    name = "MultiWorkerMirroredStrategy, data by NCCL"

    def __init__(self, hosts: MultiWorkerCommunicator, ops: NcclOps) -> None:
        super().__init__(hosts.devices, hosts.process_index, hosts.process_count)
        self._hosts, self._ops = hosts, ops.module
        shared_id = np.array(self.on_first(lambda: ops.new_id().tolist()), np.uint8)
        self.collectively(lambda: self._connect(shared_id))

    def run(self, function: Callable[[], T]) -> list[T]:
        return self._hosts.run(function)

    def in_order(self, collective: Callable[[], Any]) -> Any:
        return self._hosts.in_order(collective)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        return self._hosts.all_gather(value)

    def start_exchange_of_rows(self, rows: tf.Tensor) -> Arrival:
        return self._hosts.start_exchange_of_rows(rows)

    def gather_arrays(self, array: np.ndarray, first_only: bool = False) -> list[np.ndarray]:
        return self._hosts.gather_arrays(array, first_only)

    def _all_reduce(self, value: tf.Tensor) -> tf.Tensor:
        with self._on_gpu():
            started = self._ops.dense_demo_nccl_start_all_reduce(value, lane=0)
        return self._finish([started], value.dtype, 0)

    def _all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> tf.Tensor:
        return self._start_all_to_all(values, splits, lane)[1]()

    def _start_all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> Started:
        start = self._ops.dense_demo_nccl_start_all_to_all
        with self._on_gpu():
            started = [start(values, splits.sent, splits.received, lane=lane)]
        return started, lambda: self._finish(started, values.dtype, lane)

    def _finish(self, started: list[Any], dtype: tf.DType, lane: int) -> tf.Tensor:
        with self._on_gpu(), tf.control_dependencies([] if tf.executing_eagerly() else started):
            return self._ops.dense_demo_nccl_finish(T=dtype, lane=lane)

    def _on_gpu(self) -> Any:
        return tf.device(self.devices.names[0])

    def _connect(self, shared_id: np.ndarray) -> None:
        try:
            with self._on_gpu():
                self._ops.dense_demo_nccl_join(shared_id, rank=self.rank(), workers=self.size)
            is_right = self._gives_known_answers()
        except tf.errors.OpError as error:
            raise DenseDemoError(f"{error.message}; NCCL_DEBUG=INFO shows more") from error
        if not is_right:
            raise DenseDemoError("a trial exchange between the GPUs gave a wrong answer")

    def _gives_known_answers(self) -> bool:
        """It also has NCCL connect every pair of workers, before the tables take the GPUs' memory."""
        own, everyone = self.rank(), range(self.size)

        def run_from(sender: int, receiver: int) -> np.ndarray:
            places = np.arange(1 + (sender + 2 * receiver) % 3)
            return (sender * self.size + receiver) * 3 + places

        sent, due = [run_from(own, i) for i in everyone], [run_from(i, own) for i in everyone]
        lengths = list(map(len, sent)), list(map(len, due)), 3
        splits = Splits(*(tf.constant(each, tf.int64) for each in lengths))
        received = self.all_to_all(tf.constant(np.concatenate(sent)), splits)
        sums = self.all_reduce(tf.one_hot(own, self.size, own + 1.0))
        expected = np.concatenate(due), np.arange(self.size) + 1
        return all(map(np.array_equal, (received, sums), expected))
