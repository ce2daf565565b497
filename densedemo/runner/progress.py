"""What the parts of a runner know of the run: its fixed facts, and how far it has come."""

from dataclasses import dataclass, field
from typing import TypedDict

from densedemo.data.batches.base import Batches
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table
from densedemo.runner.config import RunConfig
from densedemo.runner.topology import Topology
from densedemo.runtime.precision import Precision


@dataclass(frozen=True)
class RunInfo:
    """What stays the same throughout a run."""

    config: RunConfig
    engine: Engine
    precision: Precision
    batches: Batches
    tables: list[Table]
    total_steps: int
    topology: Topology

    @property
    def workers(self) -> int:
        return self.topology.workers(self.engine.comm)


class Evaluation(TypedDict):
    """One evaluation, as run.json and checkpoints record it."""

    step: int
    seconds: float  # The time of training until then, over all starts of the run.
    metrics: dict[str, float]


@dataclass
class Progress:
    """How far a run is. The three lists of floats have an entry for each step since `first_step`."""

    first_step: int
    evaluations: list[Evaluation]
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    input_wait_seconds: list[float] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The number of steps taken, which is also the index of the next."""
        return self.first_step + len(self.losses)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the weights as they are now. It is empty if those were not evaluated."""
        is_current = self.evaluations and self.evaluations[-1]["step"] == self.step
        return self.evaluations[-1]["metrics"] if is_current else {}
