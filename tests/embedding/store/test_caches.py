"""Whole jobs whose rows lie behind a cache. tools/gpu_check/cache_cases.py tries the kernels alone."""

import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.runtime.settings import Settings
from densedemo.startup import start
from tests.support import checkpoints, internals
from tests.support.data import tool
from tests.support.jobs import ALONE, HOROVOD, MIRRORED, MPI, MPI_OVER_TENSORFLOW, THREE
from tests.support.pods import train_on_servers
from tests.support.tiers import case

# A step has up to 96 rows of 2 KB, and a run 1,500.
MODEL = [
    *("--model=dlrm", "--use_synthetic_data", "--slot_num=3", "--embedding_vec_size=256"),
    *("--bottom_mlp=256", "--top_mlp=4,1", "--global_batch_size=32", "--eval_batch_size=32"),
    *("--steps=16", "--log_every=8", "--no_eval"),
]
FIXED = ["--vocabulary_size=500"]
VARIANTS = {
    "fixed": [*FIXED, "--table_dtype=bf16", "--optimizer=adagrad"],
    "bounded": [
        *("--max_vocabulary_size_per_gpu=9999", "--admit_after=1", "--table_capacity=200"),
        *("--cut_every=3", "--expire_after=9", "--save_steps=4", "--full_every=3"),
    ],
    "accumulated": ["--max_vocabulary_size_per_gpu=9999", "--accumulation_steps=2"],
    "placed": [*FIXED, "--placement=auto", "--global_clipnorm=0.1"],
}


@pytest.fixture(autouse=True)
def no_cache_is_left_for_later_tests(cluster):
    yield
    internals.use_engine("portable")


def on_disk(folder="rows", megabytes=0.4):
    return ["--table_device=disk", f"--table_dir={folder}", f"--table_cache_mb={megabytes}"]


def saved(folder):
    contents = checkpoints.contents(checkpoints.newest(folder))
    return {name: array.tobytes() for name, array in contents.items()}


def last_line(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "loss" in line][-1]


def pair(variant, cluster):
    flags = [*MODEL, *VARIANTS[variant], "--checkpoint_dir={out}/ck", "--output_dir={out}"]
    cached = on_disk("{out}/rows", 0.4 if variant == "accumulated" else 0.2)
    return cluster.job(f"uncached {variant}", *flags), cluster.job(
        f"cached {variant}", *flags, *cached
    )


@pytest.mark.parametrize(
    ("plain", "cached"),
    [
        case(
            *pair(variant, each),
            release=(variant, each) not in (("fixed", ALONE), ("bounded", MPI)),
        )
        for variant in VARIANTS
        for each in (ALONE, MIRRORED, MPI, HOROVOD, MPI_OVER_TENSORFLOW, THREE)
    ],
)
def test_a_disk_changes_no_bit_on_any_runner(launched, plain, cached):
    assert launched.record(cached)["losses"] == launched.record(plain)["losses"]
    ours, theirs = launched.output(cached), launched.output(plain)
    assert saved(ours / "ck") == saved(theirs / "ck")
    figures = last_line(ours)["cache"]
    assert 0 < figures["hit_rate"] < 0.9 and figures["disk_written_bytes"] > 0
    assert "cache" not in last_line(theirs) and not os.listdir(ours / "rows")


@pytest.mark.slow
def test_parameter_servers_go_on_with_their_rows_on_a_disk(here, train):
    flags = [*MODEL, *VARIANTS["fixed"]]
    train(*flags, "--checkpoint_dir=first", "--stop_at_iter=4", "--run_eagerly")
    for name, where in {"plain": [], "cached": on_disk(megabytes=0.2)}.items():
        shutil.copytree("first", name)
        train_on_servers(
            2, 1, *flags, *where, f"--checkpoint_dir={name}", "--resume", output=f"{name}.out"
        )
    assert saved("cached") == saved("plain")
    assert last_line("cached.out")["cache"]["fetched_bytes"] > 0


