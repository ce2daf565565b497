"""Counts the draws of a model's random layers for the workers, so that it is moot who takes a batch."""

from collections.abc import Callable

import keras

from densedemo.arrays import Nest
from densedemo.training.inputs import batches
from densedemo.training.learner import Learner


class Draws:
    """Gives the state that one worker would have in some of the model's seeds, before any batch.

    Attributes:
        seeds: those that `choose` picks from the model.
    """

    def __init__(
        self, learner: Learner, choose: Callable[[keras.Model], list[keras.Variable]]
    ) -> None:
        self._learner, self._choose = learner, choose
        self.seeds: list[keras.Variable] = []
        self._in_a_step: list[int] = []  # The first batch shows them.

    def begin_round(self, number: int) -> None:
        """Notes that the chief's own seeds are those before the batch of this number."""
        self.seeds = self._choose(self._learner.model)
        self._first, self._states = number, [seed.numpy().tolist() for seed in self.seeds]

    def before(self, number: int, batch: Nest) -> list[list[int]]:
        """Returns each seed with its count of draws before this batch."""
        if self.seeds and not self._in_a_step:
            few = batches.rows(batch[0], 0, 2)
            self._in_a_step = self._learner.objective.draws_in_a_step(few, self.seeds)
        return self._before(number)

    def end_round(self, number: int) -> None:
        """Gives the chief's own seeds their state before the batch of this number."""
        for seed, state in zip(self.seeds, self._before(number), strict=True):
            seed.assign(state)

    def _before(self, number: int) -> list[list[int]]:
        pairs = zip(self._states, self._in_a_step or [0] * len(self.seeds), strict=True)
        return [[seed, count + (number - self._first) * draws] for (seed, count), draws in pairs]
