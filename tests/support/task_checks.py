"""Several tasks, exact metrics and layers that span workers, against one process's plain arithmetic.

`python -m tests.support.task_checks` runs them on each process of a launch. The processes get uneven parts.
"""

import numpy as np
import pytest
from sklearn import metrics as reference

import densedemo
from tests.support import analysis_checks


def part_of(context, count):
    """Of three processes, the second has no sample."""
    edges = {1: [0, count], 2: [0, count // 4, count], 3: [0, count // 4, count // 4, count]}
    return slice(*edges[context.process_count][context.process_index :][:2])


def check_metrics(context):
    import keras

    random, n = np.random.default_rng(0), 200
    logits, seconds = random.normal(size=(2, n, 1)).round(1).astype("f")
    y = {
        "click": (random.random((n, 1)) < 1 / (1 + np.exp(-logits))).astype("f"),
        "time": seconds**2,
    }
    x = {"logit": logits, "seconds": seconds, "user": random.integers(-20, 20, n)}
    weights = {"click": random.integers(0, 4, n).astype("f")}
    with context.scope():
        inputs = {name: keras.Input((1,), name=name) for name in ("logit", "seconds")}
        model = keras.Model(inputs, {"click": inputs["logit"] * 1, "time": inputs["seconds"] * 1})
    losses = {"click": keras.losses.BinaryCrossentropy(from_logits=True), "time": "mse"}
    own = keras.tree.map_structure(lambda column: column[part_of(context, n)], (x, y, weights))
    batches = [keras.tree.map_structure(lambda column, i=i: column[i::2], own) for i in range(2)]
    got = densedemo.Trainer(model, loss=losses).evaluate(batches, group="user")

    clicks, chances, w = (
        y["click"][:, 0],
        1 / (1 + np.exp(-logits[:, 0].astype(float))),
        weights["click"],
    )
    users = [x["user"] == user for user in set(x["user"])]
    users = [rows for rows in users if len(set(clicks[rows & (w > 0)])) == 2]
    by_user = [reference.roc_auc_score(clicks[u], chances[u], sample_weight=w[u]) for u in users]
    rate, logloss = (
        np.average(clicks, weights=w),
        reference.log_loss(clicks, chances, sample_weight=w),
    )
    assert got == pytest.approx(
        {
            "auc/click": reference.roc_auc_score(clicks, chances, sample_weight=w),
            "gauc/click": np.average(by_user, weights=[w[rows].sum() for rows in users]),
            "accuracy/click": reference.accuracy_score(clicks, chances > 0.5, sample_weight=w),
            "logloss/click": logloss,
            "ne/click": logloss / reference.log_loss(clicks, np.full(n, rate), sample_weight=w),
            "calibration/click": np.average(chances, weights=w) / rate,
            "rmse/time": reference.root_mean_squared_error(y["time"], seconds),
        },
        rel=1e-6,
    )


def check_recall(context):
    import keras

    random, n = np.random.default_rng(0), 60
    queries, vectors = random.normal(size=(2, n, 3)).astype("f")
    keys, y = random.integers(0, 25, n), random.integers(0, 2, n).astype("f")
    with context.scope():
        inputs = [keras.Input((3,)), keras.Input((3,)), keras.Input((), dtype="int64")]
        model = keras.Model(inputs, densedemo.InBatchSoftmax()(inputs))
    own = part_of(context, n)
    batch = [queries[own], vectors[keys][own], keys[own]], y[own]
    got = densedemo.Trainer(model, loss=densedemo.RetrievalLoss()).evaluate(
        [batch], ["recall_at_5"]
    )
    known = np.unique(keys)
    scores = queries @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True))[known].T
    expected = reference.top_k_accuracy_score(keys, scores, k=5, labels=known, sample_weight=y)
    assert got == pytest.approx({"recall_at_5": expected}) and 0 < expected < 1


def check_a_step_over_all_workers(context, with_fit):
    """Through a synchronised normalisation and an all-gather, with two weighted tasks."""
    import keras
    import tensorflow as tf

    def against_all(x, gather):
        return tf.reduce_logsumexp(x @ tf.transpose(gather(x)), axis=1, keepdims=True)

    class AgainstAll(keras.layers.Layer):
        def call(self, x):
            return against_all(x, densedemo.all_gather)

    random, n, table = (
        np.random.default_rng(0),
        12,
        densedemo.Table(f"t{with_fit}", 3, rows=5, init_scale=1.0),
    )
    keys, (a, b, w) = random.integers(0, 5, n), random.random((3, n, 1)).astype("f")
    with context.scope():
        given, normal = keras.Input((), dtype="int64"), densedemo.SyncBatchNormalization()
        hidden = normal(densedemo.Embedding(table)(given))
        model = keras.Model(given, {"a": AgainstAll()(hidden), "b": hidden[:, :1]})
    rows = tf.Variable(context.engine.catalog.initial_values(table, np.arange(5)))
    stock = keras.layers.BatchNormalization()
    with tf.GradientTape() as tape:
        hidden = stock(tf.gather(rows, keys), training=True)
        loss = tf.reduce_mean(
            0.5 * (against_all(hidden, tf.identity) - a) ** 2 + w * abs(hidden[:, :1] - b)
        )
    of_rows, of_gamma = tape.gradient(loss, [rows, stock.gamma])

    own, optimizer = part_of(context, n), densedemo.Optimizer("sgd", 1.0)
    batch = keys[own], {"a": a[own], "b": b[own]}, {"a": np.ones(n, "f")[own], "b": w[own, 0]}
    options = {"loss": {"a": "mse", "b": "mae"}, "loss_weights": {"a": 0.5, "b": 1.0}}
    if with_fit:
        model.compile(optimizer, **options)
        dataset = tf.data.Dataset.from_tensors(batch)
        callback = densedemo.MetricsCallback(dataset)
        logs = model.fit(dataset, verbose=0, callbacks=[callback]).history
        outputs = model(keys, training=False)
        assert logs["val_rmse/a"][0] == pytest.approx(
            np.sqrt(np.mean((outputs["a"] - a) ** 2)), rel=1e-5
        )
        (got,) = logs["loss"]
    else:
        got = densedemo.Trainer(model, optimizer, **options).train_step(*batch)
    assert got == pytest.approx(float(loss), rel=1e-5)
    np.testing.assert_allclose(normal.gamma, 1 - of_gamma, atol=1e-4)
    np.testing.assert_allclose(
        normal.moving_variance, np.var(rows.numpy()[keys], axis=0), rtol=1e-5
    )
    expected = rows - tf.convert_to_tensor(of_rows)
    np.testing.assert_allclose(densedemo.Embedding(table)(np.arange(5)), expected, atol=1e-4)


def check_all(context):
    check_metrics(context)
    check_recall(context)
    analysis_checks.check_report(context, part_of)
    for with_fit in (False, True)[: 1 + (context.size == context.process_count)]:
        check_a_step_over_all_workers(context, with_fit)


if __name__ == "__main__":
    check_all(densedemo.init(device="cpu"))
    print("All checks passed")
