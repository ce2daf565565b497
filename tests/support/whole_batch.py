"""The property that any workers equal one. The reference is plain Keras, on the whole batches."""

import functools
import warnings
from dataclasses import dataclass, replace

import keras
import numpy as np
import tensorflow as tf

import densedemo

KEYS, LENGTH, WIDTH, EPOCHS = 12, 3, 2, 3
# Six cases in a row have each value of each.
CHOICES = {
    "loop": ["fit", "fit", "fit", "fit", "eager fit", "Trainer"],
    "reduction": [
        "sum_over_batch_size",
        "mean",
        "sum",
        "mean_with_sample_weight",
        "own sum",
        "own",
    ],
    "weighted": [False, True, True],
    "outputs": ["one", "two", "masked"],
    "penalty": [None, "weights", "activity", "mean", "sum", "all"],
    "frozen": [None, "table", "dense"],
    "callback": [None, "plateau", "early stopping", "schedule", "plateau", "early stopping"],
    "option": [None, "clipping", "accumulation"],
}


@dataclass(frozen=True)
class Case:
    loop: str
    reduction: str
    weighted: bool
    outputs: str
    penalty: str | None
    frozen: str | None
    callback: str | None
    option: str | None


def draw_case(number):
    random = np.random.default_rng(number // 6)
    case = Case(**{n: c[random.permutation(6)[number % 6] % len(c)] for n, c in CHOICES.items()})
    if case.loop == "Trainer":
        case = for_trainer(case)
    if case.reduction == "own sum":  # Keras would multiply the sum by each weight
        case = replace(case, weighted=False, outputs="one")
    if case.option == "accumulation" and case.reduction == "own sum":  # which is refused
        case = replace(case, reduction="sum")
    is_plain = case.reduction in ("sum_over_batch_size", "mean", "own") and case.outputs != "masked"
    if case.option == "accumulation" and case.penalty:  # terms of several kinds are refused
        case = replace(case, penalty="mean" if is_plain else "weights")
        case = replace(case, penalty=None) if case.reduction == "sum" else case
    return case


def for_trainer(case):
    """Under accumulation it takes only a mean over the samples."""
    outputs = "one" if case.outputs == "two" else case.outputs
    case = replace(case, loop="Trainer", outputs=outputs, callback=None)
    if case.option == "accumulation":
        return replace(case, reduction="own", outputs="one", penalty="mean")
    return case


MASKED_WITH_OWN_LOSS = [
    Case("fit", reduction, True, "masked", None, None, None, None)
    for reduction in ("own", "own, masks ignored")
]


class Penalty(keras.layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, hidden):
        self.add_loss(0.05 * self.reduce(tf.square(hidden - 0.3)))
        return hidden


class MaskKeyZero(keras.layers.Layer):
    def call(self, inputs):
        return inputs[0] + 0.0

    def compute_mask(self, inputs, previous_mask=None):
        return keras.ops.not_equal(inputs[1], 0)


def ignoring_masks(mean):
    class IgnoresMasks(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return mean(tf.square(y - y_pred))

    return IgnoresMasks


def build(case, embedding, mean=tf.reduce_mean, total=tf.reduce_sum):
    def penalty(name, value):
        return value if case.penalty in (name, "all") else None

    keys = keras.Input((LENGTH,), dtype="int64")
    hidden = keras.layers.Dense(
        3,
        "tanh",
        kernel_regularizer=penalty("weights", keras.regularizers.L2(0.05)),
        activity_regularizer=penalty("activity", keras.regularizers.L2(0.02)),
        trainable=case.frozen != "dense",
    )(embedding(keys))
    for layer in (penalty("mean", Penalty(mean)), penalty("sum", Penalty(total))):
        hidden = layer(hidden) if layer else hidden
    if case.outputs == "masked":
        kind = ignoring_masks(mean) if case.reduction == "own, masks ignored" else keras.Model
        return kind(keys, MaskKeyZero()([keras.layers.Dense(1)(hidden), keys]))
    flat, names = keras.layers.Flatten()(hidden), ["a", "b"] if case.outputs == "two" else ["a"]
    outputs = [keras.layers.Dense(1, name=name)(flat) for name in names]
    return keras.Model(keys, outputs if len(outputs) > 1 else outputs[0])


def loss_of(case):
    if case.reduction == "own sum":
        return lambda y, output: tf.reduce_sum(tf.square(y - output))
    if case.reduction in ("own", "own, masks ignored"):
        return lambda y, output: tf.reduce_sum(tf.square(y - output), axis=-1)
    losses = [
        keras.losses.MeanSquaredError(case.reduction),
        keras.losses.Huber(0.5, case.reduction),
    ]
    return losses if case.outputs == "two" else losses[0]


def draw_part(random, case, size):
    """An (x, y, weights) or an (x, y). Key 0, which is masked, is common."""
    keys = np.maximum(random.integers(-3, KEYS, (size, LENGTH)), 0)
    shape = (size, LENGTH) if case.outputs == "masked" else (size,)
    y = (random.random((*shape, 1)) < 0.5).astype(np.float32)
    y = (y, 1 - y) if case.outputs == "two" else y
    return (keys, y, random.uniform(0.2, 2, shape).astype(np.float32))[: 2 + case.weighted]


def joined(parts):
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def dataset(batches):
    return functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches))


