"""Tables with their own rule, rate, penalty and start, against Keras's optimizers."""

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError, Table
from densedemo.embedding.store.rows import read_whole
from tests.support.tiers import case, on_native_kernels

KEYS, SMALL = np.array([0, 1, 2, 1]), ["--dense_units=4", "--num_dense_layers=1", "--steps=4"]


def test_each_table_moves_as_keras_would_move_it(engine):
    import keras
    import tensorflow as tf

    stock = keras.optimizers
    pairs = [
        ({}, stock.AdamW(0.1, 0.3)),
        ({"rows": 3, "optimizer": "adam", "weight_decay": 0, "l2": 0.2}, stock.Adam(0.1)),
        ({"optimizer": "sgd", "learning_rate": 0.5, "l2": 0.1}, stock.SGD(0.5, weight_decay=0.3)),
        (
            {"optimizer": "ftrl", "weight_decay": 0, "l1": 0.04, "l2": 0.2, "learning_rate": 0.7},
            stock.Ftrl(0.7, l1_regularization_strength=0.04, l2_regularization_strength=0.2),
        ),
    ]
    tables = [Table(f"t{i}", 4, init_scale=1.0, **options) for i, (options, _) in enumerate(pairs)]
    layer, optimizer = (
        densedemo.Embedding(tables),
        densedemo.Optimizer("lazy_adam", 0.1, weight_decay=0.3),
    )
    whole = [keras.Variable(engine.catalog.initial_values(table, np.arange(3))) for table in tables]
    for slopes in np.random.default_rng(0).normal(size=(3, 4, 4)).astype("f"):
        with tf.GradientTape() as tape:
            loss = sum(
                tf.reduce_mean(tf.sin(each) * slopes) for each in layer([KEYS] * len(tables))
            )
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        for table, rows, (_, reference) in zip(tables, whole, pairs, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(tf.gather(rows, KEYS)) * slopes)
                loss += table.l2 * tf.reduce_sum(tf.square(rows)) * (table.optimizer != "ftrl")
            reference.apply([tf.convert_to_tensor(tape.gradient(loss, rows))], [rows])
    for table, rows in zip(tables, whole, strict=True):
        np.testing.assert_allclose(
            read_whole(engine.store, table)[1], rows, atol=2e-5, err_msg=table.name
        )
    assert 0 < np.count_nonzero(whole[-1]) < 12


def test_a_normal_start_has_its_deviation_and_its_tails(engine):
    import keras

    table = Table("t", 50, initializer=keras.initializers.RandomNormal(stddev=0.2))
    values = densedemo.Embedding(table)(np.arange(2000)).numpy() / 0.2
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.01)
    assert np.mean(np.abs(values) > 2) == pytest.approx(0.0455, abs=0.005)
    assert not densedemo.Embedding(Table("z", 3, initializer="zeros"))(KEYS).numpy().any()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"optimizer": "adamw"}, "unknown optimizer"),
        ({"optimizer": "sgd", "l1": 0.1}, "only the optimizer ftrl"),
        ({"optimizer": "ftrl", "weight_decay": 0.1}, "would do nothing"),
        ({"l2": -1}, "l2 must be a number"),
        ({"initializer": "glorot_uniform"}, "uniform, normal or zeros"),
    ],
)
def test_options_that_cannot_work_are_refused(options, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        Table("t", 2, **options)


@on_native_kernels
def test_the_flags_reach_the_tables_follow_the_schedule_and_outlast_a_resume(engine, trained):
    flags = [
        *SMALL,
        "--optimizer=adagrad",
        "--lr_schedule=linear",
        "--table_initializer=normal:0.5",
    ]
    own = trained(*flags, "--table_learning_rate=emb*=0.5")["losses"]
    assert own == pytest.approx(
        trained(*flags, "--embedding_learning_rate=0.5")["losses"], rel=1e-6
    )
    flags += ["--table_optimizer=embedding=ftrl", "--table_l1=0.01", "--table_learning_rate=0.5"]
    legs = [
        trained(*flags, "--checkpoint_dir=ck", "--resume", f"--stop_at_iter={n}") for n in (2, 4)
    ]
    assert legs[0]["losses"] + legs[1]["losses"] == trained(*flags)["losses"] != own
    with pytest.raises(DenseDemoError, match="initializer of table 'embedding' is normal there"):
        trained(*SMALL, "--optimizer=adagrad", "--init_from=ck")


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["run_sok_mirrored", case("run_tf", release=True)])
def test_accumulated_and_clipped_steps_equal_larger_ones(trained, runner):
    flags = [
        *SMALL,
        "--optimizer=sgd",
        "--learning_rate=2",
        "--lr_schedule=linear",
        "--final_weights=w.npz",
    ]

    def weights(*more):
        trained(*flags, *more, runner=runner)
        return np.concatenate([w.ravel() for n, w in np.load("w.npz").items() if "keys" not in n])

    small = weights("--global_clipnorm=0.01", "--accumulation_steps=2")
    np.testing.assert_allclose(
        small, weights("--global_clipnorm=0.01", "--global_batch_size=128", "--steps=2"), atol=1e-6
    )
    assert np.linalg.norm(
        weights("--global_clipnorm=0.01", "--steps=1") - weights("--steps=0")
    ) == pytest.approx(0.02, rel=1e-3)
