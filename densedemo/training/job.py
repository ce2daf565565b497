"""Builds what a run needs from its flags, and refuses flags that contradict the data."""

from collections.abc import Callable

import keras

from densedemo.cluster.base import Cluster
from densedemo.data.schema import Schema
from densedemo.embedding.baseline import BaselineEngine
from densedemo.embedding.engine import Engine
from densedemo.embedding.exchange import ShardedEngine
from densedemo.embedding.optimizer import Optimizer
from densedemo.errors import DenseDemoError
from densedemo.models import demo
from densedemo.models.spec import ModelSpec
from densedemo.training.config import RunConfig
from densedemo.training.reader import Reader


def make_engine(config: RunConfig, cluster: Cluster, announce: Callable[[str], None]) -> Engine:
    if config.runner.baseline:
        return BaselineEngine(cluster, config.train.seed)
    return ShardedEngine(cluster, config.train.seed, config.system.kernels, announce)


def open_data(config: RunConfig) -> Reader:
    data = config.data
    return Reader(
        (data.data_filename or "./data.file") if data.shard_prefix is None else None,
        data.global_batch_size,
        shard_prefix=data.shard_prefix,
        eval_files=data.eval_filename,
        eval_fraction=data.eval_fraction,
    )


def check_data(config: RunConfig, schema: Schema, name: str) -> None:
    stated = {
        "slot_num": (config.data.slot_num, schema.slots),
        "nnz_per_slot": (config.data.nnz_per_slot, schema.nnz),
    }
    for flag, (given, actual) in stated.items():
        if given not in (None, actual):
            raise DenseDemoError(
                f"--{flag}={given} contradicts {name}, which has {schema.describe()}. Leave the "
                f"flag out, or give --{flag}={actual}."
            )
    if not schema.labels:
        raise DenseDemoError(f"{name} has no labels to train on. Convert a file that has them.")
    if config.runner.baseline and not (schema.key_ranges or config.model.vocabulary_size):
        raise DenseDemoError(
            f"run_tf needs a fixed table, but {name} states no key range. Convert the data with "
            "--buckets_per_slot N, give --vocabulary_size, or use a run_sok_* runner."
        )


def build_model(config: RunConfig, schema: Schema) -> keras.Model:
    spec = ModelSpec(
        schema.slots, schema.nnz, schema.lists, schema.floats, schema.key_ranges, config.model
    )
    keras.utils.set_random_seed(config.train.seed)
    return demo.build(spec)


def make_optimizer(config: RunConfig) -> Optimizer:
    return Optimizer(config.train.optimizer, config.train.learning_rate)


def total_steps(config: RunConfig, steps_per_epoch: int) -> int:
    train = config.train
    steps = (train.epochs or 1) * steps_per_epoch if train.steps is None else train.steps
    return min(steps, train.stop_at_iter) if train.stop_at_iter > 0 else steps
