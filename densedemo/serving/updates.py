"""Lets a loaded SavedModel become a newer one while it answers, with stock ops alone.

An update builds all new values beside the old, and publishes them by assigning a single variable,
which holds them as one optional value. A request reads that variable once. So no request waits, and a
call that is cancelled at any op leaves either the old model or the new. A lock could not promise
that: TensorFlow's is released by any waiter whose time runs out.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.checkpoint import contents, provenance
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.serving.tables import Changes, Tables

T = TypeVar("T")
_FILES = "update"  # the prefix of a bundle of tensors, in an update's folder
# The attributes of ops that decide what a graph computes, and so count in its fingerprint.
_MEANINGFUL = ("pattern", "rewrite", "alpha", "epsilon", "boundaries", "num_buckets", "key")


class ServedState:
    """All that an update changes: the dense weights, the tables and the version."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dense: Sequence[tf.Variable],
        tables: Tables,
        form: str,
        updatable: bool,
    ) -> None:
        """`form` says how the rows are stored, in words that follow the name of a version."""
        self.tables, self._dense, self._form = tables, dense, form
        self.version = checkpoint.version + form
        self._exported = [*dense, *tables.variables]
        self.variables = list(self._exported)
        self._updated = None
        if updatable:
            self._exported.append(tf.Variable(_codes(self.version), False, shape=[None]))
            self._updated = tf.Variable(tf.raw_ops.OptionalNone(), False)
            self.variables = [*self._exported, self._updated]

    def read(self) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """Returns the dense weights, the tables' tensors and the version, all of one moment.

        A model that is not updatable holds no version.
        """
        values = iter(self._current())
        dense, held = (list(islice(values, len(v))) for v in (self._dense, self.tables.variables))
        return dense, held, next(values, None)

    def _current(self, start: int = 0) -> list[Tensor]:
        """Returns the values that stand for the exported variables, from the one at `start` on."""
        exported = [variable.value() for variable in self._exported[start:]]
        if self._updated is None:
            return exported
        # An update empties the exported tables after it has published its own. So if there is no
        # update after they were read, they were whole.
        with tf.control_dependencies(exported):
            updated = self._updated.value()
        types, shapes = [v.dtype for v in self._exported], [v.shape for v in self._exported]

        def unpack() -> list[Tensor]:
            return tf.raw_ops.OptionalGetValue(
                optional=updated, output_types=types, output_shapes=shapes
            )[start:]

        is_updated = tf.raw_ops.OptionalHasValue(optional=updated)
        return tf.nest.flatten(tf.cond(is_updated, unpack, lambda: exported))

    def update_signature(self, graph: str) -> tf.types.experimental.ConcreteFunction:
        """Returns the signature `update`. `graph` is the model's `fingerprint`."""

        def apply(path: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
            prefix = tf.strings.join([tf.reshape(path, []), _FILES], "/")
            head = _load(prefix, {"head": [tf.TensorSpec([], tf.string)] * 3})
            since, version, made_for = head["head"]
            _, held, served_version = self.read()
            changed = "the model has changed in more than its weights and rows. Export it afresh."
            with tf.control_dependencies([_assert_follows(since, served_version)]):
                same = tf.debugging.Assert(tf.equal(made_for, graph), [changed])
            with tf.control_dependencies([same]):
                values = [*self._new_values(prefix, held, inputs), _codes(version)]
            with tf.control_dependencies(values):  # the lock may have let another update pass
                still_follows = _assert_follows(since, self._current(start=-1)[0])
            with tf.control_dependencies([still_follows]):
                published = self._publish(values)
            with tf.control_dependencies(published):
                return tf.reshape(version, [1])

        def update(path: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
            # The lock only keeps two updates from building their tables at once. No answer's wholeness
            # rests on it, and TensorFlow frees it also if the update fails.
            lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="densedemo_updating"))
            with tf.control_dependencies([lock]):
                version = apply(path, inputs)
            with tf.control_dependencies([version]):
                released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            with tf.control_dependencies([released]):
                return {"version": tf.identity(version)}

        return tf.function(update, autograph=False).get_concrete_function(
            tf.TensorSpec(None, tf.string, "path"), **self.tables.update_inputs
        )

    def _new_values(
        self, prefix: Tensor, held: Sequence[Tensor], inputs: Mapping[str, Tensor]
    ) -> list[Tensor]:
        dense = {"dense": [tf.TensorSpec(v.shape, v.dtype) for v in self._dense]}
        arrays = _load(prefix, dense | self.tables.change_specs())
        return arrays["dense"] + self.tables.changed(held, arrays, inputs)

    def _publish(self, values: Sequence[Tensor]) -> list[tf.Operation]:
        """Puts the values in place, and then frees the tables that the model was exported with."""
        assert self._updated is not None
        whole = tf.raw_ops.OptionalFromValue(components=values)
        assigned = tf.raw_ops.AssignVariableOp(resource=self._updated.handle, value=whole)
        with tf.control_dependencies([assigned]):
            no_rows = cache(lambda dtype, *rest: tf.zeros([0, *rest], dtype))
            emptied = [
                v.assign(no_rows(v.dtype, *v.shape[1:]), read_value=False)
                for v in self.tables.variables
            ]
        return [assigned, *emptied]

    def write_update(self, folder: Path, older: Checkpoint, graph: str) -> tuple[str, Changes]:
        """Writes the update that leads from the older checkpoint's model. Returns that one's version too."""
        folder.mkdir()
        since, changes = older.version + self._form, self.tables.changes_since(older, folder)
        named = _numbered(
            {"head": [since, self.version, graph], "dense": self._dense, **changes.arrays}
        )
        tensors = list(map(tf.convert_to_tensor, named.values()))
        tf.raw_ops.SaveV2(
            prefix=str(folder / _FILES),
            tensor_names=list(named),
            shape_and_slices=[""] * len(named),
            tensors=tensors,
        )
        return since, changes


