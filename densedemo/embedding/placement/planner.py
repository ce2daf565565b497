"""Chooses placements: the fewest bytes on a step's critical path, with even lookups, within the memory.

1. Each table takes the cheapest of `rows`, `hashed` and `replicated`, which load all workers alike.
2. Tables whose bags would shrink become `whole`. One alone only makes its owner the busiest worker, so
   they are tried in growing sets, those that gain the most first, each dealt out as evenly as it can be.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.placement.hashed import Hashed
from densedemo.embedding.placement.registry import placement_named
from densedemo.embedding.placement.replay import KeySample, Load
from densedemo.embedding.placement.replicated import Replicated, reduced_floats
from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.placement.whole import Whole
from densedemo.embedding.table import Table

_MOST_SKEW = 1.4  # of lookups, that whole tables may cause. A run warns above 1.5.
_WORTH_A_CHANGE = 0.9  # of the bytes: a smaller gain may be the sample's luck
_MOST_SETS = 32
_REDUCE_BUFFERS = 4  # a replicated gradient: made, joined with the others, summed, and taken apart


@dataclass(frozen=True)
class Choice:
    placement: Placement
    load: Load
    memory: np.ndarray  # bytes by worker
    reason: str = "as asked"


Plan = dict[Table, Choice]


@dataclass(frozen=True)
class Candidate:
    """A table to place. `asked` is a placement's name, or one that is settled."""

    sample: KeySample
    asked: str | Placement
    table_bytes: float  # of all its rows with their state, as far as it will grow
    workers: int

    def under(self, placement: Placement) -> Choice:
        memory = self.table_bytes * self.sample.shares(placement)
        if placement.is_replicated:
            memory += 4 * _REDUCE_BUFFERS * reduced_floats(self.sample.table)
        return Choice(placement, self.sample.replay(placement), memory)

    @cached_property
    def whole(self) -> Choice:
        return self.under(Whole(self.workers))

    def whole_on(self, owner: int) -> Choice:
        first, reason = self.whole, self.whole.reason
        if self.asked == "auto":
            reason = f"one owner sends {_part(first.load.sent.sum(), self.divided.load.sent.sum())}"
        moved = first.load.moved_by(owner), np.roll(first.memory, owner)
        return Choice(Whole(self.workers, owner), *moved, reason)

    @cached_property
    def divided(self) -> Choice:
        rows, hashed = (self.under(kind(self.workers)) for kind in (RowWise, Hashed))
        if hashed.memory.max() < _WORTH_A_CHANGE * rows.memory.max():
            fullest = rows.memory.max() / rows.memory.sum()
            return replace(hashed, reason=f"by rows, one worker would hold {fullest:.0%} of it")
        if hashed.load.critical_bytes < _WORTH_A_CHANGE * rows.load.critical_bytes:
            return replace(
                hashed,
                reason=f"by rows, one worker would have {rows.load.skew:.1f} times the mean lookups",
            )
        return replace(
            rows,
            reason="its keys spread evenly"
            if rows.load.skew < 1.2
            else "hashing would not even it out",
        )

    @cached_property
    def alone(self) -> Choice:
        """Its best placement whatever the other tables do, or the one asked for."""
        if isinstance(self.asked, Placement):
            return self.under(self.asked)
        if self.asked != "auto":
            return self.under(placement_named(self.asked, self.workers))
        if self.sample.table.rows:
            copies, divided = self.under(Replicated(self.workers)), self.divided
            ours, theirs = copies.load.critical_bytes, divided.load.critical_bytes
            if 0 < ours <= theirs:
                return replace(copies, reason=f"the all-reduce takes {_part(ours, theirs)}")
        return self.divided

    @cached_property
    def gain_if_whole(self) -> float:
        """In bytes on all workers. A table that grows might outgrow its one owner, or its cap."""
        if self.asked != "auto" or not self.sample.table.rows:
            return 0.0
        gain = _WORTH_A_CHANGE * self.alone.load.sent.sum() - self.whole.load.sent.sum()
        return max(float(gain), 0.0)


