"""Rows from a file or a checkpoint meet the samples that they are for, or the data is refused."""

import itertools

import farmhash
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.embedding.store.rows import read_whole
from tests.support import data
from tests.support.tiers import case, on_native_kernels

pytestmark = [on_native_kernels, pytest.mark.usefixtures("engine", "here")]
VIDEOS = np.arange(100, 108)
VECTORS = np.stack([VIDEOS, -VIDEOS], axis=1).astype("f")


def reader(name, *flags, videos=VIDEOS):
    log = {"user": VIDEOS % 3, "video": videos, "y": VIDEOS % 2}
    pq.write_table(pa.table(log), "log.parquet")
    flags = ["--label=y", "--categorical=user,video", *flags, f"--output={name}.file"]
    assert data.tool("convert", "table", "log.parquet", *flags) == 0
    return densedemo.Reader(f"{name}.file", 8)


def vectors_of_videos(source, name="video"):
    """A table, and a model that gives each sample's row of it."""
    inputs, table = source.spec.inputs(), densedemo.Table(name, 2)
    keys = inputs["video"] if "video" in inputs else inputs["keys"][:, 1, 0]
    return table, keras.Model(inputs, densedemo.Embedding(table)(keys))


def predict(model, source):
    return next(densedemo.Trainer(model, run_eagerly=True).predict(source.train()))[0]


def write_vectors(column, ids):
    pq.write_table(pa.table({column: ids, "vector": VECTORS.tolist()}), "v.parquet")
    return "v.parquet"


@pytest.mark.parametrize("flags", [["--by_name"], [], ["--by_name", "--buckets_per_slot=99991"]])
def test_vectors_under_the_logs_own_ids_reach_their_samples(flags):
    source = reader("data", *flags)
    np.savez("v.npz", ids=VIDEOS, values=VECTORS)
    texts = [f" {video}.0" for video in VIDEOS]
    for column, ids in [("id", VIDEOS), ("video", texts), ("npz", None)]:
        name = "video" if flags else "mine" if column == "video" else "slot_1"
        table, model = vectors_of_videos(source, name)
        path = "v.npz" if ids is None else write_vectors(column, ids)
        assert densedemo.load_table(table, path, data=source) == 8
        np.testing.assert_array_equal(predict(model, source), VECTORS)


def test_ids_that_would_miss_are_refused_and_keys_are_not():
    source = reader("data", "--by_name")
    keys = np.array([farmhash.Fingerprint64(f"video:{v}") for v in VIDEOS], "u8").view("i8")
    for name, column, ids, given, phrase in [
        ("video", "video", VIDEOS, None, "Give load_table that Reader"),
        ("video", "id", list("abcdefgh"), None, "Give load_table the Reader"),
        ("video", "video", keys, source, "Name it `id` or `key`"),
        ("mine", "id", VIDEOS, source, "after one of user, video"),
        ("video", "id", VIDEOS // 2, source, "an id comes twice"),
    ]:
        with pytest.raises(DenseDemoError, match=phrase):
            densedemo.load_table(densedemo.Table(name, 2), write_vectors(column, ids), data=given)
    for column in ("key", "item"):  # these may be for other data, until the model meets this
        table, model = vectors_of_videos(source)
        densedemo.load_table(table, write_vectors(column, VIDEOS))
        with pytest.raises(DenseDemoError, match="no sample would read"):
            predict(model, source)
    table, model = vectors_of_videos(source)
    densedemo.load_table(table, write_vectors("key", keys))
    np.testing.assert_array_equal(predict(model, source), VECTORS)


@pytest.mark.release
def test_a_runner_takes_ids_and_refuses_them_as_keys(train):
    reader("data", "--by_name")
    flags = ["--model=mmoe", "--embedding_vec_size=2", "--global_batch_size=8", "--steps=0"]
    flags += ["--initial_table=video=v.parquet", "--final_weights=f.npz"]
    write_vectors("video", VIDEOS)
    train(*flags)
    rows = dict(zip(*(np.load("f.npz")[f"video/{n}"] for n in ("keys", "values")), strict=True))
    np.testing.assert_array_equal(
        [rows[k] for k in data.read("data.file")["keys"][:, 1, 0]], VECTORS
    )
    write_vectors("key", VIDEOS)
    with pytest.raises(DenseDemoError, match="no sample would read"):
        train(*flags)


def test_generated_histories_take_their_keys_as_they_are():
    flags = ["--table_sizes=9,200,3", "--history_length=2", "--global_batch_size=8", "--iter_num=1"]
    assert data.tool("gen-data", *flags) == 0
    source, table = densedemo.Reader("data.file"), densedemo.Table("item", 2)
    inputs = source.spec.inputs()
    model = keras.Model(inputs, densedemo.Embedding(table)(inputs["item"]))
    keys = np.unique(next(source.train())[0]["item"])
    np.savez("v.npz", keys=keys, values=np.stack([keys, -keys], axis=1).astype("f"))
    densedemo.load_table(table, "v.npz")
    np.testing.assert_array_equal(predict(model, source)[:, 0], next(source.train())[0]["item"])


def test_movielens_ids_become_their_numbers_and_unknown_ones_are_left_out(engine):
    lines = [f"{u}::{v}::5::{v}" for u in (1, 2, 3) for v in VIDEOS[u : u + 4].tolist()]
    with open("ratings.dat", "w") as file:
        file.write("\n".join(lines))
    assert data.tool("convert", "movielens", "ratings.dat", "--output=r.file") == 0
    source, table = densedemo.Reader("r.file", 4, eval_negatives=1), densedemo.Table("item_mf", 2)
    assert densedemo.load_table(table, write_vectors("id", VIDEOS), data=source) == 6
    keys, values = read_whole(engine.store, table)
    np.testing.assert_array_equal(values[:, 0], source.batches.raw_ids["item_ids"][keys])


@pytest.mark.filterwarnings("ignore:.*keys of version")
@pytest.mark.parametrize("start", [densedemo.restore, case(densedemo.warm_start, release=True)])
@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ([], "new.file again with --key_version=1"),
        (["--key_version=1", "--buckets_per_slot=9"], "'video' have changed their meaning"),
    ],
)
def test_a_restored_model_refuses_keys_of_another_rule_wherever_it_meets_them(start, flags, phrase):
    videos = ["1e+05", *map(str, VIDEOS[1:])]
    old = reader("old", "--key_version=1", videos=videos)
    densedemo.save("ck", saved := vectors_of_videos(old)[1], None, data=old)
    start("ck", model := vectors_of_videos(old)[1], None)
    new = reader("new", *flags, videos=videos)
    model.compile(optimizer := densedemo.Optimizer("sgd"), "mse")
    trainer = densedemo.Trainer(model, optimizer, "mse")
    for use in (
        lambda: list(trainer.train(itertools.islice(new.train(), 1))),
        lambda: predict(model, new),
        lambda: model.fit(new.train(), verbose=0),
        lambda: model.evaluate(new.train(), verbose=0),
        lambda: model.predict(new.train(), verbose=0),
    ):
        with pytest.raises(DenseDemoError, match=phrase):
            use()
    assert int(optimizer.iterations) == 0
    np.testing.assert_array_equal(predict(model, old), predict(saved, old))
    assert predict(vectors_of_videos(new)[1], new).shape == (8, 2)  # another model is free to


