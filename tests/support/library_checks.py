"""Checks for run_checks.py of `Trainer`, `fit`, checkpoints and metrics, on uneven and empty batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo.hashing import initial_values
from tests.support import whole_batch
from tests.support.check_run import layer_of


def assert_trained_by_sgd(run, model, start, batches, losses=None):
    (table,) = model.layers[1].tables
    rows = initial_values(
        np.arange(9), 2, run.engine.catalog.initializer_of(table).stream, 0.05
    ).astype(np.float64)
    kernel, bias, expected = start["out/kernel"][:, 0].astype(np.float64), 0.0, []
    for keys in batches:
        errors = rows[keys] @ kernel + bias - np.sin(keys)
        slopes, before = 2 * errors / len(keys), rows[keys]
        np.add.at(rows, keys, -0.2 * slopes[:, None] * kernel)
        kernel, bias = kernel - 0.2 * slopes @ before, bias - 0.2 * slopes.sum()
        expected.append(np.mean(errors**2))
    final = run.weights_of(model)
    np.testing.assert_allclose(final["a0/values"], rows[final["a0/keys"]], atol=1e-5)
    np.testing.assert_allclose(model.layers[-1].kernel.numpy()[:, 0], kernel, atol=1e-5)
    assert final["a0/keys"].tolist() == np.unique(np.concatenate(batches)).tolist()
    if losses is not None:
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
    return lambda keys: rows[keys] @ kernel + bias


def datasets(run):
    """tf.data pipelines of different lengths, one of them empty."""
    (first, whole), (second, more) = run.uneven_dataset(), run.uneven_dataset((10, 0, 5))
    model = run.tiny_model(layer_of("a", 1))
    start = run.weights_of(model)
    trainer = densedemo.Trainer(model, densedemo.Optimizer("sgd", 0.2), "mse")
    losses = [*trainer.train(first), *trainer.train(second)]
    predict = assert_trained_by_sgd(run, model, start, whole + more, losses)
    for dataset in (first, second):
        got = [prediction[:, 0] for prediction, _, _ in trainer.predict(dataset)]
        for prediction, (keys, _) in zip(got, dataset, strict=True):
            np.testing.assert_allclose(prediction, predict(keys.numpy()), atol=1e-5)
    np.testing.assert_allclose(model(np.arange(9))[:, 0], predict(np.arange(9)), atol=1e-5)


def fit(run):
    dataset, whole = run.uneven_dataset()
    model = run.tiny_model(layer_of("a", 1))
    start = run.weights_of(model)
    with run.comm.scope():
        model.compile(densedemo.Optimizer("sgd", 0.2), "mse")
    if len(run.comm.local_ranks) > 1:
        with pytest.raises(densedemo.DenseDemoError, match=r"Use densedemo\.Trainer"):
            model.fit(np.arange(6), np.ones(6), verbose=0)
        return
    even = densedemo.same_length(dataset)
    model.fit(even, epochs=2, validation_data=even, verbose=0)
    predict = assert_trained_by_sgd(run, model, start, whole * 2)
    keys = np.arange(9)
    loss = model.evaluate(keys, np.sin(keys), verbose=0)
    assert loss == pytest.approx(np.mean((predict(keys) - np.sin(keys)) ** 2), rel=1e-4)


def failures(run):
    """What one process meets is raised in all, and the failed step changes nothing."""
    last = run.comm.process_index == run.comm.process_count - 1
    tables = [densedemo.Table("a0", 2, rows=9), densedemo.Table("grows", 2)]
    model = run.tiny_model(densedemo.Embedding(tables))
    trainer = densedemo.Trainer(model, densedemo.Optimizer("adam", 0.1), "mse")
    trainer.train_step(np.arange(6), np.ones(6))
    before = run.weights_of(model)
    with pytest.raises(densedemo.DenseDemoError, match="key -4 is outside table 'a0'"):
        trainer.train_step(np.array([7, 2, -4 if last else 3]), np.ones(3))
    with pytest.raises(densedemo.DenseDemoError, match="not finite at step 1"):
        trainer.train_step(np.arange(6, 9), np.array([0, 0, np.nan if last else 0]))
    for name, array in run.weights_of(model).items():
        np.testing.assert_array_equal(array, before[name])

    def breaking():
        yield np.arange(3), np.ones(3)
        if last:
            raise KeyError("my pipeline broke")
        yield np.arange(3), np.ones(3)

    with pytest.raises(KeyError if last else densedemo.DenseDemoError, match="my pipeline broke"):
        list(trainer.train(breaking()))


def batch_statistics(run):
    """Empty batches, and the step that finds all data ended, must not bring in NaN."""
    with run.comm.scope():
        keys, norm = keras.Input((), dtype="int64"), keras.layers.BatchNormalization()
        vectors = densedemo.Embedding(densedemo.Table("t", 2))(keys)
        model = keras.Model(keys, keras.ops.sum(norm(vectors), axis=1))
    trainer = densedemo.Trainer(model, densedemo.Optimizer("sgd", 0.1), "mse")
    assert len(list(trainer.train(run.uneven_dataset()[0]))) == 3
    assert np.isfinite([weight.numpy() for weight in norm.weights]).all()
    assert (norm.gamma.numpy() != 1).all()


def as_one_worker(run, first, last):
    """`fit` and `Trainer`, on uneven and empty parts, equal plain Keras on the whole batch."""
    for number in range(int(first), int(last)):
        whole_batch.check(run.new_engine(), whole_batch.draw_case(number), number)


def own_losses_of_masked_outputs(run):
    for case in whole_batch.MASKED_WITH_OWN_LOSS:
        whole_batch.check(run.new_engine(), case, 0)


def penalties_of_each_worker(run):
    """Before and after a lookup, beside a layer that changes its weights."""
    table = densedemo.Table("t", 1)
    with run.comm.scope():
        keys, norm = keras.Input((), dtype="int64"), keras.layers.BatchNormalization(momentum=0.5)
        early = whole_batch.Penalty(densedemo.global_sum)(keras.ops.cast(keys[:, None], "float32"))
        early = keras.layers.Identity(activity_regularizer=keras.regularizers.L2(0.1))(early)
        vectors = densedemo.Embedding(table)(keras.ops.cast(early[:, 0], "int64"))
        late = whole_batch.Penalty(densedemo.global_mean)(vectors)
        model = keras.Model(keys, late + 0 * norm(early))
    whole = np.arange(7)
    own = whole[run.comm.process_index :: run.comm.process_count]
    loss = densedemo.Trainer(model, densedemo.Optimizer(), "mse").train_step(own, 0.0 * own)
    rows = run.engine.catalog.initial_values(table, whole)
    penalties = 0.05 * (np.sum((whole - 0.3) ** 2) + np.mean((rows - 0.3) ** 2))
    activity = keras.layers.Identity(activity_regularizer=keras.regularizers.L2(0.1))
    activity(whole[:, None].astype(np.float32))
    assert loss == pytest.approx(np.mean(rows**2) + penalties + float(*activity.losses), rel=1e-5)
    assert norm.moving_mean.numpy() == pytest.approx([whole.mean() / 2])


def moving_statistics(run):
    """Under `fit` too, an empty batch brings in no NaN, and the moving mean is the whole batch's."""
    _, whole = run.uneven_dataset()
    for eager in (False, True):
        keys, norm = keras.Input((), dtype="int64"), keras.layers.BatchNormalization(momentum=0.5)
        early = norm(keras.ops.cast(keys[:, None], "float32"))  # before any lookup
        vectors = densedemo.Embedding(densedemo.Table("t", 1))(keras.ops.cast(early[:, 0], "int64"))
        model = keras.Model(keys, vectors + early)
        model.compile(densedemo.Optimizer("sgd", 0.1), "mse", run_eagerly=eager)
        model.fit(densedemo.same_length(run.uneven_dataset()[0]), verbose=0, shuffle=False)
        expected = sum(batch.mean() * 0.5 ** (3 - i) for i, batch in enumerate(whole))
        assert norm.moving_mean.numpy() == pytest.approx([expected], rel=1e-5)
        assert np.isfinite([weight.numpy() for weight in norm.weights]).all()


