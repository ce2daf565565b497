"""The one training loop of all four runners."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Any

import keras

from densedemo.checkpoint.weights import save_weights
from densedemo.comm.base import Communicator
from densedemo.embedding.engines.base import activate
from densedemo.embedding.layer import tables_of
from densedemo.embedding.phases import Profiler
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.files import check_writable, local_path
from densedemo.runtime import precision, watchdog
from densedemo.runtime.host import machine
from densedemo.runtime.signals import Signals
from densedemo.runtime.tracing import nvtx_range, profiler_is_attached
from densedemo.training import job, record, sizing
from densedemo.training.config import RunConfig
from densedemo.training.evaluation import Target, check_evaluation_flags, evaluate
from densedemo.training.history import History
from densedemo.training.keeper import Keeper
from densedemo.training.reporter import Reporter
from densedemo.training.trainer import Trainer

_STEPS_BETWEEN_TABLE_CHECKS = 1000


def train(config: RunConfig, cluster: Communicator) -> dict[str, Any]:
    """Trains and evaluates as the flags say, and returns the record of the run."""
    return Run(config, cluster).train()


class Run:
    """Creating it checks the flags against the data and builds the model; every process does."""

    def __init__(self, config: RunConfig, cluster: Communicator) -> None:
        self.config, self.cluster = config, cluster
        self.reporter = reporter = Reporter(cluster.is_first)
        for warning in filter(None, cluster.gather(lambda: cluster.devices.warning)):
            reporter.warn(warning)
        cluster.collectively(self._check_outputs)
        self.precision = precision.choose(config.system.precision, cluster)
        self.engine = job.make_engine(config, cluster, reporter.info)
        activate(self.engine)
        self.reader = reader = job.open_data(config)
        cluster.collectively(lambda: job.check_data(config, reader.schema, reader.batches.name))
        reader.batches.check_trainable()
        self.steps = job.total_steps(config, reader.steps_per_epoch)
        self.target = Target(*config.train.target_metric) if config.train.target_metric else None
        self.eval_every = config.train.eval_every or (self.target and reader.steps_per_epoch)
        check_evaluation_flags(config, reader)
        self.keeper = keeper = Keeper(config, reader, reporter, self.precision)
        self.model = cluster.collectively(lambda: job.build_model(config, reader.schema))
        self.tables = tables_of(self.model)
        cluster.collectively(lambda: sizing.check_fits(config, self.model, reader, cluster))

        reporter.engine(config.runner.name, self.engine, self.precision.used)
        reporter.data(reader)
        reporter.tables(self.tables)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        self.optimizer = job.make_optimizer(config, reader.steps_per_epoch, keeper.earlier_updates)
        system = config.system
        self.trainer = cluster.collectively(
            lambda: Trainer(
                self.model, self.optimizer, loss, xla=system.xla, run_eagerly=system.run_eagerly
            )
        )
        self.profiler = Profiler(cluster) if system.profile or profiler_is_attached() else None
        keeper.restore(self.model, self.optimizer)
        self.step = self._logged_step = keeper.first_step
        self.signals = Signals(cluster)
        folder = config.files.output_dir or config.checkpoints.checkpoint_dir
        self._history = History(local_path(folder), self.step) if folder else None
        self.losses: list[float] = []  # of this start's steps, like the two lists after it
        self.step_seconds: list[float] = []
        self.wait_seconds: list[float] = []
        self.evaluations = keeper.evaluations
        self.started = time.perf_counter() - (self.evaluations or [{"seconds": 0}])[-1]["seconds"]

    def train(self) -> dict[str, Any]:
        files, first = self.config.files, self.cluster.is_first
        self._check_tables()
        with self.signals:
            self._take_steps()
            self._finish()
        result = record.describe(self) | {"table_rows": self._check_tables(), "losses": self.losses}
        for line in record.summary(result):
            self.reporter.info(line)
        if output := files.output_dir:
            self.cluster.collectively(lambda: record.write(result, output) if first else None)
        return result

    def _take_steps(self) -> None:
        stepper = self.trainer.train(
            self._timed(self.reader.train(steps=self.steps, start=self.step))
        )
        with self.reporter.steps(self.steps, self.step) as report:
            # An interruption may have cut this step's evaluation short.
            due = self.step and self.eval_every and self.step % self.eval_every == 0
            if due and self._evaluate():
                self._save()  # which does nothing, unless this is the best so far
            while self.step < self.steps and not (self.signals.agreed or self.target_is_met()):
                watchdog.at_step(self.step)
                started = time.perf_counter()
                phases = self.profiler.step() if self.profiler else nullcontext()
                with self._saving_on_error(), nvtx_range(f"Iteration_{self.step}"), phases:
                    self.losses.append(next(stepper))
                self.step_seconds.append(time.perf_counter() - started)
                with watchdog.phase("between steps", watchdog.Pace.BRIEF):
                    report(self.step, self.losses[-1])
                    self.step += 1
                    if not self.signals.received():
                        self._after_step()

    def _after_step(self) -> None:
        step, keeper = self.step, self.keeper
        if len(self.losses) == 1 or step % _STEPS_BETWEEN_TABLE_CHECKS == 0:
            self._check_tables()
        if step % self.config.files.log_every == 0:
            self._log()
        saves = keeper.timetable.is_due(step, self.signals.seconds)
        due = self.eval_every and step % self.eval_every == 0
        if (due or (saves and self.config.checkpoints.keep_best)) and (metrics := self._evaluate()):
            self.reporter.info(f"After {step:,} steps: {record.format_metrics(metrics)}")
            saves = saves or keeper.is_best(metrics)
        if saves:
            self._save()

    def _finish(self) -> None:
        """Weights are written before the last evaluation, which may yet meet bad data."""
        self._log()
        self._save()
        if self.config.files.final_weights and not self.signals.agreed:
            with watchdog.phase("writing the final weights"):
                save_weights(self.model, self.config.files.final_weights)
        if self.reader.eval_samples and not self.signals.agreed:
            self._evaluate()
        self._save()

    def _save(self) -> None:
        def agreed_seconds() -> float:
            self.signals.poll()
            return self.signals.seconds

        self.keeper.save(self.model, self.optimizer, self.step, agreed_seconds)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """A step that meets bad data changes no weight, so the steps before it are kept."""
        try:
            yield
        except SharedError as error:
            if self.losses and not isinstance(error, DivergedError):
                try:
                    self._save()
                except SharedError as second:
                    self.reporter.warn(f"No last checkpoint: {second}")
            raise

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            started = time.perf_counter()
            with watchdog.phase("reading input", watchdog.Pace.BRIEF):
                batch = next(batches, None)
            if batch is None:
                return
            self.wait_seconds.append(time.perf_counter() - started)
            yield batch

    def _evaluate(self) -> dict[str, float] | None:
        """This step's metrics, computed once; None if a signal cut that short."""

        def batches() -> Iterator[Any]:
            for batch in self.reader.evaluation(self.config.data.eval_batch_size):
                if self.signals.own:
                    raise DenseDemoError("interrupted")  # stops all workers at the same batch
                yield batch

        if not self.metrics():
            with self._saving_on_error(), watchdog.phase("evaluating", watchdog.Pace.BRIEF):
                try:
                    metrics = evaluate(self.trainer, self.reader, batches())
                except SharedError as error:
                    if isinstance(error, DivergedError) or not self.signals.poll():
                        raise
                    return None
            seconds = max(self.cluster.gather(lambda: time.perf_counter() - self.started))
            self.evaluations.append({"step": self.step, "seconds": seconds, "metrics": metrics})
            self._log({"eval": metrics})
        return self.metrics()

    def metrics(self) -> dict[str, float]:
        """Of the weights as they are, if those were evaluated."""
        current = self.evaluations and self.evaluations[-1]["step"] == self.step
        return self.evaluations[-1]["metrics"] if current else {}

    def target_is_met(self) -> bool:
        return bool(self.target and self.metrics() and self.target.met_by(self.metrics()))

    def _log(self, more: dict[str, Any] | None = None) -> None:
        """Adds the steps since the last line to the history."""
        figures, steps = more or {}, self.step - self._logged_step
        if self._history and steps:
            samples = steps * self.reader.global_batch_size
            figures = {
                "loss": fmean(self.losses[-steps:]),
                "samples_per_second": samples / sum(self.step_seconds[-steps:]),
                "table_rows": {name: sum(rows) for name, rows in self._check_tables().items()},
                "rss_mb": max(self.cluster.gather(machine.rss_mb)),
            } | figures
        self._logged_step, history = self.step, self._history
        if history and figures:
            first = self.cluster.is_first
            with self._saving_on_error():
                self.cluster.collectively(
                    lambda: history.add(self.step, figures) if first else None
                )

    def _check_outputs(self) -> None:
        files = self.config.files
        for path in (files.final_weights, files.output_dir and record.path_in(files.output_dir)):
            if path and self.cluster.is_first:
                check_writable(path)

    def _check_tables(self) -> dict[str, list[int]]:
        """Warns of what is slow, and returns each table's rows by worker."""
        by_process = self.cluster.gather(lambda: [self.engine.row_counts(t) for t in self.tables])
        rows = {
            table.name: [count for counts in by_process for count in counts[i]]
            for i, table in enumerate(self.tables)
        }
        self.reporter.rows(rows, self.config.train.optimizer)
        return rows
