"""The embedding step in TensorFlow: our kernels, and stock Keras."""

import argparse
from typing import Any

import numpy as np

import densedemo
from densedemo import startup
from densedemo.bench.programs import common
from densedemo.bench.programs.workloads import Workload, embedding_arguments
from densedemo.runtime.settings import Settings


def our_step(args: argparse.Namespace, work: Workload, gradient: np.ndarray) -> tuple[Any, Any]:
    """The step, and what makes its argument from each table's keys."""
    import tensorflow as tf

    tables = [
        densedemo.Table(f"table_{i}", work.width, rows=None if args.growing else rows)
        for i, rows in enumerate(work.rows)
    ]
    packs = args.form == "packed" and len(tables) > 1
    layer = densedemo.Embedding(
        densedemo.Packed(tables, work.bag_sizes) if packs else tables, "sum"
    )
    optimizer, weights = densedemo.Optimizer(args.optimizer, common.RATE), layer.trainable_weights
    optimizer.build(weights)
    upstream = tf.constant(gradient) if packs else tf.split(gradient, len(tables), axis=1)

    def step(*keys: Any) -> Any:
        with tf.GradientTape() as tape:
            vectors = layer(keys[0] if packs else list(keys), training=True)
        optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
        return vectors if packs else vectors[0]  # one op computes all

    return step, lambda keys: [np.concatenate(keys, axis=1)] if packs else keys


def keras_step(args: argparse.Namespace, work: Workload, gradient: np.ndarray) -> tuple[Any, Any]:
    """`keras` is what `tf.gather` and an optimizer do by themselves, which errs on repeated keys.

    `keras_xla` sums the gradient into a dense one under XLA: right, and the best for small tables.
    """
    import keras
    import tensorflow as tf

    if work.bag_sizes != (1,) or args.growing or args.optimizer not in ("sgd", "adagrad", "adam"):
        raise SystemExit(
            "the Keras cases have sgd, adagrad and adam on one fixed table, without bags"
        )
    table = tf.Variable(tf.random.uniform([args.rows, args.width], -0.05, 0.05))
    optimizer = keras.optimizers.get(args.optimizer)
    optimizer.learning_rate = common.RATE
    optimizer.build([table])
    summed = tf.function(tf.math.unsorted_segment_sum, jit_compile=True)
    upstream = tf.constant(gradient)

    def step(keys: Any) -> Any:
        vectors = tf.gather(table, keys)
        slices = tf.IndexedSlices(upstream, keys, tf.shape(table))
        dense = args.engine == "keras_xla"
        optimizer.apply([summed(upstream, keys, args.rows) if dense else slices], [table])
        return vectors

    return step, lambda keys: [keys[0].ravel()]


def main() -> None:
    args = embedding_arguments(["native", "portable", "keras", "keras_xla"])
    stock, work = args.engine.startswith("keras"), Workload.of(args)
    startup.start(Settings("mirrored", "cpu", kernels="portable" if stock else args.engine))
    import tensorflow as tf

    keys, gradient = work.inputs()
    step, arrange = (keras_step if stock else our_step)(args, work, gradient)
    batches = [list(map(tf.constant, arrange(batch))) for batch in keys]
    compiled = tf.function(step, autograph=False).get_concrete_function(*batches[0])
    seconds, _ = common.time_steps(lambda i: compiled(*batches[i % len(batches)]).shape, args.steps)
    common.write_record(args.output_dir, seconds, work.samples, ["tensorflow", "keras"])


if __name__ == "__main__":
    main()