def test_a_checkpoint_moves_between_memory_and_a_disk_and_is_scored_there(small_data, cluster):
    flags = ["--dense_units=4", "--run_eagerly", "--no_eval", "--steps=4", "--global_batch_size=4"]
    internals.train([*flags, "--checkpoint_dir=plain"])
    internals.train([*flags, "--checkpoint_dir=first", "--stop_at_iter=2", *on_disk()])
    shutil.copytree("first", "moved")
    internals.train([*flags, "--checkpoint_dir=moved", "--resume", *on_disk(megabytes=0.1)])
    assert saved("moved") == saved("plain")
    for name, where in {"a.csv": [], "b.csv": on_disk()}.items():
        assert (
            tool("predict", "moved", "--data_filename=data.file", f"--output={name}", *where) == 0
        )
    assert Path("a.csv").read_text() == Path("b.csv").read_text()


def own_trainer(*tables, rule="adagrad", **options):
    keras.utils.set_random_seed(0)
    keys = keras.Input((), dtype="int64")
    joined = keras.ops.concatenate([densedemo.Embedding(table)(keys) for table in tables], axis=1)
    model = keras.Model(keys, keras.layers.Dense(1, name="out")(joined))
    return densedemo.Trainer(model, densedemo.Optimizer(rule, 0.01), "mse", **options)


def batches(count, keys=3000, size=50):
    return [
        (each, each % 3.0) for each in np.random.default_rng(0).integers(keys, size=(count, size))
    ]


def test_a_table_has_settings_of_its_own_and_is_exported_like_any_other(here, cluster):
    def run(name, job, small, large):
        engine = start(Settings(**job)).engine
        tables = densedemo.Table("small", 4, **small), densedemo.Table("large", 64, **large)
        trainer = own_trainer(*tables, run_eagerly=True)
        losses = list(trainer.train(batches(8, keys=200)))
        densedemo.export(densedemo.save(name, trainer.model, trainer.optimizer), f"{name}.export")
        cached = [table.name for table in engine.cache_traffic(tables)]
        return (losses, saved(name)), cached

    plain, _ = run("plain", {}, {}, {})
    own = {"device": "disk", "dir": here / "own", "cache_mb": 0.03}
    assert run("one", {}, {}, own) == (plain, ["large"])
    job = {"table_device": "disk", "table_dir": "job", "table_cache_mb": 0.03}
    assert run("other", job, {"device": "auto"}, {}) == (plain, ["large"])


@pytest.mark.timeout(60)
def test_the_next_batchs_rows_are_read_a_step_early(here, cluster):
    engine = start(Settings(table_device="disk", table_dir="rows", table_cache_mb=0.2)).engine
    table = densedemo.Table("t", 256)
    trainer = own_trainer(table, overlap=True)
    visits = [(keys, keys % 3.0) for keys in np.arange(600).reshape(-1, 50)]
    steps = trainer.train([*visits, visits[-1], visits[0]])
    for _ in visits:
        next(steps)
    engine.cache_traffic([table])

    # The next step finds all its rows in the cache, and the one after it none.
    next(steps)
    counted = []
    while sum(each.disk_read_bytes for each in counted) < 50 * 2048:
        counted += engine.cache_traffic([table]).values()
    assert not any(each.misses for each in counted)
    next(steps)
    (then,) = engine.cache_traffic([table]).values()
    assert (then.misses, then.fetched_bytes, then.disk_read_bytes) == (50, 50 * 2048, 0)


@pytest.mark.parametrize("rows", [300, None])
def test_a_step_that_does_not_fit_is_whole_and_the_next_names_its_size(here, cluster, rows):
    def trainer_with(megabytes):
        start(Settings(table_device="disk", table_dir="rows", table_cache_mb=megabytes))
        tables = [densedemo.Table("a", 128, rows=rows), densedemo.Table("b", 64, rows=rows)]
        return own_trainer(*tables)

    many, few = ((keys, keys % 2.0) for keys in (np.arange(300), np.arange(9)))
    small = trainer_with(0.1)
    losses = [small.train_step(*many)]
    with pytest.raises(
        DenseDemoError, match=r"^the rows of the last .* has 0.10. .*batches\.$"
    ) as error:
        small.train_step(*few)
    small.evaluate([many])  # It may borrow.
    losses += [small.train_step(*few) for _ in range(2)]
    large = trainer_with(float(re.findall(r"a cache of ([\d.]+) MB", str(error.value))[0]))
    assert losses == [large.train_step(*batch) for batch in (many, few, few)]


