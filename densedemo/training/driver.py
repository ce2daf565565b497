"""The interface between `Trainer` and whatever takes its steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from densedemo.arrays import Nest
from densedemo.training.step.figures import StepFigures


@dataclass(frozen=True)
class DriverOptions:
    """The arguments of `Trainer` that say how steps are taken. A driver reads those that concern it."""

    run_eagerly: bool = False
    overlap: bool | None = None
    sync: bool | None = None
    max_staleness: int | None = None


class Driver(Protocol):
    """Decides where and when a `Learner`'s gradients are computed and applied.

    The default is `LockstepDriver`. A plug-in supplies another through `Plugin.new_driver`.
    """

    def train(self, data: Iterable[Nest]) -> Iterator[float]:
        """Takes a step for each batch, and yields its loss."""

    def train_step(self, batch: Nest) -> float:
        """Takes one step on an `(x, y, weights)` of tensors, and returns its loss."""

    def drain(self, afresh: bool = False) -> int:
        """Lets the batches in flight finish, so that the model is that of a whole step.

        Returns how many have been applied beyond those whose losses `train` has yielded. `afresh`
        forgets those, and the batches that were read ahead.
        """

    def take_figures(self) -> StepFigures:
        """A collective that returns the figures of the steps since the last call."""