def towers(left, right=("c",), widths=None):
    """Two towers, each on its own tables side by side."""
    inputs, ends = {name: keras.Input((), dtype="int64", name=name) for name in (*left, *right)}, []
    for side, names in (("left", left), ("right", right)):
        tables = {name: densedemo.Table(name, (widths or {}).get(name, 2)) for name in names}
        vectors = [densedemo.Embedding(table)(inputs[name]) for name, table in tables.items()]
        joined = keras.layers.Concatenate()(vectors) if len(names) > 1 else vectors[0]
        hidden = keras.layers.LayerNormalization(name=f"{side}_norm")(joined)
        ends.append(keras.layers.Dense(3, name=side)(hidden))
    return keras.Model(inputs, keras.layers.Dense(1, name="top")(keras.layers.Add()(ends)))


@pytest.mark.parametrize(
    ("changed", "shifted"),
    [
        ({"left": "ab"}, []),
        ({"left": "abx"}, []),
        ({"left": "bx"}, ["left_norm", "left"]),
        ({"left": "bx", "right": "cy"}, ["left_norm", "left"]),
        ({"left": "ab", "widths": {"a": 1, "b": 3}}, ["left_norm", "left"]),
        ({"left": "ba"}, ["left_norm", "left", "right_norm", "right"]),
    ],
)
def test_a_warm_start_leaves_out_the_layers_whose_inputs_have_shifted(changed, shifted):
    old, new = towers("ab"), towers(**changed)
    initial = new.get_layer("left").kernel.numpy()
    report = densedemo.warm_start(densedemo.save("ck", old, None), new)
    found = [name for name, why in report.fresh.items() if why == "its inputs have shifted"]
    assert sorted(found) == sorted(f"layer {name}" for name in shifted)
    expected = old.get_layer("left").kernel if changed == {"left": "ab"} else initial
    np.testing.assert_array_equal(new.get_layer("left").kernel, expected)
    np.testing.assert_array_equal(new.get_layer("top").kernel, old.get_layer("top").kernel)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["--numeric=a,b"], ["--numeric=b,a"]),
        case(["--by_name", "--numeric=a"], ["--by_name", "--numeric=b"], release=True),
        case(
            ["--multi_valued=a", "--share=video,a"],
            ["--multi_valued=b", "--share=video,b"],
            release=True,
        ),
    ],
)
def test_a_runner_sees_columns_change_places_under_the_same_tables(train, capsys, before, after):
    log = {"video": VIDEOS, "a": VIDEOS % 3, "b": VIDEOS % 4, "y": VIDEOS % 2}
    pq.write_table(pa.table(log), "log.parquet")
    for columns, flags in ((before, ["--checkpoint_dir=old"]), (after, ["--warm_start=old"])):
        convert = ["table", "log.parquet", "--label=y", "--categorical=video", "--output=data.file"]
        assert data.tool("convert", *convert, *columns) == 0
        train("--model=mmoe", "--mmoe_experts=2", "--global_batch_size=8", "--steps=0", *flags)
    taken, fresh, _ = (line for line in capsys.readouterr().out.splitlines() if "aken" in line)
    assert "layer expert_0_0 (its inputs have shifted)" in fresh and "layer expert_0_1" in taken
