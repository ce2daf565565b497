"""A loaded SavedModel becomes a newer one while it answers; and rows in fewer bits."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from tests.support import data, feed, internals
from tests.support.tiers import case, on_native_kernels

pytestmark = pytest.mark.slow
KEYS = np.array([*range(-3, 40), 2**63 - 1])


class Learner:
    """A table that evicts, a fixed one and a dense layer. Each round of training ends in a checkpoint."""

    def __init__(self, activation="tanh"):
        import keras

        given = keras.Input((), dtype="int64", name="key")
        tables = [
            densedemo.Table("ids", 6, capacity=12, cut_every=1, init_scale=0.5),
            densedemo.Table("few", 3, rows=7, first_key=2, dtype="bf16"),
        ]
        vectors = densedemo.Embedding(tables)([given, keras.ops.mod(given, 7) + 2])
        output = keras.layers.Dense(1, activation, name="top")(keras.layers.Concatenate()(vectors))
        self.model, self.optimizer = keras.Model(given, output), densedemo.Optimizer("adagrad", 0.3)
        self.trainer, self.random = (
            densedemo.Trainer(self.model, self.optimizer, "mse", run_eagerly=True),
            np.random.default_rng(0),
        )

    def save(self, folder="ck"):
        return densedemo.save(folder, self.model, self.optimizer, full_every=3)

    def learn(self, folder="ck"):
        keys = np.append(
            self.random.choice(KEYS, 9), KEYS[-1:] if self.random.random() < 0.6 else 0
        )
        self.trainer.train_step(keys, self.random.normal(size=(10, 1)).astype("f"))
        return self.save(folder)


def load(folder):
    import tensorflow as tf

    model = tf.saved_model.load(folder)

    def update(path):
        (version,) = model.signatures["update"](path=tf.constant([path]))["version"].numpy()
        return version.decode()

    return (
        lambda: (
            model.signatures["serving_default"](key=tf.constant(KEYS))["output"].numpy().tobytes()
        ),
        update,
    )


@on_native_kernels
@pytest.mark.parametrize("quantize", [None, case("fp16", release=True), "int8"])
def test_requests_see_the_old_model_or_the_new_which_equals_a_fresh_export(engine, here, quantize):
    import tensorflow as tf

    learner = Learner()
    saved = [learner.save(), *(learner.learn() for _ in range(3))]  # the first has no rows
    for i, path in enumerate(saved):
        densedemo.export(path, f"fresh{i}", quantize=quantize, updatable=not i)
        densedemo.export(path, f"to{i}", quantize=quantize, since=saved[i - 1])  # to0 goes back
    score, update = load("fresh0")
    fresh = [score(), *(load(f"fresh{i}")[0]() for i in (1, 2, 3))]
    exact = learner.model(KEYS).numpy().ravel()
    error = np.abs(np.frombuffer(fresh[3], "f") - exact).max()
    assert len(set(fresh)) == 4 and error < {None: 1e-6, "fp16": 1e-3, "int8": 1e-2}[quantize]
    assert error > 1e-6 or not quantize

    seen, done = [], threading.Event()
    clients = [
        threading.Thread(target=lambda: seen.extend(iter(lambda: done.is_set() or score(), True)))
        for _ in "ab"
    ]
    for client in clients:
        client.start()
    try:
        for i in [1, 2, 3, 0] * 40:
            assert f"step {i} " in update(f"to{i}")
            assert score() == fresh[i]
    finally:
        done.set()
        for client in clients:
            client.join()
    assert set(seen) == set(fresh)

    for path, phrase in (("to2", "out of order.*step 1 .*step 0 "), ("fresh1", "fresh1/update")):
        with pytest.raises(tf.errors.OpError, match=phrase):
            update(path)
    shutil.copytree("to1", "damaged")
    data.flip_bit(next((here / "damaged").glob("*.data-*")), -1)
    with pytest.raises(tf.errors.DataLossError):
        update("damaged")
    assert score() == fresh[0] and update("to1") and score() == fresh[1]


@pytest.fixture(scope="module")
def exported(cluster, tmp_path_factory):
    """Two checkpoints in a row, and an updatable export of the first."""
    import keras

    keras.config.set_dtype_policy("float32")
    internals.use_engine("native")
    folder, learner = tmp_path_factory.mktemp("exported"), Learner()
    older, newer = (learner.learn(folder / "ck") for _ in range(2))
    densedemo.export(older, folder / "model", updatable=True)
    return older, newer, str(folder / "model")


@on_native_kernels
def test_an_update_for_another_model_is_refused(exported, engine, here):
    import tensorflow as tf

    older, _, served = exported
    assert data.tool("fold", older, "--output=folded") == 0
    densedemo.export(older, "same", since="folded")
    densedemo.export(Learner("relu").save("other"), "changed", since=older)
    densedemo.export(older, "narrow", since=older, quantize="int8")
    _, update = load(served)
    assert update("same")
    for path, phrase in (("changed", "more than its weights and rows"), ("narrow", "in int8")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=phrase):
            update(path)
    with pytest.raises(DenseDemoError, match="takes the checkpoint that the served model has"):
        densedemo.export(older, "no", since=served)


@on_native_kernels
def test_calls_that_run_out_of_time_leave_no_mixture(exported, engine, here):
    """Through a session, as the model server calls it. Whenever a call ends, all answers are whole."""
    import tensorflow as tf

    older, newer, served = exported
    v1 = tf.compat.v1
    densedemo.export(newer, "up", since=older)
    densedemo.export(older, "down", since=newer)
    session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(inter_op_parallelism_threads=8))
    with session.graph.as_default():
        meta = v1.saved_model.loader.load(session, ["serve"], served)
    assert [
        dim.size for dim in meta.signature_def["update"].outputs["version"].tensor_shape.dim
    ] == [1]

    def call(name, value, deadline=0):
        (given,), (wanted,) = (
            meta.signature_def[name].inputs.values(),
            meta.signature_def[name].outputs.values(),
        )
        return session.run(wanted.name, {given.name: value}, v1.RunOptions(timeout_in_ms=deadline))

    whole, seen, done = set(), set(), threading.Event()
    for path in ("up", "down"):
        whole.add(call("serving_default", KEYS).tobytes())
        call("update", [path])

    def ask(deadline):
        while not done.is_set():
            with suppress(tf.errors.DeadlineExceededError, tf.errors.CancelledError):
                seen.add(call("serving_default", KEYS, deadline).tobytes())

    def update(deadline):
        for path in ["up", "down"] * 40:
            with suppress(tf.errors.OpError):  # it is late, or another has come first
                call("update", [path], deadline)
            seen.add(call("serving_default", KEYS).tobytes())

    with session, ThreadPoolExecutor(8) as pool:
        readers = [pool.submit(ask, deadline) for deadline in (0, 1, 1, 1)]
        try:
            list(pool.map(update, (0, 1, 2, 5)))
        finally:
            done.set()
        for reader in readers:
            reader.result()
        for path in ("down", "up"):  # no call has left the lock shut
            with suppress(tf.errors.InvalidArgumentError):
                call("update", [path])
            seen.add(call("serving_default", KEYS).tobytes())
    assert len(whole) == 2 and seen == whole


def test_quantizing_says_how_far_scores_move(train, here, capsys):
    import tensorflow as tf

    feed.write(here)
    flags = ["--model=deepfm", "--data_filename=feed.file", "--global_batch_size=30"]
    train(*flags, "--checkpoint_dir=ck", "--table_dtype=fp16", "--expire_after=1", "--run_eagerly")
    assert data.tool("export", "ck", "--output=exact", "--updatable") == 0
    assert data.tool("export", "ck", "--output=guessed", "--quantize=int8") == 0
    assert re.search(
        r"random stored rows, like_logit moved by [0-9.e-]*[1-9]", capsys.readouterr().out
    )
    assert (
        data.tool("export", "ck", "--output=small", "--quantize=int8", "--data_filename=feed.file")
        == 0
    )
    said = re.search(
        r"90 samples of feed.file, click_logit moved by (\S+) on average, and (\S+) at",
        capsys.readouterr().out,
    )
    models = [tf.saved_model.load(name) for name in ("exact", "small")]
    assert ["update" in model.signatures for model in models] == [True, False]
    exact, small = (
        m.signatures["serving_default"](**feed.request())["click_logit"] for m in models
    )
    moved = np.abs(exact - small)
    assert list(map(float, said.groups())) == pytest.approx([moved.mean(), moved.max()], rel=0.06)
