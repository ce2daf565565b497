"""The Keras layer."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from densedemo.embedding import phases, recording
from densedemo.embedding.engines.base import Engine, Lookup, Request, active_engine
from densedemo.embedding.features import Feature, output_shape
from densedemo.embedding.request import COMBINERS
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

# A config names each table by a token, so that layers which shared a table share its copy.
_tokens: WeakKeyDictionary[Table, str] = WeakKeyDictionary()
_copies: WeakKeyDictionary[Table, tuple[str, set[str]]] = WeakKeyDictionary()


_stand_in: ContextVar[Callable[[Request], tf.Tensor] | None] = ContextVar("stand_in", default=None)


@contextmanager
def answered_by(function: Callable[[Request], tf.Tensor]) -> Iterator[None]:
    """Within the block, layers ask this function and no engine. An exported model is traced so."""
    token = _stand_in.set(function)
    try:
        yield
    finally:
        _stand_in.reset(token)


class _Structure:
    """A table, a list of tables or a dict of them, and values given in the same form."""

    def __init__(self, tables: Any, combiner: Any) -> None:
        self.names: list[Any] = [None]
        self.kind: type | None = None
        if isinstance(tables, Mapping):
            self.kind, self.names = dict, list(tables)
        elif isinstance(tables, list | tuple):
            self.kind, self.names = list, list(range(len(tables)))
        self.tables: list[Table] = self.flatten(tables, "tables")
        if not self.tables or not all(isinstance(table, Table) for table in self.tables):
            raise DenseDemoError("Embedding takes a densedemo.Table, or a list or dict of them.")
        same = combiner is None or isinstance(combiner, str)
        self.combiners = (
            [combiner] * len(self.names) if same else self.optional(combiner, "combiner")
        )
        for name in self.combiners:
            if name not in (None, *COMBINERS):
                raise DenseDemoError(f"unknown combiner {name!r}; choose {', '.join(COMBINERS)}.")

    def flatten(self, values: Any, what: str) -> list[Any]:
        if self.kind is None and not isinstance(values, Mapping):
            return [values]
        if self.kind is dict and isinstance(values, Mapping) and set(values) == set(self.names):
            return [values[name] for name in self.names]
        if (
            self.kind is list
            and isinstance(values, list | tuple)
            and len(values) == len(self.names)
        ):
            return list(values)
        wanted: dict[type, str] = {
            dict: f"a dict of {self.names}",
            list: f"a list of {len(self.names)}",
        }
        given = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise DenseDemoError(
            f"{what} must be {wanted[self.kind] if self.kind else 'one value'}, like the layer's "
            f"tables, not {given}."
        )

    def optional(self, values: Any, what: str) -> list[Any]:
        """As `flatten`, but all may be None, and a dict may leave features out."""
        if values is None:
            return [None] * len(self.names)
        if self.kind is dict and isinstance(values, Mapping):
            return self.flatten(dict.fromkeys(self.names) | dict(values), what)
        return self.flatten(values, what)

    def pack(self, values: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.names, values, strict=True))
        return values if self.kind else values[0]


@keras.saving.register_keras_serializable(package="densedemo")
class Embedding(keras.layers.Layer):
    """Looks keys up in sharded tables. Every worker must call it, in the same order.

    Args:
        tables: a Table, or a list or dict with one for each feature. Keys, weights and outputs
            take the same form. All features of a call travel in one exchange.
        combiner: None, "sum", "mean" or "sqrtn"; one for all, or one for each feature. It
            reduces the last axis. Ragged and sparse keys need one.
    """

    def __init__(self, tables: Any, combiner: Any = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._structure = _Structure(tables, combiner)
        self.supports_jit = False
        self._anchor = self.add_weight(
            shape=(),
            initializer="zeros",
            dtype="float32",
            autocast=False,
            constraint=recording.AnchorMark(self.tables),
            name="anchor",
        )
        self.built = True

    @property
    def tables(self) -> list[Table]:
        """The layer's distinct tables."""
        return list(dict.fromkeys(self._structure.tables))

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras would take a nested list of numbers for as many inputs.
        if self._structure.kind is None and isinstance(keys, list | tuple):
            keys = np.asarray(keys)
        return super().__call__(keys, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(self, keys: Any, weights: Any = None, training: bool | None = None) -> Any:
        structure = self._structure
        inputs = structure.flatten(keys, "keys"), structure.optional(weights, "weights")
        features = list(map(Feature, structure.tables, structure.combiners, *inputs))
        requests = [feature.request for feature in features]
        if _inferring_shapes():
            rows = [tf.compat.v1.placeholder(tf.float32, [None, r.table.width]) for r in requests]
        elif stand_in := _stand_in.get():
            rows = list(map(stand_in, requests))
        elif active_engine().cluster.in_worker():
            sent = phases.mark("key_exchange", [request.keys for request in requests])
            requests = [replace(r, keys=keys) for r, keys in zip(requests, sent, strict=True)]
            lookup = active_engine().lookup(
                requests, bool(training), tf.as_dtype(self.compute_dtype)
            )
            lookup = replace(lookup, outputs=phases.mark("dense_forward_backward", lookup.outputs))
            learnable = {i: f.weights for i, f in enumerate(features) if f.weights is not None}
            rows = recording.watch(self._anchor, lookup, requests, learnable, features[0].samples)
        else:
            rows = _lookup_for_process(active_engine(), requests).outputs
        outputs = [feature.finish(out) for feature, out in zip(features, rows, strict=True)]
        return structure.pack([tf.cast(output, self.compute_dtype) for output in outputs])

    def compute_output_spec(self, keys: Any, weights: Any = None, training: Any = None) -> Any:
        structure = self._structure
        inputs = structure.flatten(keys, "keys"), structure.tables, structure.combiners
        shapes = map(output_shape, *inputs)
        return structure.pack([keras.KerasTensor(shape, self.compute_dtype) for shape in shapes])

    def get_config(self) -> dict[str, Any]:
        structure = self._structure
        return {
            **super().get_config(),
            "tables": [
                asdict(table) | {"token": _tokens.setdefault(table, uuid.uuid4().hex)}
                for table in self.tables
            ],
            "features": structure.pack([self.tables.index(table) for table in structure.tables]),
            "combiner": structure.pack(structure.combiners),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Embedding":
        config = dict(config)
        tables = [_table_from(dict(fields), config["name"]) for fields in config.pop("tables")]
        features = config.pop("features")
        if isinstance(features, Mapping):
            return cls({name: tables[i] for name, i in features.items()}, **config)
        return cls(keras.tree.map_structure(tables.__getitem__, features), **config)

    def save_own_variables(self, store: Any) -> None:
        engine = _whole_tables_engine()
        for i, table in enumerate(self.tables):
            store[f"keys_{i}"], store[f"values_{i}"] = engine.read_whole(table)

    def load_own_variables(self, store: Any) -> None:
        for i, table in enumerate(self.tables):
            keys, values = np.asarray(store[f"keys_{i}"]), np.asarray(store[f"values_{i}"])
            active_engine().load(table, keys, values)


def tables_of(model: keras.layers.Layer) -> list[Table]:
    """The distinct tables of a model's Embedding layers."""
    marks = filter(None, map(recording.mark_of, model.weights))
    return distinct_tables([table for mark in marks for table in mark.tables])


def distinct_tables(tables: list[Table]) -> list[Table]:
    by_name: dict[str, Table] = {}
    for table in tables:
        if by_name.setdefault(table.name, table) is not table:
            raise DenseDemoError(
                f"two tables are called {table.name!r}. Rename one, or use one Table object twice "
                "to share its rows."
            )
    return list(by_name.values())


def _inferring_shapes() -> bool:
    """Keras finds a subclassed model's shapes by tracing it in a graph that never runs."""
    in_graph = not tf.executing_eagerly()
    return in_graph and getattr(tf.compat.v1.get_default_graph(), "name", "").startswith("scratch")


def _lookup_for_process(engine: Engine, requests: list[Request]) -> Lookup:
    """A call from outside MirroredStrategy's replicas: the first asks, and the others only serve."""

    def ask() -> Lookup:
        if engine.cluster.local_index() == 0:
            return engine.lookup(requests, training=False)
        nothing = [Request(r.table, r.keys[:0]) for r in requests]
        return engine.lookup(nothing, training=False)

    return engine.cluster.run(ask)[0]


def _whole_tables_engine() -> Engine:
    engine = active_engine()
    if engine.cluster.process_count > 1:
        raise DenseDemoError(
            "Keras would save only this process's rows. Call densedemo.save or "
            "densedemo.save_weights in every process instead."
        )
    return engine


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
