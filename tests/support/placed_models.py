"""Seeded models that mix placements: `python -m tests.support.placed_models FOLDER LEG CASE...`.

A model is trained in legs, each by another job and under other placements, which hand on a checkpoint.
The reference is NumPy, on one worker and whole tables.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import densedemo
from densedemo.embedding.store.rows import read_whole
from densedemo.kernels.rules import RULES
from tests.support import internals
from tests.support.reference import Stepper, assert_same_change

STEPS_A_LEG, RATE, ADAM = 3, 0.05, {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-3}
PLACEMENTS = ["rows", "hashed", "whole", "auto", "replicated"]
BAG = 6


@dataclass(frozen=True)
class Feature:
    table: int
    kind: str
    combiner: str | None


class Case:
    """Tables 0 to 2 are fixed, and 3 grows. The last two features are packed."""

    def __init__(self, number):
        random = np.random.default_rng(number)
        self.number, self.rule = number, list(RULES)[number % len(RULES)]
        self.kernels = ["native", "native", "portable", "cuda"][number % 4]
        self.clipnorm, self.micro_batches = (None, 0.2, None)[number % 3], (1, 1, 2)[number % 3]
        self.widths = random.permutation([1, 5, 16, 19]).tolist()
        self.keys = [
            np.arange(rows) + random.integers(-9, 9) for rows in random.permutation([3, 40, 200])
        ]
        self.keys.append(np.sort(random.integers(-(2**63), 2**63 - 1, 90)))
        tables = [*random.permutation(4), *random.integers(0, 4, 2)]
        combiners = [
            *random.permutation(["sum", "mean", "sqrtn"]),
            *["sum", "mean", "sqrtn"][number % 3 :][:1] * 2,
        ]
        self.features = [
            Feature(*each)
            for each in zip(
                tables,
                ["single", "weighted", "ragged", "ragged", "bag", "bag"],
                [None, *map(str, combiners)],
                strict=True,
            )
        ]

    def model(self, leg):
        names = np.random.default_rng([self.number, leg]).permutation(PLACEMENTS).tolist()
        if names[3] == "replicated":
            names[0], names[3] = names[3], names[0]
        tables = [
            densedemo.Table(
                f"t{i}",
                width,
                init_scale=0.5,
                placement=name,
                **({"rows": len(keys), "first_key": keys[0]} if i < 3 else {}),
            )
            for i, (width, keys, name) in enumerate(
                zip(self.widths, self.keys, names, strict=False)
            )
        ]
        return Model([tables[f.table] for f in self.features], [f.combiner for f in self.features])

    def optimizer(self):
        """The dense weights have plain SGD."""
        dense = keras.optimizers.SGD(
            RATE, gradient_accumulation_steps=self.micro_batches if self.micro_batches > 1 else None
        )
        return densedemo.Optimizer(
            self.rule, RATE, dense=dense, global_clipnorm=self.clipnorm, **ADAM
        )

    def samples(self, step):
        """Each has, for each feature, the numbers of its keys and their weights; and a label."""
        random = np.random.default_rng([self.number, step, 1])

        def bag(feature):
            size = {"single": 1, "bag": BAG}.get(feature.kind, random.integers(0, 9))
            weights = random.uniform(0.2, 2, size) if feature.kind == "weighted" else np.ones(size)
            return random.integers(0, len(self.keys[feature.table]), size), weights.astype(
                np.float32
            )

        count = 2 if step % STEPS_A_LEG == 1 else 13  # with two, one worker of three has none
        return [(list(map(bag, self.features)), np.float32(random.normal())) for _ in range(count)]

    def batch(self, samples):
        def ragged(i, part, dtype):
            keys = self.keys[self.features[i].table]
            bags = [bags[i][1] if part else keys[bags[i][0]] for bags, _ in samples]
            lengths = np.array(list(map(len, bags)), np.int64)
            return tf.RaggedTensor.from_row_lengths(
                np.concatenate([np.zeros(0, dtype), *bags]), lengths
            )

        keys = [ragged(i, 0, np.int64) for i in range(6)]
        packed = tf.concat([tf.reshape(each.values, [-1, BAG]) for each in keys[4:]], axis=1)
        x = {
            "single": keys[0].values,
            "weighted": keys[1],
            "a": keys[2],
            "b": keys[3],
            "packed": packed,
        }
        return x | {"weights": ragged(1, 1, np.float32)}, np.array(
            [y for _, y in samples], np.float32
        )

    def shares(self, samples, i):
        """[samples, the table's keys]: how much of each row is in feature i's output."""
        feature = self.features[i]
        shares = np.zeros((len(samples), len(self.keys[feature.table])))
        for row, (bags, _) in zip(shares, samples, strict=True):
            numbers, weights = bags[i]
            divisor = {"mean": weights.sum(), "sqrtn": np.sqrt(weights @ weights)}.get(
                feature.combiner, 1
            )
            np.add.at(row, numbers, weights / (divisor or 1))
        return shares

    def trained(self, start, batches):
        """The tables and then the kernel, after so many batches; and which rows those have used."""
        arrays = [array.astype(np.float64) for array in start]
        steppers = [Stepper(self.rule, table.shape, True, *ADAM.values()) for table in arrays[:4]]
        ever = [np.zeros(len(keys), bool) for keys in self.keys]
        for step in range(0, batches - self.micro_batches + 1, self.micro_batches):
            samples = [s for i in range(self.micro_batches) for s in self.samples(step + i)]
            shares = [self.shares(samples, i) for i in range(6)]
            outputs = [own @ arrays[f.table] for own, f in zip(shares, self.features, strict=True)]
            errors = np.hstack(outputs) @ arrays[4] - [[y] for _, y in samples]
            slopes = 2 * errors / len(samples)
            gradients = [
                *(np.zeros_like(table) for table in arrays[:4]),
                np.hstack(outputs).T @ slopes,
            ]
            used = [np.zeros(len(keys), bool) for keys in self.keys]
            columns = np.split(
                slopes @ arrays[4].T, np.cumsum([o.shape[1] for o in outputs])[:-1], axis=1
            )
            for own, feature, upstream in zip(shares, self.features, columns, strict=True):
                gradients[feature.table] += own.T @ upstream
                used[feature.table] |= own.any(axis=0)
            norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients))
            scale = min(1, (self.clipnorm or np.inf) / norm)
            for i, stepper in enumerate(steppers):
                before, ever[i] = arrays[i].copy(), ever[i] | used[i]
                stepper.step(arrays[i], scale * gradients[i], RATE, np.flatnonzero(used[i]))
                arrays[i][~ever[i]] = before[~ever[i]]
            arrays[4] -= RATE * scale * gradients[4]
        return arrays, ever


class Model(keras.Model):
    def __init__(self, tables, combiners):
        super().__init__()
        names = ["single", "weighted", "a", "b", "packed"]
        features = [*tables[:4], densedemo.Packed(tables[4:], [BAG, BAG])]
        self.embedding = densedemo.Embedding(
            dict(zip(names, features, strict=True)), dict(zip(names, combiners, strict=False))
        )
        self.out = keras.layers.Dense(
            1,
            use_bias=False,
            kernel_initializer=keras.initializers.RandomNormal(0, 0.2, seed=1),
            name="out",
        )
        self.out.build((None, sum(table.width for table in tables)))
        self.built = True

    def call(self, x):
        keys = {name: x[name] for name in x if name != "weights"}
        vectors = self.embedding(keys, weights={"weighted": x["weights"]})
        return self.out(
            tf.concat([vectors[name] for name in ("single", "weighted", "a", "b", "packed")], 1)
        )


def run_leg(folder, leg, number):
    case = Case(number)
    engine = internals.use_engine(case.kernels, seed=number)
    comm, checkpoints = engine.comm, Path(folder) / f"case-{number}"
    with comm.scope():
        model = case.model(leg)
    tables, optimizer = (
        sorted(model.embedding.tables, key=lambda table: table.name),
        case.optimizer(),
    )
    start = [*map(engine.catalog.initial_values, tables, case.keys), model.out.kernel.numpy()]
    steps = range(leg * STEPS_A_LEG, (leg + 1) * STEPS_A_LEG)
    batches = [
        case.batch(case.samples(step)[comm.process_index :: comm.process_count]) for step in steps
    ]
    if leg:
        densedemo.place_tables(model, batches, optimizer)
        assert densedemo.restore(checkpoints, model, optimizer).step == steps.start
    options = {"overlap": True} if (number + leg) % 2 else {"run_eagerly": True}
    assert (
        len(list(densedemo.Trainer(model, optimizer, "mse", **options).train(batches)))
        == STEPS_A_LEG
    )
    densedemo.save(checkpoints, model, optimizer)

    expected, used = case.trained(start, steps.stop)
    assert_same_change("the kernel", start[4], model.out.kernel.numpy(), expected[4])
    for i, table in enumerate(tables):
        what = f"{table} as {engine.placements[table]}, in case {number}"
        values = densedemo.Embedding(table)(case.keys[i]).numpy()  # as every process reads them
        assert_same_change(what, start[i], values, expected[i])
        keys, _ = read_whole(engine.store, table)
        if comm.is_first and steps.stop % case.micro_batches == 0:
            assert keys.tolist() == case.keys[i][used[i] | bool(table.rows)].tolist(), what


def run_cases(folder, leg, *numbers):
    for number in numbers:
        run_leg(folder, int(leg), int(number))


if __name__ == "__main__":
    densedemo.init(device="cpu")
    run_cases(*sys.argv[1:])
