"""The embedding step in TensorFlow: our kernels, and stock Keras."""

import argparse
from typing import Any

import densedemo
from densedemo import startup
from densedemo.bench.programs import common
from densedemo.runtime.settings import Settings


def our_step(args: argparse.Namespace) -> Any:
    import tensorflow as tf

    table = densedemo.Table("table", args.width, rows=None if args.growing else args.rows)
    layer = densedemo.Embedding(table, "sum" if args.bag else None)
    optimizer, weights = densedemo.Optimizer(args.optimizer, common.RATE), layer.trainable_weights
    optimizer.build(weights)

    def step(keys: Any, upstream: Any) -> Any:
        with tf.GradientTape() as tape:
            vectors = layer(tf.reshape(keys, [-1, args.bag]) if args.bag else keys, training=True)
        optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
        return vectors

    return step


def keras_step(args: argparse.Namespace) -> Any:
    """`keras` is what `tf.gather` and an optimizer do by themselves, which errs on repeated keys.

    `keras_xla` sums the gradient into a dense one under XLA: right, and the best for small tables.
    """
    import keras
    import tensorflow as tf

    if args.bag or args.growing or args.optimizer not in ("sgd", "adagrad", "adam"):
        raise SystemExit(
            "the Keras cases have sgd, adagrad and adam on a fixed table, without bags"
        )
    table = tf.Variable(tf.random.uniform([args.rows, args.width], -0.05, 0.05))
    optimizer = keras.optimizers.get(args.optimizer)
    optimizer.learning_rate = common.RATE
    optimizer.build([table])
    summed = tf.function(tf.math.unsorted_segment_sum, jit_compile=True)

    def step(keys: Any, upstream: Any) -> Any:
        vectors = tf.gather(table, keys)
        gradient = tf.IndexedSlices(upstream, keys, tf.shape(table))
        dense = args.engine == "keras_xla"
        optimizer.apply([summed(upstream, keys, args.rows) if dense else gradient], [table])
        return vectors

    return step


def main() -> None:
    args = common.embedding_arguments(["native", "portable", "keras", "keras_xla"])
    stock = args.engine.startswith("keras")
    startup.start(Settings("mirrored", "cpu", kernels="portable" if stock else args.engine))
    import tensorflow as tf

    step = keras_step(args) if stock else our_step(args)
    compiled = tf.function(step, autograph=False)
    inputs = common.embedding_inputs(args.rows, args.width, args.keys, args.distribution, args.bag)
    batches, upstream = tf.nest.map_structure(tf.constant, inputs)
    seconds, _ = common.time_steps(
        lambda i: compiled(batches[i % len(batches)], upstream).shape, args.steps
    )
    common.write_record(args.output_dir, seconds, len(upstream), ["tensorflow", "keras"])


if __name__ == "__main__":
    main()
