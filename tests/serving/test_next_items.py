"""A next-item model from its checkpoint to `predict`, `evaluate`, an export and the server."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from densedemo import DenseDemoError
from tests.support import internals, sequences
from tests.support.data import tool
from tests.support.model_server import ModelServer
from tests.support.processes import launcher, run
from tests.support.tiers import case

pytestmark = pytest.mark.slow
K = 25  # Some users have fewer unseen items.


def train(*flags):
    sequences.write(Path())
    common = [
        "--data_filename=sequences.file",
        *sequences.SMALL,
        "--steps=2",
        "--sequence_blocks=1",
    ]
    return internals.train([*common, "--checkpoint_dir=ck", "--run_eagerly", *flags])


def predicted(file="sequences.file", checkpoint="ck"):
    """Each user's best items, and their scores."""
    assert (
        tool(
            "predict",
            checkpoint,
            f"--data_filename={file}",
            f"--top_k={K}",
            "--output=best.parquet",
        )
        == 0
    )
    best = {}
    for row in pq.read_table("best.parquet").to_pylist():
        items, scores = best.setdefault(row["user"], ([], []))
        items.append(row["item"])
        scores.append(row["score"])
        assert row["rank"] == len(items)
    return best


def assert_same(answer, expected):
    items, scores = expected
    assert answer["count"] == len(items)
    assert answer["items"] == items + [""] * (K - len(items))
    np.testing.assert_allclose(answer["scores"], scores + [0] * (K - len(items)), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "export"),
    [
        (["--model=hstu"], []),
        case(["--model=sasrec"], ["--tables=external"], release=True),
        case(["--model=hstu", "--max_vocabulary_size_per_gpu=99"], ["--updatable"], release=True),
    ],
)
def test_the_server_gives_what_predict_writes(here, cluster, monkeypatch, flags, export):
    monkeypatch.setattr("densedemo.serving.best_items._ROWS_AT_ONCE", 7)
    train(*flags)
    users, best = sequences.by_user(), predicted()
    assert best.keys() == users.keys()
    for user, (items, scores) in best.items():
        unseen = set(sequences.ITEMS) - dict(users[user]).keys()
        assert set(items) <= unseen and scores == sorted(scores, reverse=True)
        assert len(set(items)) == min(K, len(unseen)) or "--updatable" in export

    assert (
        tool(
            "export",
            "ck",
            "--output=served/1",
            f"--top_k={K}",
            "--data_filename=sequences.file",
            *export,
        )
        == 0
    )

    def instance(pairs):
        times = {"times": [time for _, time in pairs]} if "--model=hstu" in flags else {}
        return {"history": [item for item, _ in pairs], **times}

    with ModelServer("served") as server:
        server.until("Serving version 1")
        histories = [[("unheard of", 5), *pairs] for pairs in users.values()]
        status, reply = server.http(
            ":predict", {"instances": list(map(instance, [*histories, []]))}
        )
        assert status == 200, reply
        for answer, expected in zip(
            reply["predictions"], [*map(best.get, users), ([], [])], strict=True
        ):
            assert_same(answer, expected)
        if "--model=hstu" in flags:
            for times, phrase in ([], "a number for each item"), ([10**12], "seconds since 1970"):
                request = {"instances": [{"history": ["007"], "times": times}]}
                status, reply = server.http(":predict", request)
                assert status == 400 and phrase in reply["error"]
        if "--updatable" in export:
            train(*flags, "--init_from=ck", "--checkpoint_dir=later", "--learning_rate=0.1")
            assert tool("export", "later", "--since=ck", "--output=served/updates/2") == 0
            server.until("Updated version 1")
            status, reply = server.http(":predict", {"instances": [instance(users["u5"])]})
            assert_same(reply["predictions"][0], later := predicted(checkpoint="later")["u5"])
            assert later != best["u5"]


