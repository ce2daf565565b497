"""Where a runner starts from: its own newest checkpoint, another run's, or files of weights."""

import json
import math
from dataclasses import dataclass, field

import keras

from densedemo.checkpoint import provenance, restoring
from densedemo.checkpoint.api import DataSource
from densedemo.checkpoint.finding import open_checkpoint
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.manager import CheckpointManager
from densedemo.checkpoint.pretrained import load_table
from densedemo.checkpoint.weights import load_weights
from densedemo.data.batches.base import Batches
from densedemo.errors import SharedError
from densedemo.flags import as_typed
from densedemo.runner import inherited_flags, resolved
from densedemo.runner.config import CheckpointConfig
from densedemo.runner.progress import Evaluation, Progress, RunInfo
from densedemo.runner.record import without_nan
from densedemo.runner.terminal import Printer
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs.reader import check_keys
from densedemo.training.optimizer import Optimizer
from densedemo.training.warm_start import warm_start

_NOT_COMPARED = (
    # These flags differ between the starts of a run as a matter of course.
    *("resume", "init_from", "warm_start", "initial_weights", "initial_table"),
    # These may be written another way, as in run.toml, for a real change is refused.
    *("features", "global_batch_size", "batch_size"),
)


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a run goes on from, if any.

    Attributes:
        earlier_updates: the optimizer's count at step 0, which `--init_from` brings along.
        resumed: whether the checkpoint is this run's own. Only then are `step` and `evaluations` set.
    """

    checkpoint: Checkpoint | None = None
    earlier_updates: int = 0
    resumed: bool = False
    step: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)


def notes_for(run: RunInfo, progress: Progress, start: StartingPoint) -> dict[str, object]:
    """Returns the notes of a runner's checkpoint, which `find_start` reads."""
    return {
        "metrics": {
            name: value for name, value in progress.metrics.items() if math.isfinite(value)
        },
        "data": provenance.describe(run.batches, progress.step),
        "run": {
            "runner": run.config.runner.name,
            "flags": run.config.flags(),
            "precision": run.precision.used,
            "earlier_updates": start.earlier_updates,
            "evaluated_on": run.batches.eval_identity,
            "evaluations": without_nan(progress.evaluations),
        },
    }


def find_start(
    comm: ProcessGroup, flags: CheckpointConfig, manager: CheckpointManager | None, batches: Batches
) -> StartingPoint:
    """A collective that finds and checks the checkpoint, before any table is allocated."""
    if manager:
        with watchdog.phase("checking the checkpoint folder"):
            manager.lock()
        newest = manager.find() if flags.resume else None
        if newest:
            manager.continue_from(newest)
        manager.claim("Pass --resume to continue them")
        if newest:
            return _resume_from(comm, newest, manager, batches)
    if not flags.init_from:
        return StartingPoint()
    other = _open_other_run(comm, flags.init_from, batches)
    return StartingPoint(other, int(dict(other.arrays("optimizer/iterations")).get("", 0)))


def restore(
    run: RunInfo,
    start: StartingPoint,
    reader: DataSource,
    model: keras.Model,
    optimizer: Optimizer,
    printer: Printer,
) -> None:
    """Gives the model the state that it starts from. A resumed run ignores the other sources."""
    config, engine, comm = run.config, run.engine, run.engine.comm
    if source := start.checkpoint:
        inherited_flags.check_limits_kept(config.model, source, run.tables)
        if start.resumed:
            _warn_of_changes(run, source, printer)
        restoring.restore(engine, source, model, optimizer, same_rows=start.resumed)
        if start.resumed:
            printer.info(f"Resumed from {source.path}, at step {start.step:,}")
            return
        printer.info(f"Took the weights and optimizer state of {source.path}")
    elif path := config.checkpoints.warm_start:
        for line in str(warm_start(path, model, optimizer, data=reader)).splitlines():
            printer.info(line)
    elif path := config.files.initial_weights:
        if comm.on_first(lambda: folder.is_folder(folder.named(path))):
            other = _open_other_run(comm, path, run.batches)
            restoring.restore(engine, other, model, None, same_rows=False)
        else:
            load_weights(model, path)
        printer.info(f"Took the weights of {path}")
    tables = {table.name: table for table in run.tables}
    for name, file in config.files.initial_table or ():
        if name not in tables:
            raise SharedError(f"--initial_table names {name!r}; the model has {', '.join(tables)}.")
        rows = load_table(tables[name], file, data=reader, optimizer=optimizer)
        comm.collectively(lambda: check_keys(model, run.batches))
        printer.info(f"Took {rows:,} rows of table {name} from {file}")


def _open_other_run(comm: ProcessGroup, path: str, batches: Batches) -> Checkpoint:
    """Opens another run's checkpoint, whose keys must mean what this run's do."""
    source = open_checkpoint(comm, path)
    ids = provenance.ids_digest(batches.raw_ids)
    comm.collectively(lambda: provenance.check_same_keys(source, batches.schema, ids, batches.name))
    provenance.inherit_key_versions(source, batches)
    return source


def _resume_from(
    comm: ProcessGroup, source: Checkpoint, manager: CheckpointManager, batches: Batches
) -> StartingPoint:
    """Returns the progress that the run's own checkpoint holds. The training data must be the same."""
    notes = source.manifest.notes
    if "run" not in notes:
        raise SharedError(f"no runner wrote {source.path}, so it has no position. Use --init_from.")
    cure = "To go on with other data, use --init_from."
    comm.collectively(lambda: provenance.check_same_batches(source, batches, cure))
    run, step = notes["run"], source.manifest.step
    same_evaluation = run.get("evaluated_on") == batches.eval_identity
    if run["evaluations"] and manager.policy.keep_best and not same_evaluation:
        raise SharedError(
            f"the evaluation data has changed since {source.path}, so --keep_best cannot compare. "
            "Leave it out, or use --init_from and another folder."
        )
    evaluations = list(map(_with_nan, run["evaluations"])) if same_evaluation else []
    manager.resume_at((step, 0), has_metrics=bool(notes["metrics"]))
    return StartingPoint(source, run["earlier_updates"], True, step, evaluations)


def _with_nan(saved: Evaluation) -> Evaluation:
    """Returns a saved evaluation with NaN in place of JSON's null."""
    metrics = {
        name: math.nan if value is None else value for name, value in saved["metrics"].items()
    }
    return {**saved, "metrics": metrics}


def _warn_of_changes(run: RunInfo, source: Checkpoint, printer: Printer) -> None:
    """Lists the flags that differ from the checkpoint's. Precisions are compared as they were used."""
    saved, precision = source.manifest.notes["run"], run.precision
    before = dict(saved["flags"])
    now = json.loads(json.dumps(run.config.flags())) | {"precision": precision.used}
    if "precision" in saved:
        before["precision"] = saved["precision"]
    elif before.get("precision") == "fp32" and precision.used in ("fp32", "tf32"):
        # This was the default of a version in which it meant what auto means now.
        del before["precision"]
        if precision.stated == "fp32" and precision.has_tf32:
            printer.warn(
                f"When {source.path} was saved, --precision=fp32 meant TF32 on GPUs like "
                "these. It now means full float32, which is slower. Leave it out for TF32."
            )
    anchored_before, anchored_now = map(resolved.with_absolute_paths, (before, now))
    changes = [
        f"--{name} from {as_typed(before[name])} to {as_typed(value)}"
        for name, value in now.items()
        if before.get(name, value) != value and name not in _NOT_COMPARED
        if anchored_before[name] != anchored_now[name]
    ]
    if changes:
        printer.warn(f"Flags changed since the checkpoint: {', '.join(changes)}")
