"""The public pieces of next-item models. tests/models/test_next_item.py holds them to their formulas."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo import DenseDemoError
from densedemo.embedding.store import key_ring
from densedemo.embedding.store.rows import local_keys
from densedemo.kernels.shard import ShardRows
from densedemo.layers import sampled_softmax
from tests.support.tiers import on_native_kernels

LENGTHS = [5, 0, 40, 1]


def ragged(values, lengths=LENGTHS):
    return tf.RaggedTensor.from_row_lengths(values, lengths)


@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_a_later_item_changes_no_earlier_position_and_no_other_user(engine, kind):
    block = densedemo.SASRecBlock(2) if kind == "sasrec" else densedemo.HSTUBlock(40, 2)
    random = np.random.default_rng(0)
    items, times = random.normal(size=(46, 8)).astype("f"), np.cumsum(random.integers(99, size=46))

    def states():
        return block([ragged(items), ragged(times)][: 1 + (kind == "hstu")]).values.numpy()

    before = states()
    items[35], times[35:45] = random.normal(size=8), times[35:45] + 10**6
    changed = (states() != before).any(axis=1)
    assert np.flatnonzero(changed).tolist() == list(range(35, 45))


@on_native_kernels
def test_padded_sequences_with_a_mask_give_the_ragged_answer(engine):
    table, keys = densedemo.Table("t", 4), np.array([[3, 4, 0], [0, 0, 0], [5, 6, 7]])
    block, lists = densedemo.HSTUBlock(3), tf.RaggedTensor.from_tensor(keys, padding=0)
    expected = block([densedemo.Embedding(table, ragged=True)(lists), 9 * lists])
    padded = block([densedemo.Embedding(table, padding_key=0)(keys), tf.constant(9 * keys)])
    assert padded.to_list() == expected.to_list()


def test_a_history_is_shifted_in_training_and_cut_to_its_newest_items(engine):
    history, layer = (
        tf.ragged.constant([[1, 2, 3, 4], [], [5], [6, 7]], tf.int64),
        densedemo.ShiftedHistory(2),
    )
    past, following, times = (
        each.to_list() for each in layer([history, 10 * history], training=True)
    )
    assert (past, following) == ([[2, 3], [], [], [6]], [[3, 4], [], [], [7]])
    assert times == [[20, 30], [], [], [60]]
    assert layer([history])[0].to_list() == [[3, 4], [], [5], [6, 7]]


def negatives_of(layer, positives):
    """The keys that the layer draws for one query a sample, and the samples' log-probabilities."""
    inputs = [tf.ones([len(positives), layer.table.width]), tf.constant(positives, tf.int64)]
    twin = sampled_softmax._cross_entropies
    with (
        densedemo.stock_ops_only(),
        mock.patch.object(sampled_softmax, twin.__name__, wraps=twin) as spy,
    ):
        outputs = layer(inputs, training=True)
    pool, picks = spy.call_args.kwargs["pool"].numpy(), spy.call_args.kwargs.get("picks", ...)
    return pool[picks].ravel(), outputs["log_probability"].numpy()[:, 0]


def assert_drawn_by(drawn, chances):
    keys, counts = np.unique(drawn, return_counts=True)
    assert keys.tolist() == sorted(chances)
    expected = len(drawn) * np.array([chances[key] for key in keys])
    assert np.abs((counts - expected) / np.sqrt(expected)).max() < 4


def test_uniform_negatives_are_the_tables_own_keys(engine):
    fixed = densedemo.SampledSoftmax(densedemo.Table("f", 3, rows=9, first_key=-4), 500, seed=1)
    assert_drawn_by(negatives_of(fixed, [0] * 8)[0], dict.fromkeys(range(-4, 5), 1 / 9))
    large = densedemo.SampledSoftmax(
        densedemo.Table("l", 1, rows=90_000, first_key=10_000), 500, seed=1
    )
    assert_drawn_by(
        negatives_of(large, [10_000] * 4)[0] // 10_000, dict.fromkeys(range(1, 10), 1 / 9)
    )

    growing = densedemo.SampledSoftmax(densedemo.Table("g", 3), 500, seed=1)
    _, log_probabilities = negatives_of(growing, [7, 8])
    assert not log_probabilities.any()  # An empty table has no negatives.
    keys = np.array([-(2**63), -5, 0, 11, 2**63 - 1])
    engine.store.insert(growing.table, ShardRows(keys, [np.ones((5, 3), "f")]))
    assert_drawn_by(negatives_of(growing, [7] * 8)[0], dict.fromkeys(keys.tolist(), 1 / 5))
    engine.store.erase(growing.table, keys[:3])
    assert set(negatives_of(growing, [7])[0]) == set(keys[3:])


