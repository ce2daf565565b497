"""`Packed` against the list of tables that it stands for."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo import DenseDemoError, Embedding, Packed, Table
from tests.support import graphs
from tests.support.tiers import on_native_kernels


def tables_named(prefix):
    growing = Table(f"{prefix}0", 16)
    return [growing, Table(f"{prefix}1", 3, rows=9), growing]


@pytest.mark.parametrize(
    ("sizes", "shape", "combiner", "weighted"),
    [
        (None, (3,), None, False),
        (None, (3, 2), "mean", False),
        ([2, 1, 4], (7,), "sqrtn", False),
        ([2, 1, 4], (7,), "mean", True),
    ],
)
def test_it_reads_and_trains_as_the_list_does(engine, sizes, shape, combiner, weighted):
    random = np.random.default_rng(0)
    keys, slopes = random.integers(0, 9, (5, *shape)), random.normal(size=(5, 35)).astype("float32")
    weights = random.uniform(0.5, 2, keys.shape).astype("float32") if weighted else None

    def columns(values):
        if sizes and values is not None:
            return np.split(values, np.cumsum(sizes)[:-1], axis=1)
        return None if values is None else list(values.swapaxes(0, 1))

    def history(layer, *inputs):
        optimizer, outputs = densedemo.Optimizer("adagrad", 0.3), []
        for _ in range(3):
            with tf.GradientTape() as tape:
                outputs.append(tf.concat(tf.nest.flatten(layer(*inputs)), axis=1))
            variables = layer.trainable_weights
            optimizer.apply(tape.gradient(outputs[-1], variables, tf.constant(slopes)), variables)
        return outputs

    packed = history(Embedding(Packed(tables_named("t"), sizes), combiner), keys, weights)
    listed = history(Embedding(tables_named("t"), combiner), columns(keys), columns(weights))
    np.testing.assert_allclose(packed, listed, atol=1e-6)
    assert np.abs(packed[2] - packed[0]).min() > 0


@on_native_kernels
def test_a_model_with_it_comes_back_from_a_keras_file(engine, here):
    keys = {
        "a": keras.Input((4,), None, "int64", name="a"),
        "b": keras.Input((), None, "int64", name="b"),
    }
    tables = tables_named("t")
    vectors = Embedding({"a": Packed(tables, [1, 2, 1]), "b": tables[1]}, {"a": "sum"})(keys)
    model = keras.Model(keys, keras.ops.concatenate(list(vectors.values()), axis=1))
    x = {"a": np.arange(8).reshape(2, 4), "b": np.arange(2)}
    densedemo.Trainer(model, densedemo.Optimizer("sgd", 1.0), "mse").train_step(x, np.ones((2, 38)))
    model.save("model.keras")
    np.testing.assert_array_equal(keras.saving.load_model("model.keras")(x), model(x))


@on_native_kernels
@pytest.mark.parametrize(
    ("sizes", "combiner", "keys", "phrase"),
    [
        (None, None, np.zeros((2, 4), int), r"\[samples, 3\]"),
        (None, None, np.zeros((2, 3, 2), int), "need a combiner"),
        ([1, 2, 1], "sum", np.zeros((2, 3), int), r"\[samples, 4\]"),
        ([1, 2], "sum", None, "3 whole numbers above 0"),
        (None, None, np.zeros((2, 3)), "must be integers"),
        (None, None, np.array([[0, 1, 2], [50, 9, 50]]), "key 9 is outside table 't1'"),
    ],
)
def test_keys_that_do_not_fit_are_refused(engine, sizes, combiner, keys, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        Embedding(Packed(tables_named("t"), sizes), combiner)(keys)


@on_native_kernels
def test_the_graph_is_as_large_for_200_tables_as_for_2(engine):
    def ops_for(count):
        keys = keras.Input((count,), dtype="int64")
        tables = [Table(f"t{i}", 16, rows=9 if i % 2 else None) for i in range(count)]
        model = keras.Model(keys, keras.layers.Dense(1)(Embedding(Packed(tables))(keys)))
        trainer = densedemo.Trainer(model, densedemo.Optimizer(), "mse")
        return len(graphs.nodes(trainer.traced_step(np.zeros((4, count), int), np.zeros(4))))

    assert ops_for(200) == ops_for(2)
