"""A runner's checkpoints: where the run starts from, and what it saves when."""

import json
import math
from collections.abc import Callable
from typing import Any

import keras

from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.pretrained import load_table
from densedemo.checkpoint.weights import load_weights
from densedemo.embedding.engines.base import active_engine
from densedemo.embedding.layer import tables_of
from densedemo.embedding.optimizer import Optimizer
from densedemo.errors import SharedError
from densedemo.files import local_path
from densedemo.runtime import watchdog
from densedemo.runtime.precision import Precision
from densedemo.training.config import RunConfig
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.record import without_nan
from densedemo.training.reporter import Reporter
from densedemo.training.series import Series, Timetable

_NOT_WORTH_LISTING = ("resume", "init_from", "initial_weights", "initial_table")


class Keeper:
    """Creating it finds and checks the checkpoint to start from, before any table is allocated.

    Attributes:
        resumed: whether the run continues a checkpoint of its own folder.
        first_step, evaluations: the progress that it continues.
        earlier_updates: the optimizer's count at step 0, which `--init_from` brings along.
    """

    def __init__(
        self, config: RunConfig, reader: BatchSource, reporter: Reporter, precision: Precision
    ) -> None:
        self._precision = precision
        self._config, self._reader, self._reporter = config, reader, reporter
        self._flags = flags = config.checkpoints
        self._cluster = active_engine().cluster
        self.series = Series(flags.checkpoint_dir) if flags.checkpoint_dir else None
        self.timetable = Timetable(flags.save_steps, flags.save_minutes)
        self.first_step = self.earlier_updates = 0
        self.evaluations: list[dict[str, Any]] = []
        self._source: Checkpoint | None = None
        self._best: float | None = None
        self._saved: tuple[int, bool] | None = None  # the step, and whether with metrics
        if self.series:
            with watchdog.phase("checking the checkpoint folder"):
                self.series.claim()
            self._source = self.series.find() if flags.resume else None
            self.series.refuse_others("Pass --resume to continue them")
        self.resumed = self._source is not None
        if self._source:
            self._continue(self._source)
        elif flags.init_from:
            self._source = source = self.open(flags.init_from)
            counts = dict(source.arrays("optimizer/iterations"))
            self.earlier_updates = int(counts.get("", 0))
        elif flags.resume:
            reporter.info(f"No checkpoint in {flags.checkpoint_dir} yet: starting afresh")

    def open(self, path: str) -> Checkpoint:
        """A checkpoint of another run, whose keys must mean what this run's do."""
        with watchdog.phase("checking a checkpoint"):
            source = state.require(self._cluster.collectively(lambda: local_path(path)))
        batches = self._reader.batches
        ids = provenance.ids_digest(batches.raw_ids)
        self._cluster.collectively(
            lambda: provenance.check_same_keys(source, batches.schema, ids, batches.name)
        )
        return source

    def restore(self, model: keras.Model, optimizer: Optimizer) -> None:
        """Gives the model the state that it starts from. A resumed run ignores the other sources."""
        files = self._config.files
        if self._source:
            if self.resumed:
                self._warn_of_changes(self._source)
            with watchdog.phase("restoring a checkpoint"):
                state.read(self._source, model, optimizer, same_rows=self.resumed)
            if self.resumed:
                self._reporter.info(
                    f"Resumed from {self._source.path}, at step {self.first_step:,}"
                )
                return
            self._reporter.info(f"Took the weights and optimizer state of {self._source.path}")
        elif path := files.initial_weights:
            if state.on_first(self._cluster, lambda: local_path(path).is_dir()):
                state.read(self.open(path), model, None, same_rows=False)
            else:
                load_weights(model, path)
        tables = {table.name: table for table in tables_of(model)}
        for name, file in files.initial_table or ():
            if name not in tables:
                raise SharedError(
                    f"--initial_table names {name!r}; the model has {', '.join(tables)}."
                )
            self._reporter.info(
                f"Took {load_table(tables[name], file):,} rows of table {name} from {file}"
            )

    def is_best(self, metrics: dict[str, float]) -> bool:
        metric = self._flags.keep_best
        if not metric or not math.isfinite(metrics.get(metric, math.nan)):
            return False
        return folder.is_better(metric, metrics[metric], self._best)

    def save(
        self,
        model: keras.Model,
        optimizer: Optimizer,
        step: int,
        agreed_seconds: Callable[[], float],
    ) -> None:
        """Does nothing if there is no folder, or nothing new to save."""
        last: dict[str, Any] = self.evaluations[-1] if self.evaluations else {"step": None}
        metrics = last["metrics"] if last["step"] == step else {}
        flags, config = self._flags, self._config
        if not self.series or self._saved in ((step, True), (step, self.is_best(metrics))):
            return
        notes = {
            "metrics": {name: value for name, value in metrics.items() if math.isfinite(value)},
            "data": provenance.describe(self._reader, step),
            "run": {
                "runner": config.runner.name,
                "flags": config.flags(),
                "precision": self._precision.used,
                "earlier_updates": self.earlier_updates,
                "evaluated_on": self._reader.batches.eval_identity,
                "evaluations": without_nan(self.evaluations),
            },
        }
        arrays, best = self._reader.batches.raw_ids, self.is_best(metrics)
        path = self.series.add(
            model, optimizer, step, notes, arrays, flags.keep_checkpoints, flags.keep_best
        )
        self._saved = step, bool(metrics)
        self._best = metrics[flags.keep_best] if best else self._best
        self.timetable.saved(agreed_seconds())
        self._reporter.info(f"Saved {path}" + f", the best by {flags.keep_best}" * best)

    def _continue(self, source: Checkpoint) -> None:
        notes, cure = source.manifest.notes, "To go on with other data, use --init_from."
        if "run" not in notes:
            raise SharedError(
                f"no runner wrote {source.path}, so it has no position. Use --init_from."
            )
        self._cluster.collectively(
            lambda: provenance.check_same_batches(source, self._reader, cure)
        )
        run, self.first_step = notes["run"], source.manifest.step
        self.earlier_updates = run["earlier_updates"]
        same_evaluation = run.get("evaluated_on") == self._reader.batches.eval_identity
        if run["evaluations"] and self._flags.keep_best and not same_evaluation:
            raise SharedError(
                f"the evaluation data has changed since {source.path}, so --keep_best cannot compare. "
                "Leave it out, or use --init_from and another folder."
            )
        for evaluation in run["evaluations"] if same_evaluation else []:
            metrics = {n: math.nan if v is None else v for n, v in evaluation["metrics"].items()}
            self.evaluations.append(evaluation | {"metrics": metrics})
        self._saved = self.first_step, bool(notes["metrics"])
        if self.series and self._flags.keep_best:
            self._best = self.series.best_value(self._flags.keep_best)

    def _warn_of_changes(self, source: Checkpoint) -> None:
        """Precisions are compared as they were used, which is known once the model is built."""
        run, precision = source.manifest.notes["run"], self._precision
        before = dict(run["flags"])
        now = json.loads(json.dumps(self._config.flags())) | {"precision": precision.used}
        if "precision" in run:
            before["precision"] = run["precision"]
        elif before.get("precision") == "fp32" and precision.used in ("fp32", "tf32"):
            del before["precision"]  # the default of a version in which it meant what auto does
            if precision.stated == "fp32" and precision.has_tf32:
                self._reporter.warn(
                    f"When {source.path} was saved, --precision=fp32 meant TF32 on GPUs like "
                    "these. It now means full float32, which is slower. Leave it out for TF32."
                )
        changes = [
            f"--{name} from {before[name]} to {value}"
            for name, value in now.items()
            if before.get(name, value) != value and name not in _NOT_WORTH_LISTING
        ]
        if changes:
            self._reporter.warn(f"Flags changed since the checkpoint: {', '.join(changes)}")
