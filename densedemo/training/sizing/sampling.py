"""Samples a run's data for `plan` and for the planner, which therefore choose alike."""

import math

import numpy as np

from densedemo.data.samples import Bags, Samples
from densedemo.embedding.placement.replay import KeySample
from densedemo.embedding.table import Table
from densedemo.training.inputs.reader import BatchSource, as_batch
from densedemo.training.sizing.probe import KeyProbe

_MOST_BATCHES = 16
_MOST_KEYS = 1 << 22  # of those batches, if two have no more
_GROWTH_KEYS = 1 << 24
_GROWTH_STEPS = 512


def sample_keys(
    probe: KeyProbe, reader: BatchSource, workers: int, steps: int, pools: bool
) -> dict[Table, KeySample]:
    """The first worker's slices of batches spread over the run. Call it in the first process."""
    size = max(reader.global_batch_size // workers, 1)

    def first_slice(step: int) -> Samples:
        batch = reader.batches.train_batch(0, step)
        keep = np.arange(len(batch["keys"])) < size
        return {name: column[keep] for name, column in batch.items()}

    steps = max(min(steps, reader.steps_per_epoch), 1)
    count = min(steps, _MOST_BATCHES, max(2, _MOST_KEYS // _key_count(first_slice(0))))
    slices = [first_slice((2 * i + 1) * steps // (2 * count)) for i in range(count)]
    return probe.sample([as_batch(each, reader.schema)[0] for each in slices], pools)


def grown_rows(probe: KeyProbe, reader: BatchSource, steps: int) -> dict[Table, float]:
    """Counts the growing tables' keys in batches spread over the run, and extends that by a power law."""
    growing, steps = [t for t in probe.tables if not t.rows], min(steps, reader.steps_per_epoch)
    if not growing:
        return {}
    first = reader.batches.train_batch(0, 0)
    sampled = min(steps, _GROWTH_STEPS, max(2, _GROWTH_KEYS // _key_count(first)))
    # A process among several reads only its part of each batch.
    batches = steps * reader.global_batch_size / max(len(first["keys"]), 1)
    seen = {table: [np.zeros(0, np.int64)] * sampled for table in growing}
    for i in range(sampled):
        x = as_batch(reader.batches.train_batch(0, i * steps // sampled), reader.schema)[0]
        samples = probe.sample([x], pools=False)
        for table in growing:
            seen[table][i] = samples[table].distinct
    grown = {}
    for table, parts in seen.items():
        half, whole = (
            len(np.unique(np.concatenate([np.zeros(0, np.int64), *some])))
            for some in (parts[1::2], parts)
        )
        grown[table] = float(whole)
        if half and sampled < batches:
            exponent = math.log(whole / half) / math.log(sampled / (sampled // 2))
            grown[table] *= (batches / sampled) ** min(exponent, 1.0)
    return grown


def _key_count(samples: Samples) -> int:
    lists = sum(len(column.keys) for column in samples.values() if isinstance(column, Bags))
    return max(samples["keys"].size + lists, 1)
