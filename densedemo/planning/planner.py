"""Chooses placements: the fewest bytes on a step's critical path, with even lookups, within the memory.

1. Each table takes the cheapest of `rows`, `hashed` and `replicated`, which load all workers alike.
2. A bag comes back as a sum from each of its owners, so tables of bags are gathered on as few workers as can
   bear their lookups and memory: `whole` on one, or else `hashed` on a group. One gathered table alone only
   makes its owners the busiest. So they are tried in growing sets, each dealt out as evenly as it can be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding.table import Table
from densedemo.kernels.placement import (
    Hashed,
    Placement,
    Replicated,
    RowWise,
    Whole,
    placement_named,
    reduced_floats,
)
from densedemo.planning.traffic import KeySample, Load

_MOST_SKEW = 1.4  # Gathered tables may skew the lookups this far. A run warns above 1.5.
# Each is tried as the most that one table may bring a worker, in parts of its mean lookups.
_LARGEST_PARTS = (0.7, 1.1, _MOST_SKEW)
_WORTH_A_CHANGE = 0.9  # A choice that leaves more of the bytes may only be lucky in the sample.
_MOST_SETS = 32
_REDUCE_BUFFERS = 4  # A replicated gradient is made, joined with the others, summed, and split.


@dataclass(frozen=True)
class Choice:
    """A table's placement, with its cost and the reason for it."""

    placement: Placement
    load: Load
    memory: Array  # The bytes on each worker.
    reason: str = "as asked"

    def shifted(self, offset: int) -> "Choice":
        """Returns the same choice on the owners `offset` places on. It must not use all workers."""
        old = self.placement
        owners = range(old.owners.start + offset, old.owners.stop + offset)
        placement = placement_named(old.name, old.workers, owners)
        memory = np.roll(self.memory, offset)
        return Choice(placement, self.load.shifted(offset), memory, self.reason)


