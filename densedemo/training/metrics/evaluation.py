"""Chooses each label's metrics by its loss, feeds them, and names their results."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.names import GROUP
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.hashing import salt, signed
from densedemo.layers.retrieval import LOG_PROBABILITY
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs import batches
from densedemo.training.labels import Labels, Term
from densedemo.training.metrics import next_item, pointwise
from densedemo.training.metrics.cells import Cells, Estimate, Slicing
from densedemo.training.metrics.columns import Column
from densedemo.training.metrics.ranking import DEFAULT_RECALLS, RECALL, RankingMetrics, Recall

Wanted = Sequence[str] | Mapping[str, Sequence[str]] | None
LabelMetrics = pointwise.LabelMetrics | RankingMetrics | Recall | next_item.NextItemMetrics


class Evaluation:
    """The metrics of one pass over some data, whose first batch shows which labels there are.

    Args:
        wanted, group: `metrics` and `group` of `Trainer.evaluate`.
        ranked_among: so many consecutive samples are a positive and its negatives. They count as one.

    Attributes:
        checksums: by label, that of this process's labels and weights.
    """

    def __init__(
        self, labels: Labels, wanted: Wanted = None, group: str | None = None, ranked_among: int = 1
    ) -> None:
        self._labels = labels
        self._wanted = wanted
        self._group = group
        self._ranked_among = ranked_among
        self._metrics: dict[str | None, LabelMetrics] = {}
        self._has_several_labels = False
        self._is_finite = True
        self._error = ""
        self._count = 0
        self._groups = Column(np.int64)
        self.checksums: dict[str | None, tuple[int, int]] = {}

    @property
    def depth(self) -> int:
        """How many of each query's best items the metrics of a next-item model need."""
        wanted = self._wanted
        lists = wanted.values() if isinstance(wanted, Mapping) else [wanted]
        return next_item.depth_for(
            [n for names in lists for n in _as_list(names) or next_item.DEFAULTS]
        )

    def names_for(self, x: Nest, y: Nest, outputs: Nest) -> list[str]:
        """Returns the names of the results on batches like this one."""
        self._begin(x, self._labels.terms(y, outputs, None))
        return [self.name_of(n, label) for label, m in self._metrics.items() for n in m.names]

    def update(self, x: Nest, y: Nest, weights: Nest, outputs: Nest) -> None:
        """Adds a batch of tensors. An error waits for `check`, where all processes can raise it."""
        try:
            terms = self._labels.terms(y, outputs, weights)
            if not self._metrics:
                self._begin(x, terms)
            self._count += int(batches.size_of(x)) // self._ranked_among
            if self._group:
                self._groups.append(_as_numbers(x[self._group])[:: self._ranked_among])
            for term in terms:
                if term.label in self._metrics:
                    given = (term.y, term.output, term.weights)
                    labels, output, label_weights = tf.nest.map_structure(_as_array, given)
                    self._is_finite &= _is_finite(output)
                    self._metrics[term.label].update(labels, output, label_weights)
                    # Two models may have different keys for the same held-out item.
                    compared = np.zeros(len(labels)) if term.kind == "next_item" else labels
                    self._add_to_checksums(term.label, compared, label_weights)
        except DenseDemoError as error:
            self._error = self._error or str(error)

    def check(self, comm: ProcessGroup) -> None:
        """A collective that raises what went wrong in any process's pass. Call it before `estimates`."""
        errors, are_finite = zip(*comm.gather(lambda: (self._error, self._is_finite)), strict=True)
        if any(errors):
            raise SharedError(next(filter(None, errors)))
        if not self._metrics:
            raise SharedError("there is no batch to evaluate on.")
        if not all(are_finite):
            raise DivergedError(
                "the evaluation loss is not finite. Train with a lower --learning_rate."
            )

    def cells(
        self, comm: ProcessGroup, slicings: Sequence[Slicing] = (), resampled: bool = False
    ) -> Cells:
        """A collective that returns the cells of this pass's samples."""
        return Cells(comm, self._count, self._groups if self._group else None, slicings, resampled)

    def estimates(self, cells: Cells) -> dict[str | None, dict[str, Estimate]]:
        """A collective that returns each label's metrics. The cells may be those of an earlier pass."""
        return {label: metrics.estimates(cells) for label, metrics in self._metrics.items()}

    def curves(self, cells: Cells) -> dict[str | None, dict[str, list[list[float]]]]:
        """A collective that returns the curves of each label that has any."""
        return {
            label: metrics.curves(cells)
            for label, metrics in self._metrics.items()
            if isinstance(metrics, pointwise.LabelMetrics)
        }

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        """Returns the metrics of all processes' samples. It is a collective."""
        self.check(comm)
        return {
            self.name_of(metric, label): float(estimate.values[0])
            for label, estimates in self.estimates(self.cells(comm)).items()
            for metric, estimate in estimates.items()
        }

    def name_of(self, metric: str, label: str | None) -> str:
        return f"{metric}/{label}" if self._has_several_labels else metric

    def _add_to_checksums(self, label: str | None, labels: Array, weights: Array | None) -> None:
        columns = labels, np.ones(len(labels)) if weights is None else weights
        earlier = self.checksums.get(label, (0, 0))
        first, second = map(
            zlib.crc32, (np.asarray(c, np.float32).tobytes() for c in columns), earlier
        )
        self.checksums[label] = first, second

    def _begin(self, x: Nest, terms: Sequence[Term]) -> None:
        """Chooses the column of users, and each label's metrics."""
        columns = list(x) if isinstance(x, Mapping) else []
        if self._group and self._group not in columns:
            raise DenseDemoError(f"group is {self._group!r}, and the batches have {columns}.")
        self._group = self._group or (GROUP if GROUP in columns else None)
        self._has_several_labels = len(terms) > 1
        self._metrics = {
            term.label: self._metrics_for(term, names) for term, names in self._choose(terms)
        }

    def _choose(self, terms: Sequence[Term]) -> list[tuple[Term, Sequence[str] | None]]:
        """Returns the terms to evaluate, with the names of their metrics, or None for the defaults."""
        wanted, labels = self._wanted, [term.label for term in terms]
        if isinstance(wanted, Mapping):
            if unknown := [label for label in wanted if label not in labels]:
                raise DenseDemoError(f"metrics names {unknown[0]!r}, and the labels are {labels}.")
            return [(t, _as_list(wanted[t.label or ""])) for t in terms if t.label in wanted]
        if not (names := _as_list(wanted)):
            return [(term, names) for term in terms]
        chosen = [(t, [name for name in names if t.label in _suited(terms, name)]) for t in terms]
        return [(term, suited) for term, suited in chosen if suited]

    def _metrics_for(self, term: Term, names: Sequence[str] | None) -> LabelMetrics:
        if term.kind == "next_item":
            return next_item.NextItemMetrics(names or next_item.DEFAULTS)
        if term.kind == "retrieval":
            if wrong := [name for name in names or () if not RECALL.fullmatch(name)]:
                raise DenseDemoError(
                    f"a retrieval model's metrics are recall_at_K, not {wrong[0]!r}."
                )
            return Recall(names or DEFAULT_RECALLS)
        if self._ranked_among > 1:
            return RankingMetrics(self._ranked_among)
        if names is None and term.kind is None:
            raise DenseDemoError(
                f"the loss of {term} does not tell which metrics suit it. Name some."
            )
        defaults = pointwise.DEFAULTS[term.kind or "real"]
        names = names or [name for name in defaults if name != "gauc" or self._group]
        if unknown := [name for name in names if name not in pointwise.NAMES]:
            raise DenseDemoError(
                f"unknown metric {unknown[0]!r} for {term}; choose from {', '.join(pointwise.NAMES)}. "
                "recall_at_K needs a RetrievalLoss."
            )
        if "gauc" in names and not self._group:
            raise DenseDemoError(
                "gauc needs each sample's user: pass `group`, or convert with --group."
            )
        return pointwise.LabelMetrics(names, term.kind, str(term))


