"""The stages of a lookup, called one by one."""

import numpy as np
import pytest
import tensorflow as tf

from densedemo import DenseDemoError, Table
from densedemo.embedding import checks
from densedemo.embedding.lookup.stages import Stages
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.table import spec_of
from densedemo.errors import DivergedError
from densedemo.hashing import initial_values
from densedemo.kernels.choice import choose_kernels
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import RowStep, Sgd
from densedemo.kernels.shard import ShardSpec

SEED = 5


def test_keys_that_were_exchanged_a_step_early_read_that_steps_update(engine):
    kernels = choose_kernels(engine.kernels.removesuffix("-emulated"), engine.comm, print)
    stages, table = Stages(engine.comm, Placements(1), kernels, kernels), Table("t", 3)
    shards = [kernels.new_shard(ShardSpec(spec_of(table, SEED), RowWise(1), 0, "/device:CPU:0"))]
    first, second = (
        stages.exchange_keys([Request(table, tf.constant(keys, tf.int64))], training=True)
        for keys in ([7, -2, 7], [9, 7])
    )

    vectors = stages.return_vectors(stages.gather(first, shards), tf.float32)
    assert shards[0].row_count() == 0
    arrived = stages.return_gradients(vectors, [tf.ones([3, 3])]).arrived()
    step = RowStep(Sgd(), tf.constant(0.5))
    stages.update([arrived], lambda _: step, tf.constant(1.0))
    assert shards[0].row_count() == 2

    (output,) = stages.return_vectors(stages.gather(second, shards), tf.float32).outputs
    expected = initial_values(np.array([9, 7]), 3, SEED, table.init_scale) - [[0], [1]]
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
