"""Seeded tables whose keys come and go: `python -m tests.support.long_lived FOLDER LEG CASE...`.

A model is trained in legs, each by another job, which hand on a chain of deltas that were written in the
background. Every checkpoint is held to the plain tables of `lifetimes.py`.
"""

import copy
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import densedemo
from densedemo.checkpoint.format import parts
from densedemo.checkpoint.format.reader import Checkpoint
from tests.support import internals
from tests.support.lifetimes import PlainTable

BATCHES_A_LEG, SAVED_AFTER, RATE, EPSILON = 15, (2, 6, 9, 15), 0.3, 1e-3
FEATURES = (0, 0, 1, 2)  # their tables


class Case:
    """Table 0 has every policy, table 1 some, and table 2 none."""

    def __init__(self, number):
        random = np.random.default_rng(number)
        self.number, self.kernels = number, ["native", "cuda"][number // 2 % 2]
        self.micro_batches = (1, 1, 2)[number % 3]
        self.widths = random.permutation([1, 5, 16]).tolist()
        self.keys = random.integers(-(2**63), 2**63 - 1, 150)
        some = [
            {"expire_after": 2},
            {"capacity": 9, "evict": "lfu"},
            {"admit_after": 3, "max_waiting": 15},
        ]
        self.policies = [
            {
                "admit_after": 2,
                "expire_after": int(random.integers(3, 6)),
                "capacity": int(random.integers(10, 16)),
                "max_waiting": 30,
                "evict": ["lru", "lfu"][number % 2],
                "cut_every": int(random.integers(2, 5)),
            },
            some[number % 3] | {"cut_every": int(random.integers(1, 4))},
            {},
        ]

    def tables(self, leg):
        placements = np.random.default_rng([self.number, leg]).permutation(
            ["rows", "hashed", "whole"]
        )
        return [
            densedemo.Table(f"t{i}", width, init_scale=0.5, placement=str(placement), **policy)
            for i, (width, placement, policy) in enumerate(
                zip(self.widths, placements, self.policies, strict=True)
            )
        ]

    def samples(self, batch):
        """Each has a bag for each feature, and a label. The popular keys drift."""
        random = np.random.default_rng([self.number, batch, 1])

        def bag():
            return self.keys[(random.geometric(0.05, random.integers(0, 4)) + batch) % 150].tolist()

        return [
            ([bag() for _ in FEATURES], random.normal()) for _ in range(2 if batch % 7 == 3 else 11)
        ]

    def expected(self, engine, tables, batches):
        """The plain tables and the bias after each batch."""
        plain = [
            PlainTable(
                t,
                lambda key, t=t: engine.catalog.initial_values(t, np.array([key]))[0].astype(float),
            )
            for t in tables
        ]
        bias, states = 0.0, {}
        for end in range(1, batches + 1):
            if end % self.micro_batches == 0:
                samples = [s for i in range(end - self.micro_batches, end) for s in self.samples(i)]
                bias -= RATE / 10 * step(plain, samples, bias)
            states[end] = [copy.deepcopy((p.rows, p.waiting, p.tally)) for p in plain], bias
        return states


def step(plain, samples, bias):
    """Returns the gradient of the bias."""
    for table in plain:
        table.begin_step()
    gradients, total = [defaultdict(float) for _ in plain], 0
    for bags, label in samples:
        keys = [(table, key) for table, bag in zip(FEATURES, bags, strict=True) for key in bag]
        slope = (
            2 * (bias + sum(plain[t].read(key).mean() for t, key in keys) - label) / len(samples)
        )
        total += slope
        for t, key in keys:
            gradients[t][key] += np.full(width := plain[t].table.width, slope / width)
    for table, own in zip(plain, gradients, strict=True):
        table.end_step(own, RATE, EPSILON)
    return total


class Model(keras.Model):
    def __init__(self, tables):
        super().__init__()
        self.embedding = densedemo.Embedding([tables[t] for t in FEATURES], "sum")
        self.bias = self.add_weight((), "zeros", name="bias")
        self.built = True

    def call(self, x, training=False):
        return self.bias + tf.add_n(
            [tf.reduce_mean(v, 1) for v in self.embedding(x, training=training)]
        )


def as_batch(samples):
    def ragged(i):
        bags = [bags[i] for bags, _ in samples]
        keys = np.array([key for bag in bags for key in bag], np.int64)
        return tf.RaggedTensor.from_row_lengths(keys, np.array(list(map(len, bags)), np.int64))

    return [ragged(i) for i in range(len(FEATURES))], np.array([y for _, y in samples], np.float32)


def check(checkpoint, tables, bias):
    np.testing.assert_allclose(next(checkpoint.arrays("weights/"))[1], bias, atol=1e-5)
    for number, (rows, waiting, tally) in enumerate(tables):
        info, found = checkpoint.manifest.tables[number], {False: [], True: []}
        # A table that keeps its rows gives a key one in the first micro-batch that has it.
        unstepped = dict(checkpoint.arrays("accumulated/keys/")).get(info.name, np.zeros(0))
        pending = set() if info.lifetimes else set(unstepped.tolist())
        for _, keys, matrices, marks in checkpoint.pieces(only=[number]):
            found[not matrices] += keys.tolist()
            for i, key in enumerate(keys.tolist()):
                if key not in rows and key in pending:
                    continue
                entry = (rows if matrices else waiting)[key]
                assert marks is None or marks[i].tolist() == [entry.last_step + 1, entry.count]
                for matrix, wanted in zip(matrices, (entry.values, entry.squares), strict=False):
                    np.testing.assert_allclose(matrix[i], wanted, atol=2e-5)
        assert sorted(found[True]) == sorted(waiting)
        assert sorted(found[False]) == sorted({*rows, *pending})
        assert checkpoint.manifest.row_count(number) == len(found[False])
        if info.lifetimes:
            assert info.lifetimes.tally == {name: tally[name] for name in info.lifetimes.tally}
            assert info.lifetimes.waiting == len(waiting)


def run_leg(folder, leg, number):
    case = Case(number)
    engine = internals.use_engine(case.kernels, seed=number)
    comm, checkpoints, tables = engine.comm, Path(folder) / f"case-{number}", case.tables(leg)
    with comm.scope():
        model = Model(tables)
    dense = keras.optimizers.SGD(
        RATE / 10, gradient_accumulation_steps=2 if case.micro_batches > 1 else None
    )
    optimizer = densedemo.Optimizer("adagrad", RATE, dense=dense, epsilon=EPSILON)
    first = densedemo.restore(checkpoints, model, optimizer, missing_ok=True).step
    assert first == leg * BATCHES_A_LEG
    own = slice(comm.process_index, None, comm.process_count)
    batches = [as_batch(case.samples(first + i)[own]) for i in range(BATCHES_A_LEG)]
    options = {"run_eagerly": True} if (number + leg) % 4 == 3 else {"overlap": True}
    trainer, paths = densedemo.Trainer(model, optimizer, "mse", **options), []
    for done, _ in enumerate(trainer.train(batches), 1):
        if done in SAVED_AFTER:
            paths.append(
                densedemo.save(checkpoints, model, optimizer, full_every=4, background=True)
            )
    densedemo.wait_for_save()

    expected = case.expected(engine, tables, first + BATCHES_A_LEG)
    for parents, checkpoint in enumerate(map(Checkpoint.open, paths)):
        assert len(checkpoint.parents) == parents
        check(checkpoint, *expected[checkpoint.manifest.step])
    final = expected[first + BATCHES_A_LEG][0]
    assert final[0][2]["evicted"] and final[0][2]["admitted"]
    for table, (rows, _, _) in zip(tables, final, strict=True):  # as evaluation reads them
        wanted = [
            rows[k].values if k in rows else engine.catalog.initial_values(table, np.array([k]))[0]
            for k in case.keys.tolist()
        ]
        np.testing.assert_allclose(densedemo.Embedding(table)(case.keys), wanted, atol=2e-5)


def write_late(*arguments, write=parts.write_parts):
    """So that steps go on, and have to copy, while the rows wait."""
    time.sleep(0.3)
    return write(*arguments)


def run_cases(folder, leg, *numbers):
    with mock.patch.object(parts, "write_parts", write_late):
        for number in numbers:
            run_leg(folder, int(leg), int(number))


if __name__ == "__main__":
    densedemo.init(device="cpu")
    run_cases(*sys.argv[1:])
