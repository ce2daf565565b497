"""Gives a `Trainer` its pod's part in a job with parameter servers."""

from typing import Any

from densedemo.ps.chief import QueueDispatcher
from densedemo.ps.dispatch import Dispatcher, Options
from densedemo.ps.worker import Worker
from densedemo.training.learner import Learner


def take_part(engine: Any, learner: Learner, options: Options) -> Dispatcher:
    """On a worker this never returns."""
    comm = engine.comm
    if comm.pod.role == "worker":
        Worker(engine, comm.follower, learner).work()
    if engine.name == "plain":  # ps/stock is removed along with baselines/.
        from densedemo.ps.stock.dispatcher import StockDispatcher

        return StockDispatcher(engine, comm.pod.count("worker"), learner, options)
    return QueueDispatcher(engine, comm.chief, learner, options)