def plan(candidates: Sequence[Candidate], memory_limit: float) -> Plan:
    """`memory_limit` is what the tables may take on each worker. Past it, they are all divided."""
    if not candidates:
        return {}
    must = [each for each in candidates if each.asked == Whole.name]
    even = {each.sample.table: each.alone for each in candidates if each.asked != Whole.name}
    best = _dealt_out(even, must, memory_limit)
    for each in sorted(candidates, key=lambda each: -each.table_bytes):
        if (
            each.asked == "auto"
            and each.alone.placement.is_replicated
            and not _fits(best, memory_limit)
        ):
            even[each.sample.table] = replace(each.divided, reason="there is no memory for copies")
            best = _dealt_out(even, must, memory_limit)

    may = sorted((c for c in candidates if c.gain_if_whole), key=lambda c: -c.gain_if_whole)
    start = total_load(best.values())
    least, most_skew = _WORTH_A_CHANGE * start.critical_bytes, max(_MOST_SKEW, start.skew)
    for count in np.unique(np.linspace(0, len(may), _MOST_SETS).round().astype(int))[1:]:
        tried = _dealt_out(even, must + may[:count], memory_limit)
        load = total_load(tried.values())
        if load.critical_bytes < least and load.skew <= most_skew and _fits(tried, memory_limit):
            best, least = tried, load.critical_bytes
    for each in may:
        if (choice := best[each.sample.table]).placement.sole_owner is None:
            too_large = (
                each.table_bytes > memory_limit - _memory(best.values()).min() + choice.memory.min()
            )
            reason = (
                "no worker has the memory for it" if too_large else "one owner would be too busy"
            )
            best[each.sample.table] = replace(choice, reason=f"{choice.reason}, and {reason}")
    return {each.sample.table: best[each.sample.table] for each in candidates}


def total_load(choices: Iterable[Choice]) -> Load:
    first, *others = (choice.load for choice in choices)
    return sum(others, first)


def _dealt_out(
    even: Mapping[Table, Choice], wholes: Sequence[Candidate], memory_limit: float
) -> Plan:
    """The heaviest table goes first, to the least busy worker. One that suits no worker may stay as it is."""
    moving = {each.sample.table for each in wholes}
    dealt = {table: choice for table, choice in even.items() if table not in moving}
    if not wholes:
        return dealt
    nothing = Choice(
        wholes[0].whole.placement, Load.none(wholes[0].workers), 0 * wholes[0].whole.memory
    )
    load, memory = total_load([nothing, *dealt.values()]), _memory([nothing, *dealt.values()])
    final = load + total_load(each.whole for each in wholes)
    mean_lookups, mean_vectors = max(final.lookups.mean(), 1), max(final.vectors.mean(), 1)
    all_memory = max(memory.sum() + sum(each.table_bytes for each in wholes), 1)

    def weight(each: Candidate) -> tuple[float, float]:
        own = each.whole.load
        return max(own.lookups[0] / mean_lookups, own.vectors[0] / mean_vectors), each.table_bytes

    for each in sorted(wholes, key=weight, reverse=True):
        lookups = (load.lookups + each.whole.load.lookups[0]) / mean_lookups
        vectors = (load.vectors + each.whole.load.vectors[0]) / mean_vectors
        excess = np.maximum(memory + each.table_bytes - memory_limit, 0)
        too_busy = lookups > _MOST_SKEW
        owner = int(
            np.lexsort([vectors + lookups / 8 + memory / all_memory / 64, too_busy, excess])[0]
        )
        stays = each.asked == "auto" and (excess[owner] or too_busy[owner])
        choice = dealt[each.sample.table] = (
            even[each.sample.table] if stays else each.whole_on(owner)
        )
        load, memory = load + choice.load, memory + choice.memory
    return dealt


def _memory(choices: Iterable[Choice]) -> np.ndarray:
    return np.sum([choice.memory for choice in choices], axis=0)


def _fits(choices: Plan, memory_limit: float) -> bool:
    return bool(_memory(choices.values()).max() <= memory_limit)


def _part(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.0%} of the bytes of dividing it"
