"""Opens the data of a run, and refuses flags that contradict it."""

from densedemo import limits
from densedemo.comm.base import Communicator
from densedemo.data.batches.base import DEFAULT_BATCH_SIZE, Peers
from densedemo.data.batches.synthetic import SyntheticBatches, synthetic_sequences
from densedemo.data.schema import Schema, positional_schema
from densedemo.data.sources.generator import synthetic_histories
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.runner.config import DataConfig, RunConfig
from densedemo.training.inputs.reader import BatchSource, Reader


def open_data(comm: Communicator, config: RunConfig) -> BatchSource:
    """A collective that returns this process's batches, once they are known to suit the flags."""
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
    """Returns uniform keys in the model's usual shape. --vocabulary_size is the size of each table."""
    data, shape = config.data, catalog.synthetic_data_for(config.model.model)
    slots, vocabulary = data.slot_num or shape.slots, config.model.vocabulary_size or 8192
    batch_size, seed = data.global_batch_size or DEFAULT_BATCH_SIZE, config.train.seed
    peers = Peers(comm.process_index, comm.process_count)
    if shape.sequences:
        return BatchSource(
            synthetic_sequences(vocabulary, shape.sequences, batch_size, peers, seed)
        )
    size = vocabulary if shape.table_per_slot or shape.history else max(1, vocabulary // slots)
    schema = positional_schema(slots, data.nnz_per_slot or shape.nnz, floats=shape.floats)
    comm.collectively(lambda: _check_synthetic(schema, size))
    schema = schema.with_ranges([(slot * size, (slot + 1) * size) for slot in range(slots)])
    schema = synthetic_histories([size] * 3, shape.history, {}) if shape.history else schema
    return BatchSource(SyntheticBatches(schema, batch_size, peers, seed))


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
    model = config.model.model
    takes_others = model in catalog.built_in() and not catalog.synthetic_data_for(model).sequences
    if schema.holds_sequences and takes_others:
        raise DenseDemoError(f"{name} holds sequences. Pass --model=sasrec or --model=hstu.")
    if not schema.labels:
        raise DenseDemoError(f"{name} has no labels to train on. Convert a file that has them.")
    if config.stock and not (schema.key_ranges or config.model.vocabulary_size):
        raise DenseDemoError(
            f"{config.stock} needs a fixed table, but {name} states no key range. Convert the data with "
            "--buckets_per_slot N, give --vocabulary_size, or use a run_sok_* runner on its own engine."
        )


def _check_labels(model: str, reader: BatchSource) -> None:
    """Lets a model that cannot express every combination of labels refuse the data."""
    if check := catalog.label_check_for(model):
        check(reader.schema.labels, reader.batches.training_labels(), reader.batches.name)
