"""Sequences and their masks, padding keys, and strings as keys."""

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.embedding.store.rows import read_whole
from tests.embedding.tiers import native_first_with
from tests.support import data, feed
from tests.support.tiers import on_native_kernels

LISTS = [[4, 9, 2], [], [7]]


def stored_after_a_step(engine, layer, keys, **options):
    import keras
    import tensorflow as tf

    optimizer = densedemo.Optimizer("sgd", 1.0)
    with tf.GradientTape() as tape:
        loss = keras.ops.sum(layer(keys, **options))
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    keys, values = read_whole(engine.store, table := layer.tables[0])
    return dict(
        zip(
            keys.tolist(),
            (engine.catalog.initial_values(table, keys) - values)[:, 0].round(4).tolist(),
            strict=True,
        )
    )


@native_first_with("kind", ["ragged", "sparse", "padded"])
def test_keras_layers_see_each_sequence_as_if_it_were_alone(engine, kind):
    import keras
    import tensorflow as tf

    table, lists = densedemo.Table("t", 3, init_scale=1.0), tf.ragged.constant(LISTS, tf.int64)
    keys = {"ragged": lists, "sparse": lists.to_sparse(), "padded": lists.to_tensor(-1)}[kind]
    given = keras.Input((None,), dtype="int64", **({} if kind == "padded" else {kind: True}))
    # MultiHeadAttention takes the mask off its inputs, so each layer gets its own.
    layer = densedemo.Embedding([table] * 2, padding_key=-1 if kind == "padded" else None)
    first, steps = layer([given, given])
    gru, attention = keras.layers.GRU(2), keras.layers.MultiHeadAttention(1, 2)
    model = keras.Model(given, [gru(first), attention(steps, steps)])
    for each in (model, tf.function(model), keras.Model.from_config(model.get_config())):
        if each is not model and isinstance(each, keras.Model):
            each.set_weights(model.get_weights())
        states, attended = each(keys)
        np.testing.assert_array_equal(states[1], 0)
        for i in (0, 2):
            alone = engine.catalog.initial_values(table, np.array(LISTS[i]))[np.newaxis]
            np.testing.assert_allclose(states[i], gru(alone)[0], atol=1e-6)
            np.testing.assert_allclose(
                attended[i, : len(LISTS[i])], attention(alone, alone)[0], atol=1e-6
            )
    if kind == "ragged":
        np.testing.assert_array_equal(model(lists[1:2])[0], 0)


@pytest.mark.parametrize(
    ("combiner", "expected"),
    [(None, {3: 2, 5: 1}), ("mean", {3: 1.5, 5: 0.5}), ("sum", {3: 2, 5: 1})],
)
def test_a_padding_key_counts_for_nothing_and_is_never_stored(engine, combiner, expected):
    keys = np.array([[3, 0, 5], [0, 0, 0], [0, 3, 0]])
    layer = densedemo.Embedding(densedemo.Table("t", 2), combiner, padding_key=0)
    np.testing.assert_array_equal(layer(keys)[1], 0)
    assert stored_after_a_step(engine, layer, keys) == expected


@on_native_kernels
def test_padding_drops_its_weight_and_may_lie_outside_a_fixed_table(engine):
    table, keys = densedemo.Table("t", 2, rows=3), np.array([[1, -1, 2]])
    layer = densedemo.Embedding(table, "mean", padding_key=-1)
    assert stored_after_a_step(engine, layer, keys, weights=np.array([[1.0, 50, 3]])) == {
        0: 0,
        1: 0.25,
        2: 0.75,
    }
    packed = densedemo.Embedding(densedemo.Packed([table] * 3), padding_key=-1)(keys)
    np.testing.assert_array_equal(packed[0, 2:4], 0)
    with pytest.raises(DenseDemoError, match="does not suit keys of type int64"):
        densedemo.Embedding(table, padding_key="")(keys)


@on_native_kernels
def test_strings_are_the_keys_that_the_converter_makes(engine, here):
    import tensorflow as tf

    feed.write(here)
    users, tags = tf.constant(feed.columns()["user"]), tf.ragged.constant(feed.columns()["tags"])
    for path, rows in (("feed.file", None), ("feed_buckets.file", 11)):
        tables, samples = (
            [densedemo.Table(name, 2, rows=rows) for name in ("user", "tags")],
            data.read(path),
        )
        by_user, by_tag = densedemo.Embedding(tables, ragged=True)([users, tags])
        np.testing.assert_array_equal(
            by_user, engine.catalog.initial_values(tables[0], samples["keys"][:, 1, 0])
        )
        np.testing.assert_array_equal(
            by_tag.values, engine.catalog.initial_values(tables[1], samples["list_2"].keys)
        )
    layer = densedemo.Embedding(densedemo.Table("words", 2), "sum", padding_key="")
    assert list(stored_after_a_step(engine, layer, [["é", ""], ["é", "é"]]).values()) == [3]


@on_native_kernels
def test_our_sequence_layers_take_padded_and_ragged_alike(engine):
    import tensorflow as tf

    table, lists = densedemo.Table("t", 3, init_scale=1.0), tf.ragged.constant(LISTS, tf.int64)
    padded, ragged = (densedemo.Embedding(table, ragged=each)(lists) for each in (False, True))
    query = tf.ones([3, 3])
    for layer, before in [
        (densedemo.TargetAttention(), [query]),
        (densedemo.SequenceGRU(2, False), []),
    ]:
        np.testing.assert_array_equal(layer([*before, padded]), layer([*before, ragged]))
        np.testing.assert_array_equal(layer([*before, ragged])[1], 0)