def _as_list(names: Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _suited(terms: Sequence[Term], metric: str) -> list[str | None]:
    """Returns the labels whose losses call for this metric, or all labels if none does."""
    suited = [term for term in terms if metric in pointwise.DEFAULTS.get(term.kind or "", [metric])]
    return [term.label for term in suited or terms]


def _as_array(tensor: Tensor | None) -> Array | None:
    """Converts a tensor, and widens 16-bit floats, because NumPy has no bfloat16 of its own."""
    if tensor is None:
        return None
    is_narrow = tensor.dtype.is_floating and tensor.dtype.size < 4
    return (tf.cast(tensor, tf.float32) if is_narrow else tensor).numpy()


def _as_numbers(groups: Tensor) -> Array:
    """Returns each sample's user as an integer. Strings are hashed."""
    if not isinstance(groups, tf.Tensor) or groups.shape[1:].num_elements() != 1:
        raise DenseDemoError(f"a group is one id for each sample, not {groups.shape}.")
    ids = groups.numpy().ravel()
    return (
        ids if groups.dtype.is_integer else np.array([signed(salt(name)) for name in ids], np.int64)
    )


def _is_finite(outputs: Nest) -> bool:
    named = outputs if isinstance(outputs, Mapping) else {"": outputs}
    return all(np.isfinite(v).all() for name, v in named.items() if name != LOG_PROBABILITY)
