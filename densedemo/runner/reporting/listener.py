"""What the training loop tells those who listen to it."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from densedemo.data.batches.base import Batches
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table
from densedemo.runtime.precision import Precision


@dataclass(frozen=True)
class RunInfo:
    """What stays the same throughout a run."""

    runner: str
    flags: dict[str, Any]
    engine: Engine
    precision: Precision
    batches: Batches
    tables: list[Table]
    total_steps: int


class Evaluation(TypedDict):
    step: int
    seconds: float  # of training, over all starts of the run
    metrics: dict[str, float]


@dataclass
class Progress:
    """How far a run is. The three lists of floats have an entry for each step since `first_step`."""

    first_step: int
    evaluations: list[Evaluation]
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    wait_seconds: list[float] = field(default_factory=list)  # for input

    @property
    def step(self) -> int:
        """The number of steps taken, which is also the index of the next."""
        return self.first_step + len(self.losses)

    @property
    def metrics(self) -> dict[str, float]:
        """Of the weights as they are, if those were evaluated."""
        current = self.evaluations and self.evaluations[-1]["step"] == self.step
        return self.evaluations[-1]["metrics"] if current else {}


class Listener:
    """Every process has the same listeners, so they may call collectives."""

    def on_step(self, progress: Progress) -> None:
        pass

    def on_last_step(self, progress: Progress) -> None:
        """However the steps have ended, and before the last checkpoint and evaluation."""

    def on_evaluation(self, progress: Progress) -> None:
        pass

    def on_end(self, record: dict[str, Any]) -> None:
        """Takes what `run.json` holds."""
