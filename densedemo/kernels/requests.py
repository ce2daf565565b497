"""The keys that a model asks vectors for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeAlias

from densedemo.arrays import Tensor
from densedemo.kernels.tables import TableT

COMBINERS = ("sum", "mean", "sqrtn")  # in the order of `Combiner` in csrc/common/core.h


@dataclass(frozen=True)
class Request(Generic[TableT]):
    """One feature's keys, as an int64 vector.

    With `splits`, keys `splits[i]` to `splits[i + 1]` make a bag. Their vectors are summed, each times its
    weight if there are weights, and the combiner scales the sum.
    """

    table: TableT
    keys: Tensor
    splits: Tensor | None = None
    weights: Tensor | None = None
    combiner: str = "sum"
    bag_size: int | None = None  # if all bags are known to have it, kernels need not read `splits`
    misfit: Tensor | None = None  # true if the weights came in another shape; None if they cannot

    @property
    def tables(self) -> Sequence[TableT]:
        return (self.table,)

    @property
    def bag_sizes(self) -> Sequence[int]:
        """The one size of its bags, as a `PackedRequest` would list it. 0 stands for ragged bags."""
        return (1 if self.splits is None else self.bag_size or 0,)

    @property
    def owners_can_pool(self) -> bool:
        """Whether owners may sum its bags. The gradient of a weight needs its key's own vector."""
        return self.weights is None and self.bag_sizes != (1,)

    def unpooled(self) -> "Request[TableT]":
        """Returns the request for a vector for each key."""
        return Request(self.table, self.keys)

    def without_keys(self) -> "Request[TableT]":
        return Request(self.table, self.keys[:0])


@dataclass(frozen=True)
class PackedRequest(Generic[TableT]):
    """Several features with as many bags each, and no weights. Only `CoreKernels` take it.

    `keys` is int64, of any shape, and has one feature's keys after another's. The output has a row
    for each bag, with the features' vectors side by side.
    """

    tables: Sequence[TableT]  # by feature
    bag_sizes: Sequence[int]
    keys: Tensor
    combiner: str = "sum"
    splits: ClassVar[None] = None
    weights: ClassVar[None] = None
    misfit: ClassVar[None] = None

    @property
    def owners_can_pool(self) -> bool:
        return max(self.bag_sizes) > 1

    def without_keys(self) -> "PackedRequest[TableT]":
        return replace(self, keys=self.keys[:0])


AnyRequest: TypeAlias = Request[TableT] | PackedRequest[TableT]


def tables_in(requests: Sequence[AnyRequest[TableT]]) -> list[TableT]:
    """Returns the requests' distinct tables, in the order of their first use."""
    return list(dict.fromkeys(table for request in requests for table in request.tables))
