"""The area under the ROC curve: of all samples, and of each user's."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from densedemo.arrays import Array
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.hashing import mix
from densedemo.training.metrics.cells import Cells, Estimate, estimates_of, ratio
from densedemo.training.metrics.columns import part_count, partitioned, sum_over
from densedemo.training.metrics.predictions import Predictions


class AUC:
    """The area under the ROC curve; ties count half.

    Each process keeps its own scores: in memory, or beyond two million in a temporary file.

    Example:
        auc = densedemo.AUC()
        for logits, labels, _ in trainer.predict(data.evaluation()):
            auc.update(labels, logits)
        print(auc.result())
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets all samples."""
        self._predictions = Predictions(np.uint8)
        self._has_nan = False

    def update(
        self, labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        """Adds this process's samples. Scores may be logits or probabilities."""
        for name, values in (("labels", labels), ("scores", scores), ("weights", weights)):
            if values is not None and any(size != 1 for size in np.shape(values)[1:]):
                raise DenseDemoError(
                    f"AUC takes one number for each sample, but {name} have shape {np.shape(values)}. "
                    "Use an AUC for each column, or flatten them yourself to rank all together."
                )
        labels, scores = np.ravel(labels), np.ravel(scores)
        weights = np.ones_like(scores) if weights is None else np.ravel(weights)
        if not len(labels) == len(scores) == len(weights) or not np.isin(labels, (0, 1)).all():
            raise DenseDemoError("AUC takes one label (0 or 1), score and weight for each sample.")
        self._has_nan |= bool(np.isnan(scores).any())
        self._predictions.append(labels, scores, weights)

    def result(self) -> float:
        """Returns the AUC of all processes' samples, or NaN if a class is absent or a score is NaN.

        Every process must call it, and gets the same result.
        """
        comm = current().comm
        if any(comm.gather(lambda: self._has_nan)):
            return float("nan")
        return float(auc(self._predictions, Cells(comm, len(self._predictions))).values[0])


def auc(predictions: Predictions, cells: Cells) -> Estimate:
    """A collective that returns the AUC of each slice.

    A sample's *placement* is the weight of its slice's other class below it, with ties counting half.
    The scores are cut into ranges. What lies in lower ranges is known from their totals, and only the
    samples of one range are sorted together. A score that is the edge between two ranges is a range of
    its own, with no need for a sort, so that no number of ties makes a range large.
    """
    comm, parts = cells.comm, part_count(cells.comm, cells.total)
    edges, dtype = cells.quantiles(predictions.scores, parts), _record_type(predictions, cells)
    sums = np.zeros((4, *cells.shape))  # The weights of each class, and then their placements.

    def ranged_blocks() -> Iterator[tuple[Array, Array]]:
        """Yields records with their ranges, of which the odd ones are the edges."""
        for rows in cells.blocks():
            records = _records(predictions, cells, rows, dtype)
            below = np.searchsorted(edges, records["score"])
            yield records, 2 * below + (np.append(edges, np.nan)[below] == records["score"])

    totals = np.zeros((2 * len(edges) + 1, cells.shape[0], 2))  # By range, slice and class.
    for records, ranges in ranged_blocks():
        for slice_numbers in cells.slices_of(records):
            places = (ranges * cells.shape[0] + slice_numbers) * 2 + records["label"]
            totals += np.bincount(places, _weights(records), totals.size).reshape(totals.shape)
    totals = sum_over(comm, totals)
    lower = np.cumsum(totals, axis=0) - totals
    lower[1::2] += totals[1::2] / 2

    def to_sort() -> Iterator[tuple[Array, Array]]:
        for records, ranges in ranged_blocks():
            by_class = _by_class(records, _weights(records))
            for slice_numbers in cells.slices_of(records):
                placements = lower[ranges, slice_numbers, 1 - records["label"]]
                terms = [*by_class, *(weights * placements for weights in by_class)]
                cells.add(sums, slice_numbers, records["bucket"], terms)
            inner = np.flatnonzero(ranges % 2 == 0)
            yield records.take(inner), ranges[inner] // 2

    for part in partitioned(comm, to_sort(), dtype, parts):
        for records, slice_numbers in _by_slice(cells, part.take(np.argsort(part["score"]))):
            placed = _weights(records) * _placements(records, _starts(slice_numbers))
            cells.add(sums[2:], slice_numbers, records["bucket"], _by_class(records, placed))
    return _estimate(sum_over(comm, sums))


