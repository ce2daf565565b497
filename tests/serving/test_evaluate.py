"""`densedemo evaluate`, against training's own metrics, and against scikit-learn on what `predict` gives."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import densedemo
from tests.support import data, feed, internals, lake
from tests.support.analysis_checks import expected_metrics
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import launcher, run
from tests.support.tiers import case

MODEL = [
    "--model=mmoe",
    "--mmoe_experts=2",
    "--mmoe_expert=4",
    "--mmoe_tower=3",
    "--global_batch_size=50",
]
LAST_DAY = "day==2022-05-03"
SLICES = ["day", "user", "price", "duration", "unseen:video"]


def columns():
    table = feed.columns(600)
    table["video"][-40:] = range(100, 140)
    table["like"][::7] = [None] * len(table["like"][::7])
    return table


@pytest.fixture(scope="module")
def folder(tmp_path_factory, cluster):
    """`today` has sample weights, and `yesterday` has other features and only one of the labels."""
    folder = tmp_path_factory.mktemp("evaluated")
    pq.write_table(pa.table(columns()), folder / "log.parquet")
    (folder / "today.toml").write_text(feed.FEATURES + 'weight = "watched"')
    (folder / "yesterday.toml").write_text('label = "click"\ncategorical = ["user", "topic"]')
    with lake.own_cache(folder / "cache"):
        for name in ("yesterday", "today"):
            flags = [
                f"--data_filename={folder}/log.parquet",
                f"--eval_where={LAST_DAY}",
                "--learning_rate=0.03",
            ]
            record = internals.train(
                [
                    *MODEL,
                    *flags,
                    f"--features={folder}/{name}.toml",
                    f"--checkpoint_dir={folder}/{name}",
                ]
            )
    (folder / "metrics.json").write_text(json.dumps(record["metrics"]))
    return folder


@pytest.fixture
def beside(folder, here, own_cache):
    for name in ("log.parquet", "today", "yesterday", "today.toml"):
        Path(name).symlink_to(folder / name)


def evaluate(*arguments, status=0):
    assert tool("evaluate", *arguments, "--output=report.json") == status
    return json.loads(Path("report.json").read_text())


def whole_analysis():
    flags = [
        "today",
        "--data_filename=log.parquet",
        "--against=yesterday",
        "--importance",
        "--batch_size=64",
    ]
    return [*flags, *(f"--slice_by={column}" for column in SLICES)]


def leaves(report, path=""):
    if not isinstance(report, dict | list):
        return {path: report}
    items = report.items() if isinstance(report, dict) else enumerate(report)
    return {
        key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()
    }


def test_it_gives_trainings_metrics(beside, folder):
    report = evaluate("today", "--data_filename=log.parquet", f"--where={LAST_DAY}")
    assert report["overall"] == pytest.approx(
        {"samples": 200, **json.loads((folder / "metrics.json").read_text())}, rel=1e-5
    )


def test_slices_and_differences_match_those_of_predicted_scores(beside):
    report, log = (
        evaluate(*whole_analysis()),
        {n: np.array(c, object) for n, c in columns().items()},
    )
    logits = {}
    for name in ("today", "yesterday"):
        assert tool("predict", name, "--data_filename=log.parquet", f"--output={name}.parquet") == 0
        scores = pq.read_table(f"{name}.parquet")
        logits[name] = {
            n.removesuffix("logit"): scores[n].to_numpy()
            for n in scores.column_names
            if "logit" in n
        }
    price = np.array(log["price"], float)
    first_range = next(iter(report["slices"]["duration"]))
    slices = {
        ("day", "2022-05-02"): log["day"] == "2022-05-02",
        ("user", "u3"): log["user"] == "u3",
        ("price", "(blank)"): np.isnan(price),
        ("price", "1.5"): price == 1.5,
        ("duration", first_range): log["duration"] < float(first_range[:-1].split()[1]),
        ("unseen:video", "unseen"): log["video"] >= 100,
    }
    for (column, value), rows in slices.items():
        entry = report["slices"][column][value]
        assert entry["samples"] == rows.sum()

        def expected(scores, label, rows=rows):
            known = rows & np.not_equal(log[label], None)
            return expected_metrics(
                log[label][known].astype(int),
                scores[known],
                log["watched"][known],
                log["user"][known],
            )

        for label in ("click", "like"):
            for metric, wanted in expected(logits["today"][f"{label}_"], label).items():
                assert entry[f"{metric}/{label}"] == (
                    None if np.isnan(wanted) else pytest.approx(wanted, rel=1e-4)
                )
        (theirs,) = logits["yesterday"].values()
        compared = report["against"]["slices"][column][value]
        assert compared["logloss/click"]["baseline"] == pytest.approx(
            expected(theirs, "click")["logloss"], rel=1e-5
        )
        assert "auc/like" not in compared
    assert set(report["importance"]) == {
        "user",
        "video",
        "topic",
        "seen + seen_topics",
        "tags",
        "duration",
    }
    assert report["intervals"] == {"confidence": 0.95, "resampled": "users"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "workers"), [("run_sok_mpi", 2), case("run_sok_horovod", 3, release=True)]
)
def test_the_worker_count_changes_nothing_and_a_gate_has_its_status(beside, runner, workers):
    flags = [*whole_analysis(), "--group=", "--require=auc/click.value>0.9"]
    alone = evaluate(*flags, status=3)
    command = [
        *launcher(runner, workers),
        sys.executable,
        "-m",
        "densedemo",
        "evaluate",
        *flags,
        "--output=many.json",
    ]
    done = run(command, check=False, **forked())
    assert done.returncode == 3 and done.stdout.count("does not meet auc/click.value>0.9") == 1, (
        done.stdout
    )
    many = json.loads(Path("many.json").read_text())
    assert (
        leaves(many) == pytest.approx(leaves(alone), abs=1e-4)
        and many["intervals"]["resampled"] == "samples"
    )
    assert many["against"]["overall"]["auc/click"]["low"] is not None


def test_text_and_folders_give_the_same_slices(beside):
    table, asked = pa.table(columns()), ["--slice_by=day", "--slice_by=price", "--slice_by=TOPIC"]
    pq.write_to_dataset(table, "days", partition_cols=["day"])
    flat = {n: [lake.as_text(cell) for cell in c] for n, c in table.to_pydict().items()}
    pyarrow.csv.write_csv(pa.table(flat), "log.csv")
    first, *others = (
        evaluate("today", f"--data_filename={n}", *asked)["slices"]
        for n in ("log.parquet", "days", "log.csv")
    )
    assert list(first["TOPIC"]) == ["0", "1", "2"]
    for slices in others:
        assert leaves(slices) == pytest.approx(leaves(first), abs=1e-6)


def test_importance_draws_on_all_files(beside):
    """The topic is the same throughout each file, so a shuffle within files would cost nothing."""
    table, flags = pa.table(columns()).sort_by("topic"), ["table", "--features=today.toml"]
    parts = {f"part{t}": table.filter(pc.equal(table["topic"], t)) for t in range(3)}
    for name, rows in (parts | {"whole": table}).items():
        pq.write_table(rows, f"{name}.parquet")
        assert tool("convert", *flags, f"{name}.parquet", f"--output={name}.file") == 0
    whole, apart = (
        evaluate("today", f"--data_filename={name}.file", "--importance")["importance"]
        for name in ("whole", "part*")
    )
    assert leaves(apart) == pytest.approx(leaves(whole), abs=1e-6)
    assert apart["topic"]["logloss/click"]["cost"] != 0


def test_a_label_that_the_baseline_lacks_fails_a_gate(beside):
    flags = ["--data_filename=log.parquet", "--against=yesterday", "--require=auc>=-0.9"]
    verdicts = evaluate("today", *flags, status=3)["requirements"]
    assert [(each["metric"], each["met"]) for each in verdicts] == [
        ("auc/click", True),
        ("auc/like", False),
    ]


def test_interactions_are_sliced_by_sample_for_metrics_that_do_not_rank(here, cluster):
    import keras

    data.write_table_and_ratings(here)
    reader = densedemo.Reader("ratings.file", 16, eval_negatives=4)
    with densedemo.init().scope():
        keys = keras.Input((2, 1), dtype="int64", name="keys")
        vectors = densedemo.Embedding(densedemo.Table("ids", 2), combiner="sum")(keys)
        model = keras.Model(keys, keras.layers.Dense(1)(keras.layers.Flatten()(vectors)))
    report = densedemo.Trainer(model, loss=reader.losses).evaluate(reader, ["auc"], slice_by="user")
    assert {each["samples"] for each in report["slices"]["user"].values()} == {5}


def test_a_reader_gives_the_commands_report(beside):
    from densedemo.checkpoint.format.held import held
    from densedemo.embedding.context import current
    from densedemo.serving import trained

    report = evaluate(
        "today",
        "--data_filename=log.parquet",
        f"--where={LAST_DAY}",
        "--slice_by=price",
        "--importance",
    )
    reader = densedemo.Reader("log.parquet", 64, features="today.toml", eval_where=LAST_DAY)
    with held("today") as checkpoint:
        model = trained.rebuild(current().comm, checkpoint, reader.schema, None).model
    densedemo.restore("today", model, None)
    densedemo.Trainer(model, loss=reader.losses).evaluate(
        reader, slice_by="price", importance=True
    ).write("own.json")
    own = json.loads(Path("own.json").read_text())
    assert leaves(own) == pytest.approx(leaves({name: report[name] for name in own}), abs=1e-5)


def test_a_data_file_is_sliced_by_what_it_still_has(beside, refused):
    assert (
        tool(
            "convert",
            "table",
            "log.parquet",
            "--features=today.toml",
            "--id_column=day",
            "--output=log.file",
        )
        == 0
    )
    asked = [f"--slice_by={column}" for column in ("day", "topic", "click", "duration")]
    of_file, of_log = (
        evaluate("today", f"--data_filename={n}", *asked)["slices"]
        for n in ("log.file", "log.parquet")
    )
    assert all(name.startswith("key ") for name in of_file["topic"])
    for column, slices in of_log.items():
        sizes = sorted(each["samples"] for each in slices.values())
        assert sorted(each["samples"] for each in of_file[column].values()) == sizes
    assert leaves(of_file["day"]) == pytest.approx(leaves(of_log["day"]))
    assert "give the log itself" in refused(
        "evaluate", "today", "--data_filename=log.file", "--slice_by=price"
    )


@pytest.mark.parametrize(
    ("flags", "data_flags", "column"),
    [
        (["--model=ncf", "--eval_negatives=12"], ["--data_filename=ratings.file"], "user"),
        (
            ["--model=dssm", "--dssm_item=video,topic"],
            ["--data_filename=feed.file", "--eval_fraction=0.4"],
            "user",
        ),
        (
            ["--model=deepfm", "--deepfm_mlp=2"],
            ["--data_filename=lists.file", "--eval_fraction=0.4"],
            "b",
        ),
    ],
)
def test_other_kinds_of_model_and_data(here, train, flags, data_flags, column):
    data.write_table_and_ratings(here)
    feed.write(here)
    record = train(
        *flags, *data_flags, "--global_batch_size=16", "--seed=3", "--checkpoint_dir=ckpt"
    )
    report = evaluate(
        "ckpt", *data_flags, f"--slice_by={column}", "--against=ckpt", "--output=report.html"
    )
    samples = report["overall"].pop("samples")
    assert report["overall"] == pytest.approx(record["metrics"], rel=1e-5)
    assert sum(each["samples"] for each in report["slices"][column].values()) == samples
    assert {each["difference"] for each in report["against"]["overall"].values()} == {0}


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--slice_by=weekday"], "no column 'weekday' for --slice_by"),
        (["--slice_by=tags"], "holds lists"),
        (["--slice_by=unseen:price"], "needs a feature with keys"),
        (["--require=auc>=-0.002"], "give --against"),
        (["--require=logloss<=0.5", "--against=yesterday"], "logloss.value or logloss.difference"),
        (["--require=hr_at_10>0.1"], "the metrics are auc/click"),
        (["--output=report.txt"], "must end in .json or .html"),
        (["--against=monday"], "monday"),
        (["--where=day==never"], "no good row"),
        (["--weight=user"], "not a finite number"),
    ],
)
def test_what_is_refused(beside, capsys, flags, phrase):
    assert (
        tool("evaluate", "today", "--data_filename=log.parquet", "--output=report.json", *flags)
        == 1
    )
    assert phrase in capsys.readouterr().err and not Path("report.json").exists()


def test_a_log_without_the_labels_is_refused(beside, capsys):
    pq.write_table(pa.table(columns()).drop_columns("like"), "unlabelled.parquet")
    assert tool("evaluate", "today", "--data_filename=unlabelled.parquet") == 1
    assert "'like'" in capsys.readouterr().err
