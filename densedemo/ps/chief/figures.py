"""Makes a run's `StepFigures` of what the workers and the servers report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from densedemo.embedding.table import Table
from densedemo.kernels.interface import UpdateSums
from densedemo.ps.messages import ServerSums, WorkResult
from densedemo.training.step.figures import StepFigures


class BatchFigures:
    """The sums of the workers' results, over some batches."""

    def __init__(self) -> None:
        self._batches = 0
        self._task_losses = defaultdict[str, float](float)
        self._unclipped = np.zeros(2)

    def add(self, parts: Sequence[WorkResult], samples: int) -> None:
        """Adds a batch. One that is clipped has a single part."""
        self._batches += 1
        for part in parts:
            for label, loss in part.task_losses.items():
                self._task_losses[label] += loss / samples
        self._unclipped += parts[0].unclipped_squares or 0

    def joined_with(
        self, servers: Sequence[ServerSums], tables: Mapping[int, Table]
    ) -> StepFigures:
        """Returns the figures. Asynchronous servers may each have summed another number of batches."""
        losses = {label: total / self._batches for label, total in self._task_losses.items()}
        by_table = {
            table: UpdateSums(
                sum(server.tables[number][0] for server in servers),
                sum(server.tables[number][1] / max(server.batches, 1) for server in servers),
            )
            for number, table in tables.items()
        }
        if self._unclipped.any():
            return StepFigures.of(
                losses, self._batches, self._unclipped[0], self._unclipped[1], by_table
            )
        dense = sum(server.dense_squares / max(server.batches, 1) for server in servers)
        have_means = all(server.batches for server in servers)
        return StepFigures.of(losses, int(have_means), dense, None, by_table)
