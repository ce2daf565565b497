"""A program for every pod of a job with servers. Batch n has the one key n, so rows tell what was applied."""

import itertools

import keras
import numpy as np
import pytest

import densedemo
from tests.support import checkpoints

densedemo.init(timeout=100)
given, table = keras.Input((), dtype="int64"), densedemo.Table("t", 2, expire_after=10**6)
model = keras.Model(given, keras.layers.Dense(1)(densedemo.Embedding(table)(given)))
optimizer = densedemo.Optimizer("adagrad", 0.1)
trainer = densedemo.Trainer(model, optimizer, "mse")


def batches(start):
    return ((np.array([key]), np.ones((1, 1), "f")) for key in itertools.count(start))


def save_and_check(step):
    path = densedemo.save("ckpt", model, optimizer, step=step)
    saved, step = checkpoints.contents(path), checkpoints.manifest_of(path)["step"]
    assert saved["t/keys"].tolist() == list(range(step)) and (saved["t/marks"][:, 1] == 1).all()
    return path, step


for count, _ in enumerate(trainer.train(batches(0)), 1):
    if count % 20 == 0:
        save_and_check(count if count % 40 else int(optimizer.iterations))
    if count == 90:
        break
path, step = save_and_check(count)
assert save_and_check(int(optimizer.iterations))[1] == step >= count

losses = trainer.train(batches(step))
assert len(list(itertools.islice(losses, 10))) == 10
assert densedemo.restore("ckpt", model, optimizer).step == step == save_and_check(step)[1]
with pytest.raises(densedemo.DenseDemoError, match="Call train again"):
    next(losses)

with pytest.raises(densedemo.DenseDemoError, match=f"not finite at step {step}"):
    list(
        trainer.train(
            [(np.array([0]), np.full((1, 1), np.nan, "f")), *itertools.islice(batches(step), 9)]
        )
    )
densedemo.restore("ckpt", model, optimizer)
assert len(list(trainer.train(itertools.islice(batches(step), 5)))) == 5
assert save_and_check(None)[1] == step + 5
print("all checks ran")
