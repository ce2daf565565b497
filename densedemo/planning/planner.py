"""Chooses placements: the fewest bytes on a step's critical path, with even lookups, within the memory.

1. Each table takes the cheapest of `rows`, `hashed` and `replicated`, which load all workers alike.
2. A bag comes back as a sum from each of its owners, so tables of bags are gathered on as few workers as can
   bear their lookups and memory: `whole` on one, or else `hashed` on a group. One gathered table alone only
   makes its owners the busiest. So they are tried in growing sets, each dealt out as evenly as it can be.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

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
from densedemo.planning.replay import KeySample, Load

_MOST_SKEW = 1.4  # of lookups, that gathered tables may cause. A run warns above 1.5.
_LARGEST_PARTS = (0.7, 1.1, _MOST_SKEW)  # of a worker's mean lookups, that one table may bring it
_WORTH_A_CHANGE = 0.9  # of the bytes: a smaller gain may be the sample's luck
_MOST_SETS = 32
_REDUCE_BUFFERS = 4  # a replicated gradient: made, joined with the others, summed, and taken apart


@dataclass(frozen=True)
class Choice:
    placement: Placement
    load: Load
    memory: np.ndarray  # bytes by worker
    reason: str = "as asked"

    def moved_by(self, workers: int) -> "Choice":
        """To other owners, of a table that does not use all workers."""
        old = self.placement
        owners = range(old.owners.start + workers, old.owners.stop + workers)
        moved = self.load.moved_by(workers), np.roll(self.memory, workers)
        return Choice(placement_named(old.name, old.workers, owners), *moved, self.reason)


Plan = dict[Table, Choice]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A table to place. `asked` is a placement's name, or one that is settled."""

    sample: KeySample
    asked: str | Placement
    table_bytes: float  # of all its rows with their state, as far as it will grow
    workers: int

    @cached_property
    def alone(self) -> Choice:
        """Its best placement whatever the other tables do, or the one asked for."""
        if isinstance(self.asked, Placement):
            return self._under(self.asked)
        if self.asked != "auto":
            return self._under(placement_named(self.asked, self.workers))
        if self.sample.table.rows:
            copies = self._under(Replicated(self.workers))
            ours, theirs = copies.load.critical_bytes, self.divided.load.critical_bytes
            if 0 < ours <= theirs:
                return replace(
                    copies,
                    reason=f"the all-reduce takes {ours / theirs:.0%} of the bytes of an exchange",
                )
        return self.divided

    @cached_property
    def divided(self) -> Choice:
        rows, hashed = (self._under(kind(self.workers)) for kind in (RowWise, Hashed))
        if hashed.memory.max() < _WORTH_A_CHANGE * rows.memory.max():
            fullest = rows.memory.max() / rows.memory.sum()
            return replace(hashed, reason=f"by rows, one worker would hold {fullest:.0%} of it")
        if hashed.load.critical_bytes < _WORTH_A_CHANGE * rows.load.critical_bytes:
            skew = rows.load.skew
            return replace(
                hashed, reason=f"by rows, one worker would have {skew:.1f} times the mean lookups"
            )
        is_even = rows.load.skew < 1.2
        return replace(
            rows, reason="its keys spread evenly" if is_even else "hashing would not even it out"
        )

    @cached_property
    def gathered(self) -> list[Choice]:
        """On the first 1, 2, 4 or more workers, as long as that saves bytes.

        A table that grows is left divided: it might outgrow so few owners, or its cap on each.
        """
        found: list[Choice] = []
        while (
            self.asked == "auto"
            and self.sample.table.rows
            and (count := 2 ** len(found)) < self.workers
        ):
            choice = self._under(
                Hashed(self.workers, range(count)) if found else Whole(self.workers)
            )
            ours, theirs = choice.load.sent.sum(), self.alone.load.sent.sum()
            if ours >= _WORTH_A_CHANGE * theirs:
                break
            found.append(
                replace(
                    choice,
                    reason=f"its bags take {ours / theirs:.0%} of the bytes that they would on all workers",
                )
            )
        return found

    def _under(self, placement: Placement) -> Choice:
        memory = self.table_bytes * self.sample.shares(placement)
        if placement.is_replicated:
            memory += 4 * _REDUCE_BUFFERS * reduced_floats(self.sample.table)
        return Choice(placement, self.sample.replay(placement), memory)


