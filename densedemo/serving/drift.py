"""Measures how far quantized rows move a model's outputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.checkpoint import provenance
from densedemo.data.format.datafile import open_data_file
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.serving.saved_model import ServedModel
from densedemo.serving.updates import ServedState
from densedemo.training.inputs.tensors import as_batch

_SAMPLES, _BAG = 4096, 3


def report(served: ServedModel, data_file: str | None) -> list[str]:
    """Returns a line on each output, for a file's samples or else for stored rows drawn at random."""
    x, source = _from_file(served, data_file) if data_file else _made_up(served)

    def outputs(state: ServedState) -> dict[str, Tensor]:
        change = (lambda request: request) if data_file else _drawing_keys(served)
        return tf.function(lambda: served.outputs(x, state, False, change), autograph=False)()

    exact = outputs(served.state_in(None))
    quantized = outputs(served.state)
    lines = []
    for name in exact:
        if not exact[name].dtype.is_floating:
            continue
        moved = np.abs(tf.cast(quantized[name] - exact[name], tf.float32))
        lines.append(
            f"On {source}, {name} moved by {moved.mean():.2g} on average, and {moved.max():.2g} at most."
        )
    return lines


def _from_file(served: ServedModel, path: str) -> tuple[Nest, str]:
    """Returns a batch from all over a data file, and what to call it."""
    file = open_data_file(path)
    provenance.check_same_keys(
        served.checkpoint, file.schema, provenance.ids_digest(file.raw_ids()), path
    )
    if not file.samples:
        raise DenseDemoError(f"{path} has no samples to compare scores on.")
    rows = np.unique(np.linspace(0, file.samples - 1, _SAMPLES).round().astype(np.int64))
    return as_batch(file.read(rows), file.schema)[0], f"{len(rows):,} samples of {path}"


def _made_up(served: ServedModel) -> tuple[Nest, str]:
    """Returns a batch of ones, whose keys `_drawing_keys` replaces, and what to call it."""
    specs = served.key_inputs.specs

    def column(name: str) -> Tensor:
        dtype = specs[name].dtype
        rest = [size or _BAG for size in specs[name].shape[1:]]
        if name.endswith("_lengths") and name.removesuffix("_lengths") in specs:
            return tf.constant(_BAG, dtype, [_SAMPLES])
        shape = [_SAMPLES * (_BAG if f"{name}_lengths" in specs else 1), *rest]
        return tf.fill(shape, "a") if dtype == tf.string else tf.ones(shape, dtype)

    x = served.key_inputs.prepare({name: column(name) for name in specs})
    return x, f"{_SAMPLES:,} samples of random stored rows"


def _drawing_keys(served: ServedModel) -> Callable[[Request[Table]], Request[Table]]:
    """Returns a function that gives each request stored keys at random. All such draw the same keys."""
    random = np.random.default_rng(0)
    tables = {frozen.table: frozen for frozen in served.state.tables}

    def change(request: Request[Table]) -> Request[Table]:
        table, stored = request.table, tables[request.table].keys
        rows = random.integers(table.rows or len(stored) or 1, size=_SAMPLES * _BAG + 1)
        keys = stored[rows] if len(stored) else rows + table.first_key
        return replace(request, keys=tf.gather(keys, tf.range(tf.size(request.keys)) % len(keys)))

    return change
