"""Samples the keys that a model looks up, and estimates from them how far its tables will grow.

`densedemo plan` and a run take the same samples, and therefore choose the same placements.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest
from densedemo.data.batches.base import Batches
from densedemo.data.samples import Bags, Samples
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request
from densedemo.planning.traffic import KeySample, LookupKeys, distinct_keys
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.tensors import as_batch

# The most batches that are read for each purpose, and the most keys in them. Two are always read.
_TRAFFIC_BATCHES, _TRAFFIC_KEYS = 16, 1 << 22
_GROWTH_BATCHES, _GROWTH_KEYS = 512, 1 << 24
_CACHE_BATCHES, _CACHE_KEYS = 2048, 1 << 25


class KeySampler(KeyProbe):
    """Runs a model as far as its lookups, and collects their keys."""

    def sample(self, inputs: Sequence[Nest], owners_pool: bool) -> dict[Table, KeySample]:
        """Returns each table's keys in these inputs, with their bags if the owners pool them."""
        lookups: dict[Table, list[LookupKeys]] = {table: [] for table in self.tables}
        for x in inputs:
            for (layer, traced), tensors in zip(self._lookups, self._keys_asked(x), strict=True):
                float_bytes = min(tf.as_dtype(layer.compute_dtype).size, 4)
                by_table: dict[Table, list[Request]] = {}
                for request, (keys, splits) in zip(traced, tensors, strict=True):
                    bags = splits.numpy() if owners_pool and request.owners_can_pool else None
                    computed = Request(request.table, keys.numpy(), bags)
                    by_table.setdefault(request.table, []).append(computed)
                for table, requests in by_table.items():
                    lookup = LookupKeys(*_keys_and_bags(requests), float_bytes, layer.trainable)
                    lookups.setdefault(table, []).append(lookup)
        return {table: KeySample(table, lookups[table], len(inputs)) for table in self.tables}


def _keys_and_bags(requests: Sequence[Request]) -> tuple[Array, Array | None]:
    """Returns the keys of one table's requests in one array, and the number of each key's bag."""
    keys = np.concatenate([request.keys for request in requests])
    if all(request.splits is None for request in requests):
        return keys, None
    sizes = np.concatenate(
        [np.ones_like(r.keys) if r.splits is None else np.diff(r.splits) for r in requests]
    )
    return keys, np.repeat(np.arange(len(sizes)), sizes)


def sample_keys(
    sampler: KeySampler, batches: Batches, workers: int, steps: int, owners_pool: bool
) -> dict[Table, KeySample]:
    """Returns the keys of the first worker's slices of batches that are spread over the run.

    Only the first process reads those slices, so call it there.
    """
    slice_size = max(batches.batch_size // workers, 1)

    def first_slice(step: int) -> Samples:
        batch = batches.train_batch(0, step)
        keep = np.arange(len(batch["keys"])) < slice_size
        return {name: column[keep] for name, column in batch.items()}

    steps = max(min(steps, batches.steps_per_epoch), 1)
    count = min(steps, _TRAFFIC_BATCHES, max(2, _TRAFFIC_KEYS // _key_count(first_slice(0))))
    slices = [first_slice((2 * i + 1) * steps // (2 * count)) for i in range(count)]
    return sampler.sample([as_batch(part, batches.schema)[0] for part in slices], owners_pool)


def first_batches(sampler: KeySampler, batches: Batches, steps: int) -> dict[Table, list[Array]]:
    """Returns each table's distinct keys in each of the run's first steps."""
    count = min(steps, _CACHE_BATCHES, max(2, _CACHE_KEYS // _key_count(batches.train_batch(0, 0))))
    keys: dict[Table, list[Array]] = {table: [] for table in sampler.tables}
    for step in range(max(count, 1)):
        batch = batches.train_batch(*divmod(step, batches.steps_per_epoch))
        for table, sample in sampler.sample([as_batch(batch, batches.schema)[0]], False).items():
            keys[table].append(sample.distinct)
    return keys


class Growth(NamedTuple):
    """The most that a growing table holds during a run."""

    rows: float
    waiting_keys: float = 0


def estimate_growth(sampler: KeySampler, batches: Batches, steps: int) -> dict[Table, Growth]:
    """Returns how far each growing table grows in so many steps.

    It counts the distinct keys in batches that are spread over the run, and in half of them. The
    power law through those two counts gives the number of keys in the whole run.
    """
    growing = [table for table in sampler.tables if not table.rows]
    if not growing:
        return {}
    epochs = steps / max(batches.steps_per_epoch, 1)
    steps = min(steps, batches.steps_per_epoch)
    first = batches.train_batch(0, 0)
    sampled = min(steps, _GROWTH_BATCHES, max(2, _GROWTH_KEYS // _key_count(first)))
    # A process among several reads only its part of each batch.
    parts_in_run = steps * batches.batch_size / max(len(first["keys"]), 1)
    seen: dict[Table, list[Array]] = {table: [] for table in growing}
    for i in range(sampled):
        x = as_batch(batches.train_batch(0, i * steps // sampled), batches.schema)[0]
        samples = sampler.sample([x], owners_pool=False)
        for table in growing:
            seen[table].append(samples[table].distinct)
    growth = {}
    for table, parts in seen.items():
        in_half, in_all = len(distinct_keys(parts[1::2])), len(distinct_keys(parts))
        exponent = 0.0
        if in_half:
            exponent = min(math.log(in_all / in_half) / math.log(sampled / (sampled // 2)), 1)
        keys = in_all * max(parts_in_run / sampled, 1) ** exponent
        growth[table] = _growth_within_limits(table, keys, exponent, steps, epochs)
    return growth


def _growth_within_limits(
    table: Table, keys: float, exponent: float, steps: int, epochs: float
) -> Growth:
    """Returns what admission, expiry and capacity leave of the `keys` that so many steps bring."""
    if not table.has_lifetimes:
        return Growth(keys)

    def keys_within(window: float) -> float:
        return float(keys * min(window / steps, 1) ** exponent)

    # Under a power law, this is the share of all keys that are seen in so many steps or more.
    sightings = math.ceil((table.admit_after or 1) / max(epochs, 1))
    admitted = math.prod(1 - exponent / n for n in range(1, min(sightings, 1000)))
    alive = keys_within(table.expire_after + table.cut_period) if table.expire_after else keys
    between_cuts = keys_within(table.cut_period)

    def most_held(share: float, capacity: float) -> float:
        return min(share * alive, capacity + share * between_cuts)

    waiting = most_held(1, table.waiting_capacity) if table.admits else 0
    return Growth(most_held(admitted, table.capacity or math.inf), waiting)


def _key_count(samples: Samples) -> int:
    in_lists = sum(len(column.keys) for column in samples.values() if isinstance(column, Bags))
    return max(samples["keys"].size + in_lists, 1)
