"""Turns a signal to any worker into a decision of all of them to stop after the same step."""

import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Self

from densedemo.runtime.group import ProcessGroup

# mpiexec passes SIGUSR1 on to its ranks and then leaves them alone, so the launch scripts send that.
_COUNTS_AS = {
    signal.SIGINT: signal.SIGINT,
    signal.SIGTERM: signal.SIGTERM,
    signal.SIGUSR1: signal.SIGTERM,
}
_SECONDS_BETWEEN_POLLS = 0.25
_MOST_STEPS_BETWEEN_POLLS = 32
_SECONDS_OF_ONE_CTRL_C = 2  # A terminal and a wrapper may both deliver the same one.


class Signals:
    """A block in which SIGTERM, SIGINT and SIGUSR1 are only noted. A second Ctrl-C still interrupts.

    Attributes:
        local: the signal that this process has had, if any.
        stop_signal: the signal that all processes know of, if any.
        seconds: from the start of the block to the last poll; the same in all processes.
    """

    def __init__(self, comm: ProcessGroup) -> None:
        self._comm = comm
        self.local: signal.Signals | None = None
        self.stop_signal: signal.Signals | None = None
        self.seconds = 0.0
        self._noted_at = 0.0
        self._steps_since_poll = 0
        self._steps_between_polls = 1
        self._is_abandoned: Callable[[], bool] = lambda: False

    def __enter__(self) -> Self:
        self._started_at = time.monotonic()
        self._has_ended = False
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in _COUNTS_AS:
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._restore_handlers()

    def end_with(self, owner: object, is_running: Callable[[object], bool]) -> None:
        """Ties the block to a call that may fail without leaving it, such as Keras's `fit`.

        `owner` is an object that only this call holds, and the block ends when it is freed. A traceback
        can keep it alive, so every signal also asks `is_running(owner)`.
        """
        reference = weakref.ref(owner)
        weakref.finalize(owner, self._abandon).atexit = False
        self._is_abandoned = lambda: not is_running(reference())

    def received(self) -> bool:
        """Every process calls this after every step. Between fast steps, most calls send nothing."""
        self._steps_since_poll += 1
        if self._steps_since_poll >= self._steps_between_polls:
            return self.poll()
        return bool(self.stop_signal)

    def poll(self) -> bool:
        """Returns whether any process has had a signal. It is a collective."""
        reports = self._comm.gather(lambda: (self.local, time.monotonic() - self._started_at))
        now = reports[0][1]  # All go by the first process's clock, so they poll at the same steps.
        if self._comm.process_count > 1 and (steps := self._steps_since_poll):
            ideal = _SECONDS_BETWEEN_POLLS * steps / max(now - self.seconds, 1e-6)
            self._steps_between_polls = int(
                max(1, min(ideal, 2 * steps, _MOST_STEPS_BETWEEN_POLLS))
            )
        self._steps_since_poll = 0
        self.seconds = now
        self.stop_signal = next((signal.Signals(number) for number, _ in reports if number), None)
        return bool(self.stop_signal)

    def _handle(self, number: int, _: object) -> None:
        if self._has_ended or self._is_abandoned():
            self._restore_handlers()
            signal.raise_signal(number)
        elif not self.local:
            self.local = _COUNTS_AS[signal.Signals(number)]
            self._noted_at = time.monotonic()
        elif (
            number == signal.SIGINT == self.local
            and time.monotonic() - self._noted_at > _SECONDS_OF_ONE_CTRL_C
        ):
            raise KeyboardInterrupt

    def _abandon(self) -> None:
        """Ends a block that was never left. A SIGTERM that was noted but not acted on takes its course."""
        if not self._has_ended and threading.current_thread() is threading.main_thread():
            self._restore_handlers()
            if self.local == signal.SIGTERM and not self.stop_signal:
                signal.raise_signal(signal.SIGTERM)

    def _restore_handlers(self) -> None:
        """Puts back the earlier handlers. Those may be an abandoned block's, which pass signals on."""
        for number, previous in self._previous_handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)
        self._has_ended = True
