"""Runs requests on a few threads, and joins those that have come meanwhile into one batch.

No request waits for others to come. So an idle server answers at once, and a busy one makes large batches.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from densedemo.serving.server.model import Arrays, Model, Signature
from densedemo.serving.server.refusals import RefusalError


@dataclass(frozen=True, eq=False)
class Job:
    """One request, whose inputs have been checked."""

    model: Model
    signature: Signature
    inputs: Arrays
    rows: int
    answer: "asyncio.Future[Arrays]"

    @cached_property
    def kind(self) -> object:
        """It is equal for the jobs that can be joined."""
        if not self.signature.traits.is_batchable:
            return id(self)
        return self.signature, [values.shape[1:] for values in self.inputs.values()]


class Batcher:
    """Only the event loop's thread may call it.

    Args:
        on_batch: is told how many requests each batch has.
    """

    def __init__(self, threads: int, most_rows: int, on_batch: Callable[[int], object]) -> None:
        self._threads = ThreadPoolExecutor(threads, "densedemo-model")
        self._idle_threads, self._most_rows, self._on_batch = threads, most_rows, on_batch
        self._waiting: deque[Job] = deque()

    async def run(self, model: Model, signature: Signature, inputs: Arrays, rows: int) -> Arrays:
        loop = asyncio.get_running_loop()
        job = Job(model, signature, inputs, rows, loop.create_future())
        self._waiting.append(job)
        if self._idle_threads:
            loop.call_soon(self._dispatch)  # Requests that have come in with this one go first.
        try:
            return await job.answer
        except asyncio.CancelledError:  # The client has hung up, or its deadline has passed.
            if job in self._waiting:
                self._waiting.remove(job)
            raise

    def _dispatch(self) -> None:
        while self._idle_threads and self._waiting:
            batch = self._take_batch()
            self._idle_threads -= 1
            self._on_batch(len(batch))
            running = asyncio.get_running_loop().run_in_executor(self._threads, _outcomes, batch)
            running.add_done_callback(partial(self._deliver, batch))

    def _take_batch(self) -> list[Job]:
        """Returns the oldest job, with those that can join it."""
        batch, left = [self._waiting.popleft()], deque[Job]()
        rows = batch[0].rows
        for job in self._waiting:
            if rows + job.rows <= self._most_rows and job.kind == batch[0].kind:
                batch.append(job)
                rows += job.rows
            else:
                left.append(job)
        self._waiting = left
        return batch

    def _deliver(
        self, batch: list[Job], done: "asyncio.Future[list[Arrays | RefusalError]]"
    ) -> None:
        self._idle_threads += 1
        failure = done.exception()
        for job, outcome in zip(
            batch, [failure] * len(batch) if failure else done.result(), strict=True
        ):
            if job.answer.done():
                continue
            if isinstance(outcome, BaseException):
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)
        self._dispatch()


def _outcomes(batch: Sequence[Job]) -> list[Arrays | RefusalError]:
    """Returns each job's outputs. A batch that fails is halved, until the bad request is alone."""
    first = batch[0]
    try:
        if len(batch) == 1:
            return [first.model.call(first.signature, first.inputs)]
        joined = {
            name: np.concatenate([job.inputs[name] for job in batch]) for name in first.inputs
        }
        outputs = first.model.call(first.signature, joined)
    except RefusalError as refusal:
        if len(batch) == 1:
            # A copy lacks the frames, which would keep the model alive.
            return [RefusalError(str(refusal), refusal.code)]
        return _outcomes(batch[: len(batch) // 2]) + _outcomes(batch[len(batch) // 2 :])
    ends = accumulate(job.rows for job in batch)
    return [
        {name: values[end - job.rows : end] for name, values in outputs.items()}
        for job, end in zip(batch, ends, strict=True)
    ]