def test_evaluate_ranks_the_last_item_as_predict_does_on_a_log_without_it(here, cluster, capsys):
    metrics = train("--model=sasrec")["metrics"]
    assert tool("evaluate", "ck", "--data_filename=sequences.file", "--output=report.json") == 0
    assert json.loads(Path("report.json").read_text())["overall"] == pytest.approx(
        metrics | {"samples": 36}
    )

    # That log numbers its items otherwise, and has one that the model does not know.
    users = sequences.by_user()
    rows = [
        (user, *pair) for user, pairs in users.items() for pair in [*pairs[:-1], ("new", 2 * 10**9)]
    ]
    sequences.write(here, name="earlier", rows=rows)
    best = predicted("earlier.file")
    assert "does not know 1 of the" in capsys.readouterr().err
    assert best.keys() == {user for user, pairs in users.items() if len(pairs) > 1}
    hits = [users[user][-1][0] in items[:10] for user, (items, _) in best.items()]
    assert 0 < np.mean(hits) == pytest.approx(metrics["hr_at_10"])

    assert tool("export-table", "ck", "--output=items.parquet") == 0
    assert sorted(pq.read_table("items.parquet")["id"].to_pylist()) == sorted(sequences.ITEMS)


def test_a_newer_log_with_other_items_is_evaluated_and_trained_on_by_their_ids(
    here, cluster, refused
):
    def vectors(checkpoint):
        assert tool("export-table", checkpoint, f"--output={checkpoint}.parquet") == 0
        return {
            row["id"]: row["vector"] for row in pq.read_table(f"{checkpoint}.parquet").to_pylist()
        }

    old, before = train("--model=hstu")["metrics"], vectors("ck")
    strangers = [
        (f"new {user}", f"new {2 * user + i}", 10**9 + i) for user in range(4) for i in (0, 1)
    ]
    sequences.write(here, name="newer", rows=sequences.events() + strangers)
    newer = ["--data_filename=newer.file"]
    assert tool("evaluate", "ck", *newer, "--slice_by=next_item", "--output=report.json") == 0
    report = Path("report.json").read_text()
    assert json.loads(report)["overall"]["ndcg_at_50"] == pytest.approx(old["ndcg_at_50"] * 36 / 40)
    assert "(unknown)" in report

    # At this rate, a step changes no vector.
    still = ["--model=hstu", *newer, "--optimizer=sgd", "--learning_rate=1e-30", "--no_eval"]
    for name, start in ("warm", "--warm_start=ck"), ("filled", "--initial_table=item=ck.parquet"):
        train(*still, start, f"--checkpoint_dir={name}")
        after = vectors(name)
        assert len(after) == 38 and {item: after[item] for item in before} == before
    assert tool("evaluate", "warm", *newer, "--against=ck") == 0
    with pytest.raises(DenseDemoError, match="--warm_start takes the rows by their ids"):
        train(*still, "--init_from=ck", "--checkpoint_dir=refused")

    sequences.write(here, "--time=none", name="untimed")
    finer = [(user, item, 1000 * time) for user, item, time in sequences.events()]
    sequences.write(here, name="finer", rows=finer)
    for name, phrase in {
        "untimed.file": "no times",
        "finer.file": "times in milliseconds",
        "newer.csv": "densedemo convert sequences",
    }.items():
        assert phrase in refused("predict", "ck", f"--data_filename={name}", "--output=u.csv")
        assert phrase in refused("evaluate", "ck", f"--data_filename={name}")


@pytest.mark.release
def test_two_workers_write_the_same_rows_and_no_formula(here, cluster):
    train("--model=hstu")
    expected, flags = (
        predicted(),
        ["--data_filename=sequences.file", f"--top_k={K}", "--batch_size=9"],
    )
    run([*launcher("run_sok_mpi", 2), "densedemo", "predict", "ck", *flags, "--output=best.csv"])
    lines = Path("best.csv").read_text().splitlines()
    assert lines[0] == '"user","rank","item","score"'
    rows = [(user, item) for user, (items, _) in expected.items() for item in items]
    for line, (user, item) in zip(lines[1:], rows, strict=True):
        assert (
            line.startswith(f'"{user}",')
            and ('"\'=1+1"' if item == "=1+1" else f'"{item}"') in line
        )


def test_top_k_is_refused_for_other_models(small_data, cluster, refused):
    internals.train(["--dense_units=4", "--steps=1", "--checkpoint_dir=ck", "--run_eagerly"])
    scoring = ["--data_filename=data.file", "--output=best.csv"]
    assert "needs a next-item model" in refused("predict", "ck", "--top_k=3", *scoring)
    assert "needs a model with a SampledSoftmax" in refused(
        "export", "ck", "--top_k=3", "--output=x"
    )
