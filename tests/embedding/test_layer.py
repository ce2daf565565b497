"""The layer and the optimizer in this process, as one worker."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo import DenseDemoError, Embedding, Optimizer, Table, Trainer
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.store.rows import read_whole
from densedemo.hashing import initial_values, salt
from densedemo.kernels.rules import RULES
from tests.embedding.tiers import native_first
from tests.support import reference
from tests.support.layers import rows_of, sequence
from tests.support.tiers import on_native_kernels


def sgd_step(layer, keys, upstream, **call):
    with tf.GradientTape() as tape:
        output = layer(keys, **call)
    gradients = tape.gradient(output, layer.trainable_weights, tf.constant(upstream))
    Optimizer("sgd", 1.0).apply(gradients, layer.trainable_weights)
    return output.numpy()


def test_initial_values_are_as_documented():
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden, stream = 0x9E3779B97F4A7C15, salt(7, "table", "ids")
    for key in (0, -1, 2**63 - 1):
        seed = mix((key * golden + stream) % 2**64)
        tops = [mix((seed + j * golden) % 2**64) >> 40 for j in (1, 2, 3)]
        expected = [(top - (top >> 23 << 24)) * 0.05 / 2**23 for top in tops]
        np.testing.assert_allclose(
            initial_values(np.array([key]), 3, stream, 0.05)[0], expected, rtol=1e-6
        )
    many = initial_values(np.arange(20_000), 8, stream, 0.05)
    assert (abs(many.mean()), many.std()) == pytest.approx((0, 0.05 / 3**0.5), abs=3e-4)


@pytest.mark.parametrize(
    ("count", "distinct", "spacing", "width", "bag"),
    [
        (400_000, 300, 1, 4, None),  # few rows, many keys
        (200_000, 90_000, 10**9, 3, None),  # hashed, and the table grows many times
        (40_000, 20_000, 1, 64, None),  # wide rows, summed by several threads
        (60_000, 5_000, 77, 24, 20),
    ],
)
def test_large_lookups_take_the_threaded_paths(engine, count, distinct, spacing, width, bag):
    random, table = np.random.default_rng(0), Table("t", width)
    keys = (random.integers(0, distinct, count) - 7) * spacing
    upstream = random.integers(-4, 5, (count // (bag or 1), width)).astype(np.float32)
    layer = Embedding(table, "sum" if bag else None)
    output = sgd_step(layer, keys.reshape(-1, bag) if bag else keys, upstream)

    expected = rows_of(engine, table, keys).reshape(len(upstream), -1, width).sum(axis=1)
    np.testing.assert_allclose(output, expected, atol=1e-6)
    unique, places = np.unique(keys, return_inverse=True)
    moved = rows_of(engine, table, unique).astype(np.float64)
    np.add.at(moved, places, -np.repeat(upstream, bag or 1, axis=0))
    stored_keys, stored = read_whole(engine.store, table)
    np.testing.assert_array_equal(stored_keys, unique)
    np.testing.assert_allclose(stored, moved, atol=1e-4)


def test_many_keys_into_a_small_fixed_table_step_their_rows_alone(engine):
    """Portable kernels then mark rows instead of hashing keys."""
    table = Table("t", 2, rows=50, first_key=-7)
    layer, start = Embedding(table), rows_of(engine, table, range(-7, 43))
    keys = 2 * np.random.default_rng(0).integers(-3, 21, 2**17)
    output = sgd_step(layer, keys, np.ones((len(keys), 2), np.float32))
    np.testing.assert_array_equal(output, start[keys + 7])
    moved = start - np.bincount(keys + 7, minlength=50)[:, None]
    np.testing.assert_allclose(read_whole(engine.store, table)[1], moved, rtol=1e-6)
    for outside in (-8, 43, -(2**63)):
        with pytest.raises(DenseDemoError, match=f"key {outside} is outside"):
            layer(np.append(keys[1:], outside))


@pytest.mark.parametrize("rule", RULES)
def test_a_lone_workers_wide_tables_match_the_reference(engine, rule):
    """Native kernels then skip the exchange's buffers. Two features share a table; a bag is empty."""
    wide, narrow = Table("wide", 20), Table("narrow", 3, rows=9)
    layer, optimizer = Embedding([narrow, wide, wide], [None, None, "sum"]), Optimizer(rule, 0.1)
    start = {table: rows_of(engine, table, range(9)) for table in (wide, narrow)}
    rows = {table: values.astype(np.float64) for table, values in start.items()}
    steppers = {
        table: reference.Stepper(rule, values.shape, True) for table, values in rows.items()
    }
    random = np.random.default_rng(0)
    for _ in range(3):
        first, second, pooled = random.integers(0, 9, (3, 5))
        slopes = [
            random.normal(size=shape).astype(np.float32) for shape in [(5, 3), (5, 20), (3, 20)]
        ]
        with tf.GradientTape() as tape:
            outputs = layer([first, second, tf.RaggedTensor.from_row_lengths(pooled, [2, 0, 3])])
        sums = [rows[wide][part].sum(axis=0) for part in np.split(pooled, [2, 2])]
        for output, expected in zip(
            outputs, (rows[narrow][first], rows[wide][second], sums), strict=True
        ):
            np.testing.assert_allclose(output, expected, atol=1e-5)
        weights = layer.trainable_weights
        optimizer.apply(tape.gradient(outputs, weights, list(map(tf.constant, slopes))), weights)
        by_key = np.concatenate([slopes[1], slopes[2][[0, 0, 2, 2, 2]]])
        for table, keys, values in ((narrow, first, slopes[0]), (wide, [*second, *pooled], by_key)):
            gradient = np.zeros_like(rows[table])
            np.add.at(gradient, keys, values)
            steppers[table].step(rows[table], gradient, 0.1, np.unique(keys))
    for table, expected in rows.items():
        reference.assert_same_change(
            table.name, start[table], Embedding(table)(np.arange(9)).numpy(), expected
        )


