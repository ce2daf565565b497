"""Gives each pod of a job with parameter servers its engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.plugins import Plugin

if TYPE_CHECKING:
    import keras

    from densedemo.arrays import Nest
    from densedemo.comm.base import Communicator
    from densedemo.embedding.engine import Engine
    from densedemo.kernels.rules import Rule
    from densedemo.ps.cluster.communicator import PodCommunicator
    from densedemo.runtime.settings import Settings
    from densedemo.training.driver import Driver, DriverOptions
    from densedemo.training.learner import Learner


class ParameterServers(Plugin):
    def new_engine(self, comm: Communicator, settings: Settings) -> Engine | None:
        """Pods that need no model go to work from here, and never return.

        The evaluator holds whole tables itself, so it takes the same engine as a lone worker.
        """
        if not comm.pod or comm.pod.role == "evaluator":
            return None
        from densedemo.ps.cluster.communicator import PodCommunicator

        assert isinstance(comm, PodCommunicator)
        new_engine = _stock_engine if settings.engine == "plain" else _served_engine
        return new_engine(comm, comm.pod.role, settings.seed)

    def new_driver(self, learner: Learner, options: DriverOptions) -> Driver | None:
        engine = learner.context.engine
        if engine.catalog.in_own_memory or not learner.can_train:
            return None
        from densedemo.ps.dispatch import Options
        from densedemo.ps.roles import take_part

        return take_part(engine, learner, Options(options.sync, options.max_staleness))

    def check_external_tape(self, engine: Engine) -> None:
        if not engine.catalog.in_own_memory:
            raise DenseDemoError(
                "on parameter servers, train with densedemo.Trainer, and not with fit or apply."
            )

    def place_tables(
        self, engine: Engine, model: keras.Model, inputs: Sequence[Nest], rule: Rule | None
    ) -> bool:
        """Tables on servers are never placed by a sample of their keys."""
        return not engine.catalog.in_own_memory


def _drain() -> None:
    from densedemo.embedding.context import current

    current().drain()


def _served_engine(comm: PodCommunicator, role: str, seed: int) -> Engine:
    from densedemo.kernels.choice import choose_kernels
    from densedemo.ps import server
    from densedemo.ps.engine import served_engine

    if role == "ps":
        server.serve(
            comm.follower,
            choose_kernels("native", comm, lambda _: None),
            comm.devices.memory_limit_gb,
        )
    if role == "worker":
        comm.follower.join()
        return served_engine(comm, seed, lambda _: None, _drain)
    engine = served_engine(comm, seed, console.info, _drain)
    comm.chief.await_servers()
    return engine


def _stock_engine(comm: PodCommunicator, role: str, seed: int) -> Engine:
    """Returns the engine of `--tf`, whose folder `ps/stock` is removed along with `baselines`."""
    from densedemo.ps.stock import strategy

    if role != "chief":
        strategy.serve(comm)
    comm.chief.await_servers()
    return strategy.strategy_engine(comm, seed, _drain)


PLUGIN = ParameterServers()
