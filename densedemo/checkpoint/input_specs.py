"""The types and shapes of a subclassed model's inputs, which Keras does not keep and an export needs."""

from collections.abc import Mapping
from dataclasses import dataclass

import keras
import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.format.storage import DamagedError

_KINDS = {"dense": tf.TensorSpec, "ragged": tf.RaggedTensorSpec, "sparse": tf.SparseTensorSpec}
_ATTRIBUTE = "_densedemo_inputs"  # of a model


@dataclass(frozen=True)
class _Remembered:
    """Wraps a model's specs, because Keras would track a bare dict or list as a part of the model."""

    specs: Nest


def of(x: Nest) -> Nest:
    """Returns the specs of a batch of inputs, for any number of samples. It may have specs for tensors."""

    def spec_of(value: Nest) -> Nest:
        if value is None:
            return None
        if not isinstance(value, tf.TypeSpec | tf.RaggedTensor | tf.SparseTensor):
            value = tf.convert_to_tensor(value)
        spec = value if isinstance(value, tf.TypeSpec) else tf.type_spec_from_value(value)
        if isinstance(spec, tf.TensorSpec):
            return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
        return type(spec)([None] * spec.shape.rank, spec.dtype)

    return tf.nest.map_structure(spec_of, x)


def remember(model: keras.Model, x: Nest) -> None:
    """Keeps the specs of these inputs for the model's checkpoints."""
    if not isinstance(model, keras.Function):
        setattr(model, _ATTRIBUTE, _Remembered(of(x)))


def note_on(model: keras.Model) -> dict[str, object]:
    """Returns the checkpoint's note on the inputs that were remembered for this model, if any."""
    remembered = getattr(model, _ATTRIBUTE, None)
    return {"inputs": _to_json(remembered.specs)} if remembered else {}


def noted_in(checkpoint: Checkpoint) -> Nest:
    """Returns the specs in a checkpoint's notes, or None if it has none."""
    try:
        return _from_json(checkpoint.manifest.notes.get("inputs"))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise DamagedError(checkpoint.path, "has a note on inputs that makes no sense") from error


def _to_json(specs: Nest) -> object:
    if isinstance(specs, Mapping):
        return {"dict": [[name, _to_json(part)] for name, part in specs.items()]}
    if isinstance(specs, list | tuple):
        return {"list" if isinstance(specs, list) else "tuple": list(map(_to_json, specs))}
    kinds = (name for name, kind in _KINDS.items() if isinstance(specs, kind))
    return None if specs is None else {next(kinds): [specs.shape.as_list(), specs.dtype.name]}


def _from_json(note: Nest) -> Nest:
    if note is None:
        return None
    ((kind, parts),) = note.items()
    if kind == "dict":
        return {name: _from_json(part) for name, part in parts}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_from_json, parts))
    shape, dtype = parts
    return _KINDS[kind](shape, tf.as_dtype(dtype))