def fit(model, case, optimizer, training, validation, eager):
    metrics = [keras.metrics.MeanAbsoluteError(name="mae"), keras.metrics.TruePositives(0.3, "tp")]
    metrics = {"a": metrics} if case.outputs == "two" else metrics
    model.compile(optimizer, loss_of(case), weighted_metrics=metrics, run_eagerly=eager)
    # The loss falls, so these act on the rise that they wait for in vain.
    callback = {
        "plateau": keras.callbacks.ReduceLROnPlateau(mode="max", patience=1, factor=0.3),
        "early stopping": keras.callbacks.EarlyStopping(
            mode="max", patience=1, restore_best_weights=True
        ),
        "schedule": keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
    }.get(case.callback, keras.callbacks.Callback())
    options = {"epochs": EPOCHS, "callbacks": [callback], "verbose": 0, "shuffle": False}
    return model.fit(dataset(training), validation_data=dataset(validation), **options).history


def check(engine, case, seed):
    comm, random = engine.comm, np.random.default_rng(seed)
    if len(comm.local_ranks) > 1:
        case = for_trainer(case)
    # Run eagerly, Keras itself cannot add a penalty to the loss of an empty batch.
    sizes = [1, 2, 5] if case.loop == "eager fit" else [0, 2, 5]
    steps = [[draw_part(random, case, n) for n in random.permutation(sizes)] for _ in range(6)]
    count, index = comm.process_count, comm.process_index
    own, whole = [joined(step[index::count]) for step in steps], list(map(joined, steps))

    table, trains = densedemo.Table("t", WIDTH, init_scale=0.5), case.frozen != "table"
    with comm.scope():
        embedding = densedemo.Embedding(table, trainable=trains)
        model = build(case, embedding, densedemo.global_mean, densedemo.global_sum)

    rate, clipnorm = 0.02, 0.3 if case.option == "clipping" else None
    accumulates = case.option == "accumulation"
    dense = keras.optimizers.SGD(rate, gradient_accumulation_steps=2) if accumulates else None
    optimizer = densedemo.Optimizer("sgd", rate, dense=dense, global_clipnorm=clipnorm)
    large = [joined(whole[:2]), joined(whole[2:4])] if accumulates else whole[:4]

    def train_reference():
        reference = build(case, keras.layers.Embedding(KEYS, WIDTH, trainable=trains))
        rows = engine.catalog.initial_values(table, np.arange(KEYS))
        reference.set_weights([rows, *(weight.numpy() for weight in model.weights[1:])])
        sgd = SummingSgd(rate, global_clipnorm=clipnorm)
        logs = fit(reference, case, sgd, large, whole[4:], True)
        return logs, [(weight.path, weight.numpy().tolist()) for weight in reference.weights]

    expected, expected_weights = comm.on_first(train_reference)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="densedemo")
        if case.loop == "Trainer":
            losses = list(
                densedemo.Trainer(model, optimizer, loss_of(case)).train(own[:4] * EPOCHS)
            )
            logs = {"loss": np.reshape(losses, (EPOCHS, 4)).mean(axis=1)}
        else:
            logs = fit(model, case, optimizer, own[:4], own[4:], case.loop == "eager fit")
            assert logs.keys() == expected.keys(), case
    for name, values in logs.items():
        if not (accumulates and name.endswith("loss") and not name.startswith("val_")):
            np.testing.assert_allclose(values, expected[name], 2e-4, err_msg=f"{name} of {case}")
    got = [model.layers[1](np.arange(KEYS)), *model.weights[1:]]
    for ours, (path, theirs) in zip(got, expected_weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, err_msg=f"{path} of {case}")


class SummingSgd(keras.optimizers.SGD):
    """Keras would clip the gradients of a repeated key without summing them first."""

    def apply(self, grads, trainable_variables=None):
        super().apply([tf.convert_to_tensor(g) for g in grads], trainable_variables)
