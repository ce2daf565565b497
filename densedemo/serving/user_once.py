"""Rewires a functional model, so that what depends on the user alone is computed once for all candidates.

The new model shares its layers with the old, and takes the same batch: one sample for each candidate, with
each user's samples in a row. A layer whose inputs all come from the user gets one sample of each user, and
its outputs are repeated only where a layer needs them beside a candidate's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.embedding.layer import Embedding, structure_of
from densedemo.embedding.lookup.features import tables_under
from densedemo.embedding.lookup.structure import InputConfig
from densedemo.embedding.placeholder import Answer, answered_by
from densedemo.embedding.table import Packed, Table
from densedemo.kernels.requests import Request
from densedemo.layers.recurrent import SequenceGRU
from densedemo.layers.sequences import TargetAttention
from densedemo.serving import shared_history


@dataclass(frozen=True)
class Candidates:
    """The shape of a batch: so many `users`, with so many candidates `each`. Both are int64."""

    users: Tensor
    each: Tensor

    def repeated(self, values: Tensor) -> Tensor:
        """Returns each user's rows once for each of the user's candidates."""
        is_ragged = isinstance(values, tf.RaggedTensor)
        count = tf.cast(values.nrows(), tf.int64) if is_ragged else tf.shape(values, tf.int64)[0]
        by_user = tf.reshape(tf.range(count), [self.users, 1, -1])
        return _rows(values, tf.reshape(tf.tile(by_user, [1, self.each, 1]), [-1]))

    def firsts(self, values: Tensor) -> Tensor:
        """Returns the row of each user's first candidate."""
        return _rows(values, tf.range(self.users) * self.each)


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    """Does what `tf.gather` does, which copies the items of ragged rows number by number."""
    if not isinstance(values, tf.RaggedTensor):
        return tf.gather(values, rows)
    items = tf.ragged.range(
        tf.gather(values.row_starts(), rows), tf.gather(values.row_limits(), rows)
    )
    return items.with_values(tf.gather(values.values, items.values))


