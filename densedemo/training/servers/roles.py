"""Gives a `Trainer` its pod's part in a job with parameter servers."""

from typing import Any

from densedemo.embedding.servers.strategy import StrategyEngine
from densedemo.training.servers.chief import QueueDispatcher
from densedemo.training.servers.dispatch import Dispatcher, Options
from densedemo.training.servers.learner import Learner
from densedemo.training.servers.stock import StockDispatcher
from densedemo.training.servers.worker import Worker


def take_part(engine: Any, learner: Learner, options: Options) -> Dispatcher:
    """On a worker this never returns."""
    comm = engine.comm
    if comm.pod.role == "worker":
        Worker(engine, comm.follower, learner).work()
    if isinstance(engine, StrategyEngine):
        return StockDispatcher(engine, comm.pod.count("worker"), learner, options)
    return QueueDispatcher(engine, comm.chief, learner, options)
