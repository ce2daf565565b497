"""What the chief and the workers send to a server."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from densedemo.kernels.placement import Placement, placement_named

T = TypeVar("T")
Array = Any  # NumPy's


class SharedFlags(dict[str, str]):
    """Those of a runner's flags on which the chief and the workers must agree."""


class Asked(msgspec.Struct):
    """One lookup's distinct keys for one server, table after table."""

    tables: list[int]  # by the numbers that the chief gave them
    counts: Array  # [1, 2, tables], as in `kernels/routing.py`
    keys: Array
    gradients: Array = None


class Gradients(msgspec.Struct):
    """One server's share of the gradients of a batch's summed loss, or of a part of the batch."""

    round: int
    batch: int
    part: int
    parts: int
    samples: int  # of the whole batch
    version: int  # of the dense weights that they were computed on
    rates: dict[int, float]  # by table, and -1 for the dense weights
    lookups: list[Asked]
    dense: Array
    statistics: (
        Array  # two rows: what the forward pass read, and its change to them times its samples
    )
    is_held: bool = False  # whether the batch only gets its rows, until the chief commits it


class Dense(msgspec.Struct):
    """One server's slice of the dense weights, laid end to end."""

    weights: Array
    statistics: Array  # weights that the forward pass changes. The first server has them all.
    version: int  # the batches applied, since the job began
    state: dict[str, Array] = {}  # the optimizer's, by kind


class Receipt(msgspec.Struct):
    """A server's reply to gradients."""

    dense: Dense
    staleness: int | None  # if these gradients completed their batch
    refusal: str | None  # why the batch will not be applied
    headroom: float  # about how many more batches the tables have room for


class Round(msgspec.Struct):
    """Training from one time that the chief had the dense weights to the next."""

    number: int
    dense: Dense
    optimizer: Any  # the config of the dense weights' Keras optimizer
    iterations: int
    rules: dict[int, list[Any]]  # by table: the name and the fields
    reports_headroom: bool = False


def read(kind: type[T], fields: Mapping[str, Any]) -> T:
    return msgspec.convert(fields, kind)


def describe(placement: Placement) -> list[Any]:
    return [placement.name, placement.workers, placement.owners.start, placement.owners.stop]


def placement_from(name: str, servers: int, first: int, stop: int) -> Placement:
    return placement_named(name, servers, range(first, stop))
