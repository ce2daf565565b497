"""The `nccl` transport: keys, vectors and gradients go from GPU to GPU by our own NCCL ops."""

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.comm.collectives import Splits
from densedemo.comm.gpus import GpuCommunicator
from densedemo.comm.multiworker import MultiWorkerCommunicator
from densedemo.comm.nccl.library import NcclOps
from densedemo.comm.ordering import Started
from densedemo.errors import DenseDemoError

# NCCL sends small messages by other protocols, channels and buffers than large ones, and connects each at its
# first use. So the trial has messages of a few words, of 256 KB and of 8 MB, less with many workers.
_TRIAL_WORDS = (1, 1 << 15, 1 << 20)
_MOST_TRIAL_WORDS = 1 << 23  # to all workers together


class NcclCommunicator(GpuCommunicator):
    """Moves data by NCCL. Creating one is a collective, which ends in a trial with known answers.

    Two NCCL communicators at work on one GPU can deadlock, so `hosts` must keep off the GPUs.
    """

    name = "MultiWorkerMirroredStrategy, data by NCCL"

    def __init__(self, hosts: MultiWorkerCommunicator, ops: NcclOps) -> None:
        super().__init__(hosts)
        self._ops = ops.module
        shared_id = np.array(self.on_first(lambda: ops.new_id().tolist()), np.uint8)
        self.collectively(lambda: self._connect(shared_id))

    def _all_reduce(self, value: Tensor) -> Tensor:
        with self._on_gpu():
            started = self._ops.dense_demo_nccl_start_all_reduce(value, lane=0)
        return self._finish([started], value.dtype, 0)

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        return self._start_all_to_all(values, splits, lane).arrival()

    def _start_all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Started:
        start = self._ops.dense_demo_nccl_start_all_to_all
        with self._on_gpu():
            started = [start(values, splits.sent, splits.received, lane=lane)]
        return Started(started, lambda: self._finish(started, values.dtype, lane))

    def _finish(self, started: list[tf.Operation], dtype: tf.DType, lane: int) -> Tensor:
        with self._on_gpu(), tf.control_dependencies([] if tf.executing_eagerly() else started):
            return self._ops.dense_demo_nccl_finish(T=dtype, lane=lane)

    def _connect(self, shared_id: Array) -> None:
        try:
            with self._on_gpu():
                self._ops.dense_demo_nccl_join(shared_id, rank=self.rank(), workers=self.size)
            sizes = [min(words, _MOST_TRIAL_WORDS // self.size) for words in _TRIAL_WORDS]
            # A wrong answer does not end the trials, because the other workers wait in the next.
            answers = list(map(self._passes_trial, sizes))
        except tf.errors.OpError as error:
            raise DenseDemoError(f"{error.message}; NCCL_DEBUG=INFO shows more") from error
        if not all(answers):
            raise DenseDemoError("a trial exchange between the GPUs gave a wrong answer")

    def _passes_trial(self, words: int) -> bool:
        """Returns whether an all-to-all and an all-reduce of about this length give the known answers.

        This also has NCCL connect every pair of workers, before the tables take the GPUs' memory.
        """
        rank = self.rank()

        def run_between(sender: int, receiver: int) -> Array:
            places = np.arange(words + (sender + 2 * receiver) % 3)
            return (sender * self.size + receiver) * (words + 2) + places

        sent = [run_between(rank, peer) for peer in range(self.size)]
        expected = [run_between(peer, rank) for peer in range(self.size)]
        lengths = list(map(len, sent)), list(map(len, expected)), words + 2
        splits = Splits(*(tf.constant(length, tf.int64) for length in lengths))
        received = self.all_to_all(tf.constant(np.concatenate(sent)), splits)

        # Sums of small whole numbers are exact in any order. Each worker has terms that no other has.
        places = np.arange(max(2 * words, self.size))
        terms = places % 251 + (rank + 1) * (places % self.size == rank)
        sums = self.all_reduce(tf.constant(terms, tf.float32))
        return np.array_equal(received, np.concatenate(expected)) and np.array_equal(
            sums, places % 251 * self.size + places % self.size + 1
        )
