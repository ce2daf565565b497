"""What the chief and a worker of `run_ps` do once they have joined. A server never gets this far."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean

import numpy as np

from densedemo.comm.base import Communicator
from densedemo.embedding.context import Context
from densedemo.embedding.engine import Engine
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.table import Table
from densedemo.kernels.placement import placement_named
from densedemo.ps import evaluator
from densedemo.ps.chief.dispatcher import Dispatcher, DispatchOptions
from densedemo.ps.communicator import ChiefCommunicator, FollowerCommunicator
from densedemo.ps.engine import ServedEngine
from densedemo.ps.flags import ServerConfig
from densedemo.ps.roles import RunnerSettings
from densedemo.runner import job, program
from densedemo.runner.config import RunConfig
from densedemo.runner.data import open_data
from densedemo.runner.optimizer import make_optimizer
from densedemo.runner.topology import Topology
from densedemo.runtime.host import machine


def run(config: RunConfig, context: Context) -> None:
    """Does this pod's part of the job."""
    comm, flags = context.comm, config.group(ServerConfig)
    settings = context.state_of(RunnerSettings)
    slice_bytes = flags.dense_layer_partitioner << 10
    settings.dispatch = DispatchOptions(flags.is_synchronous, flags.max_staleness, slice_bytes)
    # Of all other flags, only the chief's count.
    shared = [*asdict(config.model), "loss_weights", "global_clipnorm", "precision"]
    settings.shared_flags = {n: str(value) for n, value in config.flags().items() if n in shared}
    if isinstance(comm, ChiefCommunicator):
        sharing_a_batch = comm.pod.count("worker") if flags.is_synchronous else 1
        topology = ServerTopology(context, comm, flags)
        program.train(config.with_batch_of(sharing_a_batch), context, topology)
        return
    assert isinstance(comm, FollowerCommunicator)
    if comm.pod.role == "worker":
        _work(config, context)
    else:
        evaluator.score_checkpoints(config, context, comm.follower)


def _work(config: RunConfig, context: Context) -> None:
    """Trains on the batches that the chief sends. It opens the data only to learn its columns."""
    config, _ = job.choose_precision(context.comm, config)
    reader = open_data(context.comm, config.with_batch_of(1))
    model = job.build_model(context.comm, config, reader)
    task = job.make_task(config, model, reader)
    optimizer = make_optimizer(config.train, reader.steps_per_epoch)
    job.make_trainer(config, model, optimizer, task)  # On a worker, this never returns.


class ServerTopology(Topology):
    """Tells the chief's training loop of the workers and the servers."""

    row_owner = "server"
    works_between_steps = True

    def __init__(self, context: Context, comm: ChiefCommunicator, flags: ServerConfig) -> None:
        self._context = context
        self._comm = comm
        self._flags = flags
        self._logged_staleness = 0

    @property
    def _dispatcher(self) -> Dispatcher:
        assert isinstance(self._context.driver, Dispatcher)
        return self._context.driver

    def workers(self, comm: Communicator) -> int:
        return self._comm.pod.count("worker")

    def place_tables(self, engine: Engine, tables: Sequence[Table]) -> bool:
        slice_bytes = self._flags.input_layer_partitioner << 20
        if not isinstance(engine, ServedEngine):
            from densedemo.ps.stock.strategy import StrategyEngine

            assert isinstance(engine, StrategyEngine)
            engine.store.slice_bytes = slice_bytes  # It slices its variables itself.
        elif slice_bytes:
            partition_tables(engine.placements, tables, slice_bytes)
        return True

    def pause_after(self, is_due: Callable[[int], bool]) -> None:
        self._dispatcher.pauses_after = is_due

    def drain(self) -> list[float]:
        self._dispatcher.drain()
        losses = list(self._dispatcher.losses)
        self._dispatcher.losses.clear()
        return losses

    def new_figures(self) -> Mapping[str, object]:
        recent = self._dispatcher.staleness[self._logged_staleness :]
        self._logged_staleness += len(recent)
        return {"staleness": _mean_and_max(recent)} if recent else {}

    def describe(self) -> Mapping[str, object]:
        dispatcher, pod = self._dispatcher, self._comm.pod
        members = sorted(self._comm.roster.members.items())
        peaks = {f"{role} {index}": member.peak_rss_mb for (role, index), member in members}
        peaks["chief"] = machine.peak_rss_mb()
        staleness = dispatcher.staleness
        batches = [dispatcher.batches_by_worker[index] for index in range(pod.count("worker"))]
        return {
            "peak_rss_mb": list(peaks.values()),
            "servers": {
                "synchronous": dispatcher.options.sync,
                "count": pod.count("ps"),
                "staleness": _mean_and_max(staleness) if staleness else None,
                "batches_by_worker": batches if staleness else None,
                "peak_rss_mb": peaks,
            },
        }

    def summary(self) -> list[str]:
        if not (staleness := self._dispatcher.staleness):
            return []
        return [
            f"Staleness: {fmean(staleness):.1f} batches on average, and {max(staleness)} at most"
        ]


def _mean_and_max(staleness: Sequence[int]) -> dict[str, float]:
    return {"mean": fmean(staleness), "max": max(staleness)}


def partition_tables(placements: Placements, tables: Sequence[Table], slice_bytes: int) -> None:
    """Gives each fixed table only as many servers as it has slices of this size.

    Larger tables go first, each to the run of neighbouring servers that holds the least.
    """
    servers = placements.workers
    load = np.zeros(servers)
    sizes = {
        table: table.rows * table.value_bytes
        for table in tables
        if table.rows and placements.requested(table) in ("rows", "hashed")
    }
    for table in sorted(sizes, key=sizes.__getitem__, reverse=True):
        count = max(1, sizes[table] // slice_bytes)
        if count < servers:
            first = int(np.convolve(load, np.ones(count), "valid").argmin())
            load[first : first + count] += sizes[table] / count
            name = "hashed" if count > 1 else "whole"
            placements.assign(table, placement_named(name, servers, range(first, first + count)))
