"""The pods of `--tf`, which are the tasks of TensorFlow's ParameterServerStrategy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import NoReturn

import tensorflow as tf

from densedemo.baselines.plain import PlainLookup, PlainUpdater
from densedemo.baselines.stock import VariableStore, stock_engine
from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.firewall.follower import following
from densedemo.comm.ports import unproxied
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.catalog import Catalog
from densedemo.ps.cluster.pod import Pod
from densedemo.ps.communicator import ChiefCommunicator, FollowerCommunicator
from densedemo.runtime.launch import split_address


def serve(comm: FollowerCommunicator) -> NoReturn:
    """Runs whatever the chief sends to this worker or server, until the follower ends the process."""
    pod = comm.pod
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=comm.devices.threads,
        inter_op_parallelism_threads=tf.config.threading.get_inter_op_parallelism_threads(),
    )
    guard = ExitStack()
    with _guarded_port(pod, guard, split_address(pod.address)[1]):
        _server = tf.distribute.Server(_tasks(pod), pod.role, pod.index, "grpc", config)
    comm.follower.join()
    comm.follower.idle()


@dataclass(frozen=True, eq=False, kw_only=True)
class StrategyEngine(Engine):
    """The chief's engine, whose plain variables lie on the servers.

    Attributes:
        port_guard: keeps the chief's port open to the other pods for as long as the engine lives.
    """

    store: VariableStore
    strategy: tf.distribute.ParameterServerStrategy
    port_guard: ExitStack


def strategy_engine(
    comm: ChiefCommunicator, seed: int, drain: Callable[[], object]
) -> StrategyEngine:
    """Connects the chief to the other tasks. Before its store touches rows, it calls `drain`."""
    pod = comm.pod
    guard = ExitStack()
    with _guarded_port(pod, guard) as port:  # The chief's own port is taken by the heartbeats.
        host = pod.address.rpartition(":")[0]
        cluster = tf.train.ClusterSpec(_tasks(pod) | {"chief": unproxied([f"{host}:{port}"])})
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            cluster, task_type="chief", task_id=0, rpc_layer="grpc"
        )
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    count = pod.count("ps")
    devices = [f"/job:ps/replica:0/task:{i}/device:CPU:0" for i in range(count)]
    store = VariableStore("plain", Catalog(comm, seed, in_own_memory=False), devices, drain)
    noun = "servers" if count > 1 else "server"
    description = f"ParameterServerStrategy, with {count} {noun},"
    plain = stock_engine(PlainLookup(store), PlainUpdater(store), "stock", description)
    return StrategyEngine(**vars(plain), strategy=strategy, port_guard=guard)


def _tasks(pod: Pod) -> dict[str, list[str]]:
    return {role: unproxied(pod.cluster[role]) for role in ("worker", "ps")}


@contextmanager
def _guarded_port(pod: Pod, guard: ExitStack, port: int = 0) -> Iterator[int]:
    """Yields a port for a gRPC server that admits only the other pods.

    A worker may be replaced, so their names are followed for as long as `guard` lives.
    """
    firewall = Firewall()
    with firewall.grpc_port(port) as chosen:
        guard.enter_context(following(firewall, chain(*pod.cluster.values())))
        yield chosen
