"""`whole`: one worker holds the table, so that each bag comes back as one vector."""

from dataclasses import dataclass

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


@dataclass(frozen=True)
class Whole(Placement):
    name = "whole"
    owner: int = 0

    @property
    def owners(self) -> range:
        return range(self.owner, self.owner + 1)

    def owner_of(self, keys: Tensor) -> Tensor:
        return keys * 0 + self.owner

    def fixed_rows(self, table: Table, worker: int) -> range:
        return table.fixed_keys if worker == self.owner else range(0)
