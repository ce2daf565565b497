"""The Keras layer."""

import json
import uuid
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding import checks, snapshot
from densedemo.embedding.anchor import Anchor
from densedemo.embedding.context import current
from densedemo.embedding.lookup.features import Input, is_sequence, output_shape, tables_under
from densedemo.embedding.lookup.sequences import KeyMask, KeyOptions
from densedemo.embedding.lookup.structure import Structure
from densedemo.embedding.stand_in import current_stand_in
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.keras_compat import keras_step

# A config names each table by a token, so that layers which shared a table share its copy.
_tokens: WeakKeyDictionary[Table, str] = WeakKeyDictionary()
_copies: WeakKeyDictionary[Table, tuple[str, set[str]]] = WeakKeyDictionary()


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
        tables: Any,
        combiner: Any = None,
        *,
        padding_key: Any = None,
        ragged: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._structure = Structure(tables, combiner, padding_key, ragged)
        self.supports_jit = False
        with keras.name_scope(self.name):
            self._anchor = Anchor(self.tables, lambda: current().engine)
        self._anchor.trainable = self.trainable
        self._rows, self._no_export = _Rows(self.tables), snapshot.NotInSavedModels()
        self.built = True

    @property
    def tables(self) -> list[Table]:
        """The layer's distinct tables."""
        return list(dict.fromkeys(t for each in self._structure.tables for t in tables_under(each)))

    @property
    def metrics(self) -> list[Any]:
        step = keras_step.under_way()
        return [*super().metrics, *([step.metrics] if step and step.metrics else [])]

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras would take a nested list of numbers for as many inputs.
        if self._structure.kind is None and isinstance(keys, list | tuple):
            keys = np.asarray(keys)
        return super().__call__(keys, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(self, keys: Any, weights: Any = None, training: bool | None = None) -> Any:
        """Keys are integers or strings: dense, ragged or sparse. Weights have their kind and shape."""
        structure, stand_in = self._structure, current_stand_in()
        given = structure.flatten(keys, "keys"), structure.optional(weights, "weights")
        kernels = None if stand_in else current().engine.packed_kernels
        inputs = [
            Input(*each, kernels)
            for each in zip(
                structure.tables, structure.combiners, *given, structure.options, strict=True
            )
        ]
        features = [feature for each in inputs for feature in each.features]
        if stand_in:
            rows = stand_in.look_up(self, [feature.request for feature in features])
        else:
            engine, wire = current().engine, tf.as_dtype(self.compute_dtype)
            step = keras_step.begin(engine.comm)
            deferred = step.checks if step else None
            with nullcontext() if deferred is None else checks.collected(deferred):
                rows = self._anchor.look_up(engine, features, bool(training), wire)
        remaining = iter(rows)
        outputs = [each.finish(list(islice(remaining, len(each.features)))) for each in inputs]
        return structure.pack([tf.cast(output, self.compute_dtype) for output in outputs])

    def compute_output_spec(self, keys: Any, weights: Any = None, training: Any = None) -> Any:
        def spec(keys: Any, table: Any, combiner: str | None, options: KeyOptions) -> Any:
            kind = {"ragged": True} if options.ragged and is_sequence(keys, combiner) else {}
            return keras.KerasTensor(
                output_shape(keys, table, combiner), self.compute_dtype, **kind
            )

        return self._structure.map(spec, keys)

    def compute_mask(self, keys: Any, previous_mask: Any = None) -> Any:
        def mask(keys: Any, table: Any, combiner: str | None, options: KeyOptions) -> Any:
            if is_sequence(keys, combiner):
                return None if options.ragged else KeyMask(options.padding_key)(keys)
            is_padded = options.padding_key is not None and len(keys.shape) > 1
            has_steps = not combiner and isinstance(table, Table)
            return KeyMask(options.padding_key)(keys) if is_padded and has_steps else None

        return self._structure.map(mask, keys)

    def get_config(self) -> dict[str, Any]:
        structure, numbers = self._structure, {table: i for i, table in enumerate(self.tables)}

        def describe(each: Table | Packed) -> int | str:
            if isinstance(each, Table):
                return numbers[each]
            return json.dumps([[numbers[table] for table in each.tables], each.bag_sizes])

        return {
            **super().get_config(),
            "tables": [
                asdict(table) | {"token": _tokens.setdefault(table, uuid.uuid4().hex)}
                for table in self.tables
            ],
            "features": structure.pack(list(map(describe, structure.tables))),
            "combiner": structure.pack(structure.combiners),
            "padding_key": structure.pack([each.padding_key for each in structure.options]),
            "ragged": structure.options[0].ragged,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Embedding":
        config = dict(config)
        tables = [_table_from(dict(fields), config["name"]) for fields in config.pop("tables")]

        def revive(described: int | str) -> Table | Packed:
            if isinstance(described, int):
                return tables[described]
            numbers, bag_sizes = json.loads(described)
            return Packed([tables[i] for i in numbers], bag_sizes)

        features = config.pop("features")
        if isinstance(features, Mapping):
            return cls({name: revive(each) for name, each in features.items()}, **config)
        return cls(keras.tree.map_structure(revive, features), **config)

    def save_own_variables(self, store: Any) -> None:
        for name, array in self._rows.save().items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        self._rows.load({name: np.asarray(store[name]) for name in store.keys()})  # noqa: SIM118


class _Rows(snapshot.CheckpointedArrays):
    """A layer's tables with their optimizer state, in Keras's files and TensorFlow's checkpoints."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables = tables

    def save(self) -> dict[str, np.ndarray]:
        context = current()
        if context.process_count > 1:
            raise DenseDemoError(
                "Keras and TensorFlow would save only this process's rows. Call densedemo.save or "
                "densedemo.save_weights in every process instead, or use densedemo.CheckpointCallback."
            )
        taken = [snapshot.Snapshot.take(context.engine, t, with_state=True) for t in self._tables]
        return snapshot.as_arrays(taken)

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        snapshot.restore_all(current().engine, self._tables, snapshot.from_arrays(arrays))


def _table_from(fields: dict[str, Any], layer: str) -> Table:
    """The copy made for the model's other layers; a layer seen twice starts another model."""
    token = fields.pop("token", None)
    copies = [(table, layers) for table, (origin, layers) in _copies.items() if origin == token]
    if token and copies and layer not in copies[-1][1]:
        table, layers = copies[-1]
    else:
        table, layers = Table(**fields), set()
        _copies[table] = (token, layers)
    layers.add(layer)
    return table
