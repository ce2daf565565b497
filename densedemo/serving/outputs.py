"""The names of a model's outputs, which are the same in files of scores and in exported signatures."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.features import Label
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.layers.retrieval import LOG_PROBABILITY
from densedemo.training.inputs import batches

TOWER_OUTPUTS = frozenset({"query", "item", "score"})  # a two-tower model has at least these


def named_outputs(output: Nest, gives_logits: bool, schema: Schema | None) -> dict[str, Tensor]:
    """Returns a model's outputs by name.

    `gives_logits` says that the model is like a runner's, with a logit for each binary label.
    """
    if isinstance(output, Mapping) and set(output) >= TOWER_OUTPUTS:
        kept = {name: tensor for name, tensor in output.items() if name != LOG_PROBABILITY}
        return kept | {n: tf.reshape(kept[n], [-1]) for n in ("score", "item_key") if n in kept}
    if not gives_logits:
        if tf.is_tensor(output):
            return {"output": output}
        if isinstance(output, Mapping) and all(map(tf.is_tensor, output.values())):
            return dict(output)
        return {f"output_{i}": tensor for i, tensor in enumerate(tf.nest.flatten(output))}
    labels = {label.name: label for label in schema.labels} if schema else {}
    if isinstance(output, Mapping):
        in_order = dict.fromkeys([*(name for name in labels if name in output), *output])
        columns = [
            (labels.get(name), f"{name}_" if name else "", output[name]) for name in in_order
        ]
    elif schema and schema.labels:
        columns = [(schema.labels[0], _prefix(schema, schema.labels[0]), output)]
    else:
        columns = [(None, "", output)]
    named = {}
    for label, prefix, tensor in columns:
        value = tf.reshape(tf.cast(tensor, tf.float32), [-1])
        if label and label.is_real:
            named[f"{prefix}prediction"] = value
        else:
            named |= {f"{prefix}probability": tf.sigmoid(value), f"{prefix}logit": value}
    return named


def named_labels(samples: Samples, schema: Schema) -> dict[str, Array]:
    """Returns the samples' labels, under their names beside the scores. Unknown ones are masked."""
    columns = schema.label_columns(samples)
    named: dict[str, Array] = {}
    for label in schema.labels:
        dtype = np.float32 if label.is_real else np.uint8
        values, unknown = (
            np.nan_to_num(columns[label.name][:, 0]),
            np.isnan(columns[label.name][:, 0]),
        )
        named[f"{_prefix(schema, label)}label"] = np.ma.masked_array(values.astype(dtype), unknown)
    return named


def with_blank_inputs(x: Mapping[str, Tensor], schema: Schema) -> dict[str, Tensor]:
    """Returns one tower's named inputs, with blanks for those that only the other tower reads."""
    samples = batches.size_of(dict(x))
    no_lists = tf.RaggedTensor.from_row_splits(
        tf.zeros([0], tf.int64), tf.zeros([samples + 1], tf.int64), validate=False
    )
    blanks = {
        f.name: no_lists if f.is_list else tf.zeros([samples], tf.int64) for f in schema.features
    }
    blanks |= {number.name: tf.zeros([samples, number.width]) for number in schema.numbers}
    blanks |= {each.name: no_lists.with_values(tf.zeros([0])) for each in schema.item_weights}
    return blanks | dict(x)


def _prefix(schema: Schema, label: Label) -> str:
    """Returns what goes before the names of a label's columns. A generated name is left out."""
    return f"{label.name}_" if schema.named else ""
