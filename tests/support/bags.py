"""A model with every kind of feature, and the same model in float64 NumPy on unsharded tables."""

import itertools

import keras
import numpy as np
import tensorflow as tf

import densedemo
from tests.support.reference import Stepper, assert_same_change

TABLES = {
    "fixed": (5, np.arange(-3, 20)),
    "narrow": (1, np.array([-(2**63), -7, 0, 3, 6, 2**63 - 1])),
}
TABLES["wide"] = (17, np.arange(25) * 2**40 + np.arange(25) ** 2)
KINDS = itertools.product(("ragged", "sparse", "dense"), ("sum", "mean", "sqrtn"), (False, True))
# name: (table, kind, combiner, weighted)
FEATURES = {f"f{i:02}": (list(TABLES)[(i + i // 6) % 3], *kind) for i, kind in enumerate(KINDS)}
FEATURES |= {"cube": ("fixed", "cube", None, False), "single": ("wide", "single", None, False)}
AGAIN = {"again_1": ("wide", "single", None, False), "again_2": ("wide", "single", None, False)}
SHAPES = {"dense": (3,), "cube": (2, 2), "single": ()}
# Each kind of input and each combiner once; it traces much faster than all of them crossed.
FEW = {name: FEATURES[name] for name in ("f04", "f09", "f13", "cube")}
GAINED = "f13"  # its weights are multiplied by a trained number


def draw_samples(random, count):
    """Each sample maps a feature to its keys and weights. Ragged and sparse bags may be empty."""

    def bag(table, kind):
        shape = SHAPES.get(kind, random.integers(0, 4))
        return random.choice(TABLES[table][1], shape), random.uniform(0.2, 2, shape).astype(
            np.float32
        )

    features = FEATURES | AGAIN
    return [
        ({name: bag(*f[:2]) for name, f in features.items()}, random.normal()) for _ in range(count)
    ]


def as_batch(samples, features):
    def column(name, kind, part, dtype):
        values = [sample[name][part] for sample, _ in samples]
        if kind in SHAPES:
            return np.array(values, dtype).reshape(len(samples), *SHAPES[kind])
        lengths = np.array([len(bag) for bag in values], np.int64)
        ragged = tf.RaggedTensor.from_row_lengths(
            np.concatenate([np.zeros(0, dtype), *values]), lengths
        )
        return ragged if kind == "ragged" else ragged.to_sparse()

    x = {name: column(name, f[1], 0, np.int64) for name, f in (features | AGAIN).items()}
    x |= {f"{name}_w": column(name, f[1], 1, np.float32) for name, f in features.items() if f[3]}
    return x, np.array([y for _, y in samples], np.float32)


class Model(keras.Model):
    """One layer for all features, and a second layer, called twice, on one of the same tables."""

    def __init__(self, features):
        super().__init__()
        self.features = lambda: features  # out of sight of Keras's attribute tracking
        tables = {
            "fixed": densedemo.Table("fixed", 5, rows=23, first_key=-3),
            "narrow": densedemo.Table("narrow", 1),
            "wide": densedemo.Table("wide", 17, max_rows_per_worker=25),
        }
        self.many = densedemo.Embedding(
            {name: tables[f[0]] for name, f in features.items()},
            {name: f[2] for name, f in features.items()},
        )
        self.again = densedemo.Embedding(tables["wide"])
        self.gain = self.add_weight(shape=(), initializer="ones", name="gain")
        self.out = keras.layers.Dense(1, use_bias=False, name="out")

    def call(self, x):
        features = self.features()
        weights = {name: x[f"{name}_w"] for name, f in features.items() if f[3]}
        weights[GAINED] = weights[GAINED] * self.gain.value
        vectors = self.many({name: x[name] for name in features}, weights=weights)
        vectors |= {name: self.again(x[name]) for name in AGAIN}
        ordered = [vectors[name] for name in features | AGAIN]
        return self.out(tf.concat([tf.reshape(v, [-1, np.prod(v.shape[1:])]) for v in ordered], 1))


class Reference:
    def __init__(self, features, arrays):
        self.features, self.gain_name = features, next(n for n in arrays if n.endswith("gain"))
        self.start = {n: a.astype(np.float64) for n, a in arrays.items() if not n.endswith("/keys")}
        self.weights = {name: array.copy() for name, array in self.start.items()}

    def terms(self, sample):
        """(table, row, coefficient, place in the dense layer's input, is gained) for each key."""
        place = 0
        for name, (table, _, combiner, weighted) in (self.features | AGAIN).items():
            width, all_keys = TABLES[table]
            keys, weights = (np.ravel(part) for part in sample[name])
            weights = weights.astype(np.float64) if weighted else np.ones(len(keys))
            divisor = {"mean": weights.sum(), "sqrtn": np.sqrt(weights @ weights)}.get(combiner, 1)
            for key, weight in zip(keys, weights, strict=True):
                row = np.searchsorted(all_keys, key)
                yield (
                    f"{table}/values",
                    row,
                    weight / divisor,
                    slice(place, place + width),
                    name == GAINED,
                )
                place += 0 if combiner else width
            place += width if combiner else 0

    def train(self, batches, rule, dense_rate, table_rate):
        w, losses = self.weights, []
        steppers = {
            n: Stepper(rule, a.shape, n.endswith("/values"), 0.8, 0.9, 1e-3) for n, a in w.items()
        }
        for step, samples in enumerate(batches):
            gradients, used = {n: np.zeros_like(a) for n, a in w.items()}, {n: set() for n in w}
            kernel, gain, loss = w["out/kernel"][:, 0], w[self.gain_name], 0
            for sample, y in samples:
                terms = list(self.terms(sample))
                prediction = sum(
                    c * gain**gained * w[t][row] @ kernel[at] for t, row, c, at, gained in terms
                )
                error = prediction - np.float32(y)
                loss += error**2 / len(samples)
                slope = 2 * error / len(samples)
                for t, row, c, at, gained in terms:
                    gradients[t][row] += slope * c * gain**gained * kernel[at]
                    gradients["out/kernel"][at, 0] += slope * c * gain**gained * w[t][row]
                    gradients[self.gain_name] += slope * c * gained * (w[t][row] @ kernel[at])
                    used[t].add(row)
            for name, array in w.items():
                rate = (table_rate if name.endswith("/values") else dense_rate)(step)
                steppers[name].step(array, gradients[name], rate, sorted(used[name]))
            losses.append(loss)
        return losses

    def assert_matches(self, arrays):
        for name, expected in self.weights.items():
            assert_same_change(name, self.start[name], arrays[name], expected)
