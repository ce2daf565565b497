"""Times the embedding step in TensorFlow, on our kernels or in stock Keras."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import densedemo
from densedemo import startup
from densedemo.arrays import Array, Tensor
from densedemo.bench.programs import common
from densedemo.bench.programs.workloads import Workload, embedding_arguments
from densedemo.runtime.settings import Settings


class Step(NamedTuple):
    """The function to time, and the one that makes its arguments from the keys of each table."""

    run: Callable[..., Tensor]
    arrange: Callable[[list[Array]], list[Array]]


def our_step(args: argparse.Namespace, work: Workload, gradient: Array) -> Step:
    """Returns a step of `densedemo.Embedding` and `densedemo.Optimizer`."""
    import tensorflow as tf

    tables = [
        densedemo.Table(f"table_{i}", work.width, rows=None if args.growing else rows)
        for i, rows in enumerate(work.rows)
    ]
    packs = args.form == "packed" and len(tables) > 1
    layer = densedemo.Embedding(
        densedemo.Packed(tables, work.bag_sizes) if packs else tables, "sum"
    )
    optimizer = densedemo.Optimizer(args.optimizer, common.RATE)
    weights = layer.trainable_weights
    optimizer.build(weights)
    upstream = tf.constant(gradient) if packs else tf.split(gradient, len(tables), axis=1)

    def step(*keys: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            vectors = layer(keys[0] if packs else list(keys), training=True)
        optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
        return vectors if packs else vectors[0]  # One op computes all of them.

    return Step(step, lambda keys: [np.concatenate(keys, axis=1)] if packs else keys)


def keras_step(args: argparse.Namespace, work: Workload, gradient: Array) -> Step:
    """Returns a step of `tf.gather` and a Keras optimizer.

    `keras` is what those do by themselves, which is wrong for repeated keys. `keras_xla` first sums the
    gradient into a dense one under XLA, which is right, and the fastest way for small tables.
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

    def step(keys: Tensor) -> Tensor:
        vectors = tf.gather(table, keys)
        slices = tf.IndexedSlices(upstream, keys, tf.shape(table))
        dense = args.engine == "keras_xla"
        optimizer.apply([summed(upstream, keys, args.rows) if dense else slices], [table])
        return vectors

    return Step(step, lambda keys: [keys[0].ravel()])


def main() -> None:
    args = embedding_arguments(["native", "portable", "keras", "keras_xla"])
    stock = args.engine.startswith("keras")
    work = Workload.of(args)
    startup.start(Settings("mirrored", "cpu", kernels="portable" if stock else args.engine))
    import tensorflow as tf

    keys, gradient = work.inputs()
    step, arrange = (keras_step if stock else our_step)(args, work, gradient)
    batches = [list(map(tf.constant, arrange(batch))) for batch in keys]
    compiled = tf.function(step, autograph=False).get_concrete_function(*batches[0])
    seconds = [common.seconds_of(compiled, *batches[i % len(batches)]) for i in range(args.steps)]
    common.write_record(args.output_dir, seconds, work.samples, ["tensorflow", "keras"])


if __name__ == "__main__":
    main()
