"""The pods of `--tf`, which are the tasks of TensorFlow's ParameterServerStrategy."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NoReturn

import tensorflow as tf

from densedemo.baselines.plain import PlainEngine
from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.firewall.follower import following
from densedemo.comm.ports import unproxied
from densedemo.ps.cluster.communicator import PodCommunicator
from densedemo.runtime import watchdog
from densedemo.runtime.launch import Pod, split_address

_until_the_end = ExitStack()


def _tasks(pod: Pod) -> dict[str, list[str]]:
    return {role: unproxied(pod.addresses[role]) for role in ("worker", "ps")}


@contextmanager
def _guarded_port(pod: Pod, port: int = 0) -> Iterator[int]:
    """It admits the other pods alone, and follows their names for good, as a worker may be replaced."""
    firewall = Firewall()
    with firewall.grpc_port(port) as chosen:
        _until_the_end.enter_context(following(firewall, chain(*pod.addresses.values())))
        yield chosen


def serve(comm: PodCommunicator) -> NoReturn:
    """A worker or a server runs what the chief sends it, until the follower ends the process."""
    pod, threads = comm.follower.pod, tf.config.threading
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=comm.devices.threads,
        inter_op_parallelism_threads=threads.get_inter_op_parallelism_threads(),
    )
    with _guarded_port(pod, split_address(pod.address)[1]):
        _server = tf.distribute.Server(_tasks(pod), pod.role, pod.index, "grpc", config)
    comm.follower.join()
    while True:
        watchdog.progressed()
        time.sleep(1)


class StrategyEngine(PlainEngine):
    """The chief's."""

    def __init__(self, comm: PodCommunicator, seed: int) -> None:
        pod = comm.chief.pod
        with _guarded_port(pod) as port:  # its own address is taken by the heartbeats
            host = pod.address.rpartition(":")[0]
            cluster = tf.train.ClusterSpec(_tasks(pod) | {"chief": unproxied([f"{host}:{port}"])})
            resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
                cluster, task_type="chief", task_id=0, rpc_layer="grpc"
            )
            self.strategy: Any = tf.distribute.ParameterServerStrategy(resolver)
        super().__init__(
            comm, seed, [f"/job:ps/replica:0/task:{i}/device:CPU:0" for i in range(pod.count("ps"))]
        )
        self.description = (
            f"ParameterServerStrategy, with {pod.count('ps')} server{'s' * (pod.count('ps') > 1)},"
        )
