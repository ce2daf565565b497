"""Every runner, under its real launcher, against the float64 reference. One launch serves many cases."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from densedemo.runtime.host import machine
from tests.support import data, reference
from tests.support.processes import DEVICE, RUNNERS, once, run_jobs

BATCH, STEPS, SLOTS, NNZ, WIDTH, UNITS, LAYERS, ROWS, EVAL = 12, 4, 3, 2, 3, 8, 2, 40, 17
SHAPE = [
    f"--global_batch_size={BATCH}",
    f"--embedding_vec_size={WIDTH}",
    f"--dense_units={UNITS}",
    f"--num_dense_layers={LAYERS}",
]
EXACT = "--precision=fp32"  # a GPU's default, TF32, rounds far beyond these tests' tolerances
MODEL = [*SHAPE, EXACT]
ENGINE_RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam", "plugin_adam"]
SWITCHED = [*SHAPE, "--data_filename=fixed.file", "--initial_weights=fixed.npz", "--optimizer=sgd"]
SWITCHED += ["--learning_rate=0.1", "--eval_filename=fixed_eval.file"]
SWITCHES = {
    "profile": ["--profile", EXACT],
    "xla": ["--xla", EXACT],
    "eager": ["--run_eagerly", EXACT],
    "bf16": ["--precision=bf16", "--profile"],
    "fp16": ["--precision=fp16", "--final_weights=fp16.npz"],
}
LAUNCHES = [(runner, workers) for runner in RUNNERS for workers in (1, 2, 3)]
KERNELS = ("native", "cuda", "portable") if DEVICE == "cpu" else ("cuda", "portable")


@dataclass
class Dataset:
    name: str
    table_keys: np.ndarray
    keys: np.ndarray
    labels: np.ndarray
    weights: dict

    def batches(self):
        cuts = [slice(step * BATCH, (step + 1) * BATCH) for step in range(STEPS)]
        return [(self.keys[cut], self.labels[cut]) for cut in cuts]


def make_dataset(folder, name, table_keys, fixed):
    """Batch 0 has a key that every sample uses; all keys of batch 1 have one owner."""
    random = np.random.default_rng(len(table_keys))
    keys = random.choice(table_keys, (BATCH * STEPS + 5 + EVAL, SLOTS, NNZ))
    keys[:BATCH, 0, 0] = table_keys[-1]
    keys[BATCH : 2 * BATCH] = random.choice(table_keys[table_keys % 6 == 0], (BATCH, SLOTS, NNZ))
    if len(table_keys) == 2:  # equal samples tie in the reference, and rounding may part them
        keys[-EVAL:] = np.reshape(
            np.arange(EVAL)[:, None] * 3 >> np.arange(6) & 1, (EVAL, SLOTS, NNZ)
        )
    labels = random.integers(0, 2, len(keys))
    rows = len(table_keys) if fixed else None
    data.write(folder / f"{name}.file", keys[:-EVAL], labels[:-EVAL], rows)
    data.write(folder / f"{name}_eval.file", keys[-EVAL:], labels[-EVAL:], rows)
    weights = reference.random_weights(random, table_keys, SLOTS * NNZ, WIDTH, UNITS, LAYERS)
    np.savez(folder / f"{name}.npz", **weights)
    return Dataset(name, table_keys, keys, labels, weights)


def parity_cases(runner, workers):
    """(kernels, optimizer, data set). Fixed and growing tables take turns over the launches."""
    if runner == "run_tf":
        return [("portable", rule, "fixed") for rule in ("sgd", "adagrad", "adam")] + [
            ("portable", "sgd", "two_rows")
        ]
    return [
        (
            kernels,
            rule,
            "two_rows" if i == len(ENGINE_RULES) else ("fixed", "growing")[(i + workers) % 2],
        )
        for kernels in KERNELS
        for i, rule in enumerate([*ENGINE_RULES, "sgd"])
    ]


def rate_of(rule):
    return 0.01 if "adam" in rule else 0.3


def model_jobs():
    common = [
        "--global_batch_size=12",
        "--steps=5",
        "--optimizer=sgd",
        "--learning_rate=0.5",
        "--shuffle",
        EXACT,
    ]
    lists = ["--data_filename=lists.file", "--eval_fraction=0.3"]
    return {
        "dlrm": [
            *common,
            *lists,
            "--model=dlrm",
            "--bottom_mlp=6,4",
            "--top_mlp=8,1",
            "--combiner=mean",
        ],
        "ncf": [*common, "--data_filename=ratings.file", "--model=ncf", "--eval_negatives=15"],
        "own_model": [*common, *lists, "--model=tests.support.user_models:subclassed"],
    }


def other_jobs(runner, workers):
    if workers != 2:
        return model_jobs() if (runner, workers) == ("run_sok_mirrored", 1) else {}
    seeded = [
        *MODEL,
        "--data_filename_prefix=shard_",
        "--optimizer=adam",
        "--learning_rate=0.05",
        "--seed=5",
    ]
    jobs = {
        "seeded": [*seeded, "--final_weights=seeded.npz"],
        "seeded_again": [*seeded, "--final_weights=seeded_again.npz"],
        "bad_key": [*MODEL, "--data_filename=bad_key.file", "--vocabulary_size=40"],
        "not_finite": [
            *MODEL,
            "--data_filename=fixed.file",
            "--optimizer=sgd",
            "--learning_rate=1e30",
        ],
        "corrupt": [*MODEL, "--data_filename_prefix=corrupt_"],
    }
    jobs |= model_jobs() | {name: [*SWITCHED, *flags] for name, flags in SWITCHES.items()}
    jobs["unstated"] = SWITCHED
    if runner != "run_tf":
        capped = [*MODEL, "--data_filename=odd_keys.file", "--max_vocabulary_size_per_gpu=10"]
        jobs["full"] = [*capped, "--final_weights=never.npz"]
    return jobs


def make_other_files(folder, dataset):
    for prefix in ("shard_", "corrupt_"):
        data.tool(
            "split-data", "--filename", folder / "fixed.file", "--save_prefix", folder / prefix
        )
    data.flip_bit(folder / "corrupt_1.file", 4100)
    data.write_table_and_ratings(folder)
    keys = dataset.keys.copy()
    data.write(folder / "odd_keys.file", 2 * keys + 1, dataset.labels)
    keys[2 * BATCH - 1, 0, 0] = 77  # in the last worker's slice of the second batch
    data.write(folder / "bad_key.file", keys, dataset.labels)


@dataclass
class Launch:
    folder: Path
    datasets: dict
    outcomes: list


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    def launch(runner, workers):
        if DEVICE == "gpu" and workers > max(machine.nvidia_gpu_count(), 1):
            pytest.skip(f"it needs {workers} GPUs")
        folder = tmp_path_factory.mktemp(f"{runner}_{workers}")
        extremes = [-(2**63), -(2**63) + 1, -12, -6, -1, 0, 6, 2**32, 2**63 - 2, 2**63 - 1]
        wild = np.unique([*extremes, *np.random.default_rng(1).integers(-(2**62), 2**62, ROWS)])
        datasets = {
            "fixed": make_dataset(folder, "fixed", np.arange(ROWS), True),
            "growing": make_dataset(folder, "growing", wild, False),
            "two_rows": make_dataset(folder, "two_rows", np.arange(2), True),
        }
        make_other_files(folder, datasets["fixed"])
        jobs = other_jobs(runner, workers)  # the failures first: the cluster must outlive them
        for case in parity_cases(runner, workers):
            kernels, rule, name = case
            jobs["-".join(case)] = [
                *MODEL,
                f"--kernels={kernels}",
                f"--optimizer={rule}",
                f"--learning_rate={rate_of(rule)}",
                f"--data_filename={name}.file",
                f"--initial_weights={name}.npz",
                f"--final_weights={'-'.join(case)}.npz",
                *([f"--eval_filename={name}_eval.file", "--eval_batch_size=7"] * (rule == "sgd")),
            ]
        return Launch(folder, datasets, run_jobs(runner, workers, folder, jobs))

    return once(launch)


@pytest.mark.parametrize(
    ("runner", "workers", "kernels", "rule", "name"),
    [(*launch, *case) for launch in LAUNCHES for case in parity_cases(*launch)],
)
def test_training_matches_the_reference(launched, runner, workers, kernels, rule, name):
    launch = launched(runner, workers)
    dataset, job = launch.datasets[name], f"{kernels}-{rule}-{name}"
    model = reference.DemoModel(dataset.weights)
    losses = model.train(dataset.batches(), rule, lambda *_: rate_of(rule))

    for outcomes in launch.outcomes:
        used = "cuda-emulated" if (kernels, DEVICE) == ("cuda", "cpu") else kernels
        assert (outcomes[job]["workers"], outcomes[job]["kernels"]) == (workers, used)
        assert outcomes[job]["precision"] == "fp32"
        np.testing.assert_allclose(outcomes[job]["losses"], losses, rtol=2e-5)
    final = np.load(launch.folder / f"{job}.npz")
    assert sorted(final.files) == sorted(dataset.weights)
    np.testing.assert_array_equal(final["embedding/keys"], dataset.table_keys)
    for array, expected in model.weights.items():
        reference.assert_same_change(array, dataset.weights[array], final[array], expected)
    owners = np.bincount(dataset.table_keys % workers, minlength=workers)
    assert launch.outcomes[0][job]["table_rows"] == {"embedding": owners.tolist()}

    if rule == "sgd":
        labels, logits = dataset.labels[-EVAL:], model.logits(dataset.keys[-EVAL:])
        expected = {
            "auc": roc_auc_score(labels, logits),
            "accuracy": accuracy_score(labels, logits > 0),
            "logloss": log_loss(labels, 1 / (1 + np.exp(-logits))),
        }
        assert launch.outcomes[-1][job]["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("runner", RUNNERS[1:])
def test_a_seed_and_shards_give_the_baselines_losses(launched, runner):
    ours, baseline = (launched(r, 2).outcomes[0]["seeded"]["losses"] for r in (runner, "run_tf"))
    assert len(ours) == STEPS
    np.testing.assert_allclose(ours, baseline, rtol=1e-5)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("runner", RUNNERS)
def test_switches_keep_the_answer(launched, runner, switch):
    launch = launched(runner, 2)
    dataset, record = launch.datasets["fixed"], launch.outcomes[0][switch]
    model = reference.DemoModel(dataset.weights)
    losses = model.train(dataset.batches(), "sgd", lambda *_: 0.1)
    np.testing.assert_allclose(
        record["losses"], losses, rtol={"bf16": 1e-2, "fp16": 2e-3}.get(switch, 2e-5)
    )
    if switch in ("bf16", "fp16"):
        assert record["precision"] == switch
        assert not np.allclose(record["losses"], losses, rtol=2e-6)  # it did round
    if switch == "fp16":  # the loss scale must be taken out again, of tables too
        for name, expected in model.weights.items():
            before, after = dataset.weights[name], np.load(launch.folder / "fp16.npz")[name]
            assert np.linalg.norm(after - expected) < 0.05 * np.linalg.norm(expected - before)


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_unstated_precision_gives_the_answer_within_what_it_records(launched, runner):
    launch = launched(runner, 2)
    dataset, record = launch.datasets["fixed"], launch.outcomes[0]["unstated"]
    losses = reference.DemoModel(dataset.weights).train(dataset.batches(), "sgd", lambda *_: 0.1)
    tolerances = {"fp32": 2e-5} | ({"tf32": 2e-3} if DEVICE == "gpu" else {})
    np.testing.assert_allclose(record["losses"], losses, rtol=tolerances[record["precision"]])


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_profile_has_every_phase_and_counts_the_traffic(launched, runner):
    launch = launched(runner, 2)
    record, halved = (launch.outcomes[0][job] for job in ("profile", "bf16"))
    assert len(record["phases_ms"]) == 9
    assert all(len(times) == 2 and min(times) > 0 for times in record["phases_ms"].values())
    profile = record["profile"]
    assert (
        profile["slowest_worker"] == np.argmax(profile["own_work_ms"])
        and profile["overhead_ms"] > 0
    )
    # Steps after the warm-up, then workers.
    distinct = [
        [np.unique(half) for half in np.split(keys, 2)]
        for keys, _ in launch.datasets["fixed"].batches()[2:]
    ]
    sizes = np.mean([[len(keys) for keys in step] for step in distinct], axis=0)
    np.testing.assert_allclose(profile["distinct_key_share"], sizes / (BATCH / 2 * SLOTS * NNZ))
    sent = profile["bytes_sent"]
    np.testing.assert_allclose(
        halved["profile"]["bytes_sent"]["vector"], np.divide(sent["vector"], 2)
    )
    if runner != "run_tf":
        away = np.mean(
            [[np.sum(keys % 2 != rank) for rank, keys in enumerate(step)] for step in distinct], 0
        )
        np.testing.assert_allclose(sent["key"], 8 * away)
        np.testing.assert_allclose(sent["vector"], [4 * WIDTH * away.sum()] * 2)


@pytest.mark.parametrize("model", model_jobs())
@pytest.mark.parametrize("runner", RUNNERS)
def test_every_model_gives_one_workers_answer_on_every_runner(launched, runner, model):
    alone = launched("run_sok_mirrored", 1).outcomes[0][model]
    assert len(set(alone["losses"])) == 5
    for outcomes in launched(runner, 2).outcomes:
        np.testing.assert_allclose(outcomes[model]["losses"], alone["losses"], rtol=1e-5)
        assert outcomes[model]["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_rerun_is_equal_bit_for_bit(launched, runner):
    first, second = (
        np.load(launched(runner, 2).folder / f"{n}.npz") for n in ("seeded", "seeded_again")
    )
    assert {n: first[n].tobytes() for n in first} == {n: second[n].tobytes() for n in second}


@pytest.mark.parametrize(
    ("runner", "job", "phrases"),
    [
        (runner, job, phrases)
        for runner in RUNNERS
        for job, phrases in {
            "bad_key": ["key 77 is outside table 'embedding'", "--vocabulary_size"],
            "not_finite": ["not finite at step 1", "learning rate"],
            "corrupt": ["corrupt_1.file is corrupt", "checksum"],
            "full": ["is full", "10 rows", "--max_vocabulary_size_per_gpu"],
        }.items()
        if job in other_jobs(runner, 2)
    ],
)
def test_every_worker_gets_an_error_that_one_meets(launched, runner, job, phrases):
    launch = launched(runner, 2)
    for outcomes in launch.outcomes:
        for phrase in phrases:
            assert phrase in outcomes[job]["error"]
    assert not list(launch.folder.glob("*never*"))
