"""The MirroredStrategy back end: one process, with a worker on each of its devices."""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.collectives import Splits
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings

T = TypeVar("T")


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    return MirroredCommunicator(devices) if devices.count > 1 else Communicator(devices)


class MirroredCommunicator(Communicator):
    """Exchanges data by plain copies between devices, made where the replicas meet in `merge_call`.

    TensorFlow's all-to-all op takes only equal splits, and does not work between logical CPUs.
    """

    name = "MirroredStrategy"

    def __init__(self, devices: Devices) -> None:
        super().__init__(devices)
        # On GPUs, the strategy's default takes a new instance key in every step, and never frees it.
        summing = (
            tf.distribute.NcclAllReduce if devices.gpus else tf.distribute.ReductionToOneDevice
        )
        self.strategy = tf.distribute.MirroredStrategy(devices.names, cross_device_ops=summing())

    def scope(self) -> AbstractContextManager[object]:
        return self.strategy.scope()

    def run(self, function: Callable[[], T]) -> list[T]:
        results: dict[int, T] = {}  # The strategy would regroup results that were returned to it.
        caller = contextvars.copy_context()  # Each worker runs in a thread of its own.

        def as_worker() -> None:
            results[self.local_index()] = caller.copy().run(function)

        self.strategy.run(tf.autograph.experimental.do_not_convert(as_worker))
        return [results[i] for i in range(self.size)]

    def in_worker(self) -> bool:
        context = tf.distribute.get_replica_context()
        return context is not None and context.strategy is self.strategy

    def local_index(self) -> int:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return int(tf.get_static_value(replica))

    def copies(self, variable: keras.Variable) -> Sequence[tf.Variable]:
        return self.strategy.experimental_local_results(variable.value)

    def _all_gather(self, value: Tensor) -> Tensor:
        return tf.concat(self._from_all([value]), axis=0)

    def _all_reduce(self, value: Tensor) -> Tensor:
        on_own_device = tf.identity(value)  # The strategy refuses a step's bare argument.
        replica = tf.distribute.get_replica_context()
        summed = replica.all_reduce("SUM", on_own_device)
        if not self.devices.gpus:
            return summed
        # A graph drops the NCCL call of a GPU whose sum is not used, and the others would wait for it.
        on_all_gpus = replica.merge_call(
            lambda strategy, sums: tf.group(strategy.experimental_local_results(sums)), (summed,)
        )
        with tf.control_dependencies([on_all_gpus]):
            return tf.identity(summed)

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        runs = int64_ops.split(values, splits.sent, num=self.size)
        return tf.concat(self._from_all(runs, pick=self.rank()), axis=0)

    def _from_all(self, offered: list[Tensor], pick: int = 0) -> list[Tensor]:
        """Returns item `pick` of what each worker has offered, by rank."""

        def meet(strategy: tf.distribute.Strategy, items: list[object]) -> list[list[Tensor]]:
            return [list(strategy.experimental_local_results(item)) for item in items]

        met = tf.distribute.get_replica_context().merge_call(meet, args=(offered,))[pick]
        return list(met) * (self.size // len(met))  # A tensor that all offered comes back once.
