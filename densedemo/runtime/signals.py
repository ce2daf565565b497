"""Turns a signal to any worker into a decision of all of them to stop after the same step."""

import signal
import threading
import time
from types import TracebackType
from typing import Any

from densedemo.runtime.group import ProcessGroup

# mpiexec passes SIGUSR1 on to its ranks and then leaves them alone, so the launchers send that.
_COUNTS_AS = {
    signal.SIGINT: signal.SIGINT,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGUSR1: signal.SIGTERM,
}
_SECONDS_BETWEEN_POLLS, _MOST_CALLS_BETWEEN_POLLS = 0.25, 32
_SECONDS_OF_ONE_CTRL_C = 2  # a terminal and a wrapper may both deliver it


class Signals:
    """Within the block, SIGTERM, SIGINT and SIGUSR1 are only noted.

    Attributes:
        local: the signal that this process has had, if any.
        stop_signal: the signal that all processes know of, if any.
        seconds: since the block began, as of the last poll; the same in all processes.
    """

    def __init__(self, comm: ProcessGroup) -> None:
        self._comm = comm
        self.local: signal.Signals | None = None
        self.stop_signal: signal.Signals | None = None
        self.seconds = self._local_at = 0.0
        self._calls, self._interval = 0, 1
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        self._started = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _COUNTS_AS}
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def received(self) -> bool:
        """Every process calls this after every step. Between fast steps, most calls send nothing."""
        self._calls += 1
        return self.poll() if self._calls >= self._interval else bool(self.stop_signal)

    def poll(self) -> bool:
        """A collective."""
        everyone = self._comm.gather(lambda: (self.local, time.monotonic() - self._started))
        now = everyone[0][1]
        if self._comm.process_count > 1 and self._calls:
            fitting = _SECONDS_BETWEEN_POLLS * self._calls / max(now - self.seconds, 1e-6)
            self._interval = int(max(1, min(fitting, 2 * self._calls, _MOST_CALLS_BETWEEN_POLLS)))
        self._calls, self.seconds = 0, now
        self.stop_signal = next((signal.Signals(number) for number, _ in everyone if number), None)
        return bool(self.stop_signal)

    def _note(self, number: int, frame: object) -> None:
        if not self.local:
            self.local, self._local_at = _COUNTS_AS[signal.Signals(number)], time.monotonic()
        elif (
            number == signal.SIGINT == self.local
            and time.monotonic() - self._local_at > _SECONDS_OF_ONE_CTRL_C
        ):
            raise KeyboardInterrupt
