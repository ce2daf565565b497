"""Requests that an export makes up, to check its signatures and to warm a server up."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.data.features import (
    Bucketized,
    Feature,
    Input,
    ItemTimes,
    ItemWeights,
    Number,
    Renumbered,
)
from densedemo.data.normalization import LIST_SEPARATOR
from densedemo.data.schema import HISTORY, ITEM_IDS, TIME_UNITS
from densedemo.data.texts import as_texts
from densedemo.serving.signatures import RawValues

BAG = 3  # the length of a list, unless a sample gives it


def key_request(specs: Mapping[str, tf.TensorSpec], lengths: Array) -> dict[str, Tensor]:
    """Returns a request for the signature `keys`, with random values and lists of these lengths."""
    random = np.random.default_rng(0)

    def column(name: str) -> Tensor:
        dtype, rest = specs[name].dtype, [size or BAG for size in specs[name].shape[1:]]
        if name.endswith("_lengths") and name.removesuffix("_lengths") in specs:
            return tf.constant(lengths, dtype)
        shape = [lengths.sum() if f"{name}_lengths" in specs else len(lengths), *rest]
        if dtype == tf.string:
            return tf.constant(random.choice(["a", "b"], shape))
        return tf.cast(
            1 + random.random(shape) if dtype.is_floating else random.integers(2, size=shape), dtype
        )

    return {name: column(name) for name in specs}


def raw_values(
    raw: RawValues, samples: int, lengths: Mapping[str, Array]
) -> dict[str, list[Array]]:
    """Returns for each of the schema's `read_inputs`, by name, an array of values for each sample.

    `lengths` has those of the lists that are not to have `BAG` items.
    """
    random = np.random.default_rng(0)
    lists = {f.weights.name: f.name for f in raw.schema.features if f.weights}
    lists |= {times.name: HISTORY for times in raw.schema.item_times}
    texts = ITEM_IDS.texts_in(raw.ids) if raw.schema.holds_sequences else None

    def values(item: Input, sample: int) -> Array:
        name = lists.get(item.name, item.name)
        count = lengths[name][sample] if name in lengths else BAG
        if isinstance(item, ItemTimes):
            return np.arange(count) + TIME_UNITS[raw.schema.time_unit or "seconds"].start
        if isinstance(item, Number | ItemWeights):
            return 1 + random.random(item.width if isinstance(item, Number) else count, np.float32)
        if isinstance(item.rule, Bucketized):
            return random.choice(np.array(item.rule.edges, np.float32), 1)
        if texts is not None:
            chosen = texts.take(random.integers(len(texts), size=count))
            return np.array(as_texts(chosen).to_pylist(), str)
        if isinstance(item.rule, Renumbered):
            return random.choice(raw.ids[item.rule.array], 1)
        return random.integers(1, 10**4, count if item.is_list else 1)

    return {i.name: [values(i, s) for s in range(samples)] for i in raw.schema.read_inputs}


def raw_request(raw: RawValues, values: Mapping[str, list[Array]]) -> dict[str, Tensor]:
    """Returns those values as `serving_default` takes them."""
    request = {}
    for item in raw.schema.read_inputs:
        spec = raw.specs[name := raw.names[item.name]]
        if spec.dtype == tf.string:
            is_list = not isinstance(item, Feature) or item.is_list
            mark = LIST_SEPARATOR * is_list
            request[name] = tf.constant(
                ["".join(f"{mark}{v}" for v in row) for row in values[item.name]]
            )
        else:
            request[name] = tf.reshape(
                tf.cast(np.array(values[item.name]), spec.dtype), [-1, *spec.shape[1:]]
            )
    return request


def example_request(raw: RawValues, values: Mapping[str, list[Array]]) -> dict[str, Tensor]:
    """Returns those values as the signature `examples` takes them."""
    examples = [tf.train.Example() for _ in next(iter(values.values()))]
    for item in raw.schema.read_inputs:
        for example, row in zip(examples, values[item.name], strict=True):
            feature = example.features.feature[item.column or item.name]
            feature.Clear()  # One column may serve several features.
            if row.dtype.kind == "U":
                feature.bytes_list.value.extend(text.encode() for text in row)
                continue
            kind = feature.float_list if row.dtype.kind == "f" else feature.int64_list
            kind.value.extend(row.tolist())
    return {"examples": tf.constant([example.SerializeToString() for example in examples])}
