"""Checks for run_checks.py in which the processes do different things."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo


def tiny_model(trainable=True):
    keys = keras.Input((), dtype="int64")
    vectors = densedemo.Embedding(densedemo.Table("a", 2), trainable=trainable)(keys)
    return keras.Model(keys, keras.layers.Dense(1)(vectors))


def drift(run):
    """Processes whose rates or dense weights have parted are stopped, all at the same step."""
    cluster = run.comm
    model, optimizer = tiny_model(), densedemo.Optimizer("sgd", 0.1)
    trainer, batch = densedemo.Trainer(model, optimizer, "mse"), (np.arange(3), np.ones(3))
    trainer.train_step(*batch)
    optimizer.learning_rate = 0.1 if cluster.is_first else 0.09
    with pytest.raises(densedemo.DenseDemoError, match="learning rates differ at step 1"):
        trainer.train_step(*batch)
    optimizer.learning_rate = 0.1
    model.layers[-1].bias.assign_add([0.0 if cluster.is_first else 0.01])
    with pytest.raises(densedemo.DenseDemoError, match="dense weights differ at step 16"):
        list(trainer.train([batch] * 20))


def plain_variables(run):
    """A loop may have a `tf.Variable` among its weights. It starts as the first process's."""
    rows, bias = (
        densedemo.Embedding(densedemo.Table("a", 2)),
        tf.Variable(1.0 + run.comm.process_index),
    )
    optimizer = densedemo.Optimizer("sgd", 0.01)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(rows(tf.range(3, dtype=tf.int64))) + 2 * bias
        weights = [*rows.trainable_weights, bias]
        optimizer.apply(tape.gradient(loss, weights), weights)

    for _ in range(20):  # This goes past a comparison of the workers' weights.
        step()
    assert float(bias) == pytest.approx(1 - 20 * 0.01 * 2, abs=1e-5)


def refusals(run):
    """What cannot be made to equal one worker is refused, or at least named."""
    cluster = run.comm
    keys, last = np.arange(4), cluster.process_index == cluster.process_count - 1
    frozen = tiny_model(trainable=False)
    frozen.compile("sgd", "mse")
    with pytest.raises(densedemo.DenseDemoError, match="another model in each process"):
        frozen.fit(keys, np.ones(4), verbose=0)
    two = keras.Model(frozen.input, [frozen.output, frozen.output * 2])
    two.compile(densedemo.Optimizer(), ["mse", keras.losses.MeanSquaredError("sum")])
    with pytest.raises(densedemo.DenseDemoError, match="mix the reductions mean and sum"):
        two.fit(keys, [np.ones(4)] * 2, verbose=0)
    with pytest.raises(densedemo.DenseDemoError, match="only this process's rows"):
        tf.train.Checkpoint(frozen).save(run.folder / "never")
    own = cluster.gather_arrays(np.frombuffer(pickle.dumps(frozen.get_weights()), np.uint8))
    with pytest.raises(densedemo.DenseDemoError, match=r"only the rows of table 'a' that process"):
        frozen.set_weights(pickle.loads(own[cluster.process_index - 1].tobytes()))
    flat = keras.Model(frozen.input, frozen.output[:, 0])
    flat.compile(densedemo.Optimizer(), "mse")
    with pytest.raises(densedemo.DenseDemoError, match=r"the shape \[samples, 1\]"):
        flat.train_on_batch(keys, np.ones(4), np.ones(4))

    norm = keras.layers.Normalization(name="norm")
    norm.adapt(np.arange(3.0 + cluster.process_index)[:, None])
    adapted = keras.Model(frozen.input, norm(frozen.output))
    adapted.compile(densedemo.Optimizer(), "mse")
    for step in (
        adapted.train_on_batch,
        densedemo.Trainer(adapted, adapted.optimizer, "mse").train_step,
    ):
        with pytest.raises(densedemo.DenseDemoError, match="'norm' is adapted differently"):
            step(keys, np.ones(4))

    if "Horovod" in cluster.name:
        import horovod.tensorflow as hvd

        model = tiny_model()
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean(model(keys))
        with pytest.raises(densedemo.DenseDemoError, match="also under Horovod"):
            tape.gradient(loss, model.trainable_weights)

    bags_of = densedemo.Embedding(densedemo.Table("b", 2), "sum")
    weights = tf.ragged.constant([[1.0], [1.0, 1.0]] if last else [[1.0, 1.0], [1.0]])
    with pytest.raises(densedemo.DenseDemoError, match="as many in each bag"):
        bags_of(tf.ragged.constant([[1, 2], [3]]), weights=weights)


def own_steps(run):
    """A program's own loop with a frozen layer, and a model's own `train_step`, weigh by samples."""
    cluster = run.comm
    parts = [np.arange(1 + 3 * p) for p in range(cluster.process_count)]
    keys, whole = parts[cluster.process_index], np.concatenate(parts)
    model = tiny_model(trainable=False)
    model.layers[-1].kernel.assign(np.zeros((2, 1)))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(keys)[:, 0] - keys) ** 2)
    weights = model.trainable_weights
    densedemo.Optimizer("sgd", 0.5).apply(tape.gradient(loss, weights), weights)
    assert model.layers[-1].bias.numpy() == pytest.approx([whole.mean()])

    class Own(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(x, *densedemo.all_gather((y, self(x, training=True))))
                scaled = self.optimizer.scale_loss(loss)
            self.optimizer.apply(tape.gradient(scaled, weights), weights)
            self.metrics[0].update_state(loss)
            self.labels.update_state(y)
            return {metric.name: metric.result() for metric in self.metrics}

    own = Own(model.input, model.output)
    own.labels = keras.metrics.Sum(name="labels")
    own.compile(densedemo.Optimizer("sgd", 0.0), "mse")
    logs = own.fit(keys, keys.astype(np.float32), verbose=0).history
    expected = np.mean((model(whole)[:, 0] - whole) ** 2)
    assert (logs["loss"], logs["labels"]) == (pytest.approx([expected]), [whole.sum()])

    class Uncompiled(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_sum(self(data[0])))
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return self.get_metrics_result()

    own = Uncompiled(model.input, model.output)
    own.compile(densedemo.Optimizer())
    with pytest.raises(densedemo.DenseDemoError, match="global_sum"):
        own.train_on_batch(keys, keys)
