"""What is learnt of Keras's step from outside it, in this process as one worker."""

import gc
import weakref

import keras
import pytest
import tensorflow as tf

from densedemo import Embedding, Optimizer, Table
from densedemo.embedding.context import current
from tests.support.tiers import on_native_kernels

BATCH = tf.constant([3, 4, 5], tf.int64), tf.ones([3, 1])


class Watched(keras.Model):
    """Notes the step that it finds before and after each of its lookups."""

    def __init__(self, seen):
        super().__init__()
        self.rows = Embedding(Table("t", 1))
        self.note = lambda: seen.append(current().keras.step())
        self.built = True

    def call(self, keys):
        self.note()
        vectors = self.rows(keys)
        self.note()
        return vectors


class WithOwnStep(Watched):
    def train_step(self, anything):
        self(anything[0])
        return {}


@on_native_kernels
@pytest.mark.parametrize(
    ("kind", "take_step"),
    [
        (Watched, lambda model: model.train_on_batch(*BATCH)),
        (Watched, lambda model: model.test_on_batch(*BATCH)),
        (Watched, lambda model: model.train_step(BATCH)),
        (WithOwnStep, lambda model: model.train_on_batch(*BATCH)),
    ],
    ids=["training", "evaluation", "direct", "own"],
)
def test_each_eager_call_on_the_same_batch_is_one_new_step(engine, kind, take_step):
    seen = []
    model = kind(seen)
    model.compile(Optimizer("sgd"), "mse", run_eagerly=True)
    take_step(model)
    take_step(model)
    first, first_again, second, second_again = seen
    assert first is first_again and second is second_again and first is not second
    assert float(first.samples) == 3
    assert current().keras.step() is None


@on_native_kernels
def test_a_step_that_has_ended_does_not_keep_its_model(engine):
    model = keras.Sequential([keras.Input((), dtype="int64"), Embedding(Table("t", 1))])
    model.compile(Optimizer("sgd"), "mse", run_eagerly=True)
    model.train_on_batch(*BATCH)
    reference = weakref.ref(model)
    del model
    for _ in range(3):  # The step goes first, and then what it held.
        gc.collect()
    assert reference() is None


@on_native_kernels
def test_a_users_function_with_one_of_keras_names_is_no_step(engine):
    def train_step(self, data):
        return current().keras.step()

    assert train_step(keras.Sequential(), BATCH) is None