Plan = dict[Table, Choice]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A table to place, and the choices that it has.

    Attributes:
        wanted: the name of the placement that it asks for, or the placement that it has already.
        table_bytes: those of all its rows with their state, as far as it will grow.
    """

    sample: KeySample
    wanted: str | Placement
    table_bytes: float
    workers: int

    @property
    def table(self) -> Table:
        return self.sample.table

    @cached_property
    def best_alone(self) -> Choice:
        """The placement that it asks for, or else its best one whatever the other tables do."""
        if isinstance(self.wanted, Placement):
            return self._choose(self.wanted)
        if self.wanted != "auto":
            return self._choose(placement_named(self.wanted, self.workers))
        if self.table.rows:
            copies = self._choose(Replicated(self.workers))
            reduced, exchanged = copies.load.critical_bytes, self.divided.load.critical_bytes
            if 0 < reduced <= exchanged:
                reason = (
                    f"the all-reduce takes {reduced / exchanged:.0%} of the bytes of an exchange"
                )
                return replace(copies, reason=reason)
        return self.divided

    @cached_property
    def divided(self) -> Choice:
        """The better of `rows` and `hashed`, on all workers."""
        rows, hashed = self._choose(RowWise(self.workers)), self._choose(Hashed(self.workers))
        if hashed.memory.max() < _WORTH_A_CHANGE * rows.memory.max():
            fullest = rows.memory.max() / rows.memory.sum()
            return replace(hashed, reason=f"by rows, one worker would hold {fullest:.0%} of it")
        skew = rows.load.skew
        if hashed.load.critical_bytes < _WORTH_A_CHANGE * rows.load.critical_bytes:
            reason = f"by rows, one worker would have {skew:.1f} times the mean lookups"
            return replace(hashed, reason=reason)
        reason = "its keys spread evenly" if skew < 1.2 else "hashing would not even it out"
        return replace(rows, reason=reason)

    @cached_property
    def gathered(self) -> list[Choice]:
        """Its placements on the first 1, 2, 4 or more workers, for as long as they save bytes.

        A table that grows is left divided: it might outgrow so few owners, or its cap on each.
        """
        if self.wanted != "auto" or not self.table.rows:
            return []
        choices, owners = [], 1
        while owners < self.workers:
            placement = Hashed(self.workers, range(owners)) if owners > 1 else Whole(self.workers)
            choice = self._choose(placement)
            sent, otherwise = choice.load.sent.sum(), self.best_alone.load.sent.sum()
            if sent >= _WORTH_A_CHANGE * otherwise:
                break
            reason = (
                f"its bags take {sent / otherwise:.0%} of the bytes that they would on all workers"
            )
            choices.append(replace(choice, reason=reason))
            owners *= 2
        return choices

    def _choose(self, placement: Placement) -> Choice:
        memory = self.table_bytes * self.sample.shares(placement)
        if placement.is_replicated:
            memory += 4 * _REDUCE_BUFFERS * reduced_floats(self.table)
        return Choice(placement, self.sample.load(placement), memory)


def plan(candidates: Sequence[Candidate], memory_limit: float) -> Plan:
    """Returns a choice for each table.

    `memory_limit` is what the tables may take on each worker. If nothing fits, they are all divided.
    """
    if not candidates:
        return {}
    wholes = {c.table: c.best_alone for c in candidates if c.wanted == Whole.name}
    even = {c.table: c.best_alone for c in candidates if c.wanted != Whole.name}
    best = _deal_out(even, wholes, memory_limit)
    copied = [c for c in candidates if c.wanted == "auto" and c.best_alone.placement.is_replicated]
    for largest in sorted(copied, key=lambda candidate: -candidate.table_bytes):
        if not _fits(best, memory_limit):
            even[largest.table] = replace(largest.divided, reason="there is no memory for copies")
            best = _deal_out(even, wholes, memory_limit)

    load = total_load(best)
    to_beat = _WORTH_A_CHANGE * load.critical_bytes
    most_skew = max(_MOST_SKEW, load.skew)
    for gathered in _sets_to_gather(candidates, memory_limit):
        tried = _deal_out(even, wholes | gathered, memory_limit)
        load = total_load(tried)
        if load.critical_bytes < to_beat and load.skew <= most_skew and _fits(tried, memory_limit):
            best, to_beat = tried, load.critical_bytes
    return {c.table: _with_reason_if_not_whole(best[c.table], c, memory_limit) for c in candidates}


def total_load(choices: Plan) -> Load:
    """Returns the load of all the tables together. There must be at least one."""
    first, *others = (choice.load for choice in choices.values())
    return sum(others, first)


def _sets_to_gather(candidates: Sequence[Candidate], memory_limit: float) -> Iterator[Plan]:
    """Yields growing sets of gathered tables, which begin with those that save the most bytes."""
    narrowest = [c.gathered[0] if c.gathered else c.best_alone for c in candidates]
    mean_lookups = sum(choice.load.lookups.mean() for choice in narrowest)
    for part in _LARGEST_PARTS:
        savings = []
        for candidate in candidates:
            for choice in candidate.gathered:
                is_bearable = choice.load.lookups.max() <= part * mean_lookups
                if is_bearable and choice.memory.max() <= memory_limit:
                    saved = candidate.best_alone.load.sent.sum() - choice.load.sent.sum()
                    savings.append((saved, candidate.table, choice))
                    break
        savings.sort(key=lambda saving: -saving[0])
        for count in np.unique(np.linspace(0, len(savings), _MOST_SETS).round().astype(int))[1:]:
            yield {table: choice for _, table, choice in savings[:count]}


def _deal_out(even: Plan, gathered: Plan, memory_limit: float) -> Plan:
    """Returns `even`, with the `gathered` tables moved to the owners that suit them.

    The heaviest table goes first, to the least busy workers. One that suits none stays as in `even`.
    """
    dealt = {table: choice for table, choice in even.items() if table not in gathered}
    if not gathered:
        return dealt
    final = total_load(dealt | gathered)
    workers = len(final.lookups)
    all_memory = max(_memory_by_worker(dealt | gathered).sum(), 1)
    scales = np.maximum([[final.lookups.mean()], [final.vectors.mean()], [1]], 1)

    def burden(choice: Choice) -> Array:
        """Returns three rows by worker: lookups and replies as parts of their means, and memory."""
        return np.array([choice.load.lookups, choice.load.vectors, choice.memory]) / scales

    def heaviness(table: Table) -> tuple[float, ...]:
        lookups, vectors, memory = burden(gathered[table]).max(axis=1)
        return len(gathered[table].placement.owners), max(lookups, vectors), memory

    borne = sum(map(burden, dealt.values()), np.zeros((3, workers)))
    for table in sorted(gathered, key=heaviness, reverse=True):
        owners = len(gathered[table].placement.owners)
        groups = borne[:, : workers // owners * owners].reshape(3, -1, owners)
        added = burden(gathered[table])[:, np.newaxis, :owners]
        lookups, vectors, memory = (groups + added).max(axis=2)
        excess = np.maximum(memory - memory_limit, 0)
        too_busy = lookups > _MOST_SKEW
        cost = vectors + lookups / 8 + memory / all_memory / 64
        group = int(np.lexsort([cost, too_busy, excess])[0])
        stays = table in even and (excess[group] or too_busy[group])
        dealt[table] = even[table] if stays else gathered[table].shifted(group * owners)
        borne += burden(dealt[table])
    return dealt


def _with_reason_if_not_whole(choice: Choice, candidate: Candidate, memory_limit: float) -> Choice:
    """Returns the choice. If a table of bags is not whole, its reason also says why."""
    if not candidate.gathered or len(choice.placement.owners) == 1:
        return choice
    if candidate.table_bytes > memory_limit:
        return replace(choice, reason=f"{choice.reason}; no worker has the memory for all of it")
    return replace(choice, reason=f"{choice.reason}; whole, it would overload its owner")


def _memory_by_worker(choices: Plan) -> Array:
    return np.sum([choice.memory for choice in choices.values()], axis=0)


def _fits(choices: Plan, memory_limit: float) -> bool:
    return bool(_memory_by_worker(choices).max() <= memory_limit)