def test_fixed_and_growing_agree_and_reading_stores_nothing(engine):
    fixed, growing = Table("t", 3, rows=50), Table("t", 3)
    keys = np.array([[[4, 49], [4, 0]]], np.uint8)
    outputs = [Embedding(table)(keys, training=True).numpy() for table in (fixed, growing)]
    assert outputs[0].shape == (1, 2, 2, 3)
    np.testing.assert_array_equal(*outputs)
    assert engine.store.row_counts(growing) == [0]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_pooling_agrees_with_tensorflows(engine, combiner):
    table = Table("t", 3, rows=6)
    indices, shape = (
        [[2, 1], [0, 0], [0, 3], [2, 0]],
        [4, 4],
    )  # out of order; rows 1 and 3 are empty
    keys = tf.SparseTensor(indices, tf.constant([5, 1, 1, 2], tf.int64), shape)
    weights = tf.SparseTensor(indices, [0.5, 2.0, 1.0, 3.0], shape)
    got = Embedding(table, combiner)(keys, weights=weights).numpy()
    ordered = map(tf.sparse.reorder, (keys, weights))
    expected = tf.nn.safe_embedding_lookup_sparse(
        rows_of(engine, table, range(6)), *ordered, combiner
    )
    np.testing.assert_allclose(got, expected, atol=1e-7)
    assert not got[[1, 3]].any()


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("width", [3, 16])  # with and without the exchange's buffers, on a CPU
def test_learned_weights_get_tensorflows_gradient(engine, combiner, width):
    table, random = Table("t", width, rows=6, init_scale=1.0), np.random.default_rng(0)
    keys = tf.RaggedTensor.from_row_lengths(tf.constant([5, 1, 1, 2, 0, 4], tf.int64), [3, 0, 1, 2])
    values = tf.constant(random.uniform(0.5, 2, 6), tf.float32)
    upstream, layer = (
        tf.constant(random.normal(size=(4, width)), tf.float32),
        Embedding(table, combiner),
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(values)
        weights = keys.with_values(values)
        ours = layer(keys, weights=weights)
        rows = rows_of(engine, table, range(6))
        theirs = tf.nn.embedding_lookup_sparse(
            rows, keys.to_sparse(), weights.to_sparse(), combiner
        )
    got, expected = (tape.gradient(output, values, upstream) for output in (ours, theirs))
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    "weights",
    [
        lambda: tf.ragged.constant([[1.0], [2.0, 3.0]]),  # as many in all
        lambda: tf.ragged.constant([[1.0, 2.0], []]),
        lambda: tf.ragged.constant([[1.0, 2.0], [3.0, 4.0]]),
        lambda: tf.SparseTensor([[0, 0], [1, 0], [1, 1]], [1.0, 2.0, 3.0], [2, 2]),
    ],
)
@pytest.mark.parametrize("width", [2, 16])
def test_weights_must_lie_where_their_keys_do(engine, weights, width):
    keys, weights = tf.ragged.constant([[1, 2], [3]], tf.int64), weights()
    keys = keys.to_sparse() if isinstance(weights, tf.SparseTensor) else keys
    layer = Embedding(Table("t", width), "sum")
    for call in (layer, tf.function(layer)):
        with pytest.raises((DenseDemoError, tf.errors.InvalidArgumentError), match="in each bag"):
            call(keys, weights=weights)


def shared_model():
    items = Table("items", 4)
    last = keras.Input((), dtype="int64", name="last")
    history = keras.Input((None,), dtype="int64", ragged=True, name="history")
    first = Embedding({"last": items, "other": Table("other", 2, rows=9, first_key=1)})
    vectors = first({"last": last, "other": last})
    pooled = Embedding(items, combiner="mean")(history)
    joined = keras.layers.Concatenate()([vectors["last"], vectors["other"], pooled])
    return keras.Model({"last": last, "history": history}, keras.layers.Dense(1)(joined))


