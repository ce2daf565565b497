"""Every runner, under its real launcher, against the float64 reference."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from tests.support import inputs, reference
from tests.support.inputs import EVAL, EXACT, SHAPE, STEPS
from tests.support.jobs import (
    ALONE,
    BASELINE,
    HOROVOD,
    MIRRORED,
    MPI,
    MPI_OVER_TENSORFLOW,
    PAIRS,
    THREE,
    Cluster,
)
from tests.support.processes import DEVICE, RUNNERS
from tests.support.tiers import case

CLUSTERS = [*(Cluster(r, workers) for r in RUNNERS for workers in (1, 2, 3)), MPI_OVER_TENSORFLOW]
KERNELS = ("native", "cuda", "portable") if DEVICE == "cpu" else ("cuda", "portable")
ENGINE_RULES = ["sgd", "adagrad", "rowwise_adagrad", "adam", "plugin_adam", "lazy_rmsprop"]
ERRORS = {
    "bad_key": (
        ["--data_filename=bad_key.file", "--vocabulary_size=40"],
        ["key 77 is outside table 'embedding'", "--vocabulary_size"],
    ),
    "not_finite": (
        ["--data_filename=fixed.file", "--optimizer=sgd", "--learning_rate=1e30"],
        [
            "not finite at step 1",
            "learning rate",
            "It began in layer 'dense_0', after a value of size",
        ],
    ),
    "corrupt": (["--data_filename_prefix=corrupt_"], ["corrupt_1.file is corrupt", "checksum"]),
    "full": (
        ["--data_filename=odd_keys.file", "--max_vocabulary_size_per_gpu=10"],
        ["is full", "10 rows", "--max_vocabulary_size_per_gpu"],
    ),
}
FINAL_WEIGHTS = "--final_weights={out}/final.npz"


def final_weights(launched, job):
    return np.load(launched.output(job) / "final.npz")


def error_cases():
    usual = {
        BASELINE: ["bad_key"],
        MIRRORED: ERRORS,
        MPI: ["corrupt", "full"],
        HOROVOD: ["bad_key"],
    }
    for cluster in PAIRS:
        for name, (flags, phrases) in ERRORS.items():
            if (cluster, name) != (BASELINE, "full"):
                job = cluster.job(name, *SHAPE, EXACT, *flags, FINAL_WEIGHTS)
                yield case(job, phrases, release=name not in usual.get(cluster, ()), id=str(job))


# Jobs run in the order of their tests, and the cluster must outlive these.
@pytest.mark.parametrize(("job", "phrases"), list(error_cases()))
def test_every_worker_gets_an_error_that_one_meets(launched, job, phrases):
    for record in launched.records(job):
        for phrase in phrases:
            assert phrase in record["error"]
    assert not list(launched.output(job).glob("*final*"))


def rate_of(rule):
    return 0.01 if "adam" in rule else 0.3


def parity_cases():
    """`make test` has every runner and transport, every rule, and all kernels on one worker and on more."""
    usual = {
        BASELINE: ["portable-adagrad-fixed"],
        ALONE: ["native-lazy_rmsprop-fixed", "cuda-sgd-two_rows", "portable-plugin_adam-growing"],
        MIRRORED: ["native-lazy_rmsprop-growing", "portable-adam-growing"],
        MPI: ["native-rowwise_adagrad-fixed", "portable-sgd-two_rows"],
        MPI_OVER_TENSORFLOW: ["cuda-plugin_adam-fixed"],
        HOROVOD: ["native-sgd-two_rows", "cuda-adagrad-growing"],
        THREE: ["cuda-lazy_rmsprop-fixed"],
    }
    for cluster in CLUSTERS:
        if cluster.runner == "run_tf":
            sets, variants = ["portable"], [(rule, "fixed") for rule in ("sgd", "adagrad", "adam")]
        else:  # fixed and growing tables take turns
            sets, tables = KERNELS, ("fixed", "growing")
            variants = [(r, tables[(i + cluster.workers) % 2]) for i, r in enumerate(ENGINE_RULES)]
        variants.append(("sgd", "two_rows"))
        for kernels in sets:
            for rule, name in variants:
                flags = [*inputs.flags_for(name, rule, rate_of(rule)), EXACT, FINAL_WEIGHTS]
                if rule == "sgd":
                    flags += [f"--eval_filename={name}_eval.file", "--eval_batch_size=7"]
                job = cluster.job(f"{kernels}-{rule}-{name}", *flags, f"--kernels={kernels}")
                release = job.name not in usual.get(cluster, ())
                yield case(job, kernels, rule, name, release=release, id=str(job))


@pytest.mark.parametrize(("job", "kernels", "rule", "name"), list(parity_cases()))
def test_training_matches_the_reference(launched, job, kernels, rule, name):
    dataset, workers, records = inputs.dataset(name), job.cluster.workers, launched.records(job)
    model, losses = dataset.train_reference(rule, rate_of(rule))

    for record in records:
        used = "cuda-emulated" if (kernels, DEVICE) == ("cuda", "cpu") else kernels
        assert (record["workers"], record["kernels"]) == (workers, used)
        assert record["precision"] == "fp32"
        np.testing.assert_allclose(record["losses"], losses, rtol=2e-5)
    final = final_weights(launched, job)
    assert sorted(final.files) == sorted(dataset.weights)
    np.testing.assert_array_equal(final["embedding/keys"], dataset.table_keys)
    for array, expected in model.weights.items():
        reference.assert_same_change(array, dataset.weights[array], final[array], expected)
    owners = np.bincount(dataset.table_keys % workers, minlength=workers)
    assert records[0]["table_rows"] == {"embedding": owners.tolist()}

    if rule == "sgd":
        labels, logits = dataset.labels[-EVAL:], model.logits(dataset.keys[-EVAL:])
        expected = {
            "auc": roc_auc_score(labels, logits),
            "accuracy": accuracy_score(labels, logits > 0),
            "logloss": log_loss(labels, 1 / (1 + np.exp(-logits))),
        }
        expected["ne"] = expected["logloss"] / log_loss(labels, np.full(EVAL, labels.mean()))
        expected["calibration"] = np.mean(1 / (1 + np.exp(-logits))) / labels.mean()
        assert records[-1]["metrics"] == pytest.approx(expected, rel=1e-4)


def seeded(cluster, name="seeded"):
    flags = ["--data_filename_prefix=shard_", "--optimizer=adam", "--learning_rate=0.05"]
    return cluster.job(name, *SHAPE, EXACT, *flags, "--seed=5", FINAL_WEIGHTS)


@pytest.mark.parametrize(
    ("baseline", "job"),
    [case(seeded(BASELINE), seeded(c), release=c != MPI) for c in PAIRS[1:]],
)
def test_a_seed_and_shards_give_the_baselines_losses(launched, baseline, job):
    losses = launched.record(job)["losses"]
    assert len(losses) == STEPS
    np.testing.assert_allclose(losses, launched.record(baseline)["losses"], rtol=1e-5)


@pytest.mark.parametrize(
    ("job", "again"),
    [case(seeded(c), seeded(c, "again"), release=c != MPI) for c in PAIRS],
)
def test_a_rerun_is_equal_bit_for_bit(launched, job, again):
    first, second = (final_weights(launched, each) for each in (job, again))
    assert {n: first[n].tobytes() for n in first} == {n: second[n].tobytes() for n in second}


def switch_cases():
    usual = {
        "profile": [MPI],
        "xla": [MIRRORED],
        "eager": [MPI],
        "bf16": [MPI],
        "fp16": [MIRRORED],
    }
    for switch, clusters in usual.items():
        for cluster in PAIRS:
            yield case(inputs.switched(cluster, switch), release=cluster not in clusters)


@pytest.mark.parametrize("job", list(switch_cases()))
def test_switches_keep_the_answer(launched, job):
    dataset, record, switch = inputs.dataset("fixed"), launched.record(job), job.name
    model, losses = dataset.train_reference("sgd", 0.1)
    assert ("data by MPI" in record["backend"]) == (job.cluster == MPI)
    np.testing.assert_allclose(
        record["losses"], losses, rtol={"bf16": 1e-2, "fp16": 2e-3}.get(switch, 2e-5)
    )
    if switch in ("bf16", "fp16"):
        assert record["precision"] == switch
        assert not np.allclose(record["losses"], losses, rtol=2e-6)  # it did round
    if switch == "fp16":  # the loss scale must be taken out again, of tables too
        for name, expected in model.weights.items():
            before, after = dataset.weights[name], final_weights(launched, job)[name]
            assert np.linalg.norm(after - expected) < 0.05 * np.linalg.norm(expected - before)


@pytest.mark.parametrize(
    "job", [case(inputs.switched(c, "unstated"), release=c != MIRRORED) for c in PAIRS]
)
def test_an_unstated_precision_gives_the_answer_within_what_it_records(launched, job):
    record, (_, losses) = launched.record(job), inputs.dataset("fixed").train_reference("sgd", 0.1)
    tolerances = {"fp32": 2e-5} | ({"tf32": 2e-3} if DEVICE == "gpu" else {})
    np.testing.assert_allclose(record["losses"], losses, rtol=tolerances[record["precision"]])


def model_cases():
    common = ["--global_batch_size=12", "--steps=5", "--optimizer=sgd", "--learning_rate=0.5"]
    lists = ["--data_filename=lists.file", "--eval_fraction=0.3"]
    models = {
        "dlrm": [*lists, "--model=dlrm", "--bottom_mlp=6,4", "--top_mlp=8,1", "--combiner=mean"],
        "ncf": ["--data_filename=ratings.file", "--model=ncf", "--eval_negatives=15"],
        "own_model": [*lists, "--model=tests.support.user_models:subclassed"],
    }
    usual = [("dlrm", MIRRORED), ("own_model", BASELINE)]  # `uneven_cases` has NCF.
    for name, own in models.items():
        flags = [*common, "--shuffle", EXACT, *own]
        alone = ALONE.job(name, *flags)
        for cluster in PAIRS:
            job = cluster.job(name, *flags)
            yield case(alone, job, release=(name, cluster) not in usual, id=str(job))


def uneven_cases():
    """Batches that leave a remainder, or leave a worker without a sample."""
    common = ["--steps=5", "--optimizer=sgd", "--learning_rate=0.3", EXACT]
    demo = ["--dense_units=8", "--num_dense_layers=1"]
    dlrm = ["--model=dlrm", "--bottom_mlp=6,4", "--top_mlp=8,1", "--data_filename=lists.file"]
    kinds = {
        "shards": (7, *demo, "--data_filename_prefix=shard_", "--eval_fraction=0.2", "--shuffle"),
        "synthetic": (2, *demo, "--use_synthetic_data"),
        "lists": (2, *dlrm, "--eval_fraction=0.3"),
        "ncf": (1, "--data_filename=ratings.file", "--model=ncf", "--eval_negatives=15"),
    }
    usual = {
        "shards": [BASELINE],
        "synthetic": [],
        "lists": [THREE],
        "ncf": [HOROVOD],
    }
    for name, (batch_size, *own) in kinds.items():
        flags = [*common, *own, f"--global_batch_size={batch_size}"]
        alone = ALONE.job(f"uneven-{name}", *flags)
        for cluster in dict.fromkeys([*usual[name], *(Cluster(runner, 3) for runner in RUNNERS)]):
            job = cluster.job(f"uneven-{name}", *flags)
            yield case(alone, job, release=cluster not in usual[name], id=str(job))


@pytest.mark.parametrize(("alone", "job"), [*model_cases(), *uneven_cases()])
def test_every_model_gives_one_workers_answer_on_every_runner(launched, alone, job):
    expected = launched.record(alone)
    assert len(set(expected["losses"])) == 5
    for record in launched.records(job):
        np.testing.assert_allclose(record["losses"], expected["losses"], rtol=1e-5)
        assert record["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
