"""Predicts a cache's hit rate from a run's own keys, and the cache and the disk that the run needs.

A cache that is full holds about the rows of the last so many steps, its *span*. So a key misses just
if it last came up longer ago than that, and the size for a span is the sum of the misses up to it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import slices
from densedemo.embedding.store.key_ring import SAMPLED_KEYS
from densedemo.embedding.table import Table
from densedemo.kernels.caches import RECORD_HEADER_BYTES, SLOT_BYTES
from densedemo.kernels.rules import rule_named
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.planning import memory
from densedemo.planning.costs import SampledRun
from densedemo.planning.sampling import first_batches
from densedemo.planning.traffic import distinct_keys
from densedemo.tiers import in_bytes

HIT_RATES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)  # for which a plan gives the size
_LONG_SPANS = 2000  # So many beyond the sample are worked out.
_SPARE = 1.1  # A batch that was not sampled may have more distinct keys.


@dataclass(frozen=True)
class CachePlan:
    """One cache of each worker. Sizes are bytes.

    Attributes:
        size, hit_rate: what the job states, if it does, and its share of hits at the end of the run, if
            that can be predicted.
        least_size: what the rows of one batch need.
        sizes: for each of `HIT_RATES` that the run can reach.
        disk: what its files may grow to, if it has a disk behind it.
    """

    tables: list[str]
    size: int | None
    hit_rate: float | None
    least_size: int
    sizes: dict[float, int]
    disk: int


def plan_caches(run: SampledRun, shares: Mapping[Table, float]) -> list[CachePlan]:
    """Returns a plan for the shared cache and for each table's own.

    `shares` has the part of each table's rows that the fullest worker holds.
    """
    caches, rule = run.memory.caches, rule_named(run.options.optimizer)
    by_cache: dict[Table | None, list[Table]] = {}
    for table in shares:
        caches.check_rule(table, rule.for_table(table))
        if caches.tiers_of(table).is_cached:
            by_cache.setdefault(table if table.cache_mb else None, []).append(table)
    if not by_cache:
        return []
    joined = run.options.accumulation_steps
    by_update = {
        table: [distinct_keys(keys[part]) for part in slices(0, len(keys), joined)]
        for table, keys in first_batches(run.model, run.model.batches, run.steps).items()
    }
    return [
        _plan_cache(run, {t: shares[t] for t in tables}, by_update) for tables in by_cache.values()
    ]


def _plan_cache(
    run: SampledRun, shares: Mapping[Table, float], keys: Mapping[Table, Sequence[Array]]
) -> CachePlan:
    """Plans one cache. `keys` has each table's distinct keys in each of the run's first updates."""
    tables, rule = list(shares), rule_named(run.options.optimizer)
    tiers, joined = run.memory.caches.tiers_of(tables[0]), run.options.accumulation_steps
    row_bytes = np.array([t.value_bytes + memory.state_bytes_per_row(t, rule) for t in tables])
    own, rows = np.array(list(shares.values())), np.array(list(map(run.final_rows, tables)))
    slot_bytes = own * (row_bytes + SLOT_BYTES)
    softmax = sampled_softmax_of(run.model.model)
    pools = np.array([SAMPLED_KEYS * bool(softmax and softmax.table is t) for t in tables])
    in_a_batch = _SPARE * np.array([max(map(len, keys[t])) for t in tables]) + joined * pools
    least = math.ceil(slot_bytes @ np.minimum(in_a_batch, _SPARE * rows))
    size = None if tiers.cache_mb == memory.UNSTATED_MB else in_bytes(tiers.cache_mb)
    disk = math.ceil(2 * (own * rows) @ (row_bytes + RECORD_HEADER_BYTES)) * tiers.on_disk
    plan = CachePlan([table.name for table in tables], size, None, least, {}, disk)
    # The rows of these tables are not those of their batches' keys.
    if pools.any() or any(table.has_lifetimes for table in tables):
        return plan

    updates, epoch = (
        -(-steps // joined) for steps in (run.steps, run.model.batches.steps_per_epoch)
    )
    curves = [_misses(keys[table], max(updates, 1), epoch, table.rows) for table in tables]
    spans, misses = curves[0][0], np.array([curve for _, curve in curves])
    sizes = slot_bytes @ _rows_within(spans, misses)
    hit_rates = np.maximum.accumulate(1 - misses.sum(0) / max(misses[:, 0].sum(), 1))
    reached = [rate for rate in HIT_RATES if rate <= hit_rates[-1]]
    return replace(
        plan,
        hit_rate=float(np.interp(size, sizes, hit_rates)) if size else None,
        sizes={r: math.ceil(max(least, sizes[np.searchsorted(hit_rates, r)])) for r in reached},
    )


def _misses(
    batches: Sequence[Array], steps: int, epoch: int, rows: int | None
) -> tuple[Array, Array]:
    """Returns spans from 0 to the run's length, and the misses of a step for each.

    `batches` has the distinct keys of the first steps. For longer spans, a power law takes over, up to
    the `rows` of a fixed table.
    """
    count = len(batches)
    when = np.repeat(np.arange(count), list(map(len, batches)))
    keys = np.concatenate(batches)
    order = np.argsort(keys, kind="stable")
    keys, when = keys[order], when[order]
    # A key misses for all spans below its gap. It counts only for those that fit before its own step.
    is_repeat = np.append(False, keys[1:] == keys[:-1])[: len(keys)]
    gaps = np.where(is_repeat, np.diff(when, prepend=0), when + 1)
    longer = np.cumsum(np.bincount(gaps, minlength=count + 1)[::-1])[::-1][1:]
    known = max(count - max(count // (10 if count == steps else 4), 1), 0) + 1
    spans, misses = np.arange(known), (longer / (count - np.arange(count)))[:known]
    if count == steps:
        return spans, misses
    half, last, slope = known // 2, known - 1, 0.0
    if 0 < half < last and misses[last]:
        slope = min(math.log(misses[last] / misses[half]) / math.log(last / half), 0)
    more = np.unique(np.geomspace(known, steps, _LONG_SPANS).round().astype(int))
    spans = np.append(spans, more)
    misses = np.append(misses, misses[last] * (more / max(last, 1)) ** slope * (more < epoch))
    misses[_rows_within(spans, misses) >= (rows or math.inf)] = 0
    return spans, misses


def _rows_within(spans: Array, misses: Array) -> Array:
    """Returns the distinct keys of each span."""
    added = misses[..., :-1] * np.diff(spans)
    return np.cumsum(np.insert(added, 0, 0, axis=-1), axis=-1)
