"""Fits a batch's inputs to a model."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.training.inputs import batches


def inputs_for(model: keras.Model, x: Nest) -> Nest:
    """Returns those entries of a dict of columns that a functional model has inputs for."""
    if isinstance(x, Mapping) and isinstance(model, keras.Sequential) and model.built:
        return x.get(model.inputs[0].name, x)
    if not isinstance(x, Mapping) or not isinstance(model, keras.Function):
        return x
    if isinstance(model.input, Mapping):
        missing = [name for name in model.input if name not in x]
        if 0 < len(missing) < len(model.input):
            raise DenseDemoError(
                f"the model takes {', '.join(map(repr, missing))}, and the batch has only "
                f"{', '.join(map(str, x))}."
            )
        return x if missing else {name: x[name] for name in model.input}
    if all(tensor.name in x for tensor in model.inputs):
        return keras.tree.map_structure(lambda tensor: x[tensor.name], model.input)
    return x


def may_read(model: keras.Model, name: str) -> bool:
    """Returns whether the model may read this entry of a batch. Only a functional one is known not to."""
    if not isinstance(model, keras.Function):
        return True
    return name in (
        model.input if isinstance(model.input, Mapping) else [t.name for t in model.inputs]
    )


def build(comm: Communicator, model: keras.Model, x: Nest) -> Nest:
    """Creates the weights that the model lacks, and returns a sample of its output."""
    if isinstance(model, keras.Function):
        return model.output
    with comm.scope():
        if not any(isinstance(tensor, tf.RaggedTensor) for tensor in tf.nest.flatten(x)):
            return model(tf.nest.map_structure(_symbolic, x))
        with answered_by(zeros_for):  # in a symbolic call, Keras would pass ragged inputs as dense
            return model(x, training=False)


def zeros_for(request: Request) -> Tensor:
    """Answers a lookup with zeros, for a call of the model whose result is not used."""
    count = tf.size(request.keys) if request.splits is None else tf.size(request.splits) - 1
    return tf.zeros([count, request.table.width])


def shape_only(request: Request) -> Tensor:
    """Answers a lookup while a model is built. If that graph is ever run, it fails and gives no zeros."""
    if tf.executing_eagerly():
        return zeros_for(request)
    return tf.compat.v1.placeholder(tf.float32, [None, request.table.width])


def _symbolic(tensor: Tensor) -> keras.KerasTensor:
    shape = tuple(batches.spec_of(tensor).shape)
    return keras.KerasTensor(shape, tensor.dtype.name, sparse=isinstance(tensor, tf.SparseTensor))
