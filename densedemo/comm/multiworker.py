"""The `tensorflow` transport: MultiWorkerMirroredStrategy, with TensorFlow's own collective ops."""

import contextvars
import signal
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.collectives import Splits
from densedemo.comm.ordering import new_token
from densedemo.runtime.devices import HOST, Devices, started_too_early

T = TypeVar("T")
# The keys of our two groups lie far from those that the strategy counts up from 1.
_DEVICE_GROUP = 0x44444D
_HOST_GROUP = 0x44444E
_PADDED_LENGTHS = [quarters << shift for shift in range(4, 36) for quarters in (4, 5, 6, 7)]


def padded_length(longest: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the shortest of a fixed set of lengths that holds `longest`, and its size class.

    The size class is the length's place in that set. Padding adds at most a quarter.
    """
    lengths = tf.constant(_PADDED_LENGTHS, tf.int64)
    size_class = tf.reduce_sum(tf.cast(lengths < longest, tf.int64))
    return tf.gather(lengths, size_class), size_class


def start_strategy(devices: Devices, rank: int, addresses: list[str]) -> tf.distribute.Strategy:
    """Connects the processes, and returns their strategy. With no addresses, this process is alone."""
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
        signal.signal(signal.SIGTERM, on_sigterm)  # The strategy's own handler would swallow it.
    return strategy


class MultiWorkerCommunicator(Communicator):
    """Runs steps under the strategy, and moves data by TensorFlow's collective ops.

    A process has one device, so models keep plain variables and `model.fit` works as it does
    under Horovod. GPUs gather and sum by TensorFlow's NCCL ops, unless `hosts_only` is set.
    """

    name = "MultiWorkerMirroredStrategy"

    def __init__(
        self, devices: Devices, strategy: tf.distribute.Strategy, hosts_only: bool = False
    ) -> None:
        rank = strategy.cluster_resolver.task_id
        super().__init__(devices, rank, strategy.num_replicas_in_sync)
        self.strategy = strategy
        self._gather_and_sum_group = _HOST_GROUP if hosts_only else _DEVICE_GROUP
        # TensorFlow runs all stateful ops that take no resource in turn, so each lane has a resource.
        self._lane_tokens: dict[int, tf.Variable] = {}
        ranks = self.all_gather(tf.constant(rank, tf.int64)).numpy().tolist()
        assert ranks == list(range(self.size)), f"TensorFlow ordered the workers as {ranks}"

    def run(self, function: Callable[[], T]) -> list[T]:
        results: list[T] = []
        caller = contextvars.copy_context()  # The worker runs in a thread of its own.
        self.strategy.run(
            tf.autograph.experimental.do_not_convert(lambda: results.append(caller.run(function)))
        )
        return results

    def join_padded(self, value: Tensor, size_class: Tensor, add: bool = False) -> Tensor:
        """All-gathers tensors that were padded by `padded_length`, or with `add` all-reduces them.

        The strategy's own collectives take any length, but use a new instance key for each call and
        never free it.
        """
        join = self._all_reduce if add else self._all_gather
        return tf.ensure_shape(
            self.in_order(lambda: join(value, size_class)), [None, *value.shape[1:]]
        )

    def _all_gather(self, value: Tensor, size_class: Tensor | int = 0) -> Tensor:
        op = tf.raw_ops.CollectiveGatherV2
        return self._collective(
            op, value, value.shape.as_list(), size_class, self._gather_and_sum_group
        )

    def _all_reduce(self, value: Tensor, size_class: Tensor | int = 0) -> Tensor:
        op = tf.raw_ops.CollectiveReduceV2
        shape = value.shape.as_list()
        return self._collective(
            op, value, shape, size_class, self._gather_and_sum_group, merge_op="Add", final_op="Id"
        )

    def _all_to_all(self, values: Tensor, splits: Splits, lane: int) -> Tensor:
        """Pads all runs to one length, since TensorFlow's op takes only equal splits, and exchanges them.

        It runs on the hosts even for GPU workers: TensorFlow's NCCL all-to-all exchanges only
        among the GPUs of one process, and would hand each worker its own data back.
        """
        with self.on_host():
            length, size_class = padded_length(splits.longest)
            gap_sizes = tf.unstack(length - splits.sent)
            sizes = tf.reshape(tf.stack([splits.received, length - splits.received], axis=1), [-1])
        runs = int64_ops.split(values, splits.sent, num=self.size)
        gaps = [tf.zeros([gap], values.dtype) for gap in gap_sizes]
        padded = tf.concat([piece for pair in zip(runs, gaps, strict=True) for piece in pair], 0)
        padded = tf.reshape(padded, [self.size, -1])
        if lane not in self._lane_tokens:
            self._lane_tokens[lane] = new_token()
        op = tf.raw_ops.CollectiveAllToAllV2
        padded = self._collective(
            op, padded, lane, size_class, _HOST_GROUP, [self._lane_tokens[lane].handle]
        )
        runs_and_gaps = int64_ops.split(tf.reshape(padded, [-1]), sizes, num=2 * self.size)
        return tf.concat(runs_and_gaps[::2], 0)

    def _collective(
        self,
        op: Callable[..., Tensor],
        value: Tensor,
        kind: object,
        size_class: Tensor | int,
        group: int,
        tokens: Sequence[Tensor] = (),
        **options: str,
    ) -> Tensor:
        """Runs one of TensorFlow's collective ops.

        An instance key is bound for good to the first shape that it sees. So the key is made from the
        op, the type, the `kind` (a static shape or a lane) and the size class.
        """
        family = zlib.crc32(f"{op.__name__} {value.dtype.name} {kind}".encode()) % 2**23
        on_gpu = self.devices.gpus and group == _DEVICE_GROUP
        with tf.device("/device:GPU:0" if on_gpu else HOST):
            return op(
                input=value,
                group_size=self.size,
                group_key=group,
                instance_key=2**30 + family * len(_PADDED_LENGTHS) + tf.cast(size_class, tf.int32),
                ordering_token=list(tokens),
                communication_hint="nccl" if on_gpu else "ring",
                **options,
            )
