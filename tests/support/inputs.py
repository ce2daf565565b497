"""The files that shared launches train on, and what the float64 reference makes of them."""

import functools
from dataclasses import dataclass

import numpy as np

from tests.support import data, feed, lake, reference, sequences

BATCH, STEPS, SLOTS, NNZ, WIDTH, UNITS, LAYERS, ROWS, EVAL = 12, 4, 3, 2, 3, 8, 2, 40, 17
SHAPE = [
    f"--global_batch_size={BATCH}",
    f"--embedding_vec_size={WIDTH}",
    f"--dense_units={UNITS}",
    f"--num_dense_layers={LAYERS}",
]
EXACT = "--precision=fp32"  # a GPU's default, TF32, rounds far beyond these tests' tolerances
SWITCHES = {
    "unstated": [],
    "profile": ["--profile", EXACT],
    "xla": ["--xla", EXACT],
    "eager": ["--run_eagerly", EXACT],
    "bf16": ["--precision=bf16", "--profile"],
    "fp16": ["--precision=fp16", "--final_weights={out}/final.npz"],
}
EXTREMES = [-(2**63), -(2**63) + 1, -12, -6, -1, 0, 6, 2**32, 2**63 - 2, 2**63 - 1]
TABLE_KEYS = {
    "fixed": np.arange(ROWS),
    "growing": np.unique([*EXTREMES, *np.random.default_rng(1).integers(-(2**62), 2**62, ROWS)]),
    "two_rows": np.arange(2),
}


@dataclass
class Dataset:
    table_keys: np.ndarray
    keys: np.ndarray
    labels: np.ndarray
    weights: dict

    def batches(self):
        cuts = [slice(step * BATCH, (step + 1) * BATCH) for step in range(STEPS)]
        return [(self.keys[cut], self.labels[cut]) for cut in cuts]

    def train_reference(self, rule, rate):
        """Returns the trained model and its losses."""
        model = reference.DemoModel(self.weights)
        return model, model.train(self.batches(), rule, lambda *_: rate)


@functools.cache
def dataset(name):
    """Batch 0 has a key that every sample uses; all keys of batch 1 have one owner."""
    table_keys = TABLE_KEYS[name]
    random = np.random.default_rng(len(table_keys))
    keys = random.choice(table_keys, (BATCH * STEPS + 5 + EVAL, SLOTS, NNZ))
    keys[:BATCH, 0, 0] = table_keys[-1]
    keys[BATCH : 2 * BATCH] = random.choice(table_keys[table_keys % 6 == 0], (BATCH, SLOTS, NNZ))
    if len(table_keys) == 2:  # equal samples tie in the reference, and rounding may part them
        keys[-EVAL:] = np.reshape(
            np.arange(EVAL)[:, None] * 3 >> np.arange(6) & 1, (EVAL, SLOTS, NNZ)
        )
    labels = random.integers(0, 2, len(keys))
    weights = reference.random_weights(random, table_keys, SLOTS * NNZ, WIDTH, UNITS, LAYERS)
    return Dataset(table_keys, keys, labels, weights)


def flags_for(name, rule, rate):
    """Those that train on a data set as `train_reference` does."""
    files = [f"--data_filename={name}.file", f"--initial_weights={name}.npz"]
    return [*SHAPE, *files, f"--optimizer={rule}", f"--learning_rate={rate}"]


def switched(cluster, switch):
    """A job that trains on the fixed table by SGD at 0.1, with one of `SWITCHES`."""
    flags = [*flags_for("fixed", "sgd", 0.1), "--eval_filename=fixed_eval.file"]
    return cluster.job(switch, *flags, *SWITCHES[switch])


def write_all(folder):
    feed.write(folder)
    sequences.write(folder)
    lake.write_all(folder)
    for name in TABLE_KEYS:
        each = dataset(name)
        rows = None if name == "growing" else len(each.table_keys)
        data.write(folder / f"{name}.file", each.keys[:-EVAL], each.labels[:-EVAL], rows)
        data.write(folder / f"{name}_eval.file", each.keys[-EVAL:], each.labels[-EVAL:], rows)
        np.savez(folder / f"{name}.npz", **each.weights)
    for prefix in ("shard_", "corrupt_"):
        data.tool(
            "split-data", "--filename", folder / "fixed.file", "--save_prefix", folder / prefix
        )
    data.flip_bit(folder / "corrupt_1.file", 4100)
    keys, labels = dataset("fixed").keys.copy(), dataset("fixed").labels
    data.write(folder / "odd_keys.file", 2 * keys + 1, labels)
    keys[2 * BATCH - 1, 0, 0] = 77  # in the last worker's slice of the second batch
    data.write(folder / "bad_key.file", keys, labels)
    scattered = np.random.default_rng(0).integers(0, 90, (50, SLOTS, NNZ))
    data.write(folder / "scattered.file", scattered, np.arange(50) % 2, 90)
    data.write_table_and_ratings(folder)
