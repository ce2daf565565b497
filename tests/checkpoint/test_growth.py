"""Saving asks no more of many tables than of each, and the tables of a dropped model are freed."""

import gc
import weakref

import keras
import numpy as np
import pytest

import densedemo
from densedemo.kernels.compiled.shard import CompiledShard
from tests.support.checkpoints import contents
from tests.support.tiers import case, on_native_kernels

pytestmark = on_native_kernels


def test_a_save_visits_each_small_table_once(engine, here, monkeypatch):
    tables = [densedemo.Table(f"t{i}", 2, rows=3) for i in range(40)]
    keys = keras.Input((40,), dtype="int64")
    model = keras.Model(keys, densedemo.Embedding(densedemo.Packed(tables))(keys))
    visits, take = [], CompiledShard.read_snapshot
    monkeypatch.setattr(
        CompiledShard, "read_snapshot", lambda *given: visits.append(1) or take(*given)
    )
    saved = contents(densedemo.save("ck", model, None))
    assert len(visits) == 40 and all(len(saved[f"{table.name}/keys"]) == 3 for table in tables)


def train_and_forget(engine, how, rows=None):
    """Returns weak references to its table, and to the graphs in which the table was looked up."""
    import tensorflow as tf

    graphs = []

    def note_graph(keys):
        graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))
        return keys

    table, keys = densedemo.Table("t", 16, rows=rows), keras.Input((2,), dtype="int64")
    noted = keras.layers.Lambda(note_graph, output_shape=(2,))(keys)
    vectors = densedemo.Embedding(table)(keras.ops.cast(noted, "int64"))
    model = keras.Model(keys, keras.layers.Dense(1)(densedemo.PairwiseDots()([vectors])))
    batch = np.arange(8).reshape(4, 2), np.ones((4, 1), "f")
    graphs.clear()
    if how == "fit":
        model.compile(densedemo.Optimizer("sgd"), "mse")
        model.fit(*batch, verbose=0, callbacks=[densedemo.CheckpointCallback("ck")])
    else:
        densedemo.Trainer(model, densedemo.Optimizer("sgd"), "mse").train_step(*batch)
    return [weakref.ref(table), *graphs]


@pytest.mark.parametrize("how", ["Trainer", case("fit", release=True)])
def test_nothing_keeps_a_dropped_models_table_or_graphs(engine, here, how):
    references = train_and_forget(engine, how)
    for _ in range(3):  # TensorFlow frees a function in stages
        gc.collect()
    assert len(references) > 1 and [each() for each in references] == [None] * len(references)


def test_a_rebuilt_model_frees_a_large_forerunner_without_the_programs_help(engine, here):
    gc.disable()
    try:
        table, *_ = train_and_forget(engine, "Trainer", rows=2**19)
        densedemo.Embedding(densedemo.Table("t", 16))(np.arange(2))
        assert table() is None
    finally:
        gc.enable()
