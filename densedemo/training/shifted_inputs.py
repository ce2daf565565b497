"""Finds the layers whose weights a warm start must not take, although their shapes are the same.

With one feature in place of another, a layer that takes the features side by side keeps its shape. But
its weights were learnt for other inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import keras

from densedemo.checkpoint.format.manifest import Manifest
from densedemo.data.names import folded, identifier
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.standardization import Standardization


@dataclass(frozen=True)
class _Change:
    """How the features that reach the dense layers differ from the checkpoint's."""

    gained: set[str]
    has_lost: bool
    has_new_order: bool

    @classmethod
    def between(cls, before: Sequence[str], now: Sequence[str]) -> "_Change":
        common = set(before) & set(now)
        orders = [[name for name in names if name in common] for names in (before, now)]
        return cls(set(now) - common, bool(set(before) - common), orders[0] != orders[1])


def shifted_weights(
    model: keras.Model, manifest: Manifest, before: Schema | None, now: Schema | None
) -> set[int]:
    """Returns the `id` of each such weight. The schemas are those of the data then and now, if known."""
    changes = [_of_tables(model, manifest), _of_numbers(model, manifest)]
    if before and now:
        changes.append(_of_columns(before, now))
    gained = set().union(*(change.gained for change in changes))
    has_new_order = any(change.has_new_order for change in changes)
    if not (has_new_order or (gained and any(change.has_lost for change in changes))):
        return set()  # A layer that has only gained or only lost inputs has another shape.
    graph = _graph_of(model)
    layers = _first_readers(graph, None if has_new_order else gained) if graph else layers_in(model)
    scalers = [layer for layer in layers_in(model) if isinstance(layer, Standardization)]
    by_name = {id(weight) for layer in scalers for weight in layer.weights}
    return {id(weight) for layer in layers for weight in layer.weights} - by_name


def _of_tables(model: keras.Model, manifest: Manifest) -> _Change:
    """Returns the change of tables, in which a wider one counts as gained and a narrower one as lost."""
    before = {f"table {table.name}": table.width for table in manifest.tables}
    now = {f"table {table.name}": table.width for table in tables_of(model.weights)}
    change = _Change.between(list(before), list(now))
    growth = {name: now[name] - before[name] for name in now.keys() & before.keys()}
    return _Change(
        change.gained | {name for name, by in growth.items() if by > 0},
        change.has_lost or any(by < 0 for by in growth.values()),
        change.has_new_order,
    )


def _of_numbers(model: keras.Model, manifest: Manifest) -> _Change:
    """Returns the change of named numbers, which their layers show even if a checkpoint has no schema."""
    saved = (a.name.split("/")[1] for a in manifest.arrays if a.name.startswith("weights/"))
    before, now = (
        sorted({f"layer {name}" for name in names if name.startswith("standard_")})
        for names in (saved, (layer.name for layer in layers_in(model)))
    )
    return _Change.between(before, now)


def _of_columns(before: Schema, now: Schema) -> _Change:
    if before.named and now.named:
        return _Change.between(_inputs_in(before), _inputs_in(now))
    # Without names, a column's place is all that the model knows of it.
    roles = ("categorical", "multi_valued", "numeric")
    pairs = [
        pair
        for role in roles
        for pair in zip(before.source.get(role, []), now.source.get(role, []), strict=False)
    ]
    differ = any(old != new and old.isdecimal() == new.isdecimal() for old, new in pairs)
    return _Change(set(), False, differ)


def _inputs_in(schema: Schema) -> list[str]:
    names = [item.name for item in schema.inputs]
    return [f"input {folded(identifier(name))}" for name in names]


def _graph_of(model: keras.Model) -> list[keras.Operation] | None:
    """Returns the operations of a functional model that calls each once, each after those that feed it.

    It returns None for any other model, in which all layers must count as shifted.
    """
    if not isinstance(model, keras.Function):
        return None
    made = set(map(id, model.inputs))
    for operation in model.operations:
        if not isinstance(operation, keras.layers.InputLayer) and not made >= _inputs_of(operation):
            return None
        made |= set(map(id, keras.tree.flatten(operation.output)))
    return list(model.operations) if made >= set(map(id, model.outputs)) else None


def _first_readers(operations: list[keras.Operation], gained: set[str] | None) -> list[keras.Layer]:
    """Returns the layers that the gained features (None for all) reach, up to the first Dense on each path.

    Any other layer may keep its inputs apart, as normalisation does, and so pass the shift on.
    """
    shifted: set[int] = set()
    layers = []
    for operation in operations:
        is_input = isinstance(operation, keras.layers.InputLayer)
        is_reached = not is_input and bool(shifted & _inputs_of(operation))
        if is_reached and isinstance(operation, keras.Layer):
            layers.append(operation)
        if isinstance(operation, keras.layers.Dense):
            continue
        if is_reached or (is_input if gained is None else _is_among(operation, gained)):
            shifted |= set(map(id, keras.tree.flatten(operation.output)))
    return layers


def _is_among(operation: keras.Operation, gained: set[str] | None) -> bool:
    tables = tables_of(getattr(operation, "weights", []))
    names = {f"input {folded(operation.name)}", f"layer {operation.name}"}
    return bool(gained and gained & (names | {f"table {table.name}" for table in tables}))


def _inputs_of(operation: keras.Operation) -> set[int]:
    return set(map(id, keras.tree.flatten(operation.input)))
