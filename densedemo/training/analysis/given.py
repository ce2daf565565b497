"""The batches that a program has made itself, as the data of an analysis."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.converters import kept
from densedemo.data.names import GROUP
from densedemo.data.samples import Bags
from densedemo.errors import DenseDemoError
from densedemo.hashing import permute
from densedemo.runtime.group import ProcessGroup
from densedemo.training.analysis.data import (
    SHUFFLE,
    ColumnReader,
    KeyReader,
    Listener,
    aligned_lists,
    spelled,
)
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.key_checks import drawing_for
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.inputs.key_sources import FIRST_MARK


class GivenData:
    """An `EvaluationData` whose columns are the entries of `x`. An iterator serves only one pass."""

    def __init__(self, comm: ProcessGroup, data: Iterable[Nest], model: keras.Model) -> None:
        self._comm, self._data, self._model = comm, data, model

    def batches(self, listener: Listener | None = None) -> Iterator[Nest]:
        for batch in self._all():
            if listener:
                listener(batch[0])
            yield batch

    def column(self, name: str) -> ColumnReader:
        first = self._entry(name)
        if not isinstance(first, tf.Tensor) or first.shape[1:].num_elements() != 1:
            raise kept.holds_lists(name)

        def read(x: Nest) -> pa.Array:
            values = (
                tf.cast(x[name], tf.float32)
                if first.dtype.size == 2 and first.dtype.is_floating
                else x[name]
            )
            try:
                return spelled(values.numpy().ravel())
            except pa.ArrowInvalid as error:
                raise DenseDemoError(f"{name} has text that is not UTF-8.") from error

        return ColumnReader(read, first.dtype.is_floating)

    def keys(self, name: str, model: keras.Model) -> KeyReader:
        first, tables = self._entry(name), []
        if first.dtype == tf.int64 and not isinstance(first, tf.SparseTensor):
            marked = self._first[0] | {name: tf.zeros_like(first) + FIRST_MARK}
            lookups = KeyProbe(model, marked).keys_by_feature(marked)
            tables = list(dict.fromkeys(table for table, keys in lookups if FIRST_MARK in keys))

        def read(x: Nest) -> Bags:
            keys = x[name]
            if isinstance(keys, tf.RaggedTensor):
                keys = keys.merge_dims(1, -1)
                return Bags(keys.values.numpy(), keys.row_lengths().numpy())
            return Bags(keys.numpy().ravel(), np.full(len(keys), keys.shape[1:].num_elements()))

        return KeyReader(read, tables)

    def inputs_to_shuffle(self) -> list[list[str]]:
        x = self._comm.collectively(self._columns)
        taken = feeding.inputs_for(self._model, x)
        names = [n for n in x if n != GROUP and any(x[n] is t for t in tf.nest.flatten(taken))]
        lists = [name for name in names if isinstance(x[name], tf.RaggedTensor)]
        if sparse := [name for name in names if isinstance(x[name], tf.SparseTensor)]:
            raise DenseDemoError(
                f"{sparse[0]} is a sparse tensor, which is not shuffled. Make it ragged."
            )
        lengths = ({n: batch[0][n].row_lengths().numpy() for n in lists} for batch in self._all())
        singles = [[name] for name in names if name not in lists]
        return singles + (aligned_lists(self._comm, lengths) if lists else [])

    def shuffled(self, names: Sequence[str]) -> Iterator[Nest]:
        """Every process holds all samples of these inputs meanwhile."""
        own = [[batch[0][name] for name in names] for batch in self._all()]
        columns = [tf.concat(parts, 0) for parts in zip(*own, strict=True)]
        counts = self._comm.gather(lambda: int(batches.size_of(columns)))
        whole = dict(zip(names, map(self._of_all_processes, columns), strict=True))

        def mixed() -> Iterator[Nest]:
            start = sum(counts[: self._comm.process_index])
            for x, *rest in self._all():
                places = start + np.arange(batches.size_of(x))
                donors = permute(places, sum(counts), SHUFFLE)
                yield ({**x, **{name: tf.gather(whole[name], donors) for name in names}}, *rest)
                start += len(places)

        return mixed()

    @cached_property
    def _first(self) -> Nest:
        """The first batch, which an iterator still gives afterwards."""
        source = iter(self._data)
        with drawing_for(self._model):
            first = list(islice(source, 1))
        if source is self._data:
            self._data = chain(first, source)
        return batches.as_tensors(first[0]) if first else batches.empty_of(self._data)

    def _all(self) -> Iterator[Nest]:
        """Yields the batches. A dataset without any gives one of no samples."""
        is_empty = True
        for batch in self._data:
            is_empty = False
            yield batches.as_tensors(batch)
        if is_empty:
            yield batches.rows(self._first, 0, 0)

    def _columns(self) -> Mapping[str, Tensor]:
        if not isinstance(x := self._first[0], Mapping):
            raise DenseDemoError(
                "slices and importance go by name, so each batch's x must be a dict."
            )
        return x

    def _entry(self, name: str) -> Tensor:
        if name not in self._columns():
            raise DenseDemoError(
                f"slice_by names {name!r}, and the batches have {', '.join(self._columns())}. For any "
                "other column of a log, pass the Reader itself."
            )
        return self._columns()[name]

    def _of_all_processes(self, column: Tensor) -> Tensor:
        def joined(array: Array) -> Array:
            return np.concatenate(self._comm.gather_arrays(array))

        if self._comm.process_count == 1:
            return column
        if isinstance(column, tf.RaggedTensor):
            values = self._of_all_processes(column.values)
            return tf.RaggedTensor.from_row_lengths(values, joined(column.row_lengths().numpy()))
        if column.dtype != tf.string:
            return tf.constant(joined(column.numpy()))
        texts = tf.reshape(column, [-1])
        lengths = joined(tf.strings.length(texts).numpy())
        data = joined(np.frombuffer(b"".join(texts.numpy()), np.uint8)).tobytes()
        parts = tf.strings.substr(
            data, np.cumsum(lengths, dtype=np.int64) - lengths, lengths.astype(np.int64)
        )
        return tf.reshape(parts, [-1, *column.shape[1:]])
