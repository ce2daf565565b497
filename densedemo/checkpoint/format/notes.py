"""Checks the shape of a manifest's notes once, as it is read, so that every command can rely on them."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import msgspec

from densedemo import limits
from densedemo.data.format.stored_schema import schema_from_json
from densedemo.data.statistics.reference import Reference

_Metrics = dict[str, float | None]


class _Order(TypedDict, total=False):
    global_batch_size: int


class _Data(TypedDict):
    name: str
    schema: dict[str, object]
    order: _Order
    position: tuple[int, int]
    samples: NotRequired[int]
    reference: NotRequired[Reference]


class _Evaluation(TypedDict):
    step: int
    metrics: _Metrics


class _Flags(TypedDict):
    model: str


class _Run(TypedDict):
    runner: str
    flags: _Flags
    earlier_updates: int
    evaluations: list[_Evaluation]


class _Notes(TypedDict, total=False):
    """The notes that commands rely on. There may be others."""

    metrics: dict[str, float]
    data: _Data | None
    run: _Run
    streams: dict[str, int]
    folded_from: str


def check_notes(notes: Mapping[str, object]) -> None:
    """Raises ValueError, or msgspec's ValidationError, for notes that no save can have written."""
    limits.check_nesting(notes)
    if data := msgspec.convert(notes, _Notes).get("data"):
        schema_from_json(data["schema"])
