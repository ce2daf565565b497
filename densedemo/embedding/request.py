"""What is asked of an engine, and what it answers. Nothing here imports TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from densedemo.embedding.table import Table

# TensorFlow's; or NumPy's or CuPy's array, where the kernels are driven without TensorFlow.
Tensor: TypeAlias = Any
# Keys, and their rows in each of a table's matrices: the values, then the optimizer state.
Rows = tuple[np.ndarray, list[np.ndarray]]
# For each key: 1 + the last step that looked it up, or 0 if it is absent; and its count. uint32 [keys, 2].
Marks: TypeAlias = np.ndarray
COMBINERS = ("sum", "mean", "sqrtn")


class Refusal(IntEnum):
    """Why a table's missing rows were not created."""

    TABLE_FULL = 0
    NO_MEMORY = 1


class SavedRows(NamedTuple):
    """Some rows as a checkpoint has them. Without matrices, these are keys that wait for admission."""

    keys: np.ndarray
    matrices: list[np.ndarray]
    marks: Marks | None = None  # if the table's keys come and go


@dataclass(frozen=True)
class Request:
    """One feature's keys, as an int64 vector.

    With `splits`, keys `splits[i]` to `splits[i + 1]` make a bag. They are summed, each times its
    weight if any, and the combiner scales the sum.
    """

    table: Table
    keys: Tensor
    splits: Tensor | None = None
    weights: Tensor | None = None
    combiner: str = "sum"
    bag_size: int | None = None  # if all bags are known to have it, kernels need not read `splits`
    misfit: Tensor | None = None  # true if the weights had another shape; None if they cannot

    @property
    def tables(self) -> Sequence[Table]:
        return (self.table,)

    @property
    def bag_sizes(self) -> Sequence[int]:
        """0 stands for ragged bags."""
        return (1 if self.splits is None else self.bag_size or 0,)

    @property
    def owners_can_pool(self) -> bool:
        """Not with weights, whose gradient needs each key's vector."""
        return self.weights is None and self.bag_sizes != (1,)

    def unpooled(self) -> "Request":
        return Request(self.table, self.keys)

    def without_keys(self) -> "Request":
        return Request(self.table, self.keys[:0])


@dataclass(frozen=True)
class PackedRequest:
    """Features with as many bags each, and no weights. Only kernels that say so take it.

    `keys` is int64, of any shape, and has one feature's keys after another's. The output has a row
    for each bag, with the features' vectors side by side.
    """

    tables: Sequence[Table]  # by feature
    bag_sizes: Sequence[int]
    keys: Tensor
    combiner: str = "sum"
    splits: ClassVar[None] = None
    weights: ClassVar[None] = None
    misfit: ClassVar[None] = None

    @property
    def owners_can_pool(self) -> bool:
        return max(self.bag_sizes) > 1

    def without_keys(self) -> "PackedRequest":
        return replace(self, keys=self.keys[:0])


AnyRequest: TypeAlias = Request | PackedRequest


@dataclass(frozen=True)
class Lookup:
    """The answer to some requests. Each engine adds what its backward pass needs."""

    requests: Sequence[Any]  # of the kinds that the engine takes
    outputs: list[Tensor]  # for each request, a row for each key or bag


@dataclass(frozen=True)
class RowGradients:
    """A lookup's gradients, sent to the owners of the rows. Each engine adds them in its own form."""

    tables: Sequence[Table]
    refusals: Tensor  # float32 [tables, Refusal]: 1 where this worker could not create rows
    probe: Tensor  # finite if those that this worker has sent are
    # Those of replicated tables, as a vector that waits for the all-reduce.
    to_reduce: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class KeyGradients:
    """An owner's gradients for some of its keys of one table."""

    keys: Tensor
    values: Tensor


def tables_in(requests: Sequence[AnyRequest]) -> list[Table]:
    return list(dict.fromkeys(table for request in requests for table in request.tables))