def fingerprint(
    function: tf.types.experimental.ConcreteFunction, constants: Sequence[bytes]
) -> str:
    """Returns a digest of all in a traced function that no update can change, except the names of ops."""
    graph = function.graph.as_graph_def()
    library = {nested.signature.name: nested.node_def for nested in graph.library.function}

    @cache
    def of_function(name: str) -> bytes:
        return _digest(sorted(map(of_node, library[name])))

    def of_node(node: tf.compat.v1.NodeDef) -> bytes:
        attributes = [node.attr[name] for name in _MEANINGFUL if name in node.attr]
        if node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum:
            attributes.append(node.attr["value"])
        called = [value.func.name for value in node.attr.values() if value.func.name in library]
        parts = [value.SerializeToString() for value in attributes]
        return _digest([node.op.encode(), *parts, *sorted(map(of_function, called))])

    # A large constant is not in the graph, but is passed to it.
    passed = [t for t in function.captured_inputs if t.dtype not in (tf.resource, tf.variant)]
    large = sorted(tf.io.serialize_tensor(tensor).numpy() for tensor in passed)
    return _digest([*constants, *large, *sorted(map(of_node, graph.node))]).hex()[:16]


def _digest(parts: Sequence[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def check_same_model(older: Checkpoint, newer: Checkpoint) -> None:
    """Refuses two checkpoints that differ in more than an update can change."""

    def shape(checkpoint: Checkpoint) -> Mapping[str, object]:
        manifest = checkpoint.manifest
        return {
            "tables": sorted((t.name, t.width, t.rows or 0, t.first_key) for t in manifest.tables),
            "initial values": contents.initializers_in(manifest),
            "dense weights": [a.shape for a in manifest.arrays if a.name.startswith("weights/")],
        }

    before, now = shape(older), shape(newer)
    for what in before:
        if before[what] != now[what]:
            raise DenseDemoError(
                f"{older.path} has other {what} than {newer.path}, so no update leads from it. "
                "Leave out --since."
            )
    for one, other in ((older, newer), (newer, older)):
        if data := provenance.trained_on(other):
            provenance.check_same_keys(one, data.schema, data.ids_digest, str(other.path))


def _numbered(groups: Mapping[str, Sequence[T]]) -> dict[str, T]:
    """Returns the members of all groups, under their names in an update's files."""
    return {f"{group}/{i}": member for group in groups for i, member in enumerate(groups[group])}


def _load(prefix: Tensor, groups: Mapping[str, Sequence[tf.TensorSpec]]) -> dict[str, list[Tensor]]:
    """Returns the tensors of these groups from an update's files."""
    if not (specs := _numbered(groups)):
        return {group: [] for group in groups}
    tensors = tf.raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=list(specs),
        shape_and_slices=[""] * len(specs),
        dtypes=[spec.dtype for spec in specs.values()],
    )
    checked = map(tf.ensure_shape, tensors, (spec.shape for spec in specs.values()))
    return {group: list(islice(checked, len(groups[group]))) for group in groups}


def _codes(version: str | Tensor) -> Tensor:
    """Returns a version as numbers, because a string could not go to a GPU with the other values."""
    return tf.cast(tf.strings.unicode_decode(version, "UTF-8"), tf.int64)


def _assert_follows(since: Tensor, codes: Tensor) -> tf.Operation:
    served = tf.strings.unicode_encode(tf.cast(codes, tf.int32), "UTF-8")
    complaint = (
        "this update is out of order, or for another --quantize or --tables: it is for the model of"
    )
    return tf.debugging.Assert(tf.equal(since, served), [complaint, since, "and this is", served])
