"""Measures how far quantized rows move a model's outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.checkpoint import provenance
from densedemo.data.datafile import open_data_file
from densedemo.data.interactions import raw_ids_of
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.serving.saved_model import ServedModel
from densedemo.training.inputs.tensors import as_batch

_SAMPLES, _BAG = 4096, 3


def report(served: ServedModel, data_file: str | None) -> list[str]:
    """On a file's samples, or without one on stored rows that are drawn at random."""
    x, source = _from_file(served, data_file) if data_file else _made_up(served)

    def outputs(state: Any) -> dict[str, tf.Tensor]:
        change = (lambda request: request) if data_file else _drawing_keys(served)
        return tf.function(lambda: served.outputs(x, state, False, change), autograph=False)()

    exact, quantized, lines = outputs(served.state_in(None)), outputs(served.state), []
    for name in (name for name in exact if exact[name].dtype.is_floating):
        moved = np.abs(tf.cast(quantized[name] - exact[name], tf.float32))
        lines.append(
            f"On {source}, {name} moved by {moved.mean():.2g} on average, and {moved.max():.2g} at most."
        )
    return lines


def _from_file(served: ServedModel, path: str) -> tuple[Any, str]:
    file = open_data_file(path)
    provenance.check_same_keys(
        served.checkpoint, file.schema, provenance.ids_digest(raw_ids_of(file)), path
    )
    if not file.samples:
        raise DenseDemoError(f"{path} has no samples to compare scores on.")
    rows = np.unique(np.linspace(0, file.samples - 1, _SAMPLES).round().astype(np.int64))
    return as_batch(file.read(rows), file.schema)[0], f"{len(rows):,} samples of {path}"


def _made_up(served: ServedModel) -> tuple[Any, str]:
    specs = served.key_inputs.specs

    def column(name: str) -> tf.Tensor:
        dtype, rest = specs[name].dtype, [size or _BAG for size in specs[name].shape[1:]]
        if name.endswith("_lengths") and name.removesuffix("_lengths") in specs:
            return tf.constant(_BAG, dtype, [_SAMPLES])
        shape = [_SAMPLES * (_BAG if f"{name}_lengths" in specs else 1), *rest]
        return tf.fill(shape, "a") if dtype == tf.string else tf.ones(shape, dtype)

    return served.key_inputs.prepare(
        {name: column(name) for name in specs}
    ), f"{_SAMPLES:,} samples of random stored rows"


def _drawing_keys(served: ServedModel) -> Callable[[Request[Table]], Request[Table]]:
    """Each such function draws the same keys."""
    random, tables = np.random.default_rng(0), {each.table: each for each in served.state.tables}

    def change(request: Request[Table]) -> Request[Table]:
        table, stored = request.table, tables[request.table].keys
        rows = random.integers(table.rows or len(stored) or 1, size=_SAMPLES * _BAG + 1)
        keys = stored[rows] if len(stored) else rows + table.first_key
        return replace(request, keys=tf.gather(keys, tf.range(tf.size(request.keys)) % len(keys)))

    return change
