"""Checks for run_checks.py on terms of the user's own. The reference is a tape on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo.embedding.context import current
from densedemo.embedding.placeholder import answered_by
from tests.support.whole_batch import dataset

RATE, SAMPLES = 0.1, 12
RANDOM = np.random.default_rng(0)
# Later samples are longer, key 0 is padding, and a label of -1 is unknown.
KEYS = RANDOM.integers(1, 9, (SAMPLES, 4)) * (np.arange(4) <= np.arange(SAMPLES)[:, None] // 3)
LABELS = np.where(np.arange(SAMPLES) < 4, -1, RANDOM.random(SAMPLES)).astype("f4")[:, None]


def own_part(cluster, cut=5):
    """The first process has the samples before `cut`, and the last has the rest. Any other has none."""
    ends = [0, *[cut] * (cluster.process_count - 1), SAMPLES]
    own = slice(*ends[cluster.process_index :][:2])
    return KEYS[own], LABELS[own]


def where_known(y, prediction):
    known = tf.cast(y != -1, tf.float32)
    return tf.reduce_sum(known * tf.square(prediction - y)) / tf.reduce_sum(known)


def worst(y, prediction):
    return tf.reduce_max(tf.square(prediction - y))


def squared(y, prediction):
    return tf.reduce_mean(tf.square(prediction - y))


def summed_twice(y, prediction):
    return densedemo.global_sum(tf.square(prediction - y)) / SAMPLES


def over_items(vectors, keys):
    return tf.reduce_sum(vectors**2) / tf.reduce_sum(2 * tf.cast(keys != 0, tf.float32))


def over_all_items(vectors, keys):
    return densedemo.global_mean(vectors**2, keys != 0)


class Pooled(keras.Model):
    def __init__(self, penalty=None):
        super().__init__()
        self.table, self.penalty = densedemo.Table("t", 2, init_scale=0.5), penalty
        self.rows = densedemo.Embedding(self.table, padding_key=0)
        self.out = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")

    def call(self, keys):
        vectors = self.rows(keys)
        if self.penalty:
            self.add_loss(self.penalty(vectors, keys))
        return self.out(tf.reduce_sum(vectors, axis=1))


def with_own_loss(mean):
    class OwnLoss(Pooled):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return mean(tf.square(y_pred - y), y != -1)

    return OwnLoss


def with_own_step(gather, scales=True):
    """Neither the function nor its variables have the names that Keras gives them."""

    def learn(model, batch):
        with tf.GradientTape() as tape:
            cost = model.compute_loss(None, *gather((batch[1], model(batch[0]))))
            scaled = model.optimizer.scale_loss(cost) if scales else cost
        weights = model.trainable_weights
        model.optimizer.apply(tape.gradient(scaled, weights), weights)
        model.metrics[0].update_state(cost)
        return model.get_metrics_result()

    return type("OwnStep", (Pooled,), {"train_step": learn})


def built(cluster, kind=Pooled, penalty=None):
    with cluster.scope():
        model = kind(penalty)
        model.out.build((None, 2))
    return model


def assert_one_step(model, step, loss, penalty=None):
    """`step` returns its loss. `loss` and `penalty` are what it should minimise on the whole batch."""
    rows = tf.constant(current().engine.catalog.initial_values(model.table, np.arange(9)))
    kernel = tf.ones([2, 1])
    with tf.GradientTape() as tape:
        tape.watch([rows, kernel])
        vectors = tf.gather(rows, KEYS) * (KEYS != 0)[..., None]
        expected = loss(tf.constant(LABELS), tf.reduce_sum(vectors, axis=1) @ kernel)
        expected += penalty(vectors, KEYS) if penalty else 0
    of_rows, of_kernel = map(tf.convert_to_tensor, tape.gradient(expected, [rows, kernel]))
    assert step() == pytest.approx(float(expected), rel=1e-5)
    np.testing.assert_allclose(model.rows(np.arange(1, 9)), (rows - RATE * of_rows)[1:], atol=1e-6)
    np.testing.assert_allclose(model.out.kernel, kernel - RATE * of_kernel, atol=1e-6)


def under_trainer(run):
    cluster = run.comm

    def step_of(model, loss, eager=False, cut=5):
        trainer = densedemo.Trainer(
            model, densedemo.Optimizer("sgd", RATE), loss, run_eagerly=eager
        )
        return lambda: trainer.train_step(*own_part(cluster, cut))

    model = built(cluster, penalty=over_all_items)
    assert_one_step(model, step_of(model, where_known), where_known, over_items)
    if cluster.process_count == 2:  # Of three, one has had no samples already.
        model = built(cluster, penalty=over_all_items)
        assert_one_step(model, step_of(model, where_known, cut=SAMPLES), where_known, over_items)
    model = built(cluster)
    assert_one_step(model, step_of(model, summed_twice), squared)
    model, summed = built(cluster), keras.losses.MeanSquaredError("sum")
    assert_one_step(model, step_of(model, summed), summed)
    model = built(cluster, penalty=over_all_items)
    model.rows.activity_regularizer = keras.regularizers.L2(0.0)  # it comes before the model's own
    assert_one_step(model, step_of(model, "mse"), squared, over_items)
    if cluster.size > 1 and keras.__version__ != "3.9.2":  # which sums over all rows
        model = built(
            cluster,
            penalty=lambda vectors, _: densedemo.global_sum(model.items(vectors[:, 0][::2])),
        )
        model.items = keras.layers.Identity(activity_regularizer="l2")
        with pytest.raises(densedemo.DenseDemoError, match="no row for each sample"):
            step_of(model, "mse")()
    model = built(cluster, penalty=lambda vectors, _: densedemo.global_mean(tf.reduce_max(vectors)))
    with pytest.raises(densedemo.DenseDemoError, match="not one number"):
        step_of(model, "mse")()
    if cluster.size > 1:
        model = built(cluster, penalty=lambda *_: densedemo.global_sum(model.out.kernel**2))
        with pytest.raises(densedemo.DenseDemoError, match="every worker has alike"):
            step_of(model, "mse")()
    for eager in (False, True) if cluster.size > 1 else ():
        with pytest.raises(densedemo.DenseDemoError, match=r"add_loss\(densedemo.global_mean"):
            step_of(built(cluster, penalty=over_items), "mse", eager)()


def under_fit(run):
    cluster = run.comm

    def step_of(model, loss=None):
        model.compile(densedemo.Optimizer("sgd", RATE), loss)
        return lambda: float(np.ravel(model.train_on_batch(*own))[0])

    own = [each[cluster.process_index :: cluster.process_count] for each in (KEYS, LABELS)]
    model = built(cluster, penalty=over_all_items)
    assert_one_step(model, step_of(model, where_known), where_known, over_items)
    model = built(cluster)
    assert_one_step(model, step_of(model, summed_twice), squared)
    model = built(cluster, with_own_loss(densedemo.global_mean))
    assert_one_step(model, step_of(model), where_known)
    model = built(cluster, with_own_step(densedemo.all_gather))
    assert_one_step(model, step_of(model, "mse"), squared)
    model = built(cluster)
    model.compile(densedemo.Optimizer(), worst)
    assert model.test_on_batch(*own) == pytest.approx(float(worst(LABELS, model(KEYS))))
    for refused, cure in [
        (built(cluster, penalty=over_items), "add_loss"),
        (built(cluster, with_own_loss(lambda values, _: tf.reduce_mean(values))), "global_mean"),
        (built(cluster, with_own_step(lambda own: own)), "all_gather"),
        (built(cluster, with_own_step(densedemo.all_gather, scales=False)), "scale_loss"),
    ]:
        with pytest.raises(densedemo.DenseDemoError, match=cure):
            step_of(refused, "mse")()
    with pytest.raises(densedemo.DenseDemoError, match="Pad sequences to one length"):
        densedemo.all_gather(tf.ones([2, 1 + cluster.process_index]))


class Flat(Pooled):
    def call(self, keys):
        return super().call(keys)[:, 0]


class Largest(keras.metrics.Metric):
    """Its state is no sum, and does not start from zero."""

    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), keras.initializers.Constant(-9.0))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(y_pred - 5)))

    def reset_state(self):
        self.value.assign(-9.0)

    def result(self):
        return self.value


def own_metrics(run):
    """Over two batches, each is what one worker reports. On a flat output, mae counts batches."""
    cluster, batches = run.comm, (slice(0, 9), slice(9, SAMPLES))
    own = [
        tuple(
            each[batch][cluster.process_index :: cluster.process_count] for each in (KEYS, LABELS)
        )
        for batch in batches
    ]
    model = built(cluster)
    errors = [np.asarray(model(KEYS))[batch] - LABELS[batch] for batch in batches]
    model.compile(densedemo.Optimizer("sgd", 0.0), "mse", metrics=[worst, Largest(), "mae"])
    logs = {name: last for name, (last,) in model.fit(dataset(own), verbose=0).history.items()}
    assert logs["worst"] == pytest.approx(np.mean([np.max(e**2) for e in errors]), rel=1e-5)
    assert logs["largest"] == pytest.approx(np.max(model(KEYS)) - 5, rel=1e-5)
    assert logs["mae"] == pytest.approx(np.abs(np.concatenate(errors)).mean(), rel=1e-5)

    model.compile(densedemo.Optimizer(), "mse", metrics=[keras.metrics.PearsonCorrelation(axis=0)])
    expected = np.corrcoef(np.asarray(model(KEYS))[:9, 0], LABELS[:9, 0])[0, 1]
    assert model.test_on_batch(*own[0])[1] == pytest.approx(expected, abs=1e-4)

    flat = built(cluster, Flat)
    flat.compile(densedemo.Optimizer(), "mse", metrics=["mae"], run_eagerly=True)
    logs = flat.evaluate(dataset([(x, y[:, 0]) for x, y in own]), verbose=0, return_dict=True)
    assert logs["mae"] == pytest.approx(np.mean([np.abs(e).mean() for e in errors]), rel=1e-5)
    keys = own[0][0]
    flat.compile(densedemo.Optimizer("sgd", 0.0), "mse", metrics=["root_mean_squared_error"])
    expected = np.sqrt(np.mean((flat(KEYS[:9]) - 1) ** 2))
    for _ in range(2):
        logs = flat.train_on_batch(keys, np.ones(len(keys), "f4"))
        assert logs[1] == pytest.approx(expected, rel=1e-5)


class AsksTwice(Pooled):
    def test_step(self, data):
        super().test_step(data)
        return self.get_metrics_result()


class OwnTestStep(Pooled):
    def test_step(self, data):
        return self.compute_metrics(data[0], data[1], self(data[0]))


def own_metrics_of_own_steps(run):
    """However a step reaches the compiled metrics, they are those of the global batch."""
    keys, labels = own_part(run.comm, cut=3)
    for kind in (AsksTwice, OwnTestStep):
        model = built(run.comm, kind)
        scores = np.asarray(model(KEYS))
        model.compile(densedemo.Optimizer(), "mse", metrics=[summed_twice, Largest()])
        logs = model.test_on_batch(keys, labels, return_dict=True)
        assert logs["summed_twice"] == pytest.approx(np.mean((scores - LABELS) ** 2), rel=1e-5)
        assert logs["largest"] == pytest.approx(scores.max() - 5, rel=1e-5)


class ByItem(Pooled):
    def call(self, keys):
        return self.out(self.rows(keys))


class GathersItems(ByItem):
    def call(self, keys):
        scores = super().call(keys)
        self.add_loss(tf.reduce_mean(densedemo.all_gather(scores)))
        return scores


def unequal_lengths(run):
    """Parts that cannot be gathered fail the step, wherever they are gathered, and nothing is updated."""
    length = 2 + run.comm.process_index % 2
    own_step = type("OwnStepByItem", (ByItem, with_own_step(densedemo.all_gather)), {})
    for kind, loss in [(ByItem, squared), (GathersItems, "mse"), (own_step, "mse")]:
        model = built(run.comm, kind)
        model.compile(densedemo.Optimizer("sgd", RATE), loss)
        rows = model.rows(KEYS)
        with pytest.raises(tf.errors.InvalidArgumentError, match="Pad sequences to one length"):
            model.train_on_batch(KEYS[6:, :length], np.ones((6, length, 1), "f4"))
        assert int(model.optimizer.iterations) == 0
        np.testing.assert_array_equal(model.out.kernel, np.ones((2, 1)))
        np.testing.assert_array_equal(model.rows(KEYS), rows)


class Masks(keras.Model):
    """Its output is the mask that a dropout layer has drawn."""

    def __init__(self, dropout):
        super().__init__()
        self.rows, self.dropout = densedemo.Embedding(densedemo.Table("t", 1)), dropout

    def call(self, keys, training=None):
        ones = tf.ones([tf.shape(keys)[0], 200])
        return self.dropout(ones, training=training) / 2 + 0 * self.rows(keys)


def dropout(run):
    cluster = run.comm

    def trainer_of(layer_kind):
        def loss(_, masks):
            drawn.assign(masks)
            return tf.reduce_mean(masks)

        with cluster.scope():
            model = Masks(layer_kind(0.5, seed=3))
        return densedemo.Trainer(model, densedemo.Optimizer(), loss)

    def masks_of(trainer):
        trainer.train_step(keys, keys)
        return drawn.numpy()

    drawn = tf.Variable(tf.zeros([6, 200]))
    keys = np.arange(6 // cluster.process_count)
    ours, alone = trainer_of(densedemo.Dropout), densedemo.Dropout(0.5, seed=3)
    with answered_by(None):  # which makes the layer a lone worker
        expected = [alone(tf.ones([6, 200]), training=True) / 2 for _ in range(2)]
    np.testing.assert_array_equal([masks_of(ours), masks_of(ours)], expected)
    assert 0.45 < np.mean(expected) < 0.55 and 0.4 < np.mean(np.equal(*expected)) < 0.6

    stock = trainer_of(keras.layers.Dropout)
    assert len(np.unique(masks_of(stock), axis=0)) == 6
    saved = densedemo.save(run.folder / "dropout", stock.model, stock.optimizer)
    following = masks_of(stock)
    densedemo.restore(saved, stock.model, stock.optimizer)
    np.testing.assert_array_equal(masks_of(stock), following)
