"""Lays out the figures of `densedemo inspect --stats` for a terminal."""

from collections.abc import Iterator
from typing import Any

from densedemo import console

_VALUES_SHOWN, _CHARACTERS_SHOWN = 3, 20


def lines(facts: dict[str, Any]) -> Iterator[str]:
    """Yields the text for the figures that `--json` prints."""
    yield f"{facts['data']}: {facts['samples']:,} samples"
    if "bad_rows" in facts:
        yield f"  Left out: {facts['bad_rows']:,} that cannot be read. The first: {facts['first_bad_row']}"
    if facts["features"]:
        yield from _table(facts["features"])
    if "against" in facts:
        if facts["drift"]:
            yield f"Drift from {facts['against']}"
        elif facts["has_reference"]:
            yield f"No feature has drifted from {facts['against']}"
        else:
            yield f"No new keys or missing columns against {facts['against']}. Other drift is not known."
        yield from (
            f"  {console.printable(each['feature'])}: {each['message']}" for each in facts["drift"]
        )


def _table(features: dict[str, Any]) -> Iterator[str]:
    heads = [
        "feature",
        "blank",
        "distinct",
        "no row",
        "lengths (min, median, max)",
        "range (min, mean, max)",
    ]
    rows = [heads, *(_row(name, figures) for name, figures in features.items())]
    used = [i for i in range(len(heads)) if any(row[i] for row in rows[1:])]
    left = console.table([[f"  {row[i]}" for i in used] for row in rows], [0] * len(used))
    frequent = ["most frequent", *map(_most_frequent, features.values())]
    yield from (
        f"{line:{max(map(len, left))}}  {values}".rstrip()
        for line, values in zip(left, frequent, strict=True)
    )


def _row(name: str, figures: dict[str, Any]) -> list[str]:
    blank = (
        f"{figures['blank_share']:.1%}"
        if "blank_share" in figures
        else f"{figures['blank_or_zero_share']:.1%} or 0"
    )
    return [
        console.printable(name),
        blank,
        f"{figures['distinct']:,}" if "distinct" in figures else "",
        f"{figures['unseen_share']:.1%}" if "unseen_share" in figures else "",
        "{min}, {median}, {max}".format(**figures["lengths"]) if "lengths" in figures else "",
        ", ".join(
            f"{x:.0f}" if 1e4 <= abs(x) < 1e15 else f"{x:.4g}"
            for x in figures.get("range", {}).values()
        ),
    ]


def _most_frequent(figures: dict[str, Any]) -> str:
    def name_of(entry: dict[str, Any]) -> str:
        if "key" in entry:
            return f"key {entry['key']}"
        value = console.printable(entry["value"]) or "(blank)"
        return value if len(value) <= _CHARACTERS_SHOWN else f"{value[:_CHARACTERS_SHOWN]}..."

    entries = figures.get("most_frequent", [])[:_VALUES_SHOWN]
    return ", ".join(f"{name_of(entry)} ({entry['share']:.1%})" for entry in entries)