def shared_batch():
    return {
        "last": tf.constant([1, 9], tf.int64),
        "history": tf.ragged.constant([[9, 5], []], tf.int64),
    }


@native_first
def test_a_config_rebuilds_fresh_tables_and_keeps_their_sharing(engine):
    model = shared_model()
    copies = [keras.Model.from_config(model.get_config()), keras.models.clone_model(model)]
    tables = [table for each in (model, *copies) for table in tables_of(each.weights)]
    assert len(set(tables)) == len(tables) == 6
    for copy in copies:
        copy.set_weights(model.get_weights())
        np.testing.assert_array_equal(copy(shared_batch()), model(shared_batch()))


@native_first
def test_a_keras_file_holds_the_rows(engine, here):
    model, schedule = shared_model(), keras.optimizers.schedules.CosineDecay(0.1, 50)
    model.compile(Optimizer("adagrad", schedule, embedding_learning_rate=0.5), "mse")
    history = model.fit(
        tf.data.Dataset.from_tensors((shared_batch(), [1.0, -1.0])), epochs=3, verbose=0
    )
    assert history.history["loss"][-1] < history.history["loss"][0]
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    np.testing.assert_array_equal(loaded(shared_batch()), model(shared_batch()))
    assert loaded.optimizer.get_config() == model.optimizer.get_config()


@native_first
def test_what_would_leave_tables_untrained_is_an_error(engine):
    model = sequence([Embedding(Table("t", 2)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with pytest.raises(DenseDemoError, match=r"Use densedemo\.Optimizer"):
        model.fit(np.arange(4), np.ones(4), verbose=0)
    with tf.GradientTape() as tape:
        output = tf.function(model)(tf.range(4, dtype=tf.int64))
    with pytest.raises(DenseDemoError, match=r"same tf\.function"):
        Optimizer().apply(tape.gradient(output, model.trainable_weights), model.trainable_weights)


def test_tables_too_large_for_the_machine_are_refused(engine):
    with pytest.raises(DenseDemoError, match="do not fit"):
        Embedding(Table("t", 1024, rows=2**36))(np.arange(3))


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (lambda: Table("t", 0), "width must be"),
        (lambda: Table("t", 2, rows=5, max_rows_per_worker=5), "only one"),
        (lambda: densedemo.PairwiseDots()([tf.ones((2, 3)), tf.ones((2, 4))]), "of one width"),
        (lambda: Optimizer("nadam"), "unknown optimizer"),
        (lambda: Embedding(Table("t", 2), "max"), "unknown combiner"),
        (lambda: Embedding(Table("t", 2))(keras.Input((3,))), "must be integers"),
        (lambda: Embedding(Table("t", 2))(np.arange(2), weights=np.ones(2)), "need a combiner"),
        (
            lambda: Embedding(Table("t", 2), "sum")([[1, 2]], weights=np.ones((1, 3))),
            "shape of its keys",
        ),
        (lambda: Embedding({"a": Table("t", 2)})({"b": np.arange(2)}), r"a dict of \['a'\]"),
        (
            lambda: tables_of(Embedding([Table("t", 2), Table("t", 2)]).weights),
            "two tables are called",
        ),
        (lambda: Trainer(keras.Sequential(), keras.optimizers.SGD()), "as `dense`"),
    ],
)
@native_first
def test_mistakes_are_named(engine, mistake, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        mistake()


@native_first
def test_a_summary_counts_the_values_of_each_table_once(engine, capsys):
    fixed, growing, keys = Table("f", 16, rows=1000), Table("g", 4), keras.Input((), dtype="int64")
    vectors = [Embedding(table)(keys) for table in (fixed, fixed, growing)]
    model = keras.Model(keys, keras.layers.Dense(1)(keras.layers.Concatenate()(vectors)))
    assert model.count_params() == 16_000 + 37

    def count_params(model, scale):  # a user's own function sees a scalar
        return scale * len(model.weights[0].shape)

    assert count_params(model, 2) == 0
    model.compile(Optimizer("sgd"), "mse", run_eagerly=True)
    model.train_on_batch(np.array([5, 5, 7]), np.ones(3))
    model.summary()
    assert re.search(r"Trainable params: 16,045 \(62.68 KB\)", capsys.readouterr().out)


@on_native_kernels
def test_a_traced_gradient_that_an_earlier_apply_has_forgotten_is_refused(engine):
    layer, optimizer = Embedding(Table("t", 2)), Optimizer("sgd")

    def gradients():
        with tf.GradientTape() as tape:
            output = layer(tf.constant([1], tf.int64))
        return tape.gradient(output, layer.trainable_weights)

    @tf.function(autograph=False)
    def step():
        first, forgotten = gradients(), gradients()
        optimizer.apply(first, layer.trainable_weights)
        gradients()
        optimizer.apply(forgotten, layer.trainable_weights)

    with pytest.raises(DenseDemoError, match="cannot reach the tables"):
        step()