def losses_never_see_an_empty_batch(run):
    def in_batch_softmax(_, vectors):
        scores = vectors @ tf.transpose(vectors)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(scores)[0]), scores)

    model = run.tiny_model(layer_of("a", 1))
    trainer = densedemo.Trainer(model, densedemo.Optimizer("sgd"), in_batch_softmax)
    assert np.isfinite(losses := list(trainer.train(run.uneven_dataset()[0]))).all()
    assert len(losses) == 3


def accumulated_checkpoint(run):
    """Gradients that wait for their step survive a checkpoint, on any workers."""

    def train(batches, restore=False):
        run.new_engine()
        model = run.tiny_model(layer_of("a", 2))
        dense = keras.optimizers.Adam(0.1, gradient_accumulation_steps=3)
        optimizer = densedemo.Optimizer("lazy_adam", 0.1, dense=dense, global_clipnorm=0.5)
        if restore:
            assert densedemo.restore(run.folder / "accumulated", model, optimizer).step == 4
        list(densedemo.Trainer(model, optimizer, "mse").train(batches))
        return model, optimizer

    keys = [np.arange(i, 2 * i + 3 + run.comm.process_index) for i in range(6)]
    batches = [(each, np.sin(each)) for each in keys]
    densedemo.save(run.folder / "accumulated", *train(batches[:4]))
    resumed, whole = run.weights_of(train(batches[4:], True)[0]), run.weights_of(train(batches)[0])
    for name, array in whole.items():
        np.testing.assert_allclose(resumed[name], array, atol=1e-6, err_msg=name)


def unequal_fit(run):
    """Not a check: the test expects it to end the job with a message."""
    model = run.tiny_model(layer_of("a", 1))
    model.compile(densedemo.Optimizer(), "mse")
    keys = np.arange(4 + 4 * run.comm.process_index)
    model.fit(keys, np.sin(keys), batch_size=4, verbose=0)


def auc(run):
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(0)
    labels, weights = (random.random(300) < 0.7).astype(int), random.random(300)
    scores = np.round(labels + random.normal(size=300), 1)  # with ties
    mine = np.minimum(np.arange(300) % 5, run.comm.process_count - 1) == run.comm.process_index
    for y, w in ((labels, None), (1 - labels, weights)):
        metric = densedemo.AUC()
        metric.update(y[mine], scores[mine], None if w is None else w[mine])
        assert metric.result() == pytest.approx(roc_auc_score(y, scores, sample_weight=w), abs=1e-6)
