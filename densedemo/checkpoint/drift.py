"""Compares some data's features with what a checkpoint was trained on. It needs no TensorFlow."""

from collections.abc import Mapping

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.provenance import TrainedOn
from densedemo.data.features import Feature, Label, Number
from densedemo.data.statistics.drift import Comparison, Drift, NewKeys, stored_keys
from densedemo.data.statistics.tally import Tally

Counts = tuple[Array, Array]  # Distinct keys, ascending, and how often each comes.


def find_drift(
    checkpoint: Checkpoint, trained: TrainedOn, tallies: Mapping[str, Tally], is_log: bool
) -> tuple[list[Drift], dict[str, NewKeys]]:
    """Returns the drifts, and the new keys of each feature that has a growing table. Both go by title."""
    schema, reference = trained.schema, trained.reference
    features = [feature for feature in schema.features if feature.name in tallies]
    counts = {f: stored_keys(f, tallies[f.name], is_log) for f in features}
    new = _new_keys(checkpoint, trained, counts)
    drifts: list[Drift] = []
    items: list[Feature | Number | Label] = [*features, *schema.numbers, *schema.labels]
    for item in (item for item in items if item.name in tallies):
        before = reference.get(item.name)
        title = item.name if isinstance(item, Label) else schema.title_of(item)
        comparison = Comparison(title, tallies[item.name], before)
        if isinstance(item, Feature):
            drifts += comparison.of_keys(item, *counts[item], new.get(item))
        else:
            drifts += comparison.of_numbers(item)
    return drifts, {schema.title_of(feature): share for feature, share in new.items()}


def _new_keys(
    checkpoint: Checkpoint, trained: TrainedOn, counts: Mapping[Feature, Counts]
) -> dict[Feature, NewKeys]:
    """Looks each feature's keys up in its table, or where no table has its name, in all growing ones."""
    tables, reference = checkpoint.manifest.tables, trained.reference
    growing = [number for number, table in enumerate(tables) if not table.rows]
    numbers = {table.name: number for number, table in enumerate(tables)}
    asked = {
        f: [n for n in growing if n == numbers.get(f.table, n)] for f in counts if len(counts[f][0])
    }
    before = {f: reference.get(f.name) for f in asked}
    probes = {
        f: np.array([key for key, _ in each.frequent] if each else [], np.int64)
        for f, each in before.items()
    }
    has_row = {f: np.zeros(len(counts[f][0]), bool) for f in asked}
    is_used = {f: f.table in numbers or not len(probes[f]) for f in asked}
    for number, keys, _ in checkpoint.rows(only=growing):
        for feature in (f for f in asked if number in asked[f]):
            own = counts[feature][0]
            places = np.minimum(np.searchsorted(own, keys), len(own) - 1)
            has_row[feature][places[own[places] == keys]] = True
            is_used[feature] = is_used[feature] or bool(np.isin(probes[feature], keys).any())
    found = {}
    for feature in (f for f in asked if asked[f] and is_used[f]):
        each, times = before[feature], counts[feature][1]
        # A key that came once has a row, so the rows bound the share of such keys, and so of new ones.
        rows = sum(checkpoint.manifest.row_count(number) for number in asked[feature])
        looked_up = trained.samples * ((each and each.keys) or 1)
        expected = min(
            1.0 if not each or each.novel is None else each.novel, rows / max(looked_up, 1)
        )
        for lifetimes in filter(None, (tables[number].lifetimes for number in asked[feature])):
            expected = max(expected, lifetimes.tally["missed"] / max(lifetimes.tally["seen"], 1))
        found[feature] = NewKeys(float(times[~has_row[feature]].sum() / times.sum()), expected)
    return found
