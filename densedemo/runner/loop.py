"""The one training loop of all runners."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from densedemo.checkpoint.weights import save_weights
from densedemo.embedding.phases import Profiler
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.runner import resume
from densedemo.runner.job import Job
from densedemo.runner.reporting import profile, record
from densedemo.runner.reporting.listener import Evaluation, Listener, Progress
from densedemo.runner.reporting.terminal import format_metrics
from densedemo.runtime import watchdog
from densedemo.runtime.signals import Signals
from densedemo.runtime.tracing import nvtx_range, profiler_is_attached


def train(job: Job) -> dict[str, Any]:
    """Trains and evaluates as the flags say, and returns the record of the run."""
    return _Loop(job).run()


class _Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.comm, self.printer = job, job.info.engine.comm, job.terminal.printer
        self.progress = Progress(job.start.step, list(job.start.evaluations))
        self.signals = Signals(self.comm)
        flags = job.config.train
        self.target = flags.target_metric
        self.eval_every = flags.eval_every or (self.target and job.reader.steps_per_epoch)
        profiled = job.config.system.profile or profiler_is_attached()
        self.profiler = Profiler(self.comm) if profiled else None
        earlier = job.start.evaluations[-1]["seconds"] if job.start.evaluations else 0
        self.started = time.perf_counter() - earlier

    def run(self) -> dict[str, Any]:
        job = self.job
        if job.checkpoints:
            job.checkpoints.start_clock(self.signals)
        with self.signals:
            with job.terminal.progress_bar(self.progress):
                self._take_steps()
            self._finish()
        result = self._record()
        for listener in job.listeners:
            listener.on_end(result)
        return result

    def _take_steps(self) -> None:
        job, progress, total = self.job, self.progress, self.job.info.total_steps
        losses = job.trainer.train(self._timed(job.training_batches()))
        if dispatcher := job.trainer.dispatcher:
            dispatcher.pauses_after = lambda count: self._stops_at(progress.first_step + count)
        # An interruption may have cut this step's evaluation short.
        if progress.step and self._evaluation_is_due() and self._evaluate():
            self._save()  # which does nothing, unless this is the best so far
        ended = time.perf_counter()
        while progress.step < total and not (self.signals.stop_signal or self._target_is_met()):
            watchdog.at_step(progress.step)
            phases = self.profiler.step() if self.profiler else nullcontext()
            started = time.perf_counter()
            with self._saving_on_error(), nvtx_range(f"Iteration_{progress.step}"), phases:
                progress.losses.append(next(losses))
            # Workers of parameter servers go on between the chief's steps.
            progress.step_seconds.append(time.perf_counter() - (ended if dispatcher else started))
            ended = time.perf_counter()
            with watchdog.phase("between steps", watchdog.Pace.BRIEF):
                self._notify(lambda listener: listener.on_step(progress))
                if not self.signals.received():
                    self._evaluate_and_save_if_due()
            ended = time.perf_counter() if self._stops_at(progress.step) else ended
        with self._saving_on_error():
            self._settle()

    def _stops_at(self, step: int) -> bool:
        """Whether it saves or evaluates after so many steps, by their count."""
        return any(
            every and step % every == 0
            for every in (self.eval_every, self.job.config.checkpoints.save_steps)
        )

    def _settle(self) -> None:
        """With parameter servers: lets the batches in flight finish, and counts them."""
        if dispatcher := self.job.trainer.dispatcher:
            dispatcher.settle()
            while dispatcher.losses:
                self.progress.losses.append(dispatcher.losses.popleft())
                self.progress.step_seconds.append(
                    fmean(self.progress.step_seconds[-100:] or [math.ulp(1)])
                )
                for listener in self.job.listeners:
                    listener.on_step(self.progress)

    def _evaluate_and_save_if_due(self) -> None:
        manager = self.job.checkpoints
        if saves := manager and manager.is_due(self.progress.step):
            with self._saving_on_error():
                self._settle()
        to_compare = saves and self.job.config.checkpoints.keep_best
        if (self._evaluation_is_due() or to_compare) and (metrics := self._evaluate()):
            self.printer.info(f"After {self.progress.step:,} steps: {format_metrics(metrics)}")
            saves = saves or (manager and manager.is_best(metrics))
        if saves:
            self._save(background=True)

    def _finish(self) -> None:
        """Weights are written before the last evaluation, which may yet meet bad data."""
        self._notify(lambda listener: listener.on_last_step(self.progress))
        with self._saving_on_error():
            self.job.info.engine.finish_saving()
        self._save()
        if (path := self.job.config.files.final_weights) and not self.signals.stop_signal:
            with watchdog.phase("writing the final weights"):
                save_weights(self.job.trainer.model, path)
        if self.job.reader.eval_samples and not (
            self.signals.stop_signal or self.job.config.data.no_eval
        ):
            self._evaluate()
        self._save()

    def _save(self, background: bool = False) -> None:
        if self.job.checkpoints:
            self._settle()
        job, progress, position = self.job, self.progress, (self.progress.step, 0)
        if (manager := job.checkpoints) and manager.has_news(position, progress.metrics):
            best = f", the best by {manager.policy.keep_best}" * manager.is_best(progress.metrics)
            notes, ids = resume.notes_for(job.info, progress, job.start), job.info.batches.raw_ids

            def announce(path: Path) -> None:
                self.printer.info(f"Saved {path}{best}")

            manager.save(
                job.trainer.model, job.optimizer, position, notes, ids, background, announce
            )

    def _notify(self, event: Callable[[Listener], None]) -> None:
        with self._saving_on_error():
            for listener in self.job.listeners:
                event(listener)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """A step that meets bad data changes no weight, so the steps before it are kept."""
        try:
            yield
        except SharedError as error:
            is_sound = self.progress.losses and not isinstance(error, DivergedError)
            for attempt in (
                self.job.info.engine.finish_saving,
                *([self._save] if is_sound else []),
            ):
                try:
                    attempt()
                except SharedError as second:
                    self.printer.warn(f"No last checkpoint: {second}")
            raise

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            started = time.perf_counter()
            with watchdog.phase("reading input", watchdog.Pace.BRIEF):
                batch = next(batches, None)
            if batch is None:
                return
            self.progress.wait_seconds.append(time.perf_counter() - started)
            yield batch

    def _evaluation_is_due(self) -> bool:
        return bool(self.eval_every and self.progress.step % self.eval_every == 0)

    def _evaluate(self) -> dict[str, float]:
        """This step's metrics, computed once; none if a signal cut that short."""
        job, progress = self.job, self.progress

        def batches() -> Iterator[Any]:
            for batch in job.reader.evaluation(job.config.data.eval_batch_size):
                if self.signals.local:
                    raise DenseDemoError("interrupted")  # stops all workers at the same batch
                yield batch

        if not progress.metrics:
            with self._saving_on_error(), watchdog.phase("evaluating", watchdog.Pace.BRIEF):
                try:
                    metrics = job.trainer.measure(batches(), job.task.new_evaluation())
                except SharedError as error:
                    if isinstance(error, DivergedError) or not self.signals.poll():
                        raise
                    return {}
            seconds = max(self.comm.gather(lambda: time.perf_counter() - self.started))
            evaluation = Evaluation(step=progress.step, seconds=seconds, metrics=metrics)
            progress.evaluations.append(evaluation)
            self._notify(lambda listener: listener.on_evaluation(progress))
        return progress.metrics

    def _target_is_met(self) -> bool:
        metrics = self.progress.metrics
        return bool(self.target and metrics and self.job.task.has_reached(metrics, *self.target))

    def _record(self) -> dict[str, Any]:
        job, progress, target = self.job, self.progress, None
        if self.target:
            reached = self._target_is_met()
            last = dict(progress.evaluations[-1]) if reached else {}
            target = {"metric": self.target[0], "value": self.target[1], "reached": reached}
            target |= {name: last.get(name) for name in ("step", "seconds")}
        profiler = self.profiler if job.config.system.profile and progress.losses else None
        return {
            **record.describe(job.info, progress),
            **(profile.describe(profiler) if profiler else {"phases_ms": None}),
            "skipped_steps": job.optimizer.skipped_steps,
            "interrupted": self.signals.stop_signal and self.signals.stop_signal.name,
            "target": target,
            "table_rows": job.terminal.count_rows(),
            "placements": {t.name: str(job.info.engine.placements[t]) for t in job.info.tables},
            **(job.trainer.dispatcher.describe() if job.trainer.dispatcher else {}),
            "losses": progress.losses,
        }
