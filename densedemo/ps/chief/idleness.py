"""The warning that synchronous training keeps workers waiting."""

from collections import defaultdict
from collections.abc import Iterable

from densedemo import console

_WINDOW_STEPS = 100
_MAX_IDLE_SHARE = 1 / 3


class IdleWarning:
    """Warns at most once. It also adds up how long the workers wait for the slowest of each step."""

    def __init__(self) -> None:
        self._has_warned = False
        self._warm_workers: set[int] = set()
        self._start_window()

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
        if not self._warm_workers.issuperset(
            seconds_by_worker
        ):  # A first step traces and compiles.
            self._warm_workers.update(seconds_by_worker)
            return
        self._steps += 1
        self._busy_seconds += sum(seconds_by_worker.values())
        self._total_seconds += max(seconds_by_worker.values()) * len(seconds_by_worker)
        if self._steps == _WINDOW_STEPS:
            idle_share = 1 - self._busy_seconds / self._total_seconds
            if idle_share > _MAX_IDLE_SHARE:
                self.warn(
                    f"In the last {self._steps} synchronous steps, the workers spent {idle_share:.0%} of "
                    "their time waiting for the slowest."
                )
            self._start_window()

    def _start_window(self) -> None:
        self._steps = 0
        self._busy_seconds = 0.0
        self._total_seconds = 0.0
