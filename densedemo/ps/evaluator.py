"""The evaluator's role in `run_ps`. It scores each new checkpoint, with whole tables in its own memory."""

from densedemo import console
from densedemo.checkpoint import restoring
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.names import step_of
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.context import Context
from densedemo.errors import DenseDemoError
from densedemo.files import Location, local_path, locate
from densedemo.object_stores.paths import ObjectPath
from densedemo.ps.cluster.membership import Follower
from densedemo.runner import job
from densedemo.runner.config import RunConfig
from densedemo.runner.data import open_data
from densedemo.runner.history import HistoryFiles
from densedemo.runner.terminal import format_metrics
from densedemo.runtime import watchdog
from densedemo.training.tasks import Task
from densedemo.training.trainer import Trainer

_POLL_SECONDS = 0.5


def score_checkpoints(config: RunConfig, context: Context, follower: Follower) -> None:
    """Returns once the job is over and its last checkpoint is scored. The chief waits for that."""
    comm = context.comm
    if not config.checkpoints.checkpoint_dir:
        raise DenseDemoError("an evaluator scores checkpoints. Give --checkpoint_dir.")
    directory = locate(config.checkpoints.checkpoint_dir)
    if isinstance(directory, ObjectPath) and not config.files.output_dir:
        raise DenseDemoError(
            f"an evaluator cannot append its scores to {directory}. Give --output_dir."
        )
    follower.join()
    config, _ = job.choose_precision(comm, config)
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

    def score(path: Location) -> None:
        checkpoint = Checkpoint.open(path)
        restoring.restore(context.engine, checkpoint, model, None, same_rows=False)
        batches = reader.evaluation(config.data.eval_batch_size)
        metrics = trainer.measure(batches, task.new_evaluation())
        console.info(f"{path}: {format_metrics(metrics)}")
        history.add(checkpoint.manifest.step, {"eval": metrics})

    scored_step, is_last_round = history.last_step(), False
    while not is_last_round:
        watchdog.progressed()
        is_last_round = follower.job_has_succeeded.wait(_POLL_SECONDS)
        for path in reversed(folder.checkpoints_in(directory)):
            if step_of(path) <= scored_step:
                continue
            try:
                score(path)
            except DenseDemoError as error:
                reason = error if path.exists() else "it has been removed."
                console.warn(f"{path} was not scored: {reason}")
            scored_step = step_of(path)
    follower.finish()