@on_native_kernels
def test_a_large_growing_table_is_sampled_evenly_in_whatever_order_its_keys_came(
    engine, monkeypatch
):
    monkeypatch.setattr(key_ring, "SAMPLED_KEYS", 200)
    random, table = np.random.default_rng(0), densedemo.Table("t", 1)
    (shard,) = engine.store.shards(table)
    ring = key_ring.KeyRing(shard)
    for keys in np.array_split(1024 * random.permutation(1000), 37):
        shard.insert(ShardRows(keys, [np.ones((len(keys), 1), "f")]))
        point = int(random.integers(-(2**63), 2**63))
        assert (
            ring.keys_after(point).tolist()
            == key_ring.nearest(local_keys(engine.store, table), point).tolist()
        )
    samples = [ring.keys_after(int(point)) for point in np.linspace(-(2**63), 0.9999 * 2**63, 500)]
    _, counts = np.unique(samples, return_counts=True)
    assert len(counts) == 1000 and counts.std() / counts.mean() < 2 / 200**0.5


@pytest.mark.parametrize("shared", [False, True])
def test_negatives_by_frequency_are_corrected_and_the_positive_is_never_one(engine, shared):
    table, positives = densedemo.Table("t", 3, init_scale=1), [4] * 12 + [-9] * 3 + [2**40]
    layer = densedemo.SampledSoftmax(
        table, 300, 0.5, cosine=False, sampling="frequency", shared=shared, seed=1
    )
    drawn, log_probabilities = negatives_of(layer, positives)
    chances = {4: 12 / 16, -9: 3 / 16, 2**40: 1 / 16}
    assert_drawn_by(drawn, chances)
    assert len(drawn) == 300 * (1 if shared else 16)
    rows = engine.catalog.initial_values(table, np.array(list(chances)))
    odds = {
        key: np.exp(row.sum() / 0.5) / chances[key] for key, row in zip(chances, rows, strict=True)
    }
    by_sample = np.resize(drawn, (16, 300))
    others = [
        sum(odds[key] for key in keys if key != own)
        for own, keys in zip(positives, by_sample, strict=True)
    ]
    expected = [
        np.log(odds[own] / (odds[own] + rest)) for own, rest in zip(positives, others, strict=True)
    ]
    np.testing.assert_allclose(log_probabilities, expected, rtol=1e-5)


def own_model(table, **options):
    history = keras.Input((None,), dtype="int64", ragged=True, name="history")
    past, following = densedemo.ShiftedHistory(4)([history])
    states = densedemo.AddPositions(4)([densedemo.Embedding(table, ragged=True)(past)])
    softmax = densedemo.SampledSoftmax(table, 6, seen="history", **options)
    return keras.Model(
        {"history": history}, softmax([densedemo.SASRecBlock()([states]), following])
    )


@pytest.mark.slow
@on_native_kernels
def test_fit_trains_as_trainer_does_and_a_keras_file_keeps_the_shared_table(engine, here):
    x, y = {"history": ragged(np.arange(46) % 13)}, np.zeros((4, 1), "i8")
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(own_model(densedemo.Table("t", 4)))
    trainer = densedemo.Trainer(
        models[0], densedemo.Optimizer("sgd"), densedemo.SampledSoftmaxLoss(), run_eagerly=True
    )
    losses = [trainer.train_step(x, y) for _ in range(3)]
    models[1].compile(
        densedemo.Optimizer("sgd"), {"log_probability": densedemo.SampledSoftmaxLoss()}
    )
    batches = tf.data.Dataset.from_tensors((x, {"log_probability": y}))
    assert models[1].fit(batches, epochs=3, shuffle=False, verbose=0).history[
        "loss"
    ] == pytest.approx(losses, rel=1e-4)
    assert losses[0] == 0 < losses[1]
    with pytest.raises(DenseDemoError, match="Keras cannot validate"):
        models[1].evaluate(batches, verbose=0)

    models[1].save("m.keras")
    loaded = keras.models.load_model("m.keras")
    np.testing.assert_allclose(loaded(x)["query"], models[0](x)["query"], atol=1e-5)
    assert loaded.layers[-1].table is loaded.layers[2].tables[0]


