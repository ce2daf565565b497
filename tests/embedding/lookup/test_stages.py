"""The stages of a lookup, called one by one."""

import numpy as np
import pytest
import tensorflow as tf

from densedemo import DenseDemoError, Table
from densedemo.embedding import checks
from densedemo.errors import DivergedError
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import Sgd


def test_keys_that_were_exchanged_a_step_early_read_that_steps_update(engine):
    stages, table = engine.lookup, Table("t", 3)
    first, second = (
        stages.exchange_keys([Request(table, tf.constant(keys, tf.int64))], True, tf.float32)
        for keys in ([7, -2, 7], [9, 7])
    )

    vectors = stages.return_vectors(stages.gather(first, True), tf.float32)
    assert engine.store.row_counts(table) == [0]
    arrived = stages.return_gradients(vectors, [tf.ones([3, 3])]).arrived()
    rules = {table: (Sgd(), tf.constant(0.5))}
    engine.updater.update([arrived], rules, tf.constant(1), tf.constant(1.0))
    assert engine.store.row_counts(table) == [2]

    (output,) = stages.return_vectors(stages.gather(second, True), tf.float32).outputs
    expected = engine.catalog.initial_values(table, np.array([9, 7])) - [[0], [1]]
    np.testing.assert_allclose(output, expected, rtol=1e-6)


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_message_quotes_its_number_and_leaves_the_tables_name_alone(cluster, in_graph):
    def look():
        table = Table("<value> {}", 2, rows=4)
        checks.report_keys_outside([table], tf.constant([[[0, 17]]], tf.int64))

    kind = tf.errors.InvalidArgumentError if in_graph else DenseDemoError
    with pytest.raises(kind, match=r"key 17 is outside table \\?'<value> \{\}\\?', which holds"):
        (tf.function(look, autograph=False) if in_graph else look)()


def test_the_kind_of_an_error_does_not_depend_on_its_words(cluster):
    same_words = checks.Problem(checks.NOT_FINITE.message, checks.NOT_FINITE.after_value)
    for problem in (same_words, checks.Problem("reworded", kind=DivergedError)):
        with pytest.raises(DenseDemoError) as raised:
            checks.report(tf.constant([True]), [problem])
        assert isinstance(raised.value, DivergedError) == (problem is not same_words)
