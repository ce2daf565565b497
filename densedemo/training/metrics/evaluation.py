"""Chooses each label's metrics by its loss, feeds them, and names their results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.data.names import GROUP
from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.hashing import salt, signed
from densedemo.layers.retrieval import LOG_PROBABILITY
from densedemo.runtime.group import ProcessGroup
from densedemo.training.labels import Labels, Term
from densedemo.training.metrics import pointwise
from densedemo.training.metrics.ranking import DEFAULT_RECALLS, RECALL, RankingMetrics, Recall

Wanted = Sequence[str] | Mapping[str, Sequence[str]] | None


class Evaluation:
    """One pass over some data. Its first batch shows which labels there are."""

    def __init__(
        self, labels: Labels, wanted: Wanted = None, group: str | None = None, ranked_among: int = 1
    ) -> None:
        """With `ranked_among`, so many consecutive samples are a positive and its negatives."""
        self._labels, self._wanted, self._group = labels, wanted, group
        self._ranked_among, self._metrics = ranked_among, dict[str | None, Any]()
        self._is_finite, self._error = True, ""

    def names_for(self, x: Any, y: Any, outputs: Any) -> list[str]:
        """Of the results, on batches like this one."""
        self._begin(x, self._labels.terms(y, outputs, None))
        return [self._named(n, label) for label, each in self._metrics.items() for n in each.names]

    def update(self, x: Any, y: Any, weights: Any, outputs: Any) -> None:
        """Takes tensors. An error waits for `result`, where all processes can raise it."""
        try:
            terms = self._labels.terms(y, outputs, weights)
            if not self._metrics:
                self._begin(x, terms)
            groups = _as_numbers(x[self._group]) if self._group else None
            for term in (term for term in terms if term.label in self._metrics):
                given = tf.nest.map_structure(_as_array, (term.y, term.output, term.weights))
                self._is_finite &= _is_finite(given[1])
                self._metrics[term.label].update(*given, groups)
        except DenseDemoError as error:
            self._error = self._error or str(error)

    def result(self, comm: ProcessGroup) -> dict[str, float]:
        """A collective."""
        errors, finite = zip(*comm.gather(lambda: (self._error, self._is_finite)), strict=True)
        if error := next(
            filter(None, errors), "" if self._metrics else "there is no batch to evaluate on."
        ):
            raise SharedError(error)
        if not all(finite):
            raise DivergedError("the evaluation loss is not finite. Lower --learning_rate.")
        results = {label: each.result(comm) for label, each in self._metrics.items()}
        return {self._named(n, label): v for label, own in results.items() for n, v in own.items()}

    def _named(self, metric: str, label: str | None) -> str:
        return f"{metric}/{label}" if self._has_several else metric

    def _begin(self, x: Any, terms: Sequence[Term]) -> None:
        columns, wanted = list(x) if isinstance(x, Mapping) else [], self._wanted
        if self._group and self._group not in columns:
            raise DenseDemoError(f"group is {self._group!r}, and the batches have {columns}.")
        self._group, self._has_several = (
            self._group or (GROUP if GROUP in columns else None),
            len(terms) > 1,
        )
        labels = [term.label for term in terms]
        for label in wanted if isinstance(wanted, Mapping) else ():
            if label not in labels:
                raise DenseDemoError(f"metrics names {label!r}, and the labels are {labels}.")
        chosen = {}
        for term in terms:
            if isinstance(wanted, Mapping) and term.label not in wanted:
                continue
            names = wanted[term.label or ""] if isinstance(wanted, Mapping) else wanted
            names = [names] if isinstance(names, str) else names
            if names and not isinstance(wanted, Mapping):
                names = [name for name in names if term.label in _suited(terms, name)]
                if not names:
                    continue
            chosen[term.label] = self._metrics_for(term, names)
        self._metrics = chosen

    def _metrics_for(self, term: Term, names: Sequence[str] | None) -> Any:
        if term.kind == "retrieval":
            for name in (name for name in names or () if not RECALL.fullmatch(name)):
                raise DenseDemoError(f"a retrieval model's metrics are recall_at_K, not {name!r}.")
            return Recall(names or DEFAULT_RECALLS)
        if self._ranked_among > 1:
            return RankingMetrics(self._ranked_among)
        if names is None and term.kind is None:
            raise DenseDemoError(
                f"the loss of {term} does not tell which metrics suit it. Name some."
            )
        names = names or [
            n for n in pointwise.DEFAULTS[term.kind or "real"] if n != "gauc" or self._group
        ]
        for name in (name for name in names if name not in pointwise.NAMES):
            raise DenseDemoError(
                f"unknown metric {name!r} for {term}; choose from {', '.join(pointwise.NAMES)}. "
                "recall_at_K needs a RetrievalLoss."
            )
        if "gauc" in names and not self._group:
            raise DenseDemoError(
                "gauc needs each sample's user: pass `group`, or convert with --group."
            )
        return pointwise.LabelMetrics(names, term.kind, str(term))


def _suited(terms: Sequence[Term], metric: str) -> list[str | None]:
    """The labels whose losses call for this metric; or all, if none does."""
    suited = [term for term in terms if metric in pointwise.DEFAULTS.get(term.kind or "", [metric])]
    return [term.label for term in suited or terms]


def _as_array(tensor: Any) -> Any:
    """NumPy has no bfloat16 of its own."""
    if tensor is None:
        return None
    is_narrow = tensor.dtype.is_floating and tensor.dtype.size < 4
    return (tf.cast(tensor, tf.float32) if is_narrow else tensor).numpy()


def _as_numbers(groups: Any) -> np.ndarray:
    if not isinstance(groups, tf.Tensor) or groups.shape[1:].num_elements() != 1:
        raise DenseDemoError(f"a group is one id for each sample, not {groups.shape}.")
    ids = groups.numpy().ravel()
    return (
        ids if groups.dtype.is_integer else np.array([signed(salt(each)) for each in ids], np.int64)
    )


def _is_finite(outputs: Any) -> bool:
    named = outputs if isinstance(outputs, Mapping) else {"": outputs}
    return all(np.isfinite(each).all() for name, each in named.items() if name != LOG_PROBABILITY)