def open_files(folder):
    links = (Path(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return [link for link in links if link.exists() and os.readlink(link).startswith(f"{folder}/")]


@pytest.fixture
def small_files():
    """Lets a test limit the size of this process's files, as a full disk does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [("full", "a write failed"), ("cut short", "a read failed"), ("damaged", "came back damaged")],
)
def test_a_failing_disk_is_named_and_spoils_no_checkpoint(
    here, cluster, small_files, fault, phrase
):
    start(Settings(table_device="disk", table_dir="rows", table_cache_mb=0.2))
    trainer = own_trainer(densedemo.Table("t", 256), run_eagerly=True)
    list(trainer.train(batches(12)))
    densedemo.save("ck", trainer.model, trainer.optimizer)
    whole, (file,) = saved("ck"), open_files(here / "rows")
    if fault == "full":
        small_files(file.stat().st_size)
    elif fault == "cut short":
        os.truncate(file, 0)
    else:
        with open(file, "r+b") as rows:
            rows.write(b"\1" * file.stat().st_size)
    with pytest.raises(DenseDemoError, match=f"cannot keep rows in {here}/rows: .*{phrase}"):
        list(trainer.train(batches(40)))
    small_files(None)
    with pytest.raises(DenseDemoError, match=phrase):
        densedemo.save("ck", trainer.model, trainer.optimizer)
    assert saved("ck") == whole


def test_a_file_stays_within_twice_its_rows_as_keys_come_and_go(here, cluster):
    start(Settings(table_device="disk", table_dir="rows", table_cache_mb=0.5))
    table = densedemo.Table("t", 256, capacity=1000, cut_every=2)
    list(own_trainer(table).train(batches(150, keys=4000, size=100)))
    (file,) = open_files(here / "rows")
    assert 1000 * 2048 / 2 < file.stat().st_size < 2 * 1200 * 2056 + 8 * 2**17


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--table_device=disk"], "needs --table_dir and --table_cache_mb"),
        (["--table_cache_mb=1"], "needs rows that lie further away"),
        (["--table_device=cpu", "--table_cache_mb=1"], "needs rows that lie further away"),
        (["--table_dir=rows"], "is for --table_device disk"),
        ([*on_disk(), "--table_host_cache_mb=1"], "between a GPU and a disk"),
        ([*on_disk(), "--kernels=cuda", "--device=cpu"], "give --table_host_cache_mb"),
        ([*on_disk(), "--optimizer=adam"], "adam steps every row"),
        ([*on_disk(), "--kernels=portable"], "portable kernels have no caches"),
        ([*on_disk(), "--tf"], "--tf has no caches"),
        (on_disk("s3://bucket/rows"), "not a URL"),
        (on_disk("data.file/rows"), "cannot keep rows in data.file/rows: Not a directory"),
        (on_disk(megabytes=1e12), "up to 2\\^30"),
    ],
)
def test_settings_that_cannot_work_are_named(small_data, train, flags, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        train("--dense_units=4", "--steps=1", *flags)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"cache_mb": "1"}, "cache_mb must be above 0"),
        ({"device": "disk", "cache_mb": 1}, "device disk needs dir and cache_mb"),
        ({"cache_mb": 1}, "cache_mb needs rows that lie further away"),
    ],
)
def test_a_tables_own_settings_are_checked(cluster, options, phrase):
    start(Settings())
    with pytest.raises(DenseDemoError, match=f"table 't': {phrase}"):
        densedemo.Embedding(densedemo.Table("t", 4, **options))(np.arange(3))


# The only table lies wholly on one of the two workers.
ON_ONE = [*MODEL, *FIXED, "--slot_num=1", "--placement=whole", "--checkpoint_dir={out}"]


@pytest.mark.parametrize(
    "job", [each.job("small cache", *ON_ONE, *on_disk("{out}/rows", 0.01)) for each in (ALONE, MPI)]
)
def test_a_small_cache_ends_all_workers_and_saves_their_step(launched, job):
    assert all("needed a cache of 0.0" in record["error"] for record in launched.records(job))
    assert checkpoints.manifest_of(checkpoints.newest(launched.output(job)))["step"] == 1
