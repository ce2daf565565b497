"""The signatures of an export, as TensorFlow Serving would load and call them."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo.serving.manifest import WARM_UP, read_manifest
from tests.support import data, feed, lake
from tests.support.c_api import CModel
from tests.support.tiers import case, on_native_kernels

pytestmark = pytest.mark.slow
CANDIDATE = ("video", "topic", "tags", "duration")


@pytest.fixture(scope="module")
def dien(cluster, tmp_path_factory):
    """Its export, the scores of `predict`, and the log's rows as a request."""
    folder = feed.exported_dien(tmp_path_factory)
    request = {name: tensor.numpy() for name, tensor in feed.request().items()}
    return (
        CModel(folder / "1"),
        pq.read_table(folder / "scores.parquet")["click_logit"],
        request,
        folder,
    )


def test_every_signature_answers_its_warm_up_and_can_be_batched(dien):
    import tensorflow as tf
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    model, scores, _, folder = dien
    answers = {}
    for record in tf.data.TFRecordDataset(str(folder / "1" / WARM_UP)):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        name = request.model_spec.signature_name
        inputs = {key: tf.make_ndarray(proto) for key, proto in request.inputs.items()}
        answers[name] = model(name, inputs)["click_logit"]
        if name not in ("keys", "rank"):
            for row, expected in enumerate(answers[name][:3]):
                alone = model(name, {key: values[row : row + 1] for key, values in inputs.items()})
                assert {len(values) for values in alone.values()} == {1}
                assert alone["click_logit"][0] == pytest.approx(expected, abs=1e-5)
    assert answers.keys() == {"serving_default", "keys", "padded_keys", "examples", "rank"}
    for name in ("keys", "padded_keys"):
        np.testing.assert_allclose(answers[name], scores[:64], atol=1e-5)
    np.testing.assert_allclose(answers["examples"], answers["serving_default"], atol=1e-6)


def test_rank_gives_the_scores_of_serving_default(dien):
    model, scores, request, _ = dien
    np.testing.assert_allclose(model("serving_default", request)["click_logit"], scores, atol=1e-5)
    users = {name: values[:9] for name, values in request.items() if name not in CANDIDATE}
    candidates = {name: request[name].reshape(9, 10) for name in CANDIDATE}
    pairs = {name: np.repeat(values, 10) for name, values in users.items()}
    pairs |= {name: request[name] for name in CANDIDATE}
    expected = model("serving_default", pairs)["click_logit"].reshape(9, 10)
    np.testing.assert_allclose(
        model("rank", users | candidates)["click_logit"], expected, atol=1e-5
    )
    for i in range(9):
        one = {n: v[i : i + 1] for n, v in users.items()} | {n: v[i] for n, v in candidates.items()}
        np.testing.assert_allclose(model("rank", one)["click_logit"], expected[i], atol=1e-5)
    for wrong in ({"topic": one["topic"][:1]}, {"user": users["user"][:2]}, users):
        with pytest.raises(RuntimeError, match="need one shape"):
            model("rank", one | wrong)


def served(checkpoint, **options):
    from densedemo.checkpoint.format import folder
    from densedemo.checkpoint.format.reader import Checkpoint
    from densedemo.embedding.context import current
    from densedemo.serving.options import Options
    from densedemo.serving.saved_model import ServedModel

    return ServedModel(
        current().engine, Checkpoint.open(folder.newest(Path(checkpoint))), Options(**options)
    )


BY_PLACE = [
    "--categorical=user,video,topic",
    "--multi_valued=tags",
    "--numeric=duration",
    "--label=click",
]


@pytest.mark.parametrize(
    ("flags", "layers_once"),
    [
        (["--model=dien", "--din_top=4"], ["extractor"]),
        (["--model=dssm", "--dssm_item=video,topic,tags,duration"], ["query_vector"]),
        (["--model=deepfm", "--deepfm_mlp=4", "--data_filename=place.file"], []),
        *(
            case([f"--model={name}"], [], release=True)
            for name in ("din", "dcnv2", "mmoe", "wide_and_deep")
        ),
    ],
)
def test_what_depends_on_the_user_alone_is_computed_once(
    train, here, monkeypatch, flags, layers_once
):
    from densedemo.serving.frozen import FrozenTables

    feed.write(here)
    assert data.tool("convert", "table", "feed.parquet", *BY_PLACE, "--output=place.file") == 0
    common = ["--data_filename=feed.file", "--global_batch_size=30", "--steps=1", "--run_eagerly"]
    train(*common, *flags, "--checkpoint_dir=ck")
    model = served("ck", candidate=CANDIDATE)
    assert model._user_once
    keys, rows, find = {}, {}, FrozenTables.find

    def counting(self, table, given, held):
        keys[table.name] = len(given)
        return find(self, table, given, held)

    monkeypatch.setattr(FrozenTables, "find", counting)
    for layer in map(model._model.get_layer, layers_once):

        def noting(inputs, call=layer.call, name=layer.name, **options):
            rows[name] = (inputs[0] if isinstance(inputs, list) else inputs).shape[0]
            return call(inputs, **options)

        monkeypatch.setattr(layer, "call", noting)
    request = {n: v if n in CANDIDATE else v[:1] for n, v in feed.request(model.raw.specs).items()}
    assert model.takes("rank", request)
    assert keys.get("user", keys.get("slot_0")) == 1 and rows == dict.fromkeys(layers_once, 1)


