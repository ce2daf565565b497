"""The asking worker's side of a lookup: where its keys go, and how the replies become its outputs.

Exchanged keys, vectors and gradients are flat buffers, ordered by worker and then by table. The part for
one worker and one table is a *segment*. `counts` is [workers, 2, tables], and gives each segment's int64
words and its vectors. Where the two are equal, the words are distinct keys. Otherwise the owner pools, and
the words are the keys of bags followed by the bags' splits. `csrc/common/segments.h` picks the form.

`bounds` is [tables, 2], with each table's smallest and largest key. Keys that are valid for the table may
be left out of it, and without any keys the smallest is above the largest.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from densedemo.arrays import Nest, Tensor
from densedemo.kernels.placement import Placement
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.tables import TableT


@dataclass(frozen=True)
class Routing(Generic[TableT]):
    """Where one worker sends the keys of a lookup's tables."""

    placements: Mapping[TableT, Placement]  # as seen from that worker
    float_bytes: int = 0  # of a float on the wire; 0 if owners must not pool

    @property
    def tables(self) -> list[TableT]:
        return list(self.placements)

    @property
    def workers(self) -> int:
        return next(iter(self.placements.values())).workers

    @property
    def replicated(self) -> list[TableT]:
        return [table for table, placement in self.placements.items() if placement.is_replicated]

    def pooled(self, requests: Sequence[AnyRequest[TableT]]) -> set[TableT]:
        """Returns the tables whose owners may be asked to pool."""
        in_bags = {
            table
            for request in requests
            for table, size in zip(request.tables, request.bag_sizes, strict=True)
            if request.owners_can_pool and size != 1
        }
        return in_bags - set(self.replicated) if self.float_bytes else set()

    def core_fields(self, requests: Sequence[AnyRequest[TableT]]) -> list[tuple[int, ...]]:
        """Returns for each table the fields of core.h's `TableSpec` from `placement` to `vector_bytes`."""
        pooled = self.pooled(requests)
        fields: list[tuple[int, ...]] = []
        for table, placement in self.placements.items():
            vector_bytes = 2 * self.float_bytes * table.width if table in pooled else 0
            fields.append((*placement.core_fields(), *table.valid_keys, vector_bytes))
        return fields

    def as_routed(self, requests: Sequence[AnyRequest[TableT]]) -> list[AnyRequest[TableT]]:
        """Returns the requests without the bags that no owner will see."""
        pooled = self.pooled(requests)
        return [
            r.unpooled()
            if isinstance(r, Request) and not (r.owners_can_pool and r.table in pooled)
            else r
            for r in requests
        ]


class Route(ABC):
    """One lookup's keys, grouped by owner, and the way from the owners' replies back to the requests.

    Some methods take `counts` back from the caller, who has brought it to the host by then.
    """

    counts: Tensor
    bounds: Tensor
    tensors: Nest  # all that the methods know of the keys

    def with_tensors(self, tensors: Nest) -> "Route":
        """Returns the route of other keys, which the same ops have routed. Bags and weights stay."""
        route = copy.copy(self)
        route.tensors = tensors
        return route

    @abstractmethod
    def keys(self, counts: Tensor) -> Tensor:
        """Returns the words to send, for all owners."""

    @abstractmethod
    def expand(self, vectors: Tensor) -> list[Tensor]:
        """Returns each request's output, given the owners' reply."""

    @abstractmethod
    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        """Returns a vector for each key of one request, which must be one that owners cannot pool."""

    @abstractmethod
    def reduce_gradients(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        """Sums the outputs' gradients for each vector of the reply. It is the gradient of `expand`."""

    @abstractmethod
    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Scatters the result of `reduce_gradients` into one vector for the all-reduce.

        That has a gradient for every row of the replicated tables. After all of those it has a 1 for each
        row that was asked for, and a 0 for each other.
        """
