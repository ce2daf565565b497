"""Where a runner starts from: its own newest checkpoint, another run's, or files of weights."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import keras

from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.api import DataSource
from densedemo.checkpoint.directory import open_checkpoint
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.manager import CheckpointManager
from densedemo.checkpoint.pretrained import load_table
from densedemo.checkpoint.weights import load_weights
from densedemo.data.batches.base import Batches
from densedemo.embedding.engine import Engine
from densedemo.errors import SharedError
from densedemo.files import local_path
from densedemo.runner import inherited_flags
from densedemo.runner.config import CheckpointConfig, RunConfig
from densedemo.runner.reporting.listener import Evaluation, Progress, RunInfo
from densedemo.runner.reporting.record import without_nan
from densedemo.runner.reporting.terminal import Printer
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs.reader import check_keys
from densedemo.training.optimizer import Optimizer
from densedemo.training.warm_start import warm_start

_NOT_WORTH_LISTING = ("resume", "init_from", "warm_start", "initial_weights", "initial_table")


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint | None = None
    earlier_updates: int = 0  # the optimizer's count at step 0, which `--init_from` brings along
    resumed: bool = False  # whether the checkpoint is this run's own, and so has its progress:
    step: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)


def notes_for(run: RunInfo, progress: Progress, start: StartingPoint) -> dict[str, Any]:
    """What a runner's checkpoint holds for `find_start` to read."""
    return {
        "metrics": {
            name: value for name, value in progress.metrics.items() if math.isfinite(value)
        },
        "data": provenance.describe(run.batches, progress.step),
        "run": {
            "runner": run.runner,
            "flags": run.flags,
            "precision": run.precision.used,
            "earlier_updates": start.earlier_updates,
            "evaluated_on": run.batches.eval_identity,
            "evaluations": without_nan(progress.evaluations),
        },
    }


def find_start(
    comm: ProcessGroup, flags: CheckpointConfig, manager: CheckpointManager | None, batches: Batches
) -> StartingPoint:
    """Finds and checks the checkpoint, before any table is allocated."""
    if manager:
        with watchdog.phase("checking the checkpoint folder"):
            manager.directory.lock()
        if own := manager.directory.find() if flags.resume else None:
            manager.directory.continue_from(own.path.name)
        manager.directory.refuse_others("Pass --resume to continue them")
        if own:
            return _continue(comm, own, manager, batches)
    if not flags.init_from:
        return StartingPoint()
    other = _open_other_run(comm, flags.init_from, batches)
    return StartingPoint(other, int(dict(other.arrays("optimizer/iterations")).get("", 0)))


def with_saved_flags(config: RunConfig, start: StartingPoint, engine: Engine) -> RunConfig:
    """A run that continues a checkpoint keeps its optimizer, limits and placement, unless told otherwise."""
    if not start.checkpoint:
        return config
    return inherited_flags.with_saved_flags(config, start.checkpoint, start.resumed, engine)


def restore(
    run: RunInfo,
    start: StartingPoint,
    config: RunConfig,
    reader: DataSource,
    model: keras.Model,
    optimizer: Optimizer,
    printer: Printer,
) -> None:
    """Gives the model the state that it starts from. A resumed run ignores the other sources."""
    engine, comm, files = run.engine, run.engine.comm, config.files
    if source := start.checkpoint:
        inherited_flags.check_limits_kept(config.model, source, run.tables)
        if start.resumed:
            _warn_of_changes(run, source, printer)
        with watchdog.phase("restoring a checkpoint"):
            state.read(engine, source, model, optimizer, same_rows=start.resumed)
        if start.resumed:
            printer.info(f"Resumed from {source.path}, at step {start.step:,}")
            return
        printer.info(f"Took the weights and optimizer state of {source.path}")
    elif path := config.checkpoints.warm_start:
        for line in str(warm_start(path, model, optimizer, data=reader)).splitlines():
            printer.info(line)
    elif path := files.initial_weights:
        if comm.on_first(lambda: local_path(path).is_dir()):
            other = _open_other_run(comm, path, run.batches)
            state.read(engine, other, model, None, same_rows=False)
        else:
            load_weights(model, path)
    tables = {table.name: table for table in run.tables}
    for name, file in files.initial_table or ():
        if name not in tables:
            raise SharedError(f"--initial_table names {name!r}; the model has {', '.join(tables)}.")
        rows = load_table(tables[name], file, data=reader)
        comm.collectively(lambda: check_keys(model, run.batches))
        printer.info(f"Took {rows:,} rows of table {name} from {file}")


def _open_other_run(comm: ProcessGroup, path: str, batches: Batches) -> Checkpoint:
    """Its keys must mean what this run's do."""
    source, ids = open_checkpoint(comm, path), provenance.ids_digest(batches.raw_ids)
    comm.collectively(lambda: provenance.check_same_keys(source, batches.schema, ids, batches.name))
    provenance.inherit_key_versions(source, batches)
    return source


def _continue(
    comm: ProcessGroup, source: Checkpoint, manager: CheckpointManager, batches: Batches
) -> StartingPoint:
    notes, cure = source.manifest.notes, "To go on with other data, use --init_from."
    if "run" not in notes:
        raise SharedError(f"no runner wrote {source.path}, so it has no position. Use --init_from.")
    comm.collectively(lambda: provenance.check_same_batches(source, batches, cure))
    run, step = notes["run"], source.manifest.step
    same_evaluation = run.get("evaluated_on") == batches.eval_identity
    if run["evaluations"] and manager.policy.keep_best and not same_evaluation:
        raise SharedError(
            f"the evaluation data has changed since {source.path}, so --keep_best cannot compare. "
            "Leave it out, or use --init_from and another folder."
        )
    evaluations = [
        each | {"metrics": {n: math.nan if v is None else v for n, v in each["metrics"].items()}}
        for each in (run["evaluations"] if same_evaluation else [])
    ]
    manager.resume_at((step, 0), has_metrics=bool(notes["metrics"]))
    return StartingPoint(source, run["earlier_updates"], True, step, evaluations)


def _warn_of_changes(run: RunInfo, source: Checkpoint, printer: Printer) -> None:
    """Precisions are compared as they were used, which is known once the model is built."""
    saved, precision = source.manifest.notes["run"], run.precision
    before = dict(saved["flags"])
    now = json.loads(json.dumps(run.flags)) | {"precision": precision.used}
    if "precision" in saved:
        before["precision"] = saved["precision"]
    elif before.get("precision") == "fp32" and precision.used in ("fp32", "tf32"):
        del before["precision"]  # the default of a version in which it meant what auto does
        if precision.stated == "fp32" and precision.has_tf32:
            printer.warn(
                f"When {source.path} was saved, --precision=fp32 meant TF32 on GPUs like "
                "these. It now means full float32, which is slower. Leave it out for TF32."
            )
    changes = [
        f"--{name} from {before[name]} to {value}"
        for name, value in now.items()
        if before.get(name, value) != value and name not in _NOT_WORTH_LISTING
    ]
    if changes:
        printer.warn(f"Flags changed since the checkpoint: {', '.join(changes)}")