def plan(candidates: Sequence[Candidate], memory_limit: float) -> Plan:
    """`memory_limit` is what the tables may take on each worker. Past it, they are all divided."""
    if not candidates:
        return {}
    wholes = {c.sample.table: c.alone for c in candidates if c.asked == Whole.name}
    even = {c.sample.table: c.alone for c in candidates if c.asked != Whole.name}
    best = _dealt_out(even, wholes, memory_limit)
    copied = [c for c in candidates if c.asked == "auto" and c.alone.placement.is_replicated]
    for each in sorted(copied, key=lambda each: -each.table_bytes):
        if not _fits(best, memory_limit):
            even[each.sample.table] = replace(each.divided, reason="there is no memory for copies")
            best = _dealt_out(even, wholes, memory_limit)

    start = total_load(best.values())
    least, most_skew = _WORTH_A_CHANGE * start.critical_bytes, max(_MOST_SKEW, start.skew)
    for gathered in _sets_to_gather(candidates, memory_limit):
        tried = _dealt_out(even, wholes | gathered, memory_limit)
        load = total_load(tried.values())
        if load.critical_bytes < least and load.skew <= most_skew and _fits(tried, memory_limit):
            best, least = tried, load.critical_bytes
    return {c.sample.table: _explained(best[c.sample.table], c, memory_limit) for c in candidates}


def total_load(choices: Iterable[Choice]) -> Load:
    first, *others = (choice.load for choice in choices)
    return sum(others, first)


def _sets_to_gather(candidates: Sequence[Candidate], memory_limit: float) -> Iterable[Plan]:
    """Those that gain the most come first."""
    mean_lookups = sum([*c.gathered, c.alone][0].load.lookups.mean() for c in candidates)
    for part in _LARGEST_PARTS:
        gains = []
        for each in candidates:
            for choice in each.gathered:
                if (
                    choice.load.lookups.max() <= part * mean_lookups
                    and choice.memory.max() <= memory_limit
                ):
                    gains.append(
                        (
                            each.alone.load.sent.sum() - choice.load.sent.sum(),
                            each.sample.table,
                            choice,
                        )
                    )
                    break
        gains.sort(key=lambda item: -item[0])
        for count in np.unique(np.linspace(0, len(gains), _MOST_SETS).round().astype(int))[1:]:
            yield {table: choice for _, table, choice in gains[:count]}


def _dealt_out(even: Mapping[Table, Choice], gathered: Plan, memory_limit: float) -> Plan:
    """The heaviest table goes first, to the least busy workers. One that suits none stays as in `even`."""
    dealt = {table: choice for table, choice in even.items() if table not in gathered}
    if not gathered:
        return dealt
    final = total_load((dealt | gathered).values())
    workers, all_memory = len(final.lookups), max(_memory((dealt | gathered).values()).sum(), 1)
    scales = np.maximum([[final.lookups.mean()], [final.vectors.mean()], [1]], 1)

    def burden(choice: Choice) -> np.ndarray:
        """[3, workers]: lookups and replies as parts of their means, and memory."""
        return np.array([choice.load.lookups, choice.load.vectors, choice.memory]) / scales

    def weight(table: Table) -> tuple[float, ...]:
        lookups, vectors, memory = burden(gathered[table]).max(axis=1)
        return len(gathered[table].placement.owners), max(lookups, vectors), memory

    borne = sum(map(burden, dealt.values()), np.zeros((3, workers)))
    for table in sorted(gathered, key=weight, reverse=True):
        count = len(gathered[table].placement.owners)
        groups = borne[:, : workers // count * count].reshape(3, -1, count)
        lookups, vectors, memory = (groups + burden(gathered[table])[:, np.newaxis, :count]).max(
            axis=2
        )
        excess, too_busy = np.maximum(memory - memory_limit, 0), lookups > _MOST_SKEW
        group = int(
            np.lexsort([vectors + lookups / 8 + memory / all_memory / 64, too_busy, excess])[0]
        )
        stays = table in even and (excess[group] or too_busy[group])
        dealt[table] = even[table] if stays else gathered[table].moved_by(group * count)
        borne += burden(dealt[table])
    return dealt


def _explained(choice: Choice, candidate: Candidate, memory_limit: float) -> Choice:
    """Says why a table of bags is not whole."""
    if not candidate.gathered or len(choice.placement.owners) == 1:
        return choice
    too_large = candidate.table_bytes > memory_limit
    why = (
        "no worker has the memory for all of it"
        if too_large
        else "whole, it would overload its owner"
    )
    return replace(choice, reason=f"{choice.reason}; {why}")


def _memory(choices: Iterable[Choice]) -> np.ndarray:
    return np.sum([choice.memory for choice in choices], axis=0)


def _fits(choices: Plan, memory_limit: float) -> bool:
    return bool(_memory(choices.values()).max() <= memory_limit)
