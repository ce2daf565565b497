"""From flags to the data, model and optimizer of a run. Flags that contradict the data are refused."""

from dataclasses import replace
from typing import Any

import keras

from densedemo import limits
from densedemo.baselines.baseline import BaselineEngine
from densedemo.comm.base import Communicator
from densedemo.data.batches.base import DEFAULT_BATCH_SIZE, Peers
from densedemo.data.batches.synthetic import SyntheticBatches
from densedemo.data.schema import Schema, positional_schema
from densedemo.data.sources.generator import synthetic_histories
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.rules import rule_named
from densedemo.models import catalog
from densedemo.models.catalog import ModelConfig
from densedemo.models.spec import ModelSpec
from densedemo.runner.config import DataConfig, RunConfig
from densedemo.runner.schedule import WarmUpAndDecay
from densedemo.runtime.precision import POLICIES
from densedemo.training.inputs import feeding
from densedemo.training.inputs.reader import BatchSource, Reader
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.optimizer import Optimizer
from densedemo.training.tasks import check_outputs, drop_final_sigmoid


def open_data(comm: Communicator, config: RunConfig) -> BatchSource:
    data = config.data
    reader = _synthetic_data(comm, config) if data.use_synthetic_data else _files(data)
    comm.collectively(lambda: _check_data(config, reader.schema, reader.batches.name))
    reader.batches.check_trainable()
    comm.collectively(lambda: _check_labels(config.model.model, reader))
    comm.collectively(lambda: limits.BATCH.check(reader.global_batch_size, "--global_batch_size"))
    return reader


def _files(data: DataConfig) -> BatchSource:
    return Reader(
        (data.data_filename or "./data.file") if data.shard_prefix is None else None,
        data.global_batch_size,
        shard_prefix=data.shard_prefix,
        eval_files=data.eval_filename,
        eval_fraction=data.eval_fraction,
        shuffle=data.shuffle,
        eval_negatives=data.eval_negatives,
        features=data.features,
        where=data.where,
        eval_where=data.eval_where,
    )


def _synthetic_data(comm: Communicator, config: RunConfig) -> BatchSource:
    """Uniform keys in the model's usual shape. --vocabulary_size is the size of each table."""
    data, shape = config.data, catalog.synthetic_data_for(config.model.model)
    slots, vocabulary = data.slot_num or shape.slots, config.model.vocabulary_size or 8192
    size = vocabulary if shape.table_per_slot or shape.history else max(1, vocabulary // slots)
    schema = positional_schema(slots, data.nnz_per_slot or shape.nnz, floats=shape.floats)
    comm.collectively(lambda: _check_synthetic(schema, size))
    schema = schema.with_ranges([(slot * size, (slot + 1) * size) for slot in range(slots)])
    schema = synthetic_histories([size] * 3, shape.history, {}) if shape.history else schema
    batch_size = data.global_batch_size or DEFAULT_BATCH_SIZE
    peers = Peers(comm.process_index, comm.process_count)
    return BatchSource(SyntheticBatches(schema, batch_size, peers, config.train.seed))


def _check_synthetic(schema: Schema, keys_per_slot: int) -> None:
    limits.SAMPLE_KEYS.check(schema.slots * schema.nnz, "--slot_num times --nnz_per_slot")
    if schema.slots * keys_per_slot >= 2**63:
        raise DenseDemoError(
            "the slots have more keys than an int64 holds. Lower --vocabulary_size."
        )


def _check_data(config: RunConfig, schema: Schema, name: str) -> None:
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
    if schema.holds_interactions and config.model.model == catalog.DEFAULT_MODEL:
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


def _check_labels(model: str, reader: BatchSource) -> None:
    if check := catalog.label_check_for(model):
        check(reader.schema.labels, reader.batches.training_labels(), reader.batches.name)


def build_model(comm: Communicator, config: RunConfig, reader: BatchSource) -> keras.Model:
    schema = reader.schema
    flags, cap = config.model, config.model.max_vocabulary_size_per_gpu
    if config.system.engine == "nvidia" and cap and not flags.vocabulary_size:
        flags = replace(flags, vocabulary_size=cap * comm.size)
    model = model_from_flags(comm, flags, reader.spec, config.train.seed, config.system.precision)
    check_outputs(flags.model, model, create_weights(comm, model, schema), schema)
    _check_table_flags(flags, tables_of(model.weights))
    drop_final_sigmoid(flags.model, model, schema)
    if config.stock:
        for table in tables_of(model.weights):
            BaselineEngine.check_supported(table, config.stock)
    return model


def _check_table_flags(flags: ModelConfig, tables: list[Table]) -> None:
    for name in catalog.TABLE_FLAGS.values():
        for pattern, _ in getattr(flags, name) or ():
            if not any(catalog.names_table(pattern, table.name) for table in tables):
                names = ", ".join(table.name for table in tables)
                raise DenseDemoError(f"--{name} names {pattern!r}; the model has {names}.")
    for table in tables:
        if vars(replace(table, **flags.table_options(table.name))) != vars(table):
            raise DenseDemoError(
                f"the flags for tables reach only the tables of spec.table, and {table.name!r} is none. Make "
                "it so, or give its Table these options."
            )


def model_from_flags(
    comm: Communicator, flags: ModelConfig, data: ModelSpec, seed: int, precision: str
) -> keras.Model:
    spec, name = replace(data, flags=flags), flags.model
    function = catalog.find_model(name)
    keras.config.set_dtype_policy(POLICIES[precision])
    keras.utils.set_random_seed(seed)
    with comm.scope(), answered_by(feeding.shape_only):
        model = function(spec)
    if not isinstance(model, keras.Model):
        raise DenseDemoError(f"{name} must return a keras.Model, not {type(model).__name__}.")
    return model


def create_weights(comm: Communicator, model: keras.Model, schema: Schema) -> Any:
    """The dense ones: tables wait until they are known to fit. Returns a sample of the output."""
    with answered_by(feeding.shape_only):
        return feeding.build(comm, model, as_batch(schema.no_samples(), schema)[0])


def make_optimizer(config: RunConfig, steps_per_epoch: int, earlier_updates: int = 0) -> Optimizer:
    train = config.train
    # --stop_at_iter interrupts the schedule and does not shorten it.
    decay_steps = train.decay_steps or _planned_steps(config, steps_per_epoch) - train.warmup_steps

    def scheduled(rate: float | None) -> Any:
        if rate is None or (train.lr_schedule == "constant" and not train.warmup_steps):
            return rate
        shape = train.lr_schedule, train.warmup_steps, decay_steps
        return WarmUpAndDecay(rate, *shape, earlier_updates, train.accumulation_steps)

    rate, dense, factor = scheduled(train.learning_rate), None, scheduled(1.0)
    if train.accumulation_steps > 1:
        plain = rule_named(
            train.optimizer, train.beta1, train.beta2, train.epsilon
        ).keras_optimizer(keras.optimizers, rate)
        options = {
            "gradient_accumulation_steps": train.accumulation_steps,
            "weight_decay": train.weight_decay or None,
        }
        dense = type(plain).from_config(plain.get_config() | options)
    return Optimizer(
        train.optimizer,
        rate,
        embedding_learning_rate=scheduled(train.embedding_learning_rate),
        dense=dense,
        global_clipnorm=train.global_clipnorm,
        weight_decay=train.weight_decay,
        table_schedule=factor if callable(factor) else None,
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