@on_native_kernels
def test_metrics_rank_the_held_out_item_among_the_unseen_and_ties_lose(engine):
    table = densedemo.Table("t", 1, rows=300)
    scores = np.float32([*range(300, 291, -1), 290, 290, *range(289, 0, -1)])
    engine.store.insert(table, ShardRows(np.arange(300), [scores[:, None]]))
    inputs = {
        "q": keras.Input((1,), name="q"),
        "seen": keras.Input((None,), dtype="int64", ragged=True, name="seen"),
    }
    inputs["key"] = keras.Input((), dtype="int64", name="key")
    outputs = densedemo.SampledSoftmax(table, cosine=False, seen="seen")(
        [inputs["q"], inputs["key"]]
    )
    trainer = densedemo.Trainer(keras.Model(inputs, outputs), loss=densedemo.SampledSoftmaxLoss())
    # Each case has the held-out key, the seen keys, and its rank from 1.
    cases = [(0, [], 1), (9, [], 11), (10, [], 11), (9, [10], 10), (3, [3], np.inf)]
    cases += [(200, [], 201), (200, [7, 7, 999], 200), (52, [1, 2, 3], 50)]
    keys, seen, ranks = map(list, zip(*cases, strict=True))
    x = {
        "q": np.ones((8, 1), "f"),
        "seen": tf.ragged.constant(seen, tf.int64),
        "key": np.array(keys),
    }
    expected = {}
    for k in (10, 50, 200):
        expected[f"hr_at_{k}"] = np.mean([rank <= k for rank in ranks])
        expected[f"ndcg_at_{k}"] = np.mean([(rank <= k) / np.log2(rank + 1) for rank in ranks])
    assert trainer.evaluate([(x, np.array(keys))]) == pytest.approx(expected)
    assert trainer.evaluate([(x, np.array(keys))], ["hr_at_10"]) == {
        "hr_at_10": expected["hr_at_10"]
    }
    with pytest.raises(DenseDemoError, match="as an integer"):
        trainer.evaluate([(x, np.float32(keys))])


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"sampling": "frequency"}])
def test_a_batch_without_positions_gives_an_empty_table_no_row(engine, options):
    table = densedemo.Table("t", 4)
    loss = densedemo.SampledSoftmaxLoss()
    trainer = densedemo.Trainer(
        own_model(table, **options), densedemo.Optimizer(), loss, run_eagerly=True
    )
    assert trainer.train_step({"history": ragged([11, 12], [1, 0, 1])}, np.zeros(3)) == 0
    assert not len(local_keys(engine.store, table))


@on_native_kernels
def test_a_model_that_could_rank_either_of_two_tables_is_refused(engine):
    inputs = [keras.Input((2,)), keras.Input((), dtype="int64")]
    first, second = (densedemo.SampledSoftmax(densedemo.Table(name, 2))(inputs) for name in "ab")
    model = keras.Model(inputs, second | {"auxiliary": first["log_probability"]})
    batch = (np.ones((1, 2), "f"), np.arange(1)), np.arange(1)
    with pytest.raises(DenseDemoError, match="rank in different ways"):
        densedemo.Trainer(model, loss=densedemo.SampledSoftmaxLoss()).evaluate([batch])


@on_native_kernels
def test_mistakes_are_named(engine):
    table, items = densedemo.Table("t", 4), ragged(tf.ones([46, 4]))
    mistakes = {
        "takes a list": lambda: densedemo.SASRecBlock()(items),
        "must be integers": lambda: densedemo.HSTUBlock(9)([items, ragged(tf.ones([46]))]),
        "not as long": lambda: densedemo.HSTUBlock(9)([items, ragged(tf.range(46), [46, 0, 0, 0])]),
        "has 39 positions": lambda: densedemo.AddPositions(39)([items]),
        "takes ragged histories": lambda: densedemo.ShiftedHistory(3)([tf.ones([2, 3], tf.int64)]),
        "queries of width 4": lambda: densedemo.SampledSoftmax(table)(
            [tf.ones([2, 3]), tf.range(2)]
        ),
        "uniform or frequency": lambda: densedemo.SampledSoftmax(table, sampling="log"),
        r"SampledSoftmax\(shared=True\)": lambda: densedemo.Trainer(own_model(table)).train_step(
            {"item": np.arange(8), "negatives": np.arange(20)}, np.ones(8)
        ),
    }
    for phrase, mistake in mistakes.items():
        with pytest.raises(DenseDemoError, match=phrase):
            mistake()