class UserOnce:
    """The rewired `model`, which is called within `ranking`.

    Args:
        of_user: by the name of an input, whether it is the user's: as a whole, or for each of its columns.
    """

    def __init__(self, model: keras.Model, of_user: Mapping[str, bool | Sequence[bool]]) -> None:
        # These go by a tensor of the new model, which they keep alive: its form with a row for each user,
        # and which of its columns are the user's.
        self._once: dict[int, tuple[keras.KerasTensor, keras.KerasTensor]] = {}
        self._columns: dict[int, tuple[keras.KerasTensor, Array]] = {}
        self._requests_of_user: dict[keras.Layer, list[bool]] = {}
        inputs = keras.tree.map_structure(_like, model.input)
        by_name = (
            inputs
            if isinstance(inputs, Mapping)
            else {t.name: t for t in keras.tree.flatten(inputs)}
        )
        for name, tensor in by_name.items():
            self._note_columns(tensor, np.asarray(of_user.get(name, False)))
        self.model = keras.models.clone_model(
            keras.Model(model.input, model.output),
            clone_function=lambda operation: operation,
            input_tensors=inputs,
            call_function=self._call,
        )

    @contextmanager
    def ranking(self, candidates: Candidates, answer: Answer) -> Iterator[None]:
        """Lets the model be called on a batch of this shape, with its lookups going to `answer`."""
        self._candidates = candidates
        of_user: list[Request[Table]] = []

        def note(layer: keras.Layer, requests: list[Request[Table]]) -> None:
            marks = zip(requests, self._requests_of_user.get(layer, ()), strict=False)
            of_user[:] = [request for request, is_of_user in marks if is_of_user]

        def answer_once(request: Request[Table]) -> Tensor:
            if not any(request is each for each in of_user):
                return answer(request)
            if request.splits is None:
                return candidates.repeated(
                    answer(replace(request, keys=candidates.firsts(request.keys)))
                )
            bags = candidates.firsts(tf.RaggedTensor.from_row_splits(request.keys, request.splits))
            return candidates.repeated(
                answer(replace(request, keys=bags.values, splits=bags.row_splits))
            )

        with answered_by(answer_once, note):
            yield

    def _call(self, operation: keras.Operation, *args: Nest, **kwargs: Nest) -> Nest:
        """Adds an operation to the new model, and returns its outputs with a row for each candidate."""
        if all(id(tensor) in self._once for tensor in _tensors_in((args, kwargs))):
            once_args, once_kwargs = keras.tree.map_structure(self._for_each_user, (args, kwargs))
            outputs = operation(*once_args, **once_kwargs)
            if all(t.shape[:1] == (None,) and not t.sparse for t in _tensors_in(outputs)):
                return keras.tree.map_structure(self._for_each_candidate, outputs)
        if isinstance(operation, Embedding):
            return self._look_up(operation, *args, **kwargs)
        output = operation(*args, **kwargs)
        if shortcut := self._on_shared_history(operation, args, kwargs):
            function, inputs = shortcut
            return _Function(partial(function, operation), output)(*inputs)
        if (columns := self._columns_after(operation, args, output)) is not None:
            self._note_columns(output, columns)
        return output

    def _on_shared_history(
        self, layer: keras.Operation, args: Nest, kwargs: Nest
    ) -> tuple[Callable[..., Tensor], list[keras.KerasTensor]] | None:
        """Returns a function that does a layer's work with the user's history given once, and its inputs."""
        inputs = _tensors_in((args, kwargs))
        if type(layer) not in (TargetAttention, SequenceGRU) or len(inputs) != 2:
            return None
        if {layer.compute_dtype, *(tensor.dtype for tensor in inputs)} != {"float32"}:
            return None
        first, second = inputs
        if type(layer) is TargetAttention and second.ragged and id(second) in self._once:
            return shared_history.attend, [first, self._for_each_user(second)]
        if type(layer) is SequenceGRU and not layer.return_sequences and id(first) in self._once:
            are_ragged = first.ragged and second.ragged
            return (
                (shared_history.evolve, [self._for_each_user(first), second])
                if are_ragged
                else None
            )
        return None

    def _look_up(self, layer: Embedding, keys: Nest, weights: Nest = None, **kwargs: Nest) -> Nest:
        """The features of one call need not have equally many samples, so each goes its own way."""
        structure = structure_of(layer)
        all_keys = structure.flatten(keys, "keys")
        all_weights = structure.flatten_optional(weights, "weights")
        pairs = [list(pair) for pair in zip(all_keys, all_weights, strict=True)]
        are_once = [all(id(t) in self._once for t in _tensors_in(pair)) for pair in pairs]
        features = [
            self._features_of_user(c, *pair)
            for c, pair in zip(structure.inputs, pairs, strict=True)
        ]
        for pair, is_once, of_user in zip(pairs, are_once, features, strict=True):
            if is_once:
                pair[:], of_user[:] = map(self._for_each_user, pair), False
        # The requests of a layer's several calls cannot be told apart.
        is_first_call = layer not in self._requests_of_user
        self._requests_of_user[layer] = np.concatenate(features).tolist() if is_first_call else []
        new_keys, new_weights = (structure.pack(list(each)) for each in zip(*pairs, strict=True))
        if weights is not None:
            kwargs["weights"] = new_weights
        outputs = list(structure.flatten(layer(new_keys, **kwargs), "outputs"))
        for i, (config, of_user) in enumerate(zip(structure.inputs, features, strict=True)):
            if are_once[i]:
                outputs[i] = self._for_each_candidate(outputs[i])
            elif of_user.any():
                widths = [table.width for table in tables_under(config.table)]
                self._note_columns(outputs[i], np.repeat(of_user, widths))
        return structure.pack(outputs)

    def _features_of_user(self, config: InputConfig, keys: Nest, weights: Nest) -> Array:
        """Returns which of an input's features are the user's, where it packs them with a candidate's."""
        count = len(tables_under(config.table))
        is_plain = weights is None and config.padding_key is None
        if isinstance(config.table, Packed) and is_plain and not config.table.bag_sizes:
            return self._columns_of(keys).copy()
        return np.zeros(count, bool)

    def _columns_after(self, operation: keras.Operation, args: Nest, output: Nest) -> Array | None:
        """Returns which columns of an output are the user's, if the operation only joins or picks columns."""
        kind, parts = type(operation), _tensors_in(args)
        if not kind.__module__.startswith("keras.") or len(getattr(output, "shape", ())) == 0:
            return None
        if any(None in tensor.shape[1:] for tensor in (*parts, output)):
            return None
        is_along_columns = getattr(operation, "axis", None) in (1, 1 - len(output.shape))
        if kind.__name__ == "Stack" and is_along_columns:
            return np.array([id(part) in self._once for part in parts])
        if kind.__name__ == "Concatenate" and is_along_columns:
            return np.concatenate(list(map(self._columns_of, parts)))
        key: Nest = args[-1] if kind.__name__ == "GetItem" and len(parts) == 1 else ()
        is_pick = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], slice | int)
        if is_pick and key[0] == slice(None):
            picked = self._columns_of(parts[0])[key[1]]
            return picked if picked.ndim else np.asarray(picked)
        return None

    def _columns_of(self, tensor: keras.KerasTensor) -> Array:
        whole = np.full(tensor.shape[1], id(tensor) in self._once)
        return self._columns.get(id(tensor), (tensor, whole))[1]

    def _note_columns(self, tensor: keras.KerasTensor, of_user: Array) -> None:
        if of_user.all() and not tensor.sparse:
            firsts = _Function(lambda values: self._candidates.firsts(values), tensor)
            self._once[id(tensor)] = tensor, firsts(tensor)
        elif of_user.any():
            self._columns[id(tensor)] = tensor, of_user

    def _for_each_user(self, value: Nest) -> Nest:
        return self._once[id(value)][1] if isinstance(value, keras.KerasTensor) else value

    def _for_each_candidate(self, value: Nest) -> Nest:
        if not isinstance(value, keras.KerasTensor):
            return value
        repeated = _Function(lambda values: self._candidates.repeated(values), value)(value)
        self._once[id(repeated)] = repeated, value
        return repeated


class _Function(keras.Operation):
    """A function whose output has the shape and type of `like`. Keras leaves it out if nothing uses that."""

    def __init__(self, function: Callable[..., Tensor], like: keras.KerasTensor) -> None:
        super().__init__()
        self._function, self._like = function, like

    def compute_output_spec(self, *_: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self._like.shape, self._like.dtype, ragged=self._like.ragged)

    def call(self, *inputs: Tensor) -> Tensor:
        return self._function(*inputs)


def _like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    kinds = {"ragged": tensor.ragged, "sparse": tensor.sparse}
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name, **kinds)


def _tensors_in(values: Nest) -> list[keras.KerasTensor]:
    return [value for value in keras.tree.flatten(values) if isinstance(value, keras.KerasTensor)]
