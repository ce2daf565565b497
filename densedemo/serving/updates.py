"""Lets a loaded SavedModel become a newer one while it answers, with stock ops alone.

A request reads all variables under one lock, which copies nothing. An update builds their new values
beside the old, and takes that lock only to swap them in.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import tensorflow as tf

from densedemo.checkpoint import provenance, state
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.data.schema import Schema
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.serving.frozen import FrozenTable

_FILES = "update"  # the prefix of a bundle of tensors, in an update's folder
_MEANINGFUL = (
    "pattern",
    "rewrite",
    "alpha",
    "epsilon",
    "boundaries",
    "num_buckets",
    "key",
)  # attributes


class ServedState:
    """All that an update changes."""

    def __init__(self, weights: Sequence[Any], tables: Sequence[FrozenTable], version: str) -> None:
        self.weights, self.tables, self._version = weights, tables, version
        self._served = tf.Variable(version, trainable=False)
        by_table = (table.variables for table in tables)
        self.variables = [self._served, *(weight.value for weight in weights), *chain(*by_table)]

    def read(self) -> tuple[tf.Tensor, list[tf.Tensor], dict[Table, list[tf.Tensor]]]:
        """The version, the dense weights and each table's tensors, all of one moment."""
        values = iter(_under_lock("reading", lambda: [v.read_value() for v in self.variables]))
        version, *dense = islice(values, 1 + len(self.weights))
        return (
            version,
            dense,
            {t.table: list(islice(values, len(t.variables))) for t in self.tables},
        )

    def update_signature(self, graph: str) -> Any:
        """`graph` is the model's `fingerprint`."""

        def apply(path: tf.Tensor) -> list[tf.Tensor]:
            prefix = tf.strings.join([tf.reshape(path, []), _FILES], "/")
            since, version, made_for = _load(prefix, "head", [tf.string] * 3)
            served, _, held = self.read()
            order = [
                "this update is out of order, or for another --quantize: it is for the model of",
                since,
                "and this is",
                served,
            ]
            changed = "the model has changed in more than its weights and rows. Export it afresh."
            guards = [
                tf.debugging.Assert(tf.equal(since, served), order),
                tf.debugging.Assert(tf.equal(made_for, graph), [changed]),
            ]
            with tf.control_dependencies(guards):
                values = [version, *_load(prefix, "dense", [w.value.dtype for w in self.weights])]
                for i, table in enumerate(self.tables):
                    values += table.changed(
                        held[table.table], _load(prefix, f"table_{i}", table.change_types())
                    )
            values = [
                tf.ensure_shape(v, own.shape) for v, own in zip(values, self.variables, strict=True)
            ]
            with tf.control_dependencies(values):  # nothing can fail from here on
                pairs = list(zip(self.variables, values, strict=True))
                done = _under_lock(
                    "reading", lambda: [v.assign(new, read_value=False) for v, new in pairs]
                )
            with tf.control_dependencies(done):
                return [tf.identity(values[0])]

        def update(path: tf.Tensor) -> dict[str, tf.Tensor]:
            return {"version": _under_lock("updating", lambda: apply(path))[0]}

        return tf.function(update, autograph=False).get_concrete_function(
            tf.TensorSpec(None, tf.string, "path")
        )

    def write_update(
        self, folder: Path, older: Checkpoint, since: str, graph: str
    ) -> tuple[int, int]:
        """Returns the count of rows that have changed, and of those that are gone."""
        changes = [table.changes_since(older) for table in self.tables]
        groups = {"head": [since, self._version, graph], "dense": [w.value for w in self.weights]}
        groups |= {f"table_{i}": arrays for i, arrays in enumerate(changes)}
        named = {
            f"{group}/{i}": each for group, own in groups.items() for i, each in enumerate(own)
        }
        folder.mkdir()
        tensors = list(map(tf.convert_to_tensor, named.values()))
        tf.raw_ops.SaveV2(
            prefix=str(folder / _FILES),
            tensor_names=list(named),
            shape_and_slices=[""] * len(named),
            tensors=tensors,
        )
        return sum(len(each[-2]) for each in changes), sum(len(each[-1]) for each in changes)


def version_of(checkpoint: Checkpoint, quantize: str | None) -> str:
    return checkpoint.version + (f" in {quantize}" if quantize else "")


def fingerprint(function: Any, constants: object) -> str:
    """Of all in a traced function that no update can change. Names of ops and layers do not count."""
    graph, parts = function.graph.as_graph_def(), [repr(constants).encode()]
    for node in chain(graph.node, *(nested.node_def for nested in graph.library.function)):
        attributes = [node.attr[name] for name in _MEANINGFUL if name in node.attr]
        if node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum:
            attributes.append(node.attr["value"])
        parts.append(node.op.encode() + b"".join(each.SerializeToString() for each in attributes))
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:16]


def check_same_model(older: Checkpoint, newer: Checkpoint) -> None:
    def shape(checkpoint: Checkpoint) -> Mapping[str, object]:
        manifest = checkpoint.manifest
        return {
            "tables": sorted((t.name, t.width, t.rows or 0, t.first_key) for t in manifest.tables),
            "initial values": state.initializers_in(manifest),
            "dense weights": [a.shape for a in manifest.arrays if a.name.startswith("weights/")],
        }

    for what in (what for what, value in shape(older).items() if shape(newer)[what] != value):
        raise DenseDemoError(
            f"{older.path} has other {what} than {newer.path}, so no update leads from it. Leave out --since."
        )
    for one, other in ((older, newer), (newer, older)):
        if data := other.manifest.notes.get("data"):
            provenance.check_same_keys(
                one, Schema.from_json(data["schema"]), data["ids"], str(other.path)
            )


def _load(prefix: tf.Tensor, group: str, types: Sequence[tf.DType]) -> list[tf.Tensor]:
    if not types:
        return []
    names = [f"{group}/{i}" for i in range(len(types))]
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), dtypes=types
    )


def _under_lock(name: str, work: Callable[[], list[Any]]) -> list[Any]:
    """TensorFlow frees the lock also if the work fails."""
    lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=f"densedemo_{name}"))
    with tf.control_dependencies([lock]):
        results = work()
    with tf.control_dependencies(results):
        released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    with tf.control_dependencies([released]):
        return [tf.identity(each) if tf.is_tensor(each) else released for each in results]
