"""What the training step asks of an engine's updater."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from typing_extensions import TypeVar

from densedemo.arrays import Tensor
from densedemo.embedding.lookup.protocol import KeyGradients, RowGradients
from densedemo.embedding.table import Table
from densedemo.kernels.rules import Rule

# The kind of gradients that the same engine's lookup returns.
GradientsT = TypeVar("GradientsT", bound=RowGradients, default=Any)
GradientsT_contra = TypeVar(
    "GradientsT_contra", bound=RowGradients, default=Any, contravariant=True
)


class Updater(Protocol[GradientsT]):
    """Steps one worker's rows. `arrived` has the gradients of each of the step's lookups."""

    def update(
        self,
        arrived: Sequence[GradientsT],
        rules: Mapping[Table, tuple[Rule, Tensor]],
        step: Tensor,
        scale: Tensor,
    ) -> None:
        """Steps each row once, by `scale` times the sum of its gradients.

        `rules` has each table's rule and rate, and `step` counts from 1. Both are in host memory.
        """

    def discard(self, arrived: Sequence[GradientsT]) -> None:
        """Removes the rows that a failed step has created. It is called in place of `update`."""

    def by_key(self, arrived: GradientsT) -> dict[Table, KeyGradients]:
        """Returns the gradients with their keys, which may repeat, for clipping and accumulation."""

    def from_keys(self, local_index: int, gradients: Mapping[Table, KeyGradients]) -> GradientsT:
        """Reverses `by_key`, for distinct keys of one of this process's owners."""


class Rollback(Protocol[GradientsT_contra]):
    """Lets an `update` be queued before the verdict, which needs it to change no row at a scale of 0."""

    def roll_back(self, arrived: Sequence[GradientsT_contra], when: Tensor) -> None:
        """Removes the traces of an `update`, if the host's boolean `when` says that its scale was 0."""
