"""The one training loop of all four runners."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from statistics import fmean
from typing import Any

import keras

from densedemo.cluster.base import Cluster
from densedemo.embedding.engine import activate
from densedemo.embedding.layer import tables_of
from densedemo.embedding.phases import Profiler
from densedemo.errors import SharedError
from densedemo.files import check_writable
from densedemo.timing import timing, warm_up_steps
from densedemo.tracing import nvtx_range, profiler_is_attached
from densedemo.training import job, profile, record, sizing
from densedemo.training.config import RunConfig
from densedemo.training.evaluation import Target, evaluate
from densedemo.training.reporter import Reporter
from densedemo.training.trainer import Trainer
from densedemo.training.weights import load_weights, save_weights

_STEPS_BETWEEN_TABLE_CHECKS = 1000


def train(config: RunConfig, cluster: Cluster) -> dict[str, Any]:
    """Trains and evaluates as the flags say, and returns the record of the run."""
    return Run(config, cluster).train()


class Run:
    """Creating it checks the flags against the data and builds the model; every process does."""

    def __init__(self, config: RunConfig, cluster: Cluster) -> None:
        self.config, self.cluster = config, cluster
        self.reporter = reporter = Reporter(cluster.is_first)
        for warning in filter(None, cluster.gather(lambda: cluster.devices.warning)):
            reporter.warn(warning)
        cluster.together(self._check_outputs)
        self.engine = job.make_engine(config, cluster, reporter.info)
        activate(self.engine)
        self.reader = reader = job.open_data(config)
        cluster.together(lambda: job.check_data(config, reader.schema, reader.batches.name))
        reader.batches.check_trainable()
        self.steps = job.total_steps(config, reader.steps_per_epoch)
        self.target = Target(*config.train.target_metric) if config.train.target_metric else None
        self.eval_every = config.train.eval_every or (self.target and reader.steps_per_epoch)
        if self.eval_every and not reader.eval_samples:
            raise SharedError(
                "--eval_every and --target_metric need samples to evaluate on. Give "
                "--eval_filename or --eval_fraction."
            )
        if self.target:
            self.target.check(reader)
        self.model = cluster.together(lambda: job.build_model(config, reader.schema))
        self.tables = tables_of(self.model)
        cluster.together(lambda: sizing.check_fits(config, self.model, reader, cluster))

        reporter.engine(config.runner.name, self.engine)
        reporter.data(reader)
        reporter.tables(self.tables)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        self.optimizer, system = job.make_optimizer(config, reader.steps_per_epoch), config.system
        self.trainer = cluster.together(
            lambda: Trainer(
                self.model, self.optimizer, loss, xla=system.xla, run_eagerly=system.run_eagerly
            )
        )
        self.profiler = Profiler(cluster) if system.profile or profiler_is_attached() else None
        if config.files.initial_weights:
            load_weights(self.model, config.files.initial_weights)
        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self.wait_seconds: list[float] = []
        self.evaluations: list[dict[str, Any]] = []
        self.started = time.perf_counter()

    def train(self) -> dict[str, Any]:
        self._check_tables()
        self._take_steps()
        table_rows, files = self._check_tables(), self.config.files
        if files.final_weights:  # before evaluation, which may yet meet bad data
            save_weights(self.model, files.final_weights)
        evaluated = self.evaluations and self.evaluations[-1]["step"] == len(self.losses)
        if self.reader.eval_samples and not evaluated:
            self._evaluate()

        result = self._describe() | {"table_rows": table_rows, "losses": self.losses}
        for line in record.summary(result):
            self.reporter.info(line)
        if folder := files.output_dir:
            first = self.cluster.is_first
            self.cluster.together(lambda: record.write(result, folder) if first else None)
        return result

    def _take_steps(self) -> None:
        stepper = self.trainer.train(self._timed_batches())
        with self.reporter.steps(self.steps) as report:
            for step in range(self.steps):
                started = time.perf_counter()
                phases = self.profiler.step() if self.profiler else nullcontext()
                with nvtx_range(f"Iteration_{step}"), phases:
                    self.losses.append(next(stepper))
                self.step_seconds.append(time.perf_counter() - started)
                report(step, self.losses[-1])
                if step == 0 or (step + 1) % _STEPS_BETWEEN_TABLE_CHECKS == 0:
                    self._check_tables()
                if self.eval_every and (step + 1) % self.eval_every == 0:
                    metrics = self._evaluate()
                    self.reporter.info(
                        f"After {step + 1:,} steps: {record.format_metrics(metrics)}"
                    )
                    if self.target and self.target.met_by(metrics):
                        return

    def _timed_batches(self) -> Iterator[Any]:
        started = time.perf_counter()
        for batch in self.reader.train(steps=self.steps):
            self.wait_seconds.append(time.perf_counter() - started)
            yield batch
            started = time.perf_counter()

    def _evaluate(self) -> dict[str, float]:
        metrics = evaluate(self.trainer, self.reader, self.config.data.eval_batch_size)
        seconds = time.perf_counter() - self.started
        self.evaluations.append({"step": len(self.losses), "seconds": seconds, "metrics": metrics})
        return metrics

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

    def _describe(self) -> dict[str, Any]:
        reader, last = self.reader, self.evaluations[-1] if self.evaluations else {"metrics": {}}
        shapes = {
            "global_batch_size": reader.global_batch_size,
            "slot_num": reader.schema.slots,
            "nnz_per_slot": reader.schema.nnz,
        }
        waits = self.wait_seconds[warm_up_steps(len(self.wait_seconds)) :]
        profiled = self.config.system.profile and self.losses
        target = None
        if self.target:
            reached = self.target.met_by(last["metrics"])
            when = {name: last[name] if reached else None for name in ("step", "seconds")}
            target = asdict(self.target) | {"reached": reached} | when
        return {
            "runner": self.config.runner.name,
            "workers": self.cluster.size,
            "engine": self.engine.name,
            "kernels": self.engine.kernels,
            "backend": self.cluster.name,
            "config": self.config.flags() | shapes,
            **record.environment(self.cluster),
            "data": {
                "steps_per_epoch": reader.steps_per_epoch,
                "dropped_samples": reader.dropped,
                "eval_samples": reader.eval_samples,
            },
            **timing(self.step_seconds, reader.global_batch_size),
            "input_wait_ms": 1000 * max(self.cluster.gather(lambda: fmean(waits or [0.0]))),
            "skipped_steps": self.optimizer.skipped_steps,
            **(
                profile.describe(self.profiler)
                if profiled and self.profiler
                else {"phases_ms": None}
            ),
            "metrics": last["metrics"],
            "evaluations": self.evaluations,
            "target": target,
        }
