"""The loop that docs/from-sok.md ports runs under Horovod, and is SGD on the global batch."""

import runpy
import sys

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.fork_server import forked
from tests.support.processes import ROOT, launcher, run

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/ported_from_sok.py"


def pooling_matrix(bags, keys, mean):
    """Returns the matrix that turns a table's rows into one vector for each bag."""
    counts = np.array([[np.sum(bag == key) for key in keys] for bag in bags], np.float64)
    assert counts.sum() == sum(map(len, bags)), "a key has no row yet"
    return counts / counts.sum(1, keepdims=True) if mean else counts


def step_in_numpy(weights, batch, rate):
    tags, items, labels = batch
    by_tag = pooling_matrix(tags, weights["tags/keys"], mean=False)
    by_item = pooling_matrix(items, weights["items/keys"], mean=True)
    vectors = np.hstack([by_tag @ weights["tags/values"], by_item @ weights["items/values"]])
    kernel = weights["weights/logit/kernel"]
    logits = vectors @ kernel + weights["weights/logit/bias"]
    slopes = (1 / (1 + np.exp(-logits)) - labels) / len(labels)
    gradients = {
        "tags/values": by_tag.T @ slopes @ kernel[:4].T,
        "items/values": by_item.T @ slopes @ kernel[4:].T,
        "weights/logit/kernel": vectors.T @ slopes,
        "weights/logit/bias": slopes.sum(0),
    }
    return weights | {name: weights[name] - rate * g for name, g in gradients.items()}


def test_three_workers_with_uneven_parts_train_as_numpy_does(here):
    run([*launcher("run_sok_horovod", 3), sys.executable, EXAMPLE], **forked())
    assert checkpoints.steps_in("checkpoints") == [20, 40]
    expected, saved = map(checkpoints.contents, sorted(here.glob("checkpoints/step-*")))

    example = runpy.run_path(str(EXAMPLE))
    for step in range(20, 40):
        expected = step_in_numpy(expected, example["global_batch"](step), example["LEARNING_RATE"])
    for name in (name for name in saved if not name.startswith("optimizer/")):
        np.testing.assert_allclose(saved[name], expected[name], rtol=0, atol=1e-5, err_msg=name)
