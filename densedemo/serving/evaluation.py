"""Evaluates a checkpoint's model on files, on all workers, perhaps against another checkpoint's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from densedemo.checkpoint import provenance, restoring
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.batches.base import DEFAULT_NEGATIVES, Peers
from densedemo.data.batches.opening import open_evaluation
from densedemo.data.batches.sequences import SequenceBatches
from densedemo.data.converters import table
from densedemo.data.converters.conversion import Options
from densedemo.data.paths import expand
from densedemo.data.renumbering import has_item_ids
from densedemo.data.schema import Schema
from densedemo.data.sources.listing import find_logs
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.serving import trained
from densedemo.training.analysis.passes import Subject, analyse
from densedemo.training.analysis.report import Report
from densedemo.training.analysis.requirements import Requirement
from densedemo.training.analysis.slices import SliceBy, columns_to_keep
from densedemo.training.analysis.stored import StoredData
from densedemo.training.inputs.logs import LogCopies, are_data_files
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.tasks import Task, drop_final_sigmoid
from densedemo.training.trainer import Trainer


@dataclass(frozen=True)
class ModelSource:
    """A checkpoint, and the name of the function that builds its model, if it alone does not give that."""

    checkpoint: Checkpoint
    model: str | None


@dataclass(frozen=True)
class EvaluationFiles:
    """The samples to evaluate on.

    Attributes:
        group, weight: the logs' columns of users and of weights. None takes those of training, and "" none.
        fraction: if above 0, only this last part of each file is taken.
    """

    options: Options
    group: str | None
    weight: str | None
    fraction: float
    batch_size: int


def evaluate(
    engine: Engine,
    candidate: ModelSource,
    baseline: ModelSource | None,
    files: EvaluationFiles,
    slice_by: Sequence[SliceBy],
    max_slices: int,
    importance: bool,
    requirements: Sequence[Requirement],
) -> Report:
    """A collective that returns the report. The baseline gets the model's samples and weights."""
    comm, first = engine.comm, candidate.checkpoint
    source = _open(comm, first, first, files, columns_to_keep(slice_by))
    subject, task = _load(engine, candidate, source, files.batch_size)
    comm.collectively(lambda: [each.metrics_among(task.metric_names()) for each in requirements])
    other = None
    if baseline:
        other_source = _open(comm, baseline.checkpoint, first, files, source.kept_columns)
        other, _ = _load(engine, baseline, other_source, files.batch_size)
    report = analyse(engine, subject, slice_by, max_slices, other, importance)
    report |= {"checkpoint": str(first.path), "data": source.batches.name}
    if baseline:
        report["against"]["checkpoint"] = str(baseline.checkpoint.path)
    return report


def _open(
    comm: ProcessGroup,
    checkpoint: Checkpoint,
    first: Checkpoint,
    files: EvaluationFiles,
    kept_columns: Sequence[str],
) -> BatchSource:
    """Opens the files for one checkpoint's model. Weights, users and negatives go by the `first` one."""
    logs, options = LogCopies(comm, kept_columns=kept_columns), files.options
    schema = provenance.schema_of(checkpoint)

    def plan() -> list[str]:
        found = find_logs(options.inputs) if schema and schema.named else []
        if schema and found and not are_data_files(found):
            group, weight = _further_columns(first, files)
            own = replace(options, files=found, kept_columns=kept_columns)
            settings = (
                "to evaluate",
                options.encoding,
                options.column_names,
                options.skip_bad_rows,
                kept_columns,
            )
            return [logs.converted(table.to_evaluate(own, schema, group, weight), settings)]
        if options.where or files.group is not None or files.weight is not None:
            raise DenseDemoError(
                "--where, --group and --weight are for logs, which a model of named features reads as "
                "they are. For data files, give them to `densedemo convert`."
            )
        return list(map(logs.on_disk, [file.path for file in found] or expand(options.inputs)))

    paths = comm.collectively(plan)
    logs.make_copies()
    name = ", ".join(options.inputs) + (
        f" where {' and '.join(options.where)}" if options.where else ""
    )
    flags = first.manifest.notes.get("run", {}).get("flags", {})
    peers = Peers(comm.process_index, comm.process_count, comm.gather)
    negatives = flags.get("eval_negatives", DEFAULT_NEGATIVES)
    batches = open_evaluation(paths, name, peers, files.fraction, first.manifest.seed, negatives)
    stored_ids = comm.collectively(lambda: dict(checkpoint.arrays("data/")))
    if isinstance(batches, SequenceBatches) and has_item_ids(stored_ids):
        comm.collectively(partial(batches.evaluate_as, stored_ids))
    digest = provenance.ids_digest(batches.raw_ids)
    comm.collectively(lambda: provenance.check_same_keys(checkpoint, batches.schema, digest, name))
    if not batches.schema.labels:
        raise SharedError(
            f"{name} has no labels to evaluate on. To score it, use `densedemo predict`."
        )
    return BatchSource(batches, logs)


def _further_columns(
    checkpoint: Checkpoint, files: EvaluationFiles
) -> tuple[str | None, str | None]:
    """Returns the logs' columns of users and of weights."""
    schema = provenance.schema_of(checkpoint)
    assert schema
    if schema.weights and not schema.weight_column and files.weight is None:
        raise DenseDemoError(
            f"{checkpoint.path} was trained with sample weights, and does not note their column. Name it "
            'with --weight, or give --weight "" to count all samples alike.'
        )
    group = schema.group if files.group is None else files.group
    return group or None, (schema.weight_column if files.weight is None else files.weight) or None


def _load(
    engine: Engine, candidate: ModelSource, source: BatchSource, batch_size: int
) -> tuple[Subject, Task]:
    comm, checkpoint = engine.comm, candidate.checkpoint
    with watchdog.phase("checking a checkpoint"):
        comm.collectively(lambda: checkpoint.verify(comm.process_index, comm.process_count))
    schema: Schema = provenance.schema_of(checkpoint) or source.schema
    rebuilt = comm.collectively(lambda: trained.rebuild(comm, checkpoint, schema, candidate.model))
    if not rebuilt.gives_logits:  # A program's own model may end in a sigmoid.
        comm.collectively(lambda: drop_final_sigmoid(str(checkpoint.path), rebuilt.model, schema))
    restoring.restore(engine, checkpoint, rebuilt.model, None, same_rows=False)
    task = comm.collectively(lambda: Task.of(rebuilt.model, source.batches, {}))
    data = StoredData(comm, source, batch_size, source.batches.eval_group)
    return Subject(
        rebuilt.model, data, task.new_evaluation, Trainer(rebuilt.model, loss=task.losses).feed
    ), task
