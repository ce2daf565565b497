"""Copies of tables in host memory, and the forms in which Keras and TensorFlow carry them."""

import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.engine import (
    Engine,
    check_keys_fit,
    check_same_initializer,
    check_values_fit,
)
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.shard import Refusal

_WHOLE = (0, 1)


@dataclass(frozen=True)
class Snapshot:
    """The rows that a process holds of one table, or all rows of one."""

    keys: np.ndarray
    values: np.ndarray
    initializer: Initializer | None = None
    state: dict[str, np.ndarray] = field(default_factory=dict)  # the optimizer's, by name
    part: tuple[int, int] = _WHOLE  # the index of the process, and the count
    placement: str = "rows"  # which decided what a process held

    @classmethod
    def take(cls, engine: Engine, table: Table, with_state: bool = False) -> "Snapshot":
        keys, matrices = engine.read_own(table, with_state)
        order = np.argsort(keys)
        values, *state = (matrix[order] for matrix in matrices)
        named = dict(zip(engine.state_of(table), state, strict=False))
        part = engine.comm.process_index, engine.comm.process_count
        return cls(
            keys[order],
            values,
            engine.initializer_of(table),
            named,
            part,
            str(engine.placements[table]),
        )

    def check_fits(self, engine: Engine, table: Table) -> None:
        keys, comm = self.keys, engine.comm
        if self.part not in (_WHOLE, (comm.process_index, comm.process_count)):
            raise DenseDemoError(
                f"these weights have only the rows of table {table.name!r} that process "
                f"{self.part[0]} of {self.part[1]} held. To move a model to other processes, use "
                "densedemo.save_weights and densedemo.load_weights."
            )
        if self.part != _WHOLE and self.placement != str(placed := engine.placements[table]):
            raise DenseDemoError(
                f"these weights have one process's rows of a table placed as {self.placement}, and "
                f"{table.name!r} is {placed}. Use densedemo.save_weights and densedemo.load_weights."
            )
        if self.initializer:
            check_same_initializer(table, self.initializer)
        shape = (*keys.shape, table.width)
        if keys.ndim != 1 or keys.dtype.kind not in "iu" or self.values.shape != shape:
            raise DenseDemoError(
                f"table {table.name!r} takes n integer keys and values of shape (n, {table.width}), "
                f"not {keys.dtype} keys {keys.shape} and values {self.values.shape}."
            )
        keys = keys.astype(np.int64)
        if len(np.unique(keys)) < len(keys):
            raise DenseDemoError(f"the rows given for table {table.name!r} repeat a key.")
        check_keys_fit(table, keys)
        check_values_fit(table, self.values)
        fullest = np.bincount(engine.placements[table].owner_of(keys), minlength=1).max()
        if fullest > (table.max_rows_per_worker or fullest):
            raise DenseDemoError(checks.refusal(table, Refusal.TABLE_FULL))

    def restore(self, engine: Engine, table: Table) -> None:
        """Makes the table what it was. Where the optimizer's state is not given, rows keep theirs."""
        if self.initializer:
            engine.reseed(table, self.initializer)
        engine.keep_only(table, self.keys.astype(np.int64))
        self.overlay(engine, table)

    def overlay(self, engine: Engine, table: Table) -> None:
        """Leaves the table's other rows as they are."""
        names = engine.state_of(table)
        state = [self.state[name] for name in names] if set(names) == set(self.state) else []
        values = self.values.astype(np.float32, copy=False)
        engine.write(table, self.keys.astype(np.int64), values, *state)


def restore_all(engine: Engine, tables: Sequence[Table], snapshots: Sequence[Snapshot]) -> None:
    """Changes no table unless all fit."""
    if len(snapshots) != len(tables):
        raise DenseDemoError(
            f"these weights are of {len(snapshots)} tables, and the layer has {len(tables)}: "
            f"{', '.join(table.name for table in tables)}. Build the model as it was."
        )
    for table, snapshot in zip(tables, snapshots, strict=True):
        snapshot.check_fits(engine, table)
    for table, snapshot in zip(tables, snapshots, strict=True):
        snapshot.restore(engine, table)


def as_arrays(snapshots: Sequence[Snapshot]) -> dict[str, np.ndarray]:
    """Whole tables, as they lie in Keras's files and TensorFlow's checkpoints."""
    arrays: dict[str, np.ndarray] = {}
    for i, snapshot in enumerate(snapshots):
        arrays |= {f"keys_{i}": snapshot.keys, f"values_{i}": snapshot.values}
        arrays |= {f"state_{i}_{name}": matrix for name, matrix in snapshot.state.items()}
        if snapshot.initializer:
            arrays[f"stream_{i}"] = np.array(snapshot.initializer.stream, np.uint64)
            arrays[f"scale_{i}"] = np.array(snapshot.initializer.scale)
            arrays[f"normal_{i}"] = np.array(snapshot.initializer.normal)
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray]) -> list[Snapshot]:
    def snapshot(i: int) -> Snapshot:
        initializer, prefix = None, f"state_{i}_"
        if f"stream_{i}" in arrays:
            stream, scale = int(arrays[f"stream_{i}"]), float(arrays[f"scale_{i}"])
            initializer = Initializer(stream, scale, bool(arrays.get(f"normal_{i}", False)))
        state = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
        return Snapshot(arrays[f"keys_{i}"], arrays[f"values_{i}"], initializer, state)

    return [snapshot(i) for i in range(sum(name.startswith("keys_") for name in arrays))]


class WeightWithRows(np.ndarray):
    """What `get_weights` gives for an Embedding layer: one number, with its tables attached.

    Copying and pickling keep the tables. What loses them, such as arithmetic or `np.save`, leaves
    a number that no program would choose, by which `set_weights` can tell.
    """

    snapshots: Sequence[Snapshot] | None = None
    _MARK = 2.0**-70

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot]) -> "WeightWithRows":
        weight = np.array(cls._MARK, np.float32).view(cls)
        weight.snapshots = snapshots
        return weight

    @classmethod
    def has_lost_its_rows(cls, value: Any) -> bool:
        is_number = isinstance(value, np.ndarray | np.generic | float)
        return is_number and bool(np.all((abs(value) > 0) & (abs(value) < cls._MARK * 2**20)))

    def __array_finalize__(self, source: Any) -> None:
        self.snapshots = getattr(source, "snapshots", None)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        for target in options.pop("out", ()):  # changed in place, which the rows are not
            if isinstance(target, WeightWithRows):
                target.snapshots = None
            options["out"] = (*options.get("out", ()), np.asarray(target))
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    def __reduce__(self) -> Any:
        return (self.of, (self.snapshots,)) if self.snapshots else np.asarray(self).__reduce__()


class CheckpointedArrays(tf.train.experimental.PythonState):
    """Arrays that are no variables, in a `tf.train.Checkpoint`."""

    @abstractmethod
    def save(self) -> Mapping[str, np.ndarray]: ...

    @abstractmethod
    def load(self, arrays: Mapping[str, np.ndarray]) -> None: ...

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
