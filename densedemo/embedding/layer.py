"""The Keras layer through which a model reads its tables."""

import json
import uuid
from collections.abc import Mapping, MutableMapping
from dataclasses import asdict
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest
from densedemo.embedding import snapshot
from densedemo.embedding.anchor import Anchor
from densedemo.embedding.context import current, current_or_none
from densedemo.embedding.keras_bridge import deferring_checks
from densedemo.embedding.lookup.features import Input, is_sequence, output_shape, tables_under
from densedemo.embedding.lookup.sequences import KeyMask
from densedemo.embedding.lookup.structure import InputConfig, Structure
from densedemo.embedding.placeholder import current_placeholder
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.interface import all_of
from densedemo.kernels.requests import Request


@keras.saving.register_keras_serializable(package="densedemo")
class Embedding(keras.layers.Layer):
    """Looks keys up in sharded tables. Every worker must call it, in the same order.

    Args:
        tables: a Table, or a list or dict with one for each feature. Keys, weights and outputs
            take the same form. A `Packed` stands for several features in one tensor. All features
            of a call travel in one exchange.
        combiner: None, "sum", "mean" or "sqrtn"; one for all, or one for each feature. It
            reduces the last axis. Without one, ragged and sparse keys give sequences `[samples, longest,
            width]`, with the mask that Keras's attention and recurrent layers take.
        padding_key: a key that stands for none; one for all, or one for each feature. It reads zeros,
            counts in no bag, is masked in a sequence, and never gets a row.
        ragged: sequences stay ragged, and so cost by their real lengths.

    Example:
        layer = densedemo.Embedding({"item": items, "history": items}, {"history": "mean"})
        vectors = layer({"item": item, "history": history}, weights={"history": recency})
    """

    def __init__(
        self,
        tables: Nest,
        combiner: Nest = None,
        *,
        padding_key: Nest = None,
        ragged: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._structure = Structure(tables, combiner, padding_key, ragged)
        self.supports_jit = False
        with keras.name_scope(self.name):
            self._anchor = Anchor(self.tables, current, _weights_being_counted)
        self._anchor.trainable = self.trainable
        # A `tf.train.Checkpoint` stores these two under the names of the attributes.
        self._rows = _SavedRows(self.tables)
        self._no_export = snapshot.NotInSavedModels()
        self.built = True

    @property
    def tables(self) -> list[Table]:
        """The layer's distinct tables."""
        inputs = self._structure.inputs
        return list(dict.fromkeys(t for config in inputs for t in tables_under(config.table)))

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        context = current_or_none()
        return [*super().metrics, *(context.keras.step_metrics() if context else [])]

    def __call__(self, keys: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        # Keras would take a nested list of numbers for as many inputs.
        if self._structure.kind is None and isinstance(keys, list | tuple):
            keys = np.asarray(keys)
        return super().__call__(keys, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(self, keys: Nest, weights: Nest = None, training: bool | None = None) -> Nest:
        """Keys are integers or strings: dense, ragged or sparse. Weights have their kind and shape."""
        structure = self._structure
        flat_keys = structure.flatten(keys, "keys")
        flat_weights = structure.flatten_optional(weights, "weights")
        placeholder = current_placeholder()
        kernels = None if placeholder else current().engine.dense_kernels
        inputs = [
            Input(config, its_keys, its_weights, kernels)
            for config, its_keys, its_weights in zip(
                structure.inputs, flat_keys, flat_weights, strict=True
            )
        ]
        features = [feature for given in inputs for feature in given.features]
        if placeholder:
            requests = [feature.request for feature in features]
            vectors = placeholder.look_up(self, all_of(Request, requests))
        else:
            with deferring_checks(current().keras.step()):
                wire = tf.as_dtype(self.compute_dtype)
                vectors = self._anchor.look_up(features, bool(training), wire)
        remaining = iter(vectors)
        outputs = [given.output(list(islice(remaining, len(given.features)))) for given in inputs]
        return structure.pack([tf.cast(output, self.compute_dtype) for output in outputs])

    def compute_output_spec(
        self, keys: Nest, weights: Nest = None, training: bool | None = None
    ) -> Nest:
        def spec(config: InputConfig, keys: keras.KerasTensor) -> keras.KerasTensor:
            shape = output_shape(keys, config.table, config.combiner)
            if config.ragged and is_sequence(keys, config.combiner):
                return keras.KerasTensor(shape, self.compute_dtype, ragged=True)
            return keras.KerasTensor(shape, self.compute_dtype)

        return self._structure.map(spec, keys)

    def compute_mask(self, keys: Nest, previous_mask: Nest = None) -> Nest:
        def mask(config: InputConfig, keys: Nest) -> Nest:
            if is_sequence(keys, config.combiner):
                is_masked = not config.ragged
            else:
                is_padded = config.padding_key is not None and len(keys.shape) > 1
                is_masked = is_padded and not config.combiner and isinstance(config.table, Table)
            return KeyMask(config.padding_key)(keys) if is_masked else None

        return self._structure.map(mask, keys)

    def get_config(self) -> dict[str, Any]:
        structure, tables = self._structure, self.tables
        numbers = {table: i for i, table in enumerate(tables)}
        tokens = current().state_of(_TableTokens)

        def encode(table: Table | Packed) -> int | str:
            if isinstance(table, Table):
                return numbers[table]
            return json.dumps([[numbers[member] for member in table.tables], table.bag_sizes])

        return {
            **super().get_config(),
            "tables": [asdict(table) | {"token": tokens.token_of(table)} for table in tables],
            "features": structure.pack([encode(config.table) for config in structure.inputs]),
            "combiner": structure.pack([config.combiner for config in structure.inputs]),
            "padding_key": structure.pack([config.padding_key for config in structure.inputs]),
            "ragged": structure.inputs[0].ragged,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Embedding":
        config = dict(config)
        tokens = current().state_of(_TableTokens)
        tables = [tokens.copy_for(config["name"], **fields) for fields in config.pop("tables")]

        def decode(encoded: int | str) -> Table | Packed:
            if isinstance(encoded, int):
                return tables[encoded]
            numbers, bag_sizes = json.loads(encoded)
            return Packed([tables[i] for i in numbers], bag_sizes)

        features = config.pop("features")
        if isinstance(features, Mapping):  # Keras's `map_structure` would not keep its order.
            return cls({name: decode(encoded) for name, encoded in features.items()}, **config)
        return cls(keras.tree.map_structure(decode, features), **config)

    def save_own_variables(self, store: MutableMapping[str, Array]) -> None:
        for name, array in self._rows.save().items():
            store[name] = array

    def load_own_variables(self, store: Mapping[str, Array]) -> None:
        self._rows.load({name: np.asarray(store[name]) for name in store.keys()})  # noqa: SIM118


def structure_of(layer: Embedding) -> Structure:
    """Returns how a layer's keys, weights and outputs are arranged."""
    return layer._structure


class _SavedRows(snapshot.CheckpointedArrays):
    """A layer's tables with their optimizer state, in Keras's files and TensorFlow's checkpoints."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables = tables

    def save(self) -> dict[str, Array]:
        context = current()
        if context.process_count > 1:
            raise DenseDemoError(
                "Keras and TensorFlow would save only this process's rows. Call densedemo.save or "
                "densedemo.save_weights in every process instead, or use densedemo.CheckpointCallback."
            )
        store = context.engine.store
        return snapshot.as_arrays([snapshot.Snapshot.take(store, t, True) for t in self._tables])

    def load(self, arrays: Mapping[str, Array]) -> None:
        snapshot.restore_all(current().engine.store, self._tables, snapshot.from_arrays(arrays))


def _weights_being_counted() -> list[keras.Variable] | None:
    """Returns the weights that Keras is counting, if any. A weight has its shape before `init` too."""
    context = current_or_none()
    weights = context.keras.weights_being_counted() if context else None
    return None if weights is None else list(weights)


class _TableTokens:
    """Names each table in configs by a token, so that layers which shared a table share its copy."""

    def __init__(self) -> None:
        self._tokens: WeakKeyDictionary[Table, str] = WeakKeyDictionary()
        # Each copy has the token of its original, and the names of the layers that use it.
        self._copies: WeakKeyDictionary[Table, tuple[str | None, set[str]]] = WeakKeyDictionary()

    def token_of(self, table: Table) -> str:
        return self._tokens.setdefault(table, uuid.uuid4().hex)

    def copy_for(self, layer: str, token: str | None = None, **fields: Any) -> Table:
        """Returns the copy that the model's other layers have. A repeated layer starts a new model."""
        copies = [(t, layers) for t, (origin, layers) in self._copies.items() if origin == token]
        if token and copies and layer not in copies[-1][1]:
            table, layers = copies[-1]
        else:
            table, layers = Table(**fields), set()
            self._copies[table] = (token, layers)
        layers.add(layer)
        return table
