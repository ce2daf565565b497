"""Runs a model over its data, once and again for each comparison, and makes a report of the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from densedemo import limits
from densedemo.arrays import Array, Nest
from densedemo.checkpoint.format.retention import goal_of
from densedemo.embedding.context import Context
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.analysis import intervals
from densedemo.training.analysis.data import EvaluationData
from densedemo.training.analysis.given import GivenData
from densedemo.training.analysis.report import Report
from densedemo.training.analysis.slices import SliceBy, ValueSlicer, columns_to_keep
from densedemo.training.analysis.stored import StoredData
from densedemo.training.analysis.unseen import UnseenSlicer
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.metrics.cells import Cells, Estimate
from densedemo.training.metrics.evaluation import Evaluation

Estimates = dict[str, Estimate]  # By the name of a result, such as "auc/click".


@dataclass(frozen=True)
class Subject:
    """A model with its data. `feed` gives an evaluation the model's predictions for some batches."""

    model: keras.Model
    data: EvaluationData
    new_evaluation: Callable[[], Evaluation]
    feed: Callable[[Iterable[Nest], Evaluation], None]

    def run(self, comm: ProcessGroup, batches: Iterable[Nest]) -> Evaluation:
        evaluation = self.new_evaluation()
        self.feed(batches, evaluation)
        evaluation.check(comm)
        return evaluation


def parse_slices(slice_by: str | Sequence[str] | None) -> list[SliceBy]:
    return list(map(SliceBy.parse, [slice_by] if isinstance(slice_by, str) else slice_by or ()))


def data_of(
    context: Context,
    data: Iterable[Nest] | BatchSource,
    model: keras.Model,
    slice_by: Sequence[SliceBy],
    ranked_among: int,
    rereads: bool,
) -> EvaluationData:
    """A collective that returns a program's Reader or batches as the data of an analysis."""
    if isinstance(data, BatchSource):
        if not data.eval_samples:
            raise SharedError(
                "the Reader has no evaluation samples. Give it eval_files, eval_where or eval_fraction."
            )
        return StoredData(
            context.comm,
            data.keeping(columns_to_keep(slice_by)),
            data.global_batch_size,
            ranked_among,
        )
    if rereads and isinstance(data, Iterator):
        raise DenseDemoError(
            "against and importance read the data several times, and an iterator would be used up. Give "
            "the Reader itself, a list or a tf.data.Dataset."
        )
    return GivenData(context.comm, data, model)


def analyse(
    engine: Engine,
    subject: Subject,
    slice_by: Sequence[SliceBy],
    max_slices: int,
    baseline: Subject | None,
    importance: bool,
) -> Report:
    """A collective that returns the report. What can be refused is refused before the first pass."""
    comm, data = engine.comm, subject.data

    def new_slicer(asked: SliceBy) -> ValueSlicer | UnseenSlicer:
        if asked.kind == "unseen":
            return UnseenSlicer(asked, data.keys(asked.column, subject.model), engine.store)
        return ValueSlicer(asked, data.column(asked.column), max_slices)

    comm.collectively(lambda: _check_max_slices(max_slices))
    slicers = comm.collectively(lambda: list(map(new_slicer, dict.fromkeys(slice_by))))
    to_shuffle = data.inputs_to_shuffle() if importance else []

    def slice_batch(samples: Nest) -> None:
        for slicer in slicers:
            slicer.see(samples)

    own = subject.run(comm, data.batches(slice_batch if slicers else None))
    unsliced = own.cells(comm, resampled=importance)
    cells = own.cells(comm, [slicer.finish(unsliced) for slicer in slicers], baseline is not None)
    slicers.clear()
    estimates, samples = _named(own, cells), cells.sizes()

    def metrics_in(number: int) -> dict[str, float]:
        values = {name: float(estimate.values[number]) for name, estimate in estimates.items()}
        return {"samples": int(samples[number]), **values}

    report = Report(_by_slice(cells, samples > 0, metrics_in), curves=_curves(own, cells))
    if baseline or importance:
        report["intervals"] = {
            "confidence": intervals.CONFIDENCE,
            "resampled": "samples" if cells.groups is None else "users",
        }
    if baseline:
        report["against"] = _compare(own, estimates, cells, samples > 0, baseline)
    if importance:
        report["importance"] = _importance(subject, own, unsliced, to_shuffle)
    return report


def _check_max_slices(max_slices: int) -> None:
    if not isinstance(max_slices, int) or max_slices < 1:
        raise DenseDemoError(f"max_slices must be a whole number above 0, not {max_slices!r}.")
    limits.SLICES.check(max_slices, "max_slices")


