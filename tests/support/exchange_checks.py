"""Checks for run_checks.py of how keys, vectors and gradients travel between the workers."""

import keras
import numpy as np
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import densedemo
from densedemo.embedding.store.rows import read_whole
from densedemo.hashing import initial_values
from tests.support import bags, graphs, internals
from tests.support.check_run import layer_of


def features(run, rule, which="few"):
    """Uneven batches: a worker with no samples in one, and a process whose data ends early."""
    random = np.random.default_rng(0)
    sizes = [(4, 3, 2), (0, 2, 0), (3, 1, None)]
    if run.comm.process_count == 2:
        sizes = [step[1:] for step in sizes]
    steps = [[None if n is None else bags.draw_samples(random, n) for n in step] for step in sizes]
    whole = [[sample for part in step for sample in part or []] for step in steps]
    mine = (
        whole if run.comm.process_count == 1 else [step[run.comm.process_index] for step in steps]
    )

    chosen = {"few": bags.FEW, "all": bags.FEATURES}[which]
    with run.comm.scope():
        model = bags.Model(chosen)
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 1, 0.5)
    table_rate = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 1.0)
    optimizer = densedemo.Optimizer(
        rule, rate, embedding_learning_rate=table_rate, beta_1=0.8, beta_2=0.9, epsilon=1e-3
    )
    trainer = densedemo.Trainer(model, optimizer, "mse")
    trainer.traced_step(*bags.as_batch([], chosen))  # builds the model
    start = run.weights_of(model)
    for name, (width, keys) in bags.TABLES.items():
        start[f"{name}/keys"] = keys
        start[f"{name}/values"] = random.normal(0, 0.3, (len(keys), width)).astype(np.float32)
    run.comm.collectively(lambda: run.comm.is_first and np.savez(run.folder / "start.npz", **start))
    densedemo.load_weights(model, run.folder / "start.npz")

    losses = list(
        trainer.train(bags.as_batch(samples, chosen) for samples in mine if samples is not None)
    )
    reference = bags.Reference(chosen, start)
    expected = reference.train(whole, rule, lambda s: 0.02 * 0.5**s, lambda s: 0.1 / (1 + s))
    np.testing.assert_allclose(losses, expected, rtol=5e-5)
    reference.assert_matches(run.weights_of(model))


@st.composite
def exchanges(draw, workers):
    """Tables as (width, first key and rows or None), and features as (table, each worker's keys)."""
    fixed = st.tuples(st.integers(-50, 50), st.integers(1, 30))
    tables = draw(
        st.lists(st.tuples(st.integers(1, 20), st.none() | fixed), min_size=1, max_size=3)
    )
    wanted = []
    for table in draw(st.lists(st.integers(0, len(tables) - 1), min_size=1, max_size=4)):
        span = tables[table][1]
        key = st.integers(-(2**63), 2**63 - 1) | st.integers(-4, 4)
        key = st.integers(span[0], span[0] + span[1] - 1) if span else key
        wanted.append((table, [draw(st.lists(key, max_size=12)) for _ in range(workers)]))
    return tables, wanted


def exchange(run):
    """Any keys read their initial values, and one SGD step moves each row by its summed gradient."""
    examples = []

    @settings(max_examples=30, derandomize=True, database=None, phases=[Phase.generate])
    @given(exchanges(run.comm.size))
    def collect(example):
        examples.append(example)

    collect()
    for example in run.comm.gather(lambda: examples)[0]:
        check_exchange(run, *example)


def check_exchange(run, shapes, wanted):
    engine = run.engine
    tables = [
        densedemo.Table(f"t{i}", width, **({"first_key": span[0], "rows": span[1]} if span else {}))
        for i, (width, span) in enumerate(shapes)
    ]
    layer, optimizer = (
        densedemo.Embedding([tables[t] for t, _ in wanted]),
        densedemo.Optimizer("sgd", 1.0),
    )

    def first(table, keys):
        return initial_values(
            np.array(keys, np.int64), table.width, engine.catalog.initializer_of(table).stream, 0.05
        )

    def upstream(feature, rank):
        t, keys = wanted[feature]
        shape = (len(keys[rank]), tables[t].width)
        return np.random.default_rng([feature, rank]).integers(-9, 9, shape).astype(np.float32)

    def gradients_of(rank):
        with tf.GradientTape() as tape:
            outputs = layer([tf.constant(keys[rank], tf.int64) for _, keys in wanted])
        for (t, keys), output in zip(wanted, outputs, strict=True):
            np.testing.assert_array_equal(output, first(tables[t], keys[rank]))
        slopes = [tf.constant(upstream(f, rank)) for f in range(len(wanted))]
        return tape.gradient(outputs, layer.trainable_weights, slopes)

    internals.step_on_all_workers(engine, layer, optimizer, gradients_of)
    for table in layer.tables:
        moves = {key: np.zeros(table.width) for key in table.fixed_keys}
        for f, (t, keys) in enumerate(wanted):
            for rank in range(run.comm.size if tables[t] is table else 0):
                for key, slope in zip(keys[rank], upstream(f, rank), strict=True):
                    moves[key] = moves.get(key, 0) - slope / run.comm.size
        keys, values = read_whole(engine.store, table)
        if run.comm.is_first:
            assert keys.tolist() == sorted(moves)
            expected = np.reshape([moves[key] for key in keys], values.shape)
            np.testing.assert_allclose(values - first(table, keys), expected, atol=1e-5)


def collectives(run):

    def traced(*layers):
        trainer = densedemo.Trainer(run.tiny_model(*layers), densedemo.Optimizer(), "mse")
        graph = trainer.traced_step(np.arange(3), np.zeros(3))
        # Horovod's ops end when their data arrive. Each layer's gradients travel beside the all-reduce.
        together = len(layers) + 1 if run.comm.name == "Horovod" else 1
        assert graphs.are_in_order(graph, together)
        return graphs.collectives(graph)[0]

    one, many, independent = (
        traced(layer_of("a", 1)),
        traced(layer_of("a", 26)),
        traced(layer_of("a", 1), layer_of("b", 2)),
    )
    assert one == many
    # Headers, keys, vectors and gradients for each layer, and an all-reduce. MPI waits for two apart.
    each = 6 if "MPI" in run.comm.name else 4
    assert (len(one), len(independent)) == (each + 1, 2 * each + 1)


def unused_collectives(run):
    """The first worker sends constants and keeps none of what it gets, as one with an empty batch may."""
    comm = run.comm

    @tf.function(autograph=False)
    def step(given):
        before = comm.all_reduce(given[:1])
        value = tf.ones([2]) if comm.is_first else given
        each = tf.fill([comm.size, comm.size], tf.constant(2, tf.int64))
        results = [
            comm.all_reduce(value),
            comm.all_gather(value),
            comm.all_to_all(tf.tile(value, [comm.size]), each),
        ]
        return before, comm.all_reduce(given[:1]), [] if comm.is_first else results

    for _ in range(2):
        before, after, results = step(tf.ones([2]))
        assert float(before[0]) == float(after[0]) == comm.size
        assert list(map(np.sum, results)) == ([] if comm.is_first else [2 * comm.size] * 3)


def clipping_adds_one_collective(run):
    for clipnorm, length in ((None, 2), (1.0, 3)):
        optimizer = densedemo.Optimizer(global_clipnorm=clipnorm)
        trainer = densedemo.Trainer(run.tiny_model(layer_of("a", 2)), optimizer, "mse")
        list(trainer.train(run.uneven_dataset()[0]))
        assert graphs.critical_path(trainer.driver.lookahead_step.function.graph) == length
