"""Turns a signal to any worker into a decision of all of them to stop after the same step."""

import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from densedemo.runtime import stack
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
        self._is_abandoned: Callable[[], bool] = lambda: False

    def __enter__(self) -> "Signals":
        self._started, self._is_over = time.monotonic(), False
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _COUNTS_AS}
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._give_back()

    def end_with_caller(self, name: str) -> None:
        """Also ends the block when the innermost calling function of this name does.

        Its frame is freed then, unless a traceback holds it. In that case the next signal finds out.
        """
        key = f"signals {id(self)}"
        if frame := next(stack.callers(name), None):
            frame.f_locals[key] = token = threading.Event()
            weakref.finalize(token, self._abandon).atexit = False
            self._is_abandoned = lambda: all(key not in f.f_locals for f in stack.callers(name))

    def _abandon(self) -> None:
        """A SIGTERM that was noted, but never acted on, takes its course."""
        if not self._is_over and threading.current_thread() is threading.main_thread():
            self._give_back()
            if self.local == signal.SIGTERM and not self.stop_signal:
                signal.raise_signal(signal.SIGTERM)

    def _give_back(self) -> None:
        """A block that began within an abandoned one returns that one's handlers, which pass signals on."""
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, previous)
        self._is_over = True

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
        if self._is_over or self._is_abandoned():
            self._give_back()
            signal.raise_signal(number)
        elif not self.local:
            self.local, self._local_at = _COUNTS_AS[signal.Signals(number)], time.monotonic()
        elif (
            number == signal.SIGINT == self.local
            and time.monotonic() - self._local_at > _SECONDS_OF_ONE_CTRL_C
        ):
            raise KeyboardInterrupt
