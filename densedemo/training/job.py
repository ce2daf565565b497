"""Builds what a run needs from its flags, and refuses flags that contradict the data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from densedemo.comm.base import Communicator
from densedemo.data.fileset import Peers
from densedemo.data.interactions import holds_interactions
from densedemo.data.opening import check_divides
from densedemo.data.reader import DEFAULT_BATCH_SIZE
from densedemo.data.schema import Schema
from densedemo.data.synthetic import SyntheticBatches
from densedemo.embedding.engines.base import Engine, active_engine
from densedemo.embedding.engines.baseline import BaselineEngine
from densedemo.embedding.engines.nvidia import NvidiaEngine
from densedemo.embedding.engines.sharded import ShardedEngine
from densedemo.embedding.layer import tables_of
from densedemo.embedding.optimizer import Optimizer
from densedemo.errors import DenseDemoError
from densedemo.models.catalog import find_model
from densedemo.models.spec import ModelConfig, ModelSpec
from densedemo.runtime.precision import POLICIES
from densedemo.training.config import RunConfig
from densedemo.training.inputs import feeding
from densedemo.training.inputs.reader import BatchSource, Reader, as_batch
from densedemo.training.schedule import WarmUpAndDecay


def make_engine(
    config: RunConfig, cluster: Communicator, announce: Callable[[str], None]
) -> Engine:
    if config.runner.baseline:
        return BaselineEngine(cluster, config.train.seed)
    if config.system.engine == "nvidia":
        return NvidiaEngine(cluster, config.train.seed)
    return ShardedEngine(cluster, config.train.seed, config.system.kernels, announce)


def open_data(config: RunConfig) -> BatchSource:
    data = config.data
    if data.use_synthetic_data:
        return _synthetic_data(config)
    return Reader(
        (data.data_filename or "./data.file") if data.shard_prefix is None else None,
        data.global_batch_size,
        shard_prefix=data.shard_prefix,
        eval_files=data.eval_filename,
        eval_fraction=data.eval_fraction,
        shuffle=data.shuffle,
        eval_negatives=data.eval_negatives,
    )


def _synthetic_data(config: RunConfig) -> BatchSource:
    """Uniform keys in the model's usual shape. --vocabulary_size is the size of each table."""
    data, name, cluster = config.data, config.model.model, active_engine().cluster
    slots, nnz, floats = {"dlrm": (26, 1, 13), "ncf": (2, 1, 0)}.get(name, (10, 2, 0))
    slots, vocabulary = data.slot_num or slots, config.model.vocabulary_size or 8192
    size = vocabulary if name in ("dlrm", "ncf") else max(1, vocabulary // slots)
    schema = Schema(slots, data.nnz_per_slot or nnz, floats=floats)
    schema = schema.with_ranges([(slot * size, (slot + 1) * size) for slot in range(slots)])
    batch_size = data.global_batch_size or DEFAULT_BATCH_SIZE
    cluster.collectively(lambda: check_divides(batch_size, cluster.size))
    peers = Peers(cluster.process_index, cluster.process_count)
    return BatchSource(SyntheticBatches(schema, batch_size, peers, config.train.seed))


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
    if holds_interactions(schema) and config.model.model == "densedemo":
        raise DenseDemoError(
            f"{name} numbers both users and items from 0, and the default model would give them one "
            "table. Pass --model=ncf."
        )
    if not schema.labels:
        raise DenseDemoError(f"{name} has no labels to train on. Convert a file that has them.")
    if config.stock and not (schema.key_ranges or config.model.vocabulary_size):
        raise DenseDemoError(
            f"{config.stock} needs a fixed table, but {name} states no key range. Convert the data with "
            "--buckets_per_slot N, give --vocabulary_size, or use a run_sok_* runner on its own engine."
        )


def build_model(config: RunConfig, schema: Schema) -> keras.Model:
    flags, cap = config.model, config.model.max_vocabulary_size_per_gpu
    if config.system.engine == "nvidia" and cap and not flags.vocabulary_size:
        flags = replace(flags, vocabulary_size=cap * active_engine().cluster.size)
    model = model_from_flags(flags, schema, config.train.seed, config.system.precision)
    output = feeding.build(model, as_batch(schema.no_samples())[0])
    if tuple(getattr(output, "shape", (0, 0)))[1:] not in ((), (1,)):
        raise DenseDemoError(
            f"the model of {flags.model} must give one logit a sample, but gives {output}."
        )
    if config.stock:
        for table in tables_of(model):
            BaselineEngine.check_fixed(table, config.stock)
    return model


def model_from_flags(flags: ModelConfig, schema: Schema, seed: int, precision: str) -> keras.Model:
    spec = ModelSpec(
        schema.slots, schema.nnz, schema.lists, schema.floats, schema.key_ranges, flags
    )
    name = flags.model
    function = find_model(name)
    keras.config.set_dtype_policy(POLICIES[precision])
    keras.utils.set_random_seed(seed)
    with active_engine().cluster.scope():
        model = function(spec)
    if not isinstance(model, keras.Model):
        raise DenseDemoError(f"{name} must return a keras.Model, not {type(model).__name__}.")
    return model


def make_optimizer(config: RunConfig, steps_per_epoch: int, earlier_updates: int = 0) -> Optimizer:
    train = config.train
    # --stop_at_iter interrupts the schedule and does not shorten it.
    decay_steps = train.decay_steps or _planned_steps(config, steps_per_epoch) - train.warmup_steps

    def scheduled(rate: float | None) -> Any:
        if rate is None or (train.lr_schedule == "constant" and not train.warmup_steps):
            return rate
        return WarmUpAndDecay(
            rate, train.lr_schedule, train.warmup_steps, decay_steps, earlier_updates
        )

    return Optimizer(
        train.optimizer,
        scheduled(train.learning_rate),
        embedding_learning_rate=scheduled(train.embedding_learning_rate),
        beta_1=train.beta1,
        beta_2=train.beta2,
        epsilon=train.epsilon,
    )


def total_steps(config: RunConfig, steps_per_epoch: int) -> int:
    steps, stop = _planned_steps(config, steps_per_epoch), config.train.stop_at_iter
    return min(steps, stop) if stop > 0 else steps


def _planned_steps(config: RunConfig, steps_per_epoch: int) -> int:
    train = config.train
    return (train.epochs or 1) * steps_per_epoch if train.steps is None else train.steps
