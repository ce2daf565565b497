"""SASRec and HSTU against their formulas, on several workers, and on real data."""

import shutil

import numpy as np
import pytest

from densedemo import DenseDemoError
from tests.support import checkpoints, data, internals, sequences
from tests.support.jobs import ALONE, BASELINE, HOROVOD, MIRRORED, MPI, MPI_OVER_TENSORFLOW, THREE
from tests.support.pods import train_on_servers
from tests.support.tiers import case

MODELS = ["sasrec", "hstu"]
FLAGS = ["--data_filename=sequences.file", *sequences.SMALL, "--optimizer=sgd"]
GROWING = "--max_vocabulary_size_per_gpu=99"
VARIANTS = {
    "sasrec": ["--model=sasrec"],
    "hstu": ["--model=hstu"],
    "growing": ["--model=hstu", GROWING, "--sequence_blocks=1"],
    "frequency": [
        "--model=sasrec",
        "--sequence_sampling=frequency",
        "--expire_after=2",
        "--sequence_blocks=1",
    ],
    "replicated": ["--model=hstu", "--placement=replicated", "--sequence_blocks=1"],
    # One of three workers has no user.
    "two_users": ["--model=sasrec", GROWING, "--global_batch_size=2"],
}


@pytest.fixture
def log(here, cluster):
    sequences.write(here)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", case("portable", release=True)])
@pytest.mark.parametrize("model", MODELS)
def test_loss_and_gradients_are_those_of_the_formulas(log, train, model, kernels):
    from densedemo.checkpoint.weights import save_weights
    from densedemo.layers.seeds import seeds_of
    from tests.models.next_item_papers import Papers

    flags = [f"--model={model}", *FLAGS, "--steps=1", "--learning_rate=1", f"--kernels={kernels}"]
    job, random = internals.prepare(flags), np.random.default_rng(0)
    save_weights(job.trainer.model, "before.npz")
    keys = dict(np.load("before.npz"))
    weights = {
        n: random.normal(0, 0.5, a.shape).astype("f") for n, a in keys.items() if "/keys" not in n
    }
    np.savez("before.npz", **keys | weights)
    x, _ = next(job.reader.train())
    users = list(zip(x["history"].to_list(), x["times"].to_list(), strict=True))
    papers = Papers(model, weights, [int(seed[0]) for seed in seeds_of(job.trainer.model)], users)

    files = ["--initial_weights=before.npz", "--final_weights=after.npz", "--no_eval"]
    assert train(*flags, *files, "--run_eagerly")["losses"] == pytest.approx(
        [papers.loss()], rel=1e-5
    )
    after = np.load("after.npz")
    for name, before in weights.items():
        gradient = (before - after[name]).astype(float)
        size = np.linalg.norm(gradient)
        assert size > 1e-3, f"{name} has hardly any gradient to compare"
        for direction in (gradient / size, *random.normal(size=(2, *before.shape))):
            slope = papers.slope(name, direction)
            assert np.sum(gradient * direction) == pytest.approx(slope, abs=1e-3 * size), name


@pytest.mark.slow
def test_the_held_out_item_is_never_trained_on(here, train):
    """Nor is its time. By frequency, it would also change the negatives."""
    rows = [(user, *pair) for user, pairs in sequences.by_user().items() for pair in pairs]
    results = []
    for shift in (0, 1):
        last = [(f"u{i}", sequences.ITEMS[(i + shift) % 30], 2 * 10**9 << shift) for i in range(40)]
        sequences.write(here, rows=rows + last)
        flags = [
            "--model=hstu",
            "--sequence_sampling=frequency",
            "--epochs=1",
            "--sequence_blocks=1",
        ]
        results.append(train(*FLAGS, *flags, "--run_eagerly"))
    assert results[0]["losses"] == results[1]["losses"]
    assert results[0]["metrics"] != results[1]["metrics"]


def flags_for(variant):
    return [*FLAGS, *VARIANTS[variant], "--learning_rate=0.002", "--steps=5"]


def jobs(variant, cluster):
    flags = [*flags_for(variant), "--checkpoint_dir={out}"]
    return [each.job(f"next item {variant}", *flags) for each in (ALONE, cluster)]


