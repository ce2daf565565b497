"""Gives each pod its engine and its driver. A pod that needs nothing more goes to work from here.

`stock/` is imported only for `--tf`, because it is removed along with `baselines/`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from densedemo import console
from densedemo.comm.base import Communicator
from densedemo.embedding.engine import Engine
from densedemo.kernels.choice import choose_kernels
from densedemo.kernels.interface import CoreKernels
from densedemo.ps.chief.dispatcher import Dispatcher, DispatchOptions
from densedemo.ps.chief.queue_dispatcher import QueueDispatcher
from densedemo.ps.communicator import ChiefCommunicator, FollowerCommunicator
from densedemo.ps.engine import ServedEngine, served_engine
from densedemo.ps.server import service
from densedemo.ps.worker import Worker
from densedemo.runtime.settings import Settings
from densedemo.training.driver import DriverOptions
from densedemo.training.learner import Learner


@dataclass
class RunnerSettings:
    """What `run_ps` leaves on the context for the driver of its `Trainer`.

    Attributes:
        dispatch: replaces the `Trainer`'s own arguments.
        shared_flags: the flags on which the chief and a worker must agree.
    """

    dispatch: DispatchOptions | None = None
    shared_flags: Mapping[str, str] = field(default_factory=dict)


def new_engine(comm: Communicator, settings: Settings) -> Engine:
    """Returns the engine of the chief or a worker. On a server, and on a worker of --tf, it never returns."""
    if settings.engine == "plain":
        return _new_stock_engine(comm, settings.seed)
    if isinstance(comm, ChiefCommunicator):
        engine = served_engine(comm, comm.roster.session, settings, console.info, comm.drain)
        comm.roster.await_servers()
        return engine
    assert isinstance(comm, FollowerCommunicator)
    if comm.pod.role == "ps":
        kernels = choose_kernels("native", comm, lambda _: None)
        assert isinstance(kernels, CoreKernels)
        service.serve(comm, kernels)
    comm.follower.join()
    return served_engine(comm, comm.follower.session, settings, lambda _: None, lambda: None)


def _new_stock_engine(comm: Communicator, seed: int) -> Engine:
    from densedemo.ps.stock import strategy

    if isinstance(comm, FollowerCommunicator):
        strategy.serve(comm)
    assert isinstance(comm, ChiefCommunicator)
    comm.roster.await_servers()
    return strategy.strategy_engine(comm, seed, comm.drain)


def new_driver(learner: Learner, options: DriverOptions) -> Dispatcher:
    """Returns the chief's driver. On a worker it never returns."""
    comm, engine = learner.context.comm, learner.context.engine
    settings = learner.context.state_of(RunnerSettings)
    dispatch = settings.dispatch or DispatchOptions.of(options)
    if isinstance(comm, FollowerCommunicator):
        assert isinstance(engine, ServedEngine)
        Worker(comm, engine, learner, settings.shared_flags).work()
    assert isinstance(comm, ChiefCommunicator)
    if isinstance(engine, ServedEngine):
        driver: Dispatcher = QueueDispatcher(comm, engine, learner, dispatch, settings.shared_flags)
    else:
        from densedemo.ps.stock.dispatcher import StockDispatcher

        driver = StockDispatcher(comm.pod.count("worker"), learner, dispatch)
    comm.dispatcher = learner.context.driver = driver
    return driver
