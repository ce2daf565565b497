"""Dumps go from SOK's own writer into a table, and from `export-table` into SOK's own reader.

`check_all` is a job for a launch of Horovod, with SOK's Python layer on the path.
"""

from pathlib import Path

import numpy as np

import densedemo
from densedemo.embedding.context import current
from tests.support import data, internals

ROWS, WIDTH = 7, 3
# By our rule: SOK's optimizer, its slots, and by how much each is above our state.
RULES = {
    "adagrad": ("Adagrad", {"accumulator": 0}),
    "lazy_adam": ("Adam", {"m": 0, "v": 0}),
    "ftrl": ("Ftrl", {"accumulator": 0.1, "linear": 0}),
}


def optimizer_with(name, slots, variable):
    """Returns what SOK asks of an optimizer of Keras 2, whose slots Keras 3 no longer has."""
    import tensorflow as tf

    members = {
        "_slots": {variable._unique_id: slots},
        "_create_slots": lambda *_: None,
        "get_slot_names": lambda _: list(slots),
        "get_slot": lambda _, __, slot: slots[slot],
    }
    return type(name, (tf.keras.optimizers.Optimizer,), members)(0.1)


def check(context, rule):
    import keras
    import sparse_operation_kit as sok
    import tensorflow as tf

    name, offsets = RULES[rule]
    random, own = (
        np.random.default_rng(0),
        slice(context.process_index, None, context.process_count),
    )
    vectors, *state = random.uniform(0.5, 1, (1 + len(offsets), ROWS, WIDTH)).astype("f")
    by_slot = dict(zip(offsets, state, strict=True))
    variables = [sok.Variable(vectors, name="user.id"), sok.Variable(-vectors, name="item")]
    slots = {slot: tf.Variable(values[own]) for slot, values in by_slot.items()}
    sok.dump(f"{rule}/theirs", variables[1])
    sok.dump(f"{rule}/theirs", variables[0], optimizer_with(name, slots, variables[0]))

    table, optimizer = densedemo.Table("user.id", WIDTH, rows=ROWS), densedemo.Optimizer(rule)
    keys = keras.Input((), dtype="int64")
    model = keras.Model(keys, keras.layers.Dense(1)(densedemo.Embedding(table)(keys)))
    assert densedemo.load_table(table, f"{rule}/theirs", optimizer=optimizer) == ROWS
    # It prepares the optimizer, which keeps the state.
    densedemo.save(f"{rule}/ckpt", model, optimizer)
    for piece in context.engine.store.scan(table, 0, state=True):
        expected = [vectors, *(by_slot[slot] - offset for slot, offset in offsets.items())]
        np.testing.assert_allclose(piece.matrices, np.array(expected)[:, piece.keys], rtol=1e-6)

    export = ["export-table", f"{rule}/ckpt", "--format=sok", f"--output={rule}/ours"]
    assert context.comm.on_first(lambda: [data.tool(*export), data.tool(*export)]) == [0, 1]
    theirs = {path.name for path in Path(rule, "theirs").glob("user*")}
    assert {path.name for path in Path(rule, "ours").iterdir()} == theirs
    for variable in (variables[0], *slots.values()):
        variable.assign(tf.zeros(variable.shape))
    sok.load(f"{rule}/ours", variables[0], optimizer_with(name, slots, variables[0]))
    np.testing.assert_array_equal(variables[0].numpy(), vectors[own])
    for slot, values in by_slot.items():
        np.testing.assert_allclose(slots[slot].numpy(), values[own], rtol=1e-6)


def check_all(_):
    from densedemo.baselines import nvidia

    internals.use_engine("native")
    nvidia._start_sok()  # SOK starts only once in a process, and another job may have started it.
    for rule in RULES:
        check(current(), rule)
    return {"checked": list(RULES)}