def assert_same_run(ours, theirs, folders):
    assert ours["losses"] == pytest.approx(theirs["losses"][ours["first_step"] :], rel=2e-4)
    assert ours["metrics"] == pytest.approx(theirs["metrics"])
    saved, expected = (checkpoints.contents(checkpoints.newest(folder)) for folder in folders)
    for name, array in expected.items():
        np.testing.assert_allclose(saved[name], array, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("alone", "together"),
    [
        case(
            *jobs(variant, each),
            release=(variant, each) not in (("growing", MPI), ("frequency", MIRRORED)),
        )
        for variant in VARIANTS
        for each in (BASELINE, MIRRORED, MPI, HOROVOD, MPI_OVER_TENSORFLOW, THREE)
        if each != BASELINE or variant in MODELS
    ],
)
def test_any_runner_and_worker_count_gives_one_workers_answer(launched, alone, together):
    folders = map(launched.output, (together, alone))
    assert_same_run(launched.record(together), launched.record(alone), folders)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["growing", *(case(v, release=True) for v in (*MODELS, "frequency"))]
)
def test_parameter_servers_go_on_from_one_worker_with_its_answer(log, train, variant):
    flags = flags_for(variant)
    alone = train(*flags, "--checkpoint_dir=alone", "--run_eagerly")
    train(*flags, "--checkpoint_dir=first", "--stop_at_iter=1", "--run_eagerly", "--no_eval")
    shutil.copytree("first", "served")  # This process keeps its lock.
    served = train_on_servers(2, 2, *flags, "--checkpoint_dir=served", "--resume", "--eval_every=3")
    assert_same_run(served, alone, ("served", "alone"))


@pytest.mark.release
def test_the_stock_parameter_server_draws_anew_in_each_step(log, train):
    flags = flags_for("sasrec")
    alone = train(*flags, "--checkpoint_dir=alone", "--run_eagerly")
    served = train_on_servers(1, 1, *flags, "--checkpoint_dir=served", "--tf")
    assert_same_run(served, alone, ("served", "alone"))


def test_the_published_protocol_is_the_default_and_any_flag_replaces_it():
    usual = internals.parse(["--model=hstu"])
    assert (usual.data.global_batch_size, usual.train.epochs) == (128, 101)
    assert (usual.train.optimizer, usual.train.beta2, usual.names_optimizer) == (
        "adam",
        0.98,
        False,
    )
    other = internals.parse(["--model=sasrec", "--steps=0", "--batch_size=4", "--beta2=0.5"])
    assert (other.data.global_batch_size, other.train.epochs, other.train.beta2) == (
        None,
        None,
        0.5,
    )
    assert internals.parse(["--model=dlrm"]).train.beta2 == 0.999


@pytest.mark.slow
@pytest.mark.parametrize("model", [case("sasrec", release=True), "hstu"])
def test_synthetic_data_and_half_precision(train, here, with_bfloat16, model):
    flags = [
        f"--model={model}",
        *sequences.SMALL,
        "--use_synthetic_data",
        "--steps=2",
        "--run_eagerly",
    ]
    assert train(*flags, "--precision=bf16")["losses"] == pytest.approx(
        train(*flags)["losses"], rel=0.1
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--model=dlrm"], "--model=sasrec"),
        (["--model=hstu", "--data_filename=data.file"], "convert sequences"),
        (["--model=hstu", "--sequence_heads=3"], "a width of 4 among 3 heads"),
        (["--model=hstu", "--vocabulary_size=99"], "one for each of the 30 items"),
        (["--model=sasrec", "--admit_after=2"], "--sequence_sampling frequency"),
    ],
)
def test_what_does_not_fit_is_named(log, small_data, train, flags, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        train(*FLAGS[any("data.file" in flag for flag in flags) :], *flags)


def most_popular(path):
    """The hit rate at 10 of the items that training has most often, without each user's seen ones."""
    history = data.read(path)["list_0"]
    users = np.split(history.keys, np.cumsum(history.lengths)[:-1])
    counts = np.bincount(np.concatenate([each[:-1] for each in users]))
    best = np.argsort(-counts)[: 10 + history.lengths.max()]
    return np.mean([each[-1] in best[~np.isin(best, each[:-1])][:10] for each in users])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "model"),
    [
        case("grocery", "hstu"),
        case("grocery", "sasrec", release=True),
        case("movielens", "hstu", release=True),
        case("movielens", "sasrec", release=True),
    ],
)
def test_real_data_is_learnt_far_beyond_its_most_popular_items(
    here, train, real_data, source, model
):
    log = real_data / "movielens_small_ratings.csv"
    if source == "grocery":
        log, reviews = "log.csv", np.load(real_data / "grocery.npz")
        np.savetxt(
            log,
            np.stack([reviews["user"], reviews["item"]], 1),
            "%d",
            ",",
            header="user,item",
            comments="",
        )
    assert data.tool("convert", "sequences", log, "--output=data.file") == 0
    flags = {"grocery": ["--epochs=4", "--learning_rate=0.004"], "movielens": []}[source]
    assert train(f"--model={model}", *flags)["metrics"]["hr_at_10"] > 1.5 * most_popular(
        "data.file"
    )
