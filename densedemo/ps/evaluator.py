"""The roles of `run_ps` beside the chief: a worker, and the evaluator. A server needs no runner."""

import threading
from dataclasses import asdict
from pathlib import Path

from densedemo import console
from densedemo.checkpoint import restoring
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.context import Context
from densedemo.errors import DenseDemoError
from densedemo.files import local_path
from densedemo.ps.cluster.communicator import PodCommunicator
from densedemo.ps.engine import ServedEngine
from densedemo.ps.messages import SharedFlags
from densedemo.runner import job
from densedemo.runner.config import RunConfig
from densedemo.runner.data import open_data
from densedemo.runner.history import HistoryFiles
from densedemo.runner.optimizer import make_optimizer
from densedemo.runner.terminal import format_metrics
from densedemo.runtime import exits, precision, watchdog
from densedemo.training.tasks import Task
from densedemo.training.trainer import Trainer

_POLL_SECONDS = 0.5


def take_role(role: str, config: RunConfig, context: Context) -> None:
    """Does this pod's part of the job. It returns only on the chief, which then runs the loop."""
    if isinstance(context.engine, ServedEngine):
        # A worker must agree with the chief on these flags. Of all others, only the chief's count.
        names = [*asdict(config.model), "loss_weights", "global_clipnorm", "precision"]
        context.state_of(SharedFlags).update(
            {n: str(value) for n, value in config.flags().items() if n in names}
        )
    if role == "chief":
        return
    if role == "worker":
        _work(config, context)
    else:
        _evaluate(config, context)
    exits.leave(0, all_workers=True)


def _work(config: RunConfig, context: Context) -> None:
    """Trains on the batches that the chief sends. It opens the data only to learn its columns."""
    precision.choose(config.system.precision, context.comm)
    reader = open_data(context.comm, config.with_batch_of(1))
    model = job.build_model(context.comm, config, reader)
    task = job.make_task(config, model, reader)
    job.make_trainer(config, model, make_optimizer(config.train, reader.steps_per_epoch), task)


def _evaluate(config: RunConfig, context: Context) -> None:
    """Scores each new checkpoint, with whole tables in this pod's own memory.

    It returns once the job is over and its last checkpoint is scored. The chief waits for that.
    """
    comm = context.comm
    assert isinstance(comm, PodCommunicator)
    if not config.checkpoints.checkpoint_dir:
        raise DenseDemoError("an evaluator scores checkpoints. Give --checkpoint_dir.")
    directory = local_path(config.checkpoints.checkpoint_dir)
    job_is_over = threading.Event()
    comm.follower.at_success = job_is_over.set
    comm.follower.join()
    precision.choose(config.system.precision, comm)
    reader = open_data(comm, config.with_batch_of(1))
    if not reader.eval_samples:
        raise DenseDemoError(
            "an evaluator needs samples to evaluate on. Give --eval_filename or --eval_fraction."
        )
    model = job.build_model(comm, config, reader)
    task = Task.of(model, reader.batches, {})
    trainer = Trainer(model, loss=task.losses)
    output = local_path(config.files.output_dir or directory) / "evaluator"
    history = HistoryFiles(output, first_step=2**63)  # It keeps all earlier lines.

    def score(path: Path) -> None:
        checkpoint = Checkpoint.open(path)
        restoring.restore(context.engine, checkpoint, model, None, same_rows=False)
        batches = reader.evaluation(config.data.eval_batch_size)
        metrics = trainer.measure(batches, task.new_evaluation())
        console.info(f"{path}: {format_metrics(metrics)}")
        history.add(checkpoint.manifest.step, {"eval": metrics})

    scored_step, is_last_round = history.last_step(), False
    while not is_last_round:
        watchdog.progressed()
        is_last_round = job_is_over.wait(_POLL_SECONDS)
        for path in reversed(folder.checkpoints_in(directory)):
            if folder.step_of(path) <= scored_step:
                continue
            try:
                score(path)
            except DenseDemoError as error:
                reason = error if path.exists() else "it has been removed."
                console.warn(f"{path} was not scored: {reason}")
            scored_step = folder.step_of(path)
    comm.follower.finish()