def group_auc(predictions: Predictions, cells: Cells) -> Estimate:
    """A collective that returns the mean of each user's own AUC in a slice, weighed by the user's samples.

    Users of one class are left out.
    """
    comm, groups, parts = cells.comm, cells.groups, part_count(cells.comm, cells.total)
    assert groups is not None
    dtype, sums = _record_type(predictions, cells, ("group", "i8")), np.zeros((2, *cells.shape))

    def by_user() -> Iterator[tuple[Array, Array]]:
        for rows in cells.blocks():
            records = _records(predictions, cells, rows, dtype)
            records["group"] = groups[rows]
            yield records, (mix(groups[rows].view(np.uint64)) % np.uint64(parts)).astype(np.intp)

    for part in partitioned(comm, by_user(), dtype, parts):
        ordered = part.take(np.lexsort((part["score"], part["group"])))
        for records, slice_numbers in _by_slice(cells, ordered):
            starts = _starts(slice_numbers) | _starts(records["group"])
            misses, hits = _by_class(records, _weights(records))
            negative, positive, wins = (
                np.bincount(np.cumsum(starts) - 1, term)
                for term in (misses, hits, hits * _placements(records, starts))
            )
            both = positive * negative > 0
            total, firsts = (positive + negative)[both], np.flatnonzero(starts)[both]
            terms = [total * wins[both] / (positive * negative)[both], total]
            cells.add(sums, slice_numbers[firsts], records["bucket"][firsts], terms)
    return estimates_of(lambda terms: {"gauc": ratio(*terms)}, sum_over(comm, sums))["gauc"]


def _record_type(predictions: Predictions, cells: Cells, *further: tuple[str, str]) -> np.dtype:
    is_weighted = any(cells.comm.gather(lambda: predictions.has_weights))
    weight = [("weight", "f4")] if is_weighted else []
    return np.dtype([*further, ("score", "f4"), *weight, ("label", "u1"), *cells.fields])


def _records(predictions: Predictions, cells: Cells, rows: slice, dtype: np.dtype) -> Array:
    records = cells.records(rows, dtype)
    records["score"], records["label"] = predictions.scores[rows], predictions.labels[rows]
    if "weight" in (dtype.names or ()):
        records["weight"] = predictions.weights(rows)
    return records


def _weights(records: Array) -> Array:
    is_weighted = "weight" in (records.dtype.names or ())
    return records["weight"].astype(np.float64) if is_weighted else np.ones(len(records))


def _by_class(records: Array, values: Array) -> list[Array]:
    """Returns the values of the negatives, and those of the positives, each with zeros for the others."""
    positives = values * records["label"]
    return [values - positives, positives]


def _by_slice(cells: Cells, records: Array) -> Iterator[tuple[Array, Array]]:
    """Yields the records and their slices for each slicing, slice after slice but otherwise in order."""
    for slice_numbers in cells.slices_of(records) if len(records) else ():
        order = np.argsort(slice_numbers, kind="stable")
        yield records.take(order), slice_numbers[order]


def _starts(values: Array) -> Array:
    """Returns which values differ from the one before."""
    return np.append(True, values[1:] != values[:-1])


def _placements(records: Array, starts: Array) -> Array:
    """Returns each record's placement within its stretch. A stretch begins at a start, and is sorted."""
    new_tie = starts | _starts(records["score"])
    ties = np.cumsum(new_tie) - 1
    tied = np.bincount(2 * ties + records["label"], _weights(records), 2 * ties[-1] + 2).reshape(
        -1, 2
    )
    below, opens = np.cumsum(tied, axis=0) - tied, starts[new_tie]
    below += tied / 2 - below[opens].take(np.cumsum(opens) - 1, axis=0)
    return below.ravel()[2 * ties + 1 - records["label"]]


def _estimate(sums: Array) -> Estimate:
    """To leave a bucket out, it keeps the others' placements as they are. That is right to first order."""
    negative, positive, _, wins = totals = sums.sum(axis=-1, keepdims=True)
    whole = ratio(wins, positive * negative)
    other_negative, other_positive, other_losses, other_wins = totals - sums
    by_positives = ratio(other_wins, other_positive * negative)
    by_negatives = 1 - ratio(other_losses, other_negative * positive)
    return Estimate(whole[:, 0], by_positives + by_negatives - whole, np.asarray(sums.any(axis=0)))
