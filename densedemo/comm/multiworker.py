"""MultiWorkerMirroredStrategy with TensorFlow's own collectives."""

import signal
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator, Splits, new_token
from densedemo.runtime.devices import Devices, started_too_early

T = TypeVar("T")
_DEVICES, _HOSTS = 0x44444D, 0x44444E  # group keys, far from those that the strategy counts from 1
_PADDED_LENGTHS = [quarters << shift for shift in range(4, 36) for quarters in (4, 5, 6, 7)]


def padded_length(longest: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first of a bounded set of lengths that is enough, and its number. It wastes at most a quarter."""
    lengths = tf.constant(_PADDED_LENGTHS, tf.int64)
    choice = tf.reduce_sum(tf.cast(lengths < longest, tf.int64))
    return tf.gather(lengths, choice), choice


def start_strategy(devices: Devices, rank: int, addresses: list[str]) -> Any:
    """Connects the processes. With no addresses, this one is alone."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses} if addresses else {}),
        task_type="worker",
        task_id=rank,
        num_accelerators={"GPU": len(devices.gpus)},
        rpc_layer="grpc",
    )
    experimental = tf.distribute.experimental
    options = experimental.CommunicationOptions(
        implementation=experimental.CommunicationImplementation["NCCL" if devices.gpus else "RING"]
    )
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except RuntimeError as error:
        raise started_too_early() from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # the strategy's own handler swallows it
    return strategy


class MultiWorkerCommunicator(Communicator):
    """The strategy connects the workers and runs the step; data moves by its collective ops.

    A process has one device, so models keep plain variables and `model.fit` works as it does
    under Horovod. GPUs gather and sum by TensorFlow's NCCL ops, unless it is `hosts_only`.
    """

    name = "MultiWorkerMirroredStrategy"

    def __init__(self, devices: Devices, strategy: Any, hosts_only: bool = False) -> None:
        rank = strategy.cluster_resolver.task_id
        super().__init__(devices, rank, strategy.num_replicas_in_sync)
        self.strategy, self._joining_group = strategy, _HOSTS if hosts_only else _DEVICES
        # TensorFlow would run all stateful ops that take no resource one after another.
        self._lane_tokens: dict[int, tf.Variable] = {}
        ranks = self.all_gather(tf.constant(rank, tf.int64)).numpy().tolist()
        assert ranks == list(range(self.size)), f"TensorFlow ordered the workers as {ranks}"

    def run(self, function: Callable[[], T]) -> list[T]:
        results: list[T] = []
        self.strategy.run(
            tf.autograph.experimental.do_not_convert(lambda: results.append(function()))
        )
        return results

    def join_padded(self, value: tf.Tensor, choice: tf.Tensor, add: bool = False) -> tf.Tensor:
        """An all-gather, or with `add` an all-reduce, of tensors whose length follows from `choice`.

        The strategy's own take any length, by a new instance key at each call, and never free those.
        """
        join = self._all_reduce if add else self._all_gather
        return tf.ensure_shape(self.in_order(lambda: join(value, choice)), [None, *value.shape[1:]])

    def _all_gather(self, value: tf.Tensor, choice: Any = 0) -> tf.Tensor:
        op, shape = tf.raw_ops.CollectiveGatherV2, value.shape.as_list()
        return self._collective(op, value, shape, choice, self._joining_group)

    def _all_reduce(self, value: tf.Tensor, choice: Any = 0) -> tf.Tensor:
        op, shape = tf.raw_ops.CollectiveReduceV2, value.shape.as_list()
        return self._collective(
            op, value, shape, choice, self._joining_group, merge_op="Add", final_op="Id"
        )

    def _all_to_all(self, values: tf.Tensor, splits: Splits, lane: int) -> tf.Tensor:
        """The op takes equal splits only, so runs are padded to a length that all agree on.

        It runs on the hosts even for GPU workers: TensorFlow's NCCL all-to-all exchanges only
        among the GPUs of one process, and would hand each worker its own data back.
        """
        with self.on_host():
            length, choice = padded_length(splits.longest)
            gap_sizes = tf.unstack(length - splits.sent)
            sizes = tf.reshape(tf.stack([splits.received, length - splits.received], axis=1), [-1])
        runs = int64_ops.split(values, splits.sent, num=self.size)
        gaps = [tf.zeros([gap], values.dtype) for gap in gap_sizes]
        padded = tf.concat([piece for pair in zip(runs, gaps, strict=True) for piece in pair], 0)
        padded = tf.reshape(padded, [self.size, -1])
        if lane not in self._lane_tokens:
            self._lane_tokens[lane] = new_token()
        op, token = tf.raw_ops.CollectiveAllToAllV2, self._lane_tokens[lane].handle
        padded = self._collective(op, padded, lane, choice, _HOSTS, [token])
        runs_and_gaps = int64_ops.split(tf.reshape(padded, [-1]), sizes, num=2 * self.size)
        return tf.concat(runs_and_gaps[::2], 0)

    def _collective(
        self,
        op: Any,
        value: tf.Tensor,
        shape: object,
        variant: Any,
        group: int,
        tokens: Sequence[tf.Tensor] = (),
        **options: str,
    ) -> tf.Tensor:
        """An instance key is bound for good to the first shape that it sees, so it comes from one."""
        family = zlib.crc32(f"{op.__name__} {value.dtype.name} {shape}".encode()) % 2**23
        on_gpu = self.devices.gpus and group == _DEVICES
        with tf.device("/device:GPU:0" if on_gpu else "/device:CPU:0"):
            return op(
                input=value,
                group_size=self.size,
                group_key=group,
                instance_key=2**30 + family * len(_PADDED_LENGTHS) + tf.cast(variant, tf.int32),
                ordering_token=list(tokens),
                communication_hint="nccl" if on_gpu else "ring",
                **options,
            )
