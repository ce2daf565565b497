"""Measures how far quantized rows move a model's outputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.data.format.datafile import DataFile
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request
from densedemo.serving import made_up
from densedemo.serving.saved_model import ServedModel
from densedemo.serving.updates import ServedState
from densedemo.training.inputs.tensors import as_batch

_SAMPLES = 4096


def report(
    served: ServedModel, exact_state: ServedState, file: DataFile | None, name: str | None
) -> list[str]:
    """Returns a line on each output, for a file's samples or else for stored rows drawn at random."""
    count = min(_SAMPLES, served.best_items.safe_samples) if served.best_items else _SAMPLES
    x, source = _from_file(file, name, count) if file else _made_up(served, count)

    def outputs(state: ServedState) -> dict[str, Tensor]:
        change = (lambda request: request) if file else _drawing_keys(served)
        return tf.function(lambda: served.outputs(x, state, False, change), autograph=False)()

    exact = outputs(exact_state)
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


def _from_file(file: DataFile, name: str | None, count: int) -> tuple[Nest, str]:
    """Returns a batch from all over a data file, and what to call it."""
    rows = np.unique(np.linspace(0, file.samples - 1, count).round().astype(np.int64))
    return as_batch(file.read(rows), file.schema)[0], f"{len(rows):,} samples of {name}"


def _made_up(served: ServedModel, count: int) -> tuple[Nest, str]:
    """Returns a batch whose keys `_drawing_keys` replaces, and what to call it."""
    inputs = served.signatures["keys"]
    x = inputs.prepare(made_up.key_request(inputs.specs, np.full(count, made_up.BAG)))
    return x, f"{count:,} samples of random stored rows"


def _drawing_keys(served: ServedModel) -> Callable[[Request[Table]], Request[Table]]:
    """Returns a function that gives each request stored keys at random. All such draw the same keys."""
    random = np.random.default_rng(0)

    def change(request: Request[Table]) -> Request[Table]:
        table, stored = request.table, served.state.tables.some_keys(request.table)
        rows = random.integers(table.rows or len(stored) or 1, size=_SAMPLES * made_up.BAG + 1)
        keys = stored[rows] if len(stored) else rows + table.first_key
        return replace(request, keys=tf.gather(keys, tf.range(tf.size(request.keys)) % len(keys)))

    return change
