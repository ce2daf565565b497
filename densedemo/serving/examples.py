"""Reads serialized `tf.train.Example`s in stock ops, as the converter reads those of a TFRecord file.

TensorFlow's own parser wants one type for each feature. An id may be an integer or bytes, so the messages
are decoded level by level instead.
"""

from typing import NamedTuple

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.data.features import Bucketized, Feature, Input, ItemWeights, Number
from densedemo.data.normalization import LIST_SEPARATOR, MISSING
from densedemo.data.schema import Schema
from densedemo.data.sources.chunk import NUMBER
from densedemo.serving.preprocessing import requiring
from densedemo.serving.tracing import traced_once

_LISTS = {
    tf.string: "tensorflow.BytesList",
    tf.float32: "tensorflow.FloatList",
    tf.int64: "tensorflow.Int64List",
}
_EXACT_FLOATS = 2**24
# The decoder pads each list to the longest. This bounds the count of examples times the largest one's bytes.
_PADDED_BYTES = 2**23
_MOST_ITEMS = 2**19  # of one list, in all examples together


class _Values(NamedTuple):
    """A repeated field: `[samples, longest]` with zeros or blanks at the ends, and each sample's count."""

    padded: Tensor
    counts: Tensor


def cells_of(schema: Schema, serialized: Tensor) -> dict[str, Tensor]:
    """Returns each of the schema's `read_inputs` by name, as `serving_default` would take it."""
    sizes = tf.cast(tf.strings.length(serialized), tf.int64)
    fits = tf.size(sizes, tf.int64) * tf.reduce_max(tf.pad(sizes, [[0, 1]])) <= _PADDED_BYTES
    with requiring(
        fits, f"the examples' count times their largest size is over {_PADDED_BYTES:,} bytes"
    ):
        # An Example and its Features each have only a first field, as a BytesList does. Examples that
        # were joined end to end repeat that field.
        features = tf.strings.reduce_join(
            _repeated(serialized, _LISTS[tf.string], tf.string).padded, 1
        )
    entries = _repeated(features, _LISTS[tf.string], tf.string).padded
    _, parts = tf.io.decode_proto(
        entries, "tensorflow.Features.FeatureEntry", ["key", "value"], [tf.string] * 2
    )
    names, values = (tf.ensure_shape(part, [None, None, None])[:, :, 0] for part in parts)
    names = tf.strings.lower(names, "utf-8")

    def cells(item: Input) -> Tensor:
        column = item.column or item.name
        spellings = tf.constant([column.lower(), schema.title_of(item).lower()])
        feature = _last_called(spellings, names, values)
        return _as_cells(item, feature, tf.constant(column))

    return {item.name: cells(item) for item in schema.read_inputs}


def _as_cells(item: Input, feature: Tensor, title: Tensor) -> Tensor:
    if isinstance(item, Number):
        return _numbers(feature, title, length=item.length)
    if isinstance(item, ItemWeights):
        return _texts(feature, title, is_list=True, as_ids=False)
    assert isinstance(item, Feature)
    if isinstance(item.rule, Bucketized):
        return _numbers(feature, title, length=None)
    texts = _texts(feature, title, is_list=item.is_list, as_ids=True)
    return tf.strings.to_number(texts, tf.int64) if item.takes_integers else texts


@traced_once
def _last_called(spellings: Tensor, names: Tensor, values: Tensor) -> Tensor:
    """Returns each example's `Feature` of this name, or an empty one."""
    matches = tf.reduce_any(tf.equal(names[:, :, tf.newaxis], spellings), axis=2)
    last = tf.reduce_max(tf.where(matches, tf.range(tf.shape(names)[1]), -1), axis=1)
    return tf.where(last < 0, "", tf.gather(values, tf.maximum(last, 0), batch_dims=1))


@traced_once
def _texts(feature: Tensor, title: Tensor, *, is_list: bool, as_ids: bool) -> Tensor:
    """Returns a text for each sample. A list has a separator before each item, so no rule splits it."""
    texts, floats, integers = kinds = _lists_in(feature)
    if as_ids:
        is_whole = tf.equal(floats.padded % 1, 0) & (tf.abs(floats.padded) <= _EXACT_FLOATS)
        with requiring(is_whole, title, "has a float that is no exact id. Send integers or bytes"):
            of_floats = tf.strings.as_string(tf.cast(floats.padded, tf.int64))
    else:
        of_floats = tf.strings.as_string(floats.padded, precision=9, scientific=True)
    items = tf.concat([texts.padded, of_floats, tf.strings.as_string(integers.padded)], 1)
    count = tf.add_n([kind.counts for kind in kinds])
    fits = tf.reduce_sum(count) <= _MOST_ITEMS if is_list else count <= 1
    problem = (
        f"has over {_MOST_ITEMS:,} items"
        if is_list
        else "takes one value, and an example has several"
    )
    with requiring(fits, title, problem):
        marked = tf.strings.join([LIST_SEPARATOR * is_list, items])
    return tf.strings.reduce_join(tf.where(_are_given(kinds), marked, ""), axis=1)


@traced_once
def _numbers(feature: Tensor, title: Tensor, *, length: int | None) -> Tensor:
    """Returns a number or a vector for each sample, with NaN for a blank."""
    texts, floats, integers = kinds = _lists_in(feature)
    is_blank = tf.reduce_any(tf.equal(tf.strings.lower(texts.padded)[..., tf.newaxis], MISSING), -1)
    is_number = is_blank | tf.strings.regex_full_match(texts.padded, NUMBER)
    with requiring(is_number, title, "is no number"):
        parsed = tf.strings.to_number(tf.where(is_blank, "nan", texts.padded), tf.float64)
    numbers = tf.concat(
        [tf.cast(n, tf.float32) for n in (parsed, floats.padded, integers.padded)], 1
    )
    count, width = tf.add_n([kind.counts for kind in kinds]), length or 1
    is_given = tf.equal(count, width)
    with requiring(is_given | tf.equal(count, 0), title, f"takes {width} number(s)"):
        given = tf.reshape(tf.gather_nd(numbers, tf.where(_are_given(kinds))), [-1, width])
    blanks = tf.fill([tf.size(count), width], float("nan"))
    rows = tf.tensor_scatter_nd_update(blanks, tf.where(is_given), given)
    return rows if length else rows[:, 0]


def _lists_in(feature: Tensor) -> list[_Values]:
    """Returns the bytes, the floats and the integers of a `Feature` for each sample."""
    names = ["bytes_list", "float_list", "int64_list"]
    _, lists = tf.io.decode_proto(feature, "tensorflow.Feature", names, [tf.string] * 3)
    kinds = zip(lists, _LISTS.items(), strict=True)
    return [_repeated(each[:, 0], message, dtype) for each, (dtype, message) in kinds]


def _repeated(messages: Tensor, kind: str, dtype: tf.DType) -> _Values:
    counts, (padded,) = tf.io.decode_proto(messages, kind, ["value"], [dtype])
    return _Values(tf.ensure_shape(padded, [None, None]), counts[:, 0])


def _are_given(kinds: list[_Values]) -> Tensor:
    """Returns which places of these, side by side, are no padding."""
    return tf.concat([tf.range(tf.shape(k.padded)[1]) < k.counts[:, tf.newaxis] for k in kinds], 1)
