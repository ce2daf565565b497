"""The evaluator of `run_ps`: it scores each new checkpoint, with whole tables in its own memory."""

import threading
from pathlib import Path
from typing import Any

from densedemo import console
from densedemo.checkpoint import state
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding.context import Context
from densedemo.errors import DenseDemoError
from densedemo.files import local_path
from densedemo.runner import builders
from densedemo.runner.config import RunConfig
from densedemo.runner.reporting.history import History
from densedemo.runner.reporting.terminal import format_metrics
from densedemo.runtime import precision, watchdog
from densedemo.training.tasks import Task
from densedemo.training.trainer import Trainer

_SECONDS_BETWEEN_LOOKS = 0.5


def evaluate(config: RunConfig, context: Context) -> None:
    """Returns once the job is over and its last checkpoint is scored. The chief waits for that."""
    comm: Any = context.comm
    if not config.checkpoints.checkpoint_dir:
        raise DenseDemoError("an evaluator scores checkpoints. Give --checkpoint_dir.")
    directory, is_over = local_path(config.checkpoints.checkpoint_dir), threading.Event()
    comm.follower.at_success = is_over.set
    comm.follower.join()
    precision.choose(config.system.precision, comm)
    reader = builders.open_data(comm, config.with_batch_of(1))
    if not reader.eval_samples:
        raise DenseDemoError(
            "an evaluator needs samples to evaluate on. Give --eval_filename or --eval_fraction."
        )
    model = builders.build_model(comm, config, reader)
    task = Task.of(model, reader.batches, {})
    trainer, history = (
        Trainer(model, loss=task.losses),
        History(local_path(config.files.output_dir or directory) / "evaluator", 2**63),
    )
    scored = history.last_step()

    def score(path: Path) -> None:
        checkpoint = Checkpoint.open(path)
        state.read(context.engine, checkpoint, model, None, same_rows=False)
        metrics = trainer.measure(
            reader.evaluation(config.data.eval_batch_size), task.new_evaluation()
        )
        console.info(f"{path}: {format_metrics(metrics)}")
        history.add(checkpoint.manifest.step, {"eval": metrics})

    while True:
        watchdog.progressed()
        was_over = is_over.wait(_SECONDS_BETWEEN_LOOKS)
        for path in (
            path for path in folder.checkpoints_in(directory)[::-1] if folder.step_of(path) > scored
        ):
            try:
                score(path)
            except DenseDemoError as error:
                console.warn(
                    f"{path} was not scored: {error if path.exists() else 'it has been removed.'}"
                )
            scored = folder.step_of(path)
        if was_over:
            comm.follower.finish()
            return
