"""A plan as figures, and those figures as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from densedemo import console
from densedemo.kernels.placement import Placement, placement_named
from densedemo.planning.planner import Choice

_MOST_WORKERS_LISTED = 16


def describe(choice: Choice) -> dict[str, Any]:
    """The lists are by worker. Bytes sent and lookups are those of a step."""
    placement = choice.placement
    by_worker = {
        "memory_bytes": choice.memory,
        "sent_bytes": choice.load.sent,
        "lookups": choice.load.lookups,
    }
    return {
        "placement": placement.name,
        "first_owner": placement.owners.start,
        "owner_count": len(placement.owners),
        "reason": choice.reason,
        **{name: [round(n) for n in numbers.tolist()] for name, numbers in by_worker.items()},
    }


def placement_of(described: Mapping[str, Any]) -> Placement:
    first, workers = described["first_owner"], len(described["lookups"])
    return placement_named(
        described["placement"], workers, range(first, first + described["owner_count"])
    )


def as_text(tables: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Takes each table's `describe`."""
    if not tables:
        return []
    columns = ("memory_bytes", "sent_bytes", "lookups")
    figures = np.array([[table[name] for name in columns] for table in tables.values()], float)
    rows, reasons = [["Table", "placement", "memory MB", "sent MB", "lookups"]], ["why"]
    for (name, table), own in zip(tables.items(), figures, strict=True):
        rows.append([f"  {name}", str(placement_of(table)), *_cells(own.max(axis=1))])
        reasons.append(table["reason"])
    totals = figures.sum(axis=0)
    listed = range(totals.shape[1]) if totals.shape[1] <= _MOST_WORKERS_LISTED else ()
    rows.append(["Worker", "", "", "", ""])
    rows += [[f"  {worker}", "", *_cells(totals[:, worker])] for worker in listed]
    rows += [
        ["  most", "", *_cells(totals.max(axis=1))],
        ["  mean", "", *_cells(totals.mean(axis=1))],
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    lines = zip(console.table(rows, widths), reasons + [""] * len(rows), strict=False)
    return [
        "Placements. A table's figures are the most on any one worker; bytes and lookups are for a step.",
        *(f"{line}  {reason}".rstrip() for line, reason in lines),
    ]


def _cells(figures: np.ndarray) -> list[str]:
    memory, sent, lookups = figures
    return [f"{memory / 2**20:,.1f}", f"{sent / 2**20:,.3f}", f"{lookups:,.0f}"]
