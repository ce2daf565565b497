"""The one training loop of all four runners."""

import time
from typing import Any

import keras
import numpy as np

from densedemo.cluster.base import Cluster
from densedemo.embedding.engine import activate
from densedemo.embedding.layer import tables_of
from densedemo.errors import SharedError
from densedemo.files import check_writable
from densedemo.training import job, record
from densedemo.training.config import RunConfig
from densedemo.training.metrics import ClickMetrics
from densedemo.training.reporter import Reporter
from densedemo.training.tracing import nvtx_range
from densedemo.training.trainer import Trainer
from densedemo.training.weights import load_weights, save_weights

_ADAM_ROWS_WORTH_A_WARNING = 1_000_000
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
        self.model = cluster.together(self._build_model)
        self.tables = tables_of(self.model)

        reporter.engine(config.runner.name, self.engine)
        reporter.data(reader)
        reporter.tables(self.tables)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        self.trainer = Trainer(self.model, job.make_optimizer(config), loss)
        if config.files.initial_weights:
            load_weights(self.model, config.files.initial_weights)

    def train(self) -> dict[str, Any]:
        losses, seconds = [], []
        self._check_tables()
        with self.reporter.steps(self.steps) as report:
            stepper = self.trainer.train(self.reader.train(steps=self.steps))
            for step in range(self.steps):
                started = time.perf_counter()
                with nvtx_range(f"Iteration_{step}"):
                    losses.append(next(stepper))
                seconds.append(time.perf_counter() - started)
                report(step, losses[-1])
                if (step + 1) % _STEPS_BETWEEN_TABLE_CHECKS == 0:
                    self._check_tables()
        table_rows = self._check_tables()
        files = self.config.files
        if files.final_weights:  # before evaluation, which may yet meet bad data
            save_weights(self.model, files.final_weights)
        metrics = self._evaluate() if self.reader.eval_samples else {}

        result = self._describe() | record.timing(seconds, self.reader.global_batch_size)
        result |= {"metrics": metrics, "table_rows": table_rows, "losses": losses}
        for line in record.summary(result):
            self.reporter.info(line)
        if folder := files.output_dir:
            first = self.cluster.is_first
            self.cluster.together(lambda: record.write(result, folder) if first else None)
        return result

    def _check_outputs(self) -> None:
        files = self.config.files
        for path in (files.final_weights, files.output_dir and record.path_in(files.output_dir)):
            if path and self.cluster.is_first:
                check_writable(path)

    def _build_model(self) -> keras.Model:
        with self.cluster.scope():
            return job.build_model(self.config, self.reader.schema)

    def _check_tables(self) -> dict[str, list[int]]:
        """Warns of what is slow, and returns each table's rows by worker."""
        by_process = self.cluster.gather(lambda: [self.engine.row_counts(t) for t in self.tables])
        rows = {
            table.name: [count for counts in by_process for count in counts[i]]
            for i, table in enumerate(self.tables)
        }
        total = sum(map(sum, rows.values()))
        if self.config.train.optimizer == "adam" and total > _ADAM_ROWS_WORTH_A_WARNING:
            self.reporter.warn(
                f"adam steps all {total:,} rows at every step. --optimizer=lazy_adam on a "
                "run_sok_* runner steps only the rows of the batch.",
                topic="adam",
            )
        return rows

    def _evaluate(self) -> dict[str, float]:
        metrics, finite = ClickMetrics(), True
        batches = self.reader.evaluation(self.config.data.eval_batch_size)
        for logits, labels, weights in self.trainer.predict(batches):
            metrics.update(labels, logits, weights)
            finite &= bool(np.isfinite(logits).all())
        if not all(self.cluster.gather(lambda: finite)):
            raise SharedError("the evaluation loss is not finite. Lower --learning_rate.")
        return metrics.result()

    def _describe(self) -> dict[str, Any]:
        reader = self.reader
        shapes = {
            "global_batch_size": reader.global_batch_size,
            "slot_num": reader.schema.slots,
            "nnz_per_slot": reader.schema.nnz,
        }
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
        }