def _named(evaluation: Evaluation, cells: Cells) -> Estimates:
    return {
        evaluation.name_of(metric, label): estimate
        for label, estimates in evaluation.estimates(cells).items()
        for metric, estimate in estimates.items()
    }


def _curves(evaluation: Evaluation, cells: Cells) -> dict[str, object]:
    """Returns the curves, named as metrics are."""
    by_label = evaluation.curves(cells).items()
    return {
        evaluation.name_of(kind, y): curve
        for y, curves in by_label
        for kind, curve in curves.items()
    }


def _by_slice(
    cells: Cells, has_samples: Array, entry: Callable[[int], object]
) -> dict[str, object]:
    """Returns `overall` and `slices`, given the entry of each slice by its number."""
    slices = {
        slicing.column: {
            slicing.names[i]: entry(first + i) for i in slicing.order if has_samples[first + i]
        }
        for slicing, first in zip(cells.slicings, cells.first_slices, strict=True)
    }
    return {"overall": entry(0), "slices": slices}


def _compare(
    own: Evaluation, estimates: Estimates, cells: Cells, has_samples: Array, baseline: Subject
) -> dict[str, object]:
    """Returns the baseline's metrics in the same slices, with the differences from them."""
    other = baseline.run(cells.comm, baseline.data.batches())
    labels = _labels_in_common(cells.comm, own, other)
    theirs = {
        own.name_of(metric, labels[label]): estimate
        for label, by_metric in other.estimates(cells).items()
        for metric, estimate in by_metric.items()
        if label in labels and own.name_of(metric, labels[label]) in estimates
    }
    differences = {name: intervals.difference(estimates[name], theirs[name]) for name in theirs}

    def compared_in(number: int) -> dict[str, dict[str, float]]:
        return {
            name: {
                "baseline": float(theirs[name].values[number]),
                "difference": float(difference.values[number]),
                "low": float(difference.low[number]),
                "high": float(difference.high[number]),
            }
            for name, difference in differences.items()
        }

    curves = {
        own.name_of(kind, labels[label]): curve
        for label, by_kind in other.curves(cells).items()
        for kind, curve in by_kind.items()
        if label in labels
    }
    return _by_slice(cells, has_samples, compared_in) | {"curves": curves}


def _labels_in_common(
    comm: ProcessGroup, own: Evaluation, other: Evaluation
) -> dict[str | None, str | None]:
    """Returns our name for each of the baseline's labels that we have too. Their samples must be the same."""
    labels = {label: label for label in other.checksums if label in own.checksums}
    if not labels and len(own.checksums) == len(other.checksums) == 1:
        labels = dict(zip(other.checksums, own.checksums, strict=True))
    if not labels:
        raise SharedError(
            "the model and its baseline learn no label in common, so there is nothing to compare."
        )
    _check_same_samples(
        comm, ((own.checksums[ours], other.checksums[theirs]) for theirs, ours in labels.items())
    )
    return labels


def _check_same_samples(comm: ProcessGroup, checksums: Iterator[tuple[object, object]]) -> None:
    if not all(comm.gather(lambda: all(ours == theirs for ours, theirs in checksums))):
        raise SharedError(
            "two passes over the data gave other samples or labels, which cannot be paired. Give data that "
            "comes in one order, and from which neither model skips a row that the other reads."
        )


def _importance(
    subject: Subject, own: Evaluation, cells: Cells, to_shuffle: Sequence[Sequence[str]]
) -> dict[str, dict[str, dict[str, float]]]:
    """Returns by how much each input's shuffling makes the metrics worse, the costliest first."""
    # Calibration is best at 1, so it has no better direction.
    before = {
        name: each
        for name, each in _named(own, cells).items()
        if not name.startswith("calibration")
    }
    costs: dict[str, dict[str, dict[str, float]]] = {}
    for names in to_shuffle:
        shuffled = subject.run(cells.comm, subject.data.shuffled(names))
        _check_same_samples(cells.comm, iter([(own.checksums, shuffled.checksums)]))
        after, entry = _named(shuffled, cells), costs.setdefault(" + ".join(names), {})
        for name, estimate in before.items():
            pair = (after[name], estimate) if goal_of(name).falls else (estimate, after[name])
            cost = intervals.difference(*pair)
            entry[name] = {
                "cost": float(cost.values[0]),
                "low": float(cost.low[0]),
                "high": float(cost.high[0]),
            }
    return dict(
        sorted(
            costs.items(), key=lambda item: [-np.nan_to_num(c["cost"]) for c in item[1].values()]
        )
    )
