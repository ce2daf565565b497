"""A worker of `run_ps`. It opens the data for its columns alone, as its batches come from the chief."""

from densedemo.embedding.context import Context
from densedemo.runner import builders, job
from densedemo.runner.config import RunConfig
from densedemo.runtime import precision
from densedemo.training.tasks import Task


def work(config: RunConfig, context: Context) -> None:
    """It never returns."""
    precision.choose(config.system.precision, context.comm)
    reader = builders.open_data(context.comm, config.with_batch_of(1))
    model = builders.build_model(context.comm, config, reader)
    task = Task.of(model, reader.batches, dict(config.train.loss_weights or ()))
    job.make_trainer(config, model, builders.make_optimizer(config, reader.steps_per_epoch), task)
