"""The names of a model's outputs, which are the same in files of scores and in exported signatures."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from densedemo.data.description import Description
from densedemo.layers.retrieval import LOG_PROBABILITY
from densedemo.training.inputs import batches


def named_outputs(
    output: Any, gives_logits: bool, description: Description | None
) -> dict[str, tf.Tensor]:
    """`gives_logits` says that the model is like a runner's: a logit for each binary label."""
    if isinstance(output, Mapping) and {"query", "item", "score"} <= set(output):
        kept = {name: tensor for name, tensor in output.items() if name != LOG_PROBABILITY}
        return kept | {
            name: tf.reshape(kept[name], [-1]) for name in {"score", "item_key"} & set(kept)
        }
    if not gives_logits:
        if tf.is_tensor(output):
            return {"output": output}
        if isinstance(output, Mapping) and all(map(tf.is_tensor, output.values())):
            return dict(output)
        return {f"output_{i}": tensor for i, tensor in enumerate(tf.nest.flatten(output))}
    labels = {label.name: label for label in description.labels} if description else {}
    by_name = output if isinstance(output, Mapping) else {next(iter(labels), ""): output}
    named = {}
    for name in dict.fromkeys([*(label for label in labels if label in by_name), *by_name]):
        value, prefix = tf.reshape(tf.cast(by_name[name], tf.float32), [-1]), name and f"{name}_"
        if name in labels and labels[name].is_real:
            named[f"{prefix}prediction"] = value
        else:
            named |= {f"{prefix}probability": tf.sigmoid(value), f"{prefix}logit": value}
    return named


def of_one_tower(x: Mapping[str, Any], description: Description) -> dict[str, Any]:
    """`x` with blanks for the features that it lacks, which only the other tower reads."""
    samples = batches.size_of(dict(x))
    no_lists = tf.RaggedTensor.from_row_splits(
        tf.zeros([0], tf.int64), tf.zeros([samples + 1], tf.int64), validate=False
    )
    blanks = {
        f.name: no_lists if f.is_list else tf.zeros([samples], tf.int64)
        for f in description.features
    }
    return (
        blanks | {number.name: tf.zeros([samples, 1]) for number in description.numbers} | dict(x)
    )
