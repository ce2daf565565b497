"""Times the embedding step (lookup, backward, update) against `tf.gather` with a Keras optimizer.

python -m densedemo.bench.embedding_step [--workload tutorial|skewed] [--optimizer adam]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from densedemo import console, machine
from densedemo.cluster import startup

_BATCHES = 4
_WARM_UP_ROUNDS = 3
_RATE = 0.001
Step = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Workload:
    keys: int
    rows: int
    width: int
    zipf: bool

    def draw(self, random: np.random.Generator) -> np.ndarray:
        if not self.zipf:
            return random.integers(0, self.rows, self.keys)
        return (random.zipf(1.1, self.keys) - 1) % self.rows


WORKLOADS = {
    "tutorial": Workload(8_192_000, 8_192, 4, zipf=False),
    "skewed": Workload(212_992, 4_000_000, 64, zipf=True),
}


def keras_step(workload: Workload, rule: str, gradient_as: str) -> Step:
    """Stock ops. "slices" is what `tf.gather` gives; the others sum repeated keys first."""
    import keras
    import tensorflow as tf

    table = tf.Variable(tf.random.uniform([workload.rows, workload.width], -0.05, 0.05))
    optimizer = keras.optimizers.get({"class_name": rule, "config": {"learning_rate": _RATE}})
    optimizer.build([table])
    densify = {
        "slices": lambda values, keys: tf.IndexedSlices(values, keys, tf.shape(table)),
        "dense": lambda values, keys: tf.math.unsorted_segment_sum(values, keys, workload.rows),
    }
    densify["xla"] = tf.function(densify["dense"], jit_compile=True)

    @tf.function(autograph=False)
    def step(keys: Any, upstream: Any) -> Any:
        vectors = tf.gather(table, keys)
        optimizer.apply([densify[gradient_as](upstream, keys)], [table])
        return vectors

    return step


def engine_step(workload: Workload, rule: str, engine: Any, fixed: bool) -> Step:
    import tensorflow as tf

    import densedemo
    from densedemo.embedding.engine import activate

    activate(engine)
    table = densedemo.Table("table", workload.width, rows=workload.rows if fixed else None)
    layer, optimizer = densedemo.Embedding(table), densedemo.Optimizer(rule, _RATE)
    optimizer.build(layer.trainable_weights)

    @tf.function(autograph=False)
    def step(keys: Any, upstream: Any) -> Any:
        activate(engine)  # while tracing
        with tf.GradientTape() as tape:
            vectors = layer(keys, training=True)
        weights = layer.trainable_weights
        optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
        return vectors

    return step


def measure(workload: Workload, rule: str, rounds: int) -> dict[str, list[float]]:
    """Milliseconds a step. The cases take turns, so that a noisy machine treats them alike."""
    cluster = startup.join("mirrored", num_devices=1, device="cpu", verbose=False)
    import tensorflow as tf

    from densedemo.embedding.exchange import ShardedEngine

    native, portable = (ShardedEngine(cluster, kernels=name) for name in ("native", "portable"))
    cases = {
        "tf.gather + Keras": keras_step(workload, rule, "slices"),
        "tf.gather + Keras, gradient summed": keras_step(workload, rule, "dense"),
        "tf.gather + Keras, summed under XLA": keras_step(workload, rule, "xla"),
        "densedemo, native": engine_step(workload, rule, native, fixed=True),
        "densedemo, native, growing table": engine_step(workload, rule, native, fixed=False),
        "densedemo, portable": engine_step(workload, rule, portable, fixed=True),
    }
    random = np.random.default_rng(0)
    batches = [tf.constant(workload.draw(random)) for _ in range(_BATCHES)]
    upstream = tf.random.normal([workload.keys, workload.width], stddev=0.01)
    times: dict[str, list[float]] = {name: [] for name in cases}
    for round_ in range(-_WARM_UP_ROUNDS - _BATCHES, rounds):
        for name, step in cases.items():
            started = time.perf_counter()
            step(batches[round_ % _BATCHES], upstream)
            if round_ >= 0:
                times[name].append(1000 * (time.perf_counter() - started))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=WORKLOADS, default="tutorial")
    parser.add_argument("--optimizer", choices=["sgd", "adagrad", "adam"], default="adam")
    parser.add_argument("--rounds", type=console.positive_int, default=20)
    args = parser.parse_args()
    startup.keep_freed_memory()  # for the stock cases too
    times = measure(WORKLOADS[args.workload], args.optimizer, args.rounds)
    print(
        f"{args.workload}, {args.optimizer}; {machine.usable_cores()} cores of {machine.cpu_name()}"
    )
    print(f"{'case':<38}{'median ms':>10}{'p10':>9}{'p90':>9}{'speed-up':>10}")
    reference = np.median(next(iter(times.values())))
    for name, values in times.items():
        p10, median, p90 = np.percentile(values, [10, 50, 90])
        print(f"{name:<38}{median:>10.1f}{p10:>9.1f}{p90:>9.1f}{reference / median:>9.1f}×")


if __name__ == "__main__":
    main()
