"""Copies of tables in host memory, and the forms in which Keras and TensorFlow carry them.

Pickled weights name `Snapshot` and `WeightWithRows.of` by this module, so those must stay here, with the
names of their fields.
"""

import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array
from densedemo.embedding import checks
from densedemo.embedding.store import rows, validation
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.protocol import Store
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.shard import Refusal, ShardRows

_WHOLE = (0, 1)


@dataclass(frozen=True)
class Snapshot:
    """A copy of the rows that one process holds of a table, or of all its rows.

    Attributes:
        state: the matrices of optimizer state, by name.
        part: the index of that process and the number of processes.
        placement: the placement that decided which rows the process held.
    """

    keys: Array
    values: Array
    initializer: Initializer | None = None
    state: dict[str, Array] = field(default_factory=dict)
    part: tuple[int, int] = _WHOLE
    placement: str = "rows"

    @classmethod
    def take(cls, store: Store, table: Table, with_state: bool = False) -> "Snapshot":
        """Copies this process's rows, in the order of their keys."""
        catalog = store.catalog
        local = rows.read_local(store, table, with_state)
        keys, (values, *state), _ = local.select(np.argsort(local.keys))
        return cls(
            keys,
            values,
            catalog.initializer_of(table),
            dict(zip(catalog.state_of(table), state, strict=False)),
            (catalog.comm.process_index, catalog.comm.process_count),
            str(catalog.placements[table]),
        )

    def check_fits(self, catalog: Catalog, table: Table) -> None:
        """Refuses rows that this process cannot put into the table."""
        keys, comm = self.keys, catalog.comm
        if self.part not in (_WHOLE, (comm.process_index, comm.process_count)):
            raise DenseDemoError(
                f"these weights have only the rows of table {table.name!r} that process "
                f"{self.part[0]} of {self.part[1]} held. To move a model to other processes, use "
                "densedemo.save_weights and densedemo.load_weights."
            )
        if self.part != _WHOLE and self.placement != str(placed := catalog.placements[table]):
            raise DenseDemoError(
                f"these weights have one process's rows of a table placed as {self.placement}, and "
                f"{table.name!r} is {placed}. Use densedemo.save_weights and densedemo.load_weights."
            )
        if self.initializer:
            validation.check_same_initializer(table, self.initializer)
        shape = (*keys.shape, table.width)
        if keys.ndim != 1 or keys.dtype.kind not in "iu" or self.values.shape != shape:
            raise DenseDemoError(
                f"table {table.name!r} takes n integer keys and values of shape (n, {table.width}), "
                f"not {keys.dtype} keys {keys.shape} and values {self.values.shape}."
            )
        keys = keys.astype(np.int64)
        if len(np.unique(keys)) < len(keys):
            raise DenseDemoError(f"the rows given for table {table.name!r} repeat a key.")
        validation.check_keys_fit(table, keys)
        validation.check_values_fit(table, self.values)
        fullest = np.bincount(catalog.placements[table].owner_of(keys), minlength=1).max()
        if table.max_rows_per_worker and fullest > table.max_rows_per_worker:
            raise DenseDemoError(checks.refusal(table, Refusal.TABLE_FULL))

    def restore(self, store: Store, table: Table) -> None:
        """Makes the table what it was. Where the optimizer's state is not given, rows keep theirs."""
        if self.initializer:
            store.reseed(table, self.initializer)
        rows.keep_only(store, table, self.keys.astype(np.int64))
        self.overlay(store, table)

    def overlay(self, store: Store, table: Table) -> None:
        """Writes these rows, and leaves the table's others as they are."""
        names = store.catalog.state_of(table)
        state = [self.state[name] for name in names] if set(names) == set(self.state) else []
        values = self.values.astype(np.float32, copy=False)
        store.insert(table, ShardRows(self.keys.astype(np.int64), [values, *state]))


