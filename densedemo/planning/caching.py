"""Predicts a cache's hit rate from a run's own keys, and the cache and the disk that the run needs.

A cache that is full holds about the rows of the last so many steps, its *span*. So a key misses just
if it last came up longer ago than that, and the size for a span is the sum of the misses up to it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.table import Table
from densedemo.kernels.caches import RECORD_HEADER_BYTES, SLOT_BYTES
from densedemo.planning.sampling import KeySampler, first_batches
from densedemo.tiers import Tiers, in_bytes

HIT_RATES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)  # for which a plan gives the size
_UNSTATED_MB = 1e-9
_LONG_SPANS = 2000  # So many beyond the sample are worked out.
_SPARE = 1.1  # A batch that was not sampled may have more distinct keys.


@dataclass(frozen=True)
class CachePlan:
    """One cache of each worker. Sizes are bytes.

    Attributes:
        size, hit_rate: what the job states, if it does, and its share of hits at the end of the run.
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


def with_open_sizes(tiers: Tiers, on_gpus: bool) -> Caches:
    """Returns a job's caches. A disk may lack its folder and its sizes, which the plan is to help choose."""
    if tiers.on_disk:
        host = tiers.host_cache_mb or (_UNSTATED_MB if on_gpus else None)
        tiers = replace(tiers, cache_mb=tiers.cache_mb or _UNSTATED_MB, host_cache_mb=host, dir=".")
    return Caches(tiers, on_gpus)


def plan_caches(
    caches: Caches,
    sampler: KeySampler,
    batches: Batches,
    steps: int,
    row_bytes: Mapping[Table, int],
    rows: Mapping[Table, float],
    shares: Mapping[Table, float],
) -> list[CachePlan]:
    """Returns a plan for the shared cache and for each table's own.

    Args:
        row_bytes, rows: each table's bytes of values and state for a row, and its rows in the end.
        shares: the part of those that the fullest worker has.
    """
    by_cache: dict[Table | None, list[Table]] = {}
    for table in rows:
        if caches.tiers_of(table).is_cached:
            by_cache.setdefault(table if table.cache_mb else None, []).append(table)
    if not by_cache:
        return []
    sampled = first_batches(sampler, batches, steps)
    plans = []
    for tables in by_cache.values():
        tiers = caches.tiers_of(tables[0])
        curves = [_misses(sampled[t], steps, batches.steps_per_epoch, rows[t]) for t in tables]
        spans, misses = curves[0][0], np.array([curve for _, curve in curves])
        slot_bytes = np.array([shares[t] * (row_bytes[t] + SLOT_BYTES) for t in tables])
        sizes = slot_bytes @ _rows_within(spans, misses)
        hit_rates = np.maximum.accumulate(1 - misses.sum(0) / max(misses[:, 0].sum(), 1))
        least = _SPARE * slot_bytes @ [max(map(len, sampled[t])) for t in tables]
        size = None if tiers.cache_mb == _UNSTATED_MB else in_bytes(tiers.cache_mb)
        stored = sum(shares[t] * rows[t] * (row_bytes[t] + RECORD_HEADER_BYTES) for t in tables)
        reached = [rate for rate in HIT_RATES if rate <= hit_rates[-1]]
        plans.append(
            CachePlan(
                [table.name for table in tables],
                size,
                float(np.interp(size, sizes, hit_rates)) if size else None,
                math.ceil(least),
                {r: math.ceil(max(least, sizes[np.searchsorted(hit_rates, r)])) for r in reached},
                math.ceil(2 * stored) if tiers.on_disk else 0,
            )
        )
    return plans


def _misses(batches: Sequence[Array], steps: int, epoch: int, rows: float) -> tuple[Array, Array]:
    """Returns spans from 0 to the run's length, and the misses of a step for each.

    `batches` has the distinct keys of the first steps. For longer spans, a power law takes over.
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
    known = count if count == steps else max(3 * count // 4, 1)
    misses = (longer / (count - np.arange(count)))[:known]
    spans = np.arange(known)
    if known < steps:
        half, last = known // 2, known - 1
        slope = 0.0
        if 0 < half < last and misses[last]:
            slope = min(math.log(misses[last] / misses[half]) / math.log(last / half), 0)
        more = np.unique(np.geomspace(known, steps, _LONG_SPANS).round().astype(int))
        spans = np.append(spans, more)
        misses = np.append(misses, misses[last] * (more / max(last, 1)) ** slope * (more < epoch))
    misses[_rows_within(spans, misses) >= rows] = 0
    return spans, misses


def _rows_within(spans: Array, misses: Array) -> Array:
    """Returns the distinct keys of each span."""
    added = misses[..., :-1] * np.diff(spans)
    return np.cumsum(np.insert(added, 0, 0, axis=-1), axis=-1)