def test_examples_and_rank_read_every_kind_of_feature(cluster, here):
    """The reference is what the converter makes of the very TFRecords."""
    import tensorflow as tf

    from densedemo.data.format.datafile import open_data_file
    from densedemo.serving import examples
    from densedemo.serving.ranking import Ranking
    from densedemo.serving.signatures import RawValues
    from densedemo.training.inputs.tensors import as_batch

    def assert_equal(x, expected):
        lists = [
            {
                n: v.to_list() if isinstance(v, tf.RaggedTensor) else v.numpy().tolist()
                for n, v in b.items()
            }
            for b in (x, expected)
        ]
        assert lists[0] == lists[1]

    rows = lake.rows()
    rows[1] |= {"tags": ["a|b"], "scores": [0.1]}
    rows[2] |= {"tags": ["null", " x ", ""], "scores": [1 / 3, 2.0, 3.0], "user": "7.0"}
    lake.write_tfrecord("log", rows)
    lake.converted("log", "--edges=price=5,9", "--max_length=seen=2")
    file = open_data_file("out.file")
    raw, (expected, *_) = RawValues(file.schema, {}), as_batch(file.read(slice(0, 60)), file.schema)

    def cells(records):
        lake.write_tfrecord("request", records)
        return examples.cells_of(
            file.schema, next(iter(tf.data.TFRecordDataset("request").batch(99)))
        )

    assert_equal(raw.batch(cells(rows)), expected)
    as_text = [
        row | {"item": str(row["item"]), "seen": list(map(str, row["seen"]))} for row in rows
    ]
    assert_equal(raw.batch(cells(as_text[:30] + rows[30:])), expected)
    for change, phrase in [
        ({"item": [1, 2]}, "takes one value"),
        ({"item": 0.5}, "no exact id"),
        ({"picture": [1.0]}, "takes 3 number"),
        ({"member": "x"}, "is no number"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=phrase):
            cells([rows[0] | change])

    ranking, request = Ranking(raw, ["item", "tags", "picture"]), cells(rows)
    ranked = {n: v if n in ranking.candidates else v[4:5] for n, v in request.items()}
    repeated = {n: v if n in ranking.candidates else tf.repeat(v, 60, 0) for n, v in ranked.items()}
    assert_equal(ranking.prepare(ranked)[0], raw.batch(repeated))


@on_native_kernels
def test_a_model_that_looks_at_its_whole_batch_is_neither_batched_nor_rewired(engine, here, capsys):
    import keras
    import tensorflow as tf

    feed.write(here)
    reader = densedemo.Reader("feed.file", 30)
    inputs = reader.spec.inputs()
    vectors = reader.spec.embed(inputs, width=4)
    scaled = keras.ops.cumsum(vectors["user"], axis=0)
    model = keras.Model(inputs, keras.layers.Dense(1)(scaled * vectors["video"] * 100))
    densedemo.export(
        densedemo.save("ck", model, None, data=reader), "1", model=model, candidate="video"
    )
    assert not any(traits.is_batchable for traits in read_manifest(Path("1")).signatures.values())
    loaded, request = tf.saved_model.load("1"), feed.request()
    one = {n: v if n == "video" else v[:1] for n, v in request.items()}
    repeated = {n: v if n == "video" else tf.repeat(v, 90) for n, v in one.items()}
    expected = loaded.signatures["serving_default"](**repeated)["output"]
    np.testing.assert_allclose(loaded.signatures["rank"](**one)["output"], expected, atol=1e-6)


@on_native_kernels
def test_a_model_that_depends_on_its_batchs_longest_list_is_not_batched(engine, here):
    import keras

    keys = keras.Input((None,), dtype="int64", ragged=True, name="seen")
    vectors = densedemo.Embedding(densedemo.Table("t", 4, init_scale=1.0))(keys)
    for name, pooled in {
        "masked": keras.layers.GlobalAveragePooling1D()(vectors),
        "plain": keras.ops.mean(vectors, 1),
    }.items():
        densedemo.export(densedemo.save(f"ck_{name}", keras.Model(keys, pooled), None), name)
        assert read_manifest(Path(name)).signatures["padded_keys"].is_batchable == (
            name == "masked"
        )


def test_wrong_candidates_are_refused(dien, here, refused):
    checkpoint = dien[3] / "ck"
    for names, phrase in {
        "vidoe": "names 'vidoe', and the inputs are",
        ",".join(dien[2]): "every input",
    }.items():
        assert phrase in refused("export", checkpoint, "--output=x", f"--candidate={names}")
