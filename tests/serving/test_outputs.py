"""What `predict` and `export-table` write goes by ids, replaces only its own kind, and outlasts pruning."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from densedemo import DenseDemoError
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.held import held
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.serving import output_files
from tests.support import checkpoints, data, feed
from tests.support.processes import ROOT

GOLDEN = ROOT / "tests/golden"


def contents(checkpoint):
    rows = [(keys.tobytes(), matrices[0].tobytes()) for _, keys, matrices in checkpoint.rows()]
    return rows, [array.tobytes() for _, array in checkpoint.arrays()]


def test_a_held_chain_of_deltas_is_read_after_it_is_removed(here):
    shutil.copytree(GOLDEN / "v2/chain", "ck")
    expected = contents(Checkpoint.open(folder.newest(here / "ck")))
    with held("ck") as checkpoint:
        shutil.rmtree("ck")
        assert checkpoint.parents and contents(checkpoint) == expected


def test_a_checkpoint_that_goes_while_it_is_opened_gives_way_to_the_next(here, monkeypatch):
    shutil.copytree(folder.newest(GOLDEN / "v1"), "ck/step-1")
    opening = Checkpoint.open

    def open_and_prune(path):
        opened = opening(path)
        if path.name == "step-1":
            path.rename("ck/step-2")
        return opened

    monkeypatch.setattr(Checkpoint, "open", open_and_prune)
    with held("ck") as checkpoint:
        assert checkpoint.path.name == "step-2" and contents(checkpoint)[0]


@pytest.mark.slow
def test_the_commands_outlast_a_job_that_prunes(small_data, here, train, monkeypatch):
    from densedemo.serving import table_ids, trained

    def pruning(function):
        return lambda *args: shutil.rmtree("live") or function(*args)

    train("--steps=0", "--num_dense_layers=0", "--checkpoint_dir=ck")
    monkeypatch.setattr(trained, "rebuild", pruning(trained.rebuild))
    monkeypatch.setattr(table_ids, "ids_for", pruning(table_ids.ids_for))
    for command, *flags in [
        ("export", "--output=model"),
        ("export", "--output=update", "--since=live"),
        ("predict", "--output=s.csv", "--data_filename=data.file"),
        ("export-table", "--output=t.npz"),
    ]:
        shutil.copytree("ck", "live")
        assert data.tool(command, "live", *flags) == 0 and not (here / "live").exists()


def write_scores(path, kind=output_files.SCORES, names=("row", "probability", "logit")):
    output_files.write_rows(path, kind, iter([pa.table({name: [1] for name in names})]))


@pytest.mark.parametrize(
    "text",
    [
        b"user,item,label\n1,2,0\n",
        b'"user","label"\n1,0\n',
        b'"user","item","score"\n1,2,5\n',
        b'"row","probability","logit","my note"\n0,0.5,0,x\n',
        b"\xff\xfe\0",
    ],
)
@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_scores_replace_no_other_file(here, name, text):
    (here / name).write_bytes(text)
    with pytest.raises(DenseDemoError, match="is not a file of scores"):
        write_scores(here / name)
    assert [path.read_bytes() for path in here.iterdir()] == [text]


def test_scores_replace_scores(here):
    for path in (here / "s.csv", here / "s.parquet"):
        path.touch()
        write_scores(path, names=['an "id"', "click_probability", "click_logit", "click_label"])
        write_scores(path, names=["row", "rating"])
        write_scores(path, names=["row", "rating"])
    assert (here / "s.csv").read_text() == '"row","rating"\n1,1\n'
    with pytest.raises(DenseDemoError, match="not a file of item vectors"):
        write_scores(path, output_files.ITEM_VECTORS)
    pq.write_table(pq.read_table(path).append_column("mine", [[2]]), path)
    with pytest.raises(DenseDemoError, match="not a file of scores"):
        write_scores(path)


def test_a_table_replaces_no_pretrained_vectors(here, refused):
    np.savez("mine.npz", keys=[1], values=[[0.5]])
    pq.write_table(pa.table({"key": [1], "vector": [[0.5]]}), "mine.parquet")
    table = checkpoints.manifest_of(checkpoints.newest(GOLDEN / "v1"))["tables"][0]["name"]
    command = ["export-table", GOLDEN / "v1", f"--table={table}", "--by_key", "--output"]
    for suffix in ("npz", "parquet"):
        before = (here / f"mine.{suffix}").read_bytes()
        assert "that densedemo wrote" in refused(*command, f"mine.{suffix}")
        assert (here / f"mine.{suffix}").read_bytes() == before
        assert data.tool(*command, f"t.{suffix}") == data.tool(*command, f"t.{suffix}") == 0


@pytest.mark.slow
def test_a_table_comes_with_the_logs_ids_or_says_how_to_get_them(here, train, refused):
    (here / "log.csv").write_text("y,user,item\n1,7,7\n0,8,7\n")
    columns = ["--label=y", "--categorical=user,item"]
    assert data.tool("convert", "table", "log.csv", *columns, "--output=data.file") == 0
    train("--global_batch_size=2", "--num_dense_layers=0", "--checkpoint_dir=ck", "--run_eagerly")
    assert "--raw_ids LOG" in refused("export-table", "ck", "--output=t.parquet")
    assert data.tool("export-table", "ck", "--output=t.parquet", "--raw_ids=log.csv") == 0
    keys = data.read("data.file")["keys"][:, :, 0].tolist()
    assert {(r["column"], r["id"]): r["key"] for r in pq.read_table("t.parquet").to_pylist()} == {
        ("user", "7"): keys[0][0],
        ("user", "8"): keys[1][0],
        ("item", "7"): keys[0][1],
    }

    pairs = [f"{10 * u},{3 * ((u * i) % 23)},{i}" for u in range(1, 7) for i in range(6)]
    (here / "r.csv").write_text("\n".join(["user,item,time", *pairs]))
    assert data.tool("convert", "movielens", "r.csv", "--output=r.file") == 0
    flags = ["--model=ncf", "--data_filename=r.file", "--global_batch_size=8", "--steps=0"]
    train(*flags, "--checkpoint_dir=ncf")
    tables = checkpoints.manifest_of(checkpoints.newest("ncf"))["tables"]
    command = [
        "export-table",
        "ncf",
        "--table",
        next(t["name"] for t in tables if "user" in t["name"]),
    ]
    assert "--by_key" in refused(*command, "--output=users.npz")
    assert data.tool(*command, "--output=users.parquet") == 0
    assert pq.read_table("users.parquet").sort_by("key")["id"].to_pylist() == [*range(10, 70, 10)]


@pytest.mark.slow
def test_item_vectors_have_ids_and_no_item_is_lost_to_a_shared_bucket(here, train, refused):
    feed.write(here)  # 12 videos in 11 buckets
    flags = ["--model=dssm", "--dssm_item=video,topic", "--dssm_tower=4", "--global_batch_size=30"]
    train(*flags, "--data_filename=feed_buckets.file", "--steps=0", "--checkpoint_dir=ck")
    command = ["predict", "ck", "--item_vectors", "--output=v.parquet", "--data_filename"]
    assert "--id_column" in refused(*command, "feed_buckets.file")
    assert data.tool(*command, "feed.parquet") == 0
    items = pq.read_table("v.parquet").to_pydict()
    assert sorted(map(int, items["video"])) == list(range(12))
    assert data.tool(*command, "feed_buckets.file", "--by_key") == 0
    assert sorted(pq.read_table("v.parquet")["key"].to_pylist()) == sorted(set(items["key"]))
