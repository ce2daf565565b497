"""Gives a `Trainer` its pod's part in a job with parameter servers."""

from typing import Any

from densedemo.ps.chief import QueueDispatcher
from densedemo.ps.dispatch import Dispatcher, Options
from densedemo.ps.learner import Learner
from densedemo.ps.stock.dispatcher import StockDispatcher
from densedemo.ps.stock.strategy import StrategyEngine
from densedemo.ps.worker import Worker


def take_part(engine: Any, learner: Learner, options: Options) -> Dispatcher:
    """On a worker this never returns."""
    comm = engine.comm
    if comm.pod.role == "worker":
        Worker(engine, comm.follower, learner).work()
    if isinstance(engine, StrategyEngine):
        return StockDispatcher(engine, comm.pod.count("worker"), learner, options)
    return QueueDispatcher(engine, comm.chief, learner, options)
