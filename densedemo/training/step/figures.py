"""Figures of the recent steps, for a run's history: each task's loss, and the gradient's norm.

They add no copy to a step. The tables' part is summed by the kernels, and read only when it is asked for.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table
from densedemo.kernels.interface import UpdateSums
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.step.verdict import Verdict


@dataclass(frozen=True)
class StepFigures:
    """What the steps since the last such record have done. A figure that is not known is None.

    Attributes:
        task_losses: each label's mean loss before its weight, if there are several labels.
        gradient_norm: the root mean square, over the updates, of the norm of the whole model's gradient
            before any clipping.
        dense_gradient_norm: the same for the dense weights alone.
        rows_stepped: by table, the sum of the updates' distinct keys.
    """

    task_losses: Mapping[str, float] = field(default_factory=dict)
    gradient_norm: float | None = None
    dense_gradient_norm: float | None = None
    rows_stepped: Mapping[Table, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        task_losses: Mapping[str, float],
        updates: float,
        dense_squares: float,
        whole_squares: float | None,
        by_table: Mapping[Table, UpdateSums] | None,
    ) -> "StepFigures":
        """Returns the figures of these sums. Without `whole_squares`, the tables' and the dense add up."""
        if whole_squares is None and by_table is not None:
            whole_squares = dense_squares + sum(sums.squares for sums in by_table.values())

        def norm(squares: float | None) -> float | None:
            # The last digits of the tables' sums depend on the order in which threads have added to them.
            return (
                float(f"{math.sqrt(squares / updates):.6g}")
                if updates and squares is not None
                else None
            )

        rows = {table: sums.rows for table, sums in (by_table or {}).items()}
        return cls(task_losses, norm(whole_squares), norm(dense_squares), rows)


class NormSums:
    """Sums the squared norms of updates that are clipped or accumulated, beside the dense layers."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._sums: tf.Variable | None = None

    def add(self, dense_squares: Tensor, whole_squares: Tensor | None) -> None:
        """Adds an update. It is traced into a step."""
        if self._sums is None:
            self._sums = outside_scopes(
                lambda: tf.Variable(np.zeros(3), trainable=False), self._device
            )
        with tf.device(self._device):
            values = [1.0, dense_squares, math.nan if whole_squares is None else whole_squares]
            self._sums.assign_add(tf.cast(values, tf.float64), read_value=False)

    def take(self) -> tuple[float, float, float | None] | None:
        """Returns the count of updates and the two sums since the last call, if it has ever had one."""
        if self._sums is None:
            return None
        updates, dense, whole = self._sums.numpy().tolist()
        self._sums.assign(np.zeros(3), read_value=False)
        return updates, dense, None if math.isnan(whole) else whole


class StepSums:
    """What a lockstep driver adds up. Most of it comes back to the host with each step's verdict."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.norms = NormSums(engine.comm.devices.names[0])
        self._labels: list[str] = []
        self._steps, self._dense_squares = 0, 0.0
        self._losses = defaultdict[str, float](float)

    def numbers_of(self, verdict: Verdict) -> list[Tensor]:
        """Returns the tensors of a step whose values `add` takes."""
        self._labels = list(verdict.task_losses)
        return [verdict.scale, verdict.squares, verdict.samples, *verdict.task_losses.values()]

    def add(self, numbers: Sequence[float]) -> None:
        """Adds a step, unless it was skipped."""
        scale, squares, samples, *losses = numbers
        if scale:
            self._steps += 1
            self._dense_squares += squares * scale**2
            for label, loss in zip(self._labels, losses, strict=True):
                self._losses[label] += loss / samples

    def take(self, tables: Sequence[Table]) -> StepFigures:
        """A collective that returns the figures, and starts the sums again."""
        losses = {label: total / self._steps for label, total in self._losses.items()}
        updates, dense, whole = self.norms.take() or (self._steps, self._dense_squares, None)
        self._steps, self._dense_squares = 0, 0.0
        self._losses.clear()
        by_table = self._engine.update_sums(tables) if self._engine.update_sums else None
        return StepFigures.of(losses, updates, dense, whole, by_table)
