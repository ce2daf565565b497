"""Tells the user, once, when synchronous training keeps workers waiting."""

from collections import defaultdict
from collections.abc import Iterable

from densedemo import console

_STEPS_A_VERDICT = 100
_MOST_IDLE = 1 / 3  # of the workers' time


class Idleness:
    """Adds up how long workers wait for the slowest of each step."""

    def __init__(self) -> None:
        self._has_warned = False
        self._steps, self._busy, self._whole = 0, 0.0, 0.0
        self._warmed_up: set[int] = set()

    def warn(self, cause: str, other_cure: str = "") -> None:
        if not self._has_warned:
            self._has_warned = True
            console.warn(
                f"{cause} With --async (sync=False) each worker takes batches of its own and none "
                f"waits, but stale gradients can cost accuracy. {other_cure}".strip()
            )

    def note_step(self, parts: Iterable[tuple[int, float]]) -> None:
        """Takes the worker and the seconds of each part of one step."""
        seconds_by_worker = defaultdict[int, float](float)
        for worker, seconds in parts:
            seconds_by_worker[worker] += seconds
        if not self._warmed_up.issuperset(seconds_by_worker):  # a first step traces and compiles
            self._warmed_up.update(seconds_by_worker)
            return
        self._steps += 1
        self._busy += sum(seconds_by_worker.values())
        self._whole += max(seconds_by_worker.values()) * len(seconds_by_worker)
        if self._steps == _STEPS_A_VERDICT:
            if (idle := 1 - self._busy / self._whole) > _MOST_IDLE:
                self.warn(
                    f"In the last {self._steps} synchronous steps, the workers spent {idle:.0%} of "
                    "their time waiting for the slowest."
                )
            self._steps, self._busy, self._whole = 0, 0.0, 0.0
