"""The one training loop of all runners."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean

from densedemo.arrays import Nest
from densedemo.checkpoint.weights import save_weights
from densedemo.embedding.phases import profiled_step
from densedemo.embedding.profiler import Profiler
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.files import Location
from densedemo.runner import profile, record, resume
from densedemo.runner.job import Job
from densedemo.runner.progress import Evaluation, Progress
from densedemo.runner.terminal import format_metrics
from densedemo.runtime import watchdog
from densedemo.runtime.signals import Signals
from densedemo.runtime.tracing import nvtx_range, profiler_is_attached


class Loop:
    """Trains, evaluates and saves as a job's flags say. Every process runs one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.run.config
        self.comm = job.run.engine.comm
        self.printer = job.terminal.printer
        self.progress = Progress(job.start.step, list(job.start.evaluations))
        self.signals = Signals(self.comm)
        self.target = self.config.train.target_metric
        self.eval_every = self.config.train.eval_every
        if self.target and not self.eval_every:
            self.eval_every = job.reader.steps_per_epoch
        is_profiled = self.config.system.profile or profiler_is_attached()
        self.profiler = Profiler(self.comm) if is_profiled else None
        earlier_seconds = job.start.evaluations[-1]["seconds"] if job.start.evaluations else 0
        self.started = time.perf_counter() - earlier_seconds

    def run(self) -> dict[str, object]:
        """Runs the job to its end or to a signal, and returns the record that run.json holds."""
        if self.job.checkpoints:
            self.job.checkpoints.start_clock(self.signals)
        with self.signals:
            with self.job.terminal.progress_bar(self.progress):
                self._take_steps()
            self._finish()
        result = self._record()
        for line in record.summary(result, self.job.run.topology.summary()):
            self.printer.info(line)
        if folder := self.config.files.output_dir:
            self.comm.on_first(lambda: record.write(Path(folder), result))
        return result

    def _take_steps(self) -> None:
        job, progress = self.job, self.progress
        losses = job.trainer.train(self._timed(job.training_batches()))
        topology = job.run.topology
        topology.pause_after(lambda count: self._pauses_at(progress.first_step + count))
        # The run's last start may have been interrupted during this step's evaluation.
        if progress.step and self._evaluation_is_due() and self._evaluate():
            self._save()  # It saves only if these metrics are the best so far.
        last_ended = time.perf_counter()
        while progress.step < job.run.total_steps:
            if self.signals.stop_signal or self._target_is_met():
                break
            watchdog.at_step(progress.step)
            phases = profiled_step(self.profiler) if self.profiler else nullcontext()
            started = last_ended if topology.works_between_steps else time.perf_counter()
            with self._saving_on_error(), nvtx_range(f"Iteration_{progress.step}"), phases:
                progress.losses.append(next(losses))
            last_ended = time.perf_counter()
            progress.step_seconds.append(last_ended - started)
            with watchdog.phase("between steps", watchdog.Pace.BRIEF):
                with self._saving_on_error():
                    self._report_step()
                if not self.signals.received():
                    self._evaluate_and_save_if_due()
            if self._pauses_at(progress.step):
                last_ended = time.perf_counter()
        with self._saving_on_error():
            self._drain()

    def _timed(self, batches: Iterator[Nest]) -> Iterator[Nest]:
        """Yields the batches, and notes how long each was waited for."""
        while True:
            started = time.perf_counter()
            with watchdog.phase("reading input", watchdog.Pace.BRIEF):
                batch = next(batches, None)
            if batch is None:
                return
            self.progress.input_wait_seconds.append(time.perf_counter() - started)
            yield batch

    def _report_step(self) -> None:
        self.job.terminal.on_step(self.progress)
        if self.job.history:
            self.job.history.on_step(self.progress)

    def _pauses_at(self, step: int) -> bool:
        """Returns whether the flags ask for an evaluation or a save after so many steps."""
        periods = self.eval_every, self.config.checkpoints.save_steps
        return any(period and step % period == 0 for period in periods)

    def _drain(self) -> None:
        """Lets any batches in flight finish, and counts them as steps."""
        seconds = self.progress.step_seconds
        for loss in self.job.run.topology.drain():
            self.progress.losses.append(loss)
            seconds.append(fmean(seconds[-100:] or [math.ulp(1)]))
            self._report_step()

    def _evaluate_and_save_if_due(self) -> None:
        manager = self.job.checkpoints
        saves = bool(manager and manager.is_due(self.progress.step))
        if saves:
            with self._saving_on_error():
                self._drain()
        needs_metrics = self._evaluation_is_due() or (saves and self.config.checkpoints.keep_best)
        if needs_metrics and (metrics := self._evaluate()):
            self.printer.info(f"After {self.progress.step:,} steps: {format_metrics(metrics)}")
            saves = saves or bool(manager and manager.is_best(metrics))
        if saves:
            self._save(background=True)

    def _finish(self) -> None:
        """Saves, and writes the weights, before the last evaluation, which may yet meet bad data."""
        job = self.job
        with self._saving_on_error():
            if job.history:
                job.history.log(self.progress)
            self.job.context.finish_saving()
        self._save()
        if (path := self.config.files.final_weights) and not self.signals.stop_signal:
            with watchdog.phase("writing the final weights"):
                save_weights(job.trainer.model, path)
        if job.reader.eval_samples and not (self.signals.stop_signal or self.config.data.no_eval):
            self._evaluate()
        self._save()

    def _save(self, background: bool = False) -> None:
        """Saves a checkpoint, unless the newest one has all that there is to save."""
        job, progress, manager = self.job, self.progress, self.job.checkpoints
        if not manager:
            return
        self._drain()
        position = (progress.step, 0)
        if not manager.needs_saving(position, progress.metrics):
            return
        is_best = manager.is_best(progress.metrics)
        remark = f", the best by {manager.policy.keep_best}" if is_best else ""

        def announce(path: Location) -> None:
            self.printer.info(f"Saved {path}{remark}")

        notes = resume.notes_for(job.run, progress, job.start)
        ids = job.run.batches.raw_ids
        manager.save(job.trainer.model, job.optimizer, position, notes, ids, background, announce)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Saves the steps before an error that all workers share. A failed step changes no weight."""
        try:
            yield
        except SharedError as error:
            attempts: list[Callable[[], None]] = [self.job.context.finish_saving]
            if self.progress.losses and not isinstance(error, DivergedError):
                attempts.append(self._save)
            for attempt in attempts:
                try:
                    attempt()
                except SharedError as second:
                    self.printer.warn(f"No last checkpoint: {second}")
            raise

    def _evaluation_is_due(self) -> bool:
        return bool(self.eval_every and self.progress.step % self.eval_every == 0)

    def _evaluate(self) -> dict[str, float]:
        """Returns this step's metrics, which it computes only once, or none if a signal cut that short."""
        job, progress = self.job, self.progress
        if progress.metrics:
            return progress.metrics

        def batches() -> Iterator[Nest]:
            for batch in job.reader.evaluation(self.config.data.eval_batch_size):
                if self.signals.local:
                    raise DenseDemoError("interrupted")  # It stops all workers at the same batch.
                yield batch

        with self._saving_on_error(), watchdog.phase("evaluating", watchdog.Pace.BRIEF):
            try:
                metrics = job.trainer.measure(batches(), job.task.new_evaluation())
            except SharedError as error:
                if isinstance(error, DivergedError) or not self.signals.poll():
                    raise
                return {}
        seconds = max(self.comm.gather(lambda: time.perf_counter() - self.started))
        progress.evaluations.append(
            Evaluation(step=progress.step, seconds=seconds, metrics=metrics)
        )
        if job.history:
            with self._saving_on_error():
                job.history.log(progress, metrics)
        return metrics

    def _target_is_met(self) -> bool:
        metrics = self.progress.metrics
        return bool(self.target and metrics and self.job.task.has_reached(metrics, *self.target))

    def _describe_target(self, metric: str, value: float) -> dict[str, object]:
        reached = self._target_is_met()
        return {
            "metric": metric,
            "value": value,
            "reached": reached,
            "step": self.progress.step if reached else None,
            "seconds": self.progress.evaluations[-1]["seconds"] if reached else None,
        }

    def _record(self) -> dict[str, object]:
        """A collective that returns what run.json holds."""
        job, run, progress = self.job, self.job.run, self.progress
        result = record.describe(run, progress) | {"phases_ms": None}
        if self.profiler and self.config.system.profile and progress.losses:
            result["phases_ms"], result["profile"] = profile.describe(self.profiler)
        return {
            **result,
            "skipped_steps": job.optimizer.skipped_steps,
            "interrupted": self.signals.stop_signal.name if self.signals.stop_signal else None,
            "target": self._describe_target(*self.target) if self.target else None,
            "table_rows": job.terminal.count_rows(),
            "placements": {table.name: str(run.engine.placements[table]) for table in run.tables},
            **run.topology.describe(),
            "losses": progress.losses,
        }