def restore_all(store: Store, tables: Sequence[Table], snapshots: Sequence[Snapshot]) -> None:
    """Restores a layer's tables. It changes none unless all snapshots fit."""
    if len(snapshots) != len(tables):
        raise DenseDemoError(
            f"these weights are of {len(snapshots)} tables, and the layer has {len(tables)}: "
            f"{', '.join(table.name for table in tables)}. Build the model as it was."
        )
    for table, snapshot in zip(tables, snapshots, strict=True):
        snapshot.check_fits(store.catalog, table)
    for table, snapshot in zip(tables, snapshots, strict=True):
        snapshot.restore(store, table)


def as_arrays(snapshots: Sequence[Snapshot]) -> dict[str, Array]:
    """Returns whole tables as they lie in Keras's files and TensorFlow's checkpoints."""
    arrays: dict[str, Array] = {}
    for i, snapshot in enumerate(snapshots):
        arrays |= {f"keys_{i}": snapshot.keys, f"values_{i}": snapshot.values}
        arrays |= {f"state_{i}_{name}": matrix for name, matrix in snapshot.state.items()}
        if snapshot.initializer:
            arrays[f"stream_{i}"] = np.array(snapshot.initializer.stream, np.uint64)
            arrays[f"scale_{i}"] = np.array(snapshot.initializer.scale)
            arrays[f"normal_{i}"] = np.array(snapshot.initializer.normal)
    return arrays


def from_arrays(arrays: Mapping[str, Array]) -> list[Snapshot]:
    """Reverses `as_arrays`."""

    def snapshot(i: int) -> Snapshot:
        initializer = None
        if f"stream_{i}" in arrays:
            stream, scale = int(arrays[f"stream_{i}"]), float(arrays[f"scale_{i}"])
            initializer = Initializer(stream, scale, bool(arrays.get(f"normal_{i}", False)))
        prefix = f"state_{i}_"
        state = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
        return Snapshot(arrays[f"keys_{i}"], arrays[f"values_{i}"], initializer, state)

    return [snapshot(i) for i in range(sum(name.startswith("keys_") for name in arrays))]


class WeightWithRows(np.ndarray):
    """What `get_weights` gives for an Embedding layer: a zero, with the layer's tables attached.

    Copying and pickling keep the tables. Arithmetic and `np.save` give a number without them, which
    `set_weights` refuses.
    """

    snapshots: Sequence[Snapshot] | None = None

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot]) -> "WeightWithRows":
        weight = np.zeros((), np.float32).view(cls)
        weight.snapshots = snapshots
        return weight

    def __array_finalize__(self, source: object) -> None:
        self.snapshots = getattr(source, "snapshots", None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if targets := options.get("out"):
            for target in targets:
                if isinstance(target, WeightWithRows):
                    target.snapshots = None  # The number changes in place, and the rows would not.
            options["out"] = tuple(map(np.asarray, targets))
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __reduce__(self) -> str | tuple[object, ...]:
        return (self.of, (self.snapshots,)) if self.snapshots else np.asarray(self).__reduce__()


class CheckpointedArrays(tf.train.experimental.PythonState):
    """Arrays that are no variables, in a `tf.train.Checkpoint`."""

    @abstractmethod
    def save(self) -> Mapping[str, Array]: ...

    @abstractmethod
    def load(self, arrays: Mapping[str, Array]) -> None: ...

    def serialize(self) -> bytes:
        np.savez(file := io.BytesIO(), **self.save())  # type: ignore[arg-type]
        return file.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        self.load(dict(np.load(io.BytesIO(string_value))))


class NotInSavedModels(tf.saved_model.experimental.TrackableResource):
    """TensorFlow creates a resource when it writes a SavedModel, which this one refuses."""

    def _create_resource(self) -> None:
        raise DenseDemoError(
            "Keras and tf.saved_model.save cannot export sharded tables. Write a checkpoint with "
            "densedemo.save, and turn it into a SavedModel with `densedemo export`."
        )
