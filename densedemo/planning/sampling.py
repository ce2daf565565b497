"""Samples a run's data for `plan` and for the planner, which therefore choose alike."""

import math
from typing import NamedTuple

import numpy as np

from densedemo.data.samples import Bags, Samples
from densedemo.embedding.table import Table
from densedemo.planning.replay import KeySample
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.inputs.tensors import as_batch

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


class Growth(NamedTuple):
    """The most that a growing table holds during a run."""

    rows: float
    waiting: float = 0  # keys


def growth(probe: KeyProbe, reader: BatchSource, steps: int) -> dict[Table, Growth]:
    """Counts the growing tables' keys in batches spread over the run, and extends that by a power law."""
    epochs = steps / max(reader.steps_per_epoch, 1)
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
        exponent = (
            min(math.log(whole / half) / math.log(sampled / (sampled // 2)), 1) if half else 0
        )
        keys = whole * max(batches / sampled, 1) ** exponent
        grown[table] = (
            _bounded(table, keys, exponent, steps, epochs) if table.has_lifetimes else Growth(keys)
        )
    return grown


def _bounded(table: Table, keys: float, exponent: float, steps: int, epochs: float) -> Growth:
    """A share of so many steps has that share of the keys, to the power of the exponent."""

    def within(window: float) -> float:
        return float(keys * min(window / steps, 1) ** exponent)

    # Under such a law, the keys seen in n steps or more are these among all.
    needed = math.ceil((table.admit_after or 1) / max(epochs, 1))
    admitted = math.prod(1 - exponent / n for n in range(1, min(needed, 1000)))
    alive = within(table.expire_after + table.cut_period) if table.expire_after else keys
    between_cuts = within(table.cut_period)

    def held(share: float, capacity: float) -> float:
        return min(share * alive, capacity + share * between_cuts)

    waiting = held(1, table.waiting_capacity) if table.admits else 0
    return Growth(held(admitted, table.capacity or math.inf), waiting)


def _key_count(samples: Samples) -> int:
    lists = sum(len(column.keys) for column in samples.values() if isinstance(column, Bags))
    return max(samples["keys"].size + lists, 1)
