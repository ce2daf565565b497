"""Joins the workers' parts of a batch, with gradients, and tells which tensors come from joined parts alone.

A term of the loss that does is the same on every worker. The job's gradient is the mean of the workers',
weighted by their samples, and is then that term's gradient on the global batch.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.gradients import custom_gradient
from densedemo.errors import DenseDemoError

_JOINED = "densedemo/joined"  # names a collection of a graph
# These ops have state, and yet depend on nothing but their inputs and the weights.
_READ_WEIGHTS = ("ReadVariableOp", "ResourceGather", "If", "While", "StatefulPartitionedCall")
_sees_all = ContextVar("sees_all", default=False)
_UNEQUAL_SHAPES = checks.Problem(
    "all_gather, or a loss function of your own, needs the global batch, and the workers' parts differ "
    "in a size other than the first. Pad sequences to one length on all workers."
)


@contextmanager
def seeing_all() -> Iterator[None]:
    """Around code that is given the global batch already, so that nothing is joined a second time."""
    token = _sees_all.set(True)
    try:
        yield
    finally:
        _sees_all.reset(token)


def sees_all() -> bool:
    return _sees_all.get()


def check_gatherable(values: Any) -> None:
    for part in (part for part in tf.nest.flatten(values) if part is not None):
        if isinstance(part, tf.SparseTensor) or not part.shape.rank or part.dtype == tf.string:
            raise DenseDemoError(
                "all_gather, and a loss function of your own on several workers, take dense or ragged "
                f"numbers with a first axis, not a {type(part).__name__} of {part.dtype.name} and shape "
                f"{part.shape}."
            )


def gather(comm: Communicator, values: Any, weight: tf.Tensor) -> tuple[Any, Any]:
    """Joins each tensor of a structure along its first axis. Also returns where this worker's rows start.

    `weight` is what this worker's gradients will be multiplied by. Keras's masks stay with their tensors.
    """
    check_gatherable(values)
    starts = []

    def join(part: Any) -> Any:
        if part is None:
            return None
        if isinstance(part, tf.RaggedTensor):
            lengths = join(part.row_lengths())
            return tf.RaggedTensor.from_row_lengths(join(part.values), lengths, validate=False)
        whole, start = _gather_rows(comm, part, weight)
        starts.append(start)
        if (mask := mask_of(part)) is not None:
            whole._keras_mask = join(mask)
        return whole

    return tf.nest.map_structure(join, values), starts[0]


def stack(comm: Communicator, value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """`[workers, ...]` of a float32 tensor of known shape. `weight` is as for `gather`."""
    rank = comm.rank()

    @custom_gradient
    def stacked(own: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            sent = tf.math.multiply_no_nan(tf.convert_to_tensor(upstream), weight)
            flat = tf.reshape(sent, [comm.size * math.prod(value.shape)])
            summed = comm.all_reduce(comm.prevent_folding(flat))  # a sum's gradient is a constant
            return tf.math.divide_no_nan(tf.reshape(summed, [-1, *value.shape])[rank], weight)

        return comm.all_gather(own), backward

    return _noted(stacked(value))


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def is_global(comm: Communicator, term: Any) -> bool:
    """Whether a term depends on the batch only through what `gather` and `stack` returned.

    Eager tensors have no history, so there the workers compare their values, which is a collective.
    """
    term = tf.convert_to_tensor(term)
    if tf.executing_eagerly():
        values = comm.all_gather(tf.cast(tf.reduce_sum(term), tf.float32)).numpy()
        return np.allclose(values, values[0], rtol=1e-6, atol=0, equal_nan=True)
    graph, pending = term.graph, [term]
    seen = set(map(id, [*graph.get_collection(_JOINED), *graph.internal_captures]))
    while pending:
        if id(tensor := pending.pop()) not in seen:
            op = tensor.op
            if op.type == "Placeholder" or (op.op_def.is_stateful and op.type not in _READ_WEIGHTS):
                return False
            seen.add(id(tensor))
            pending += op.inputs
    return True


def _noted(joined: tf.Tensor) -> tf.Tensor:
    if not tf.executing_eagerly():
        joined.graph.add_to_collection(_JOINED, joined)
    return joined


def _gather_rows(comm: Communicator, part: tf.Tensor, weight: tf.Tensor) -> tuple[Any, Any]:
    with comm.on_host():
        own_shape = tf.cast(tf.shape(part), tf.int64)
    shapes = comm.all_gather(own_shape)
    with comm.on_host():
        counts, sizes = shapes[:, 0], tf.reduce_prod(shapes, axis=1)
        start = tf.reduce_sum(counts[: comm.rank()])
    if part.dtype.is_floating:
        flat = _gather_floats(comm, tf.cast(part, tf.float32), sizes, weight)
    else:
        flat = _to_all(comm, tf.cast(part, tf.int64), sizes)
    whole = flat if part.shape.rank == 1 else _as_rows(comm, flat, shapes, part.shape)
    return _noted(tf.cast(whole, part.dtype)), start


def _as_rows(comm: Communicator, flat: tf.Tensor, shapes: tf.Tensor, own: tf.TensorShape) -> Any:
    """Workers whose rows differ in shape fail the step together, so nothing may raise before its end."""
    with comm.on_host():
        counts, rest = shapes[:, :1], shapes[:, 1:]
        row = rest[tf.argmax(counts[:, 0])]
        differ = tf.reduce_any((counts > 0) & tf.not_equal(rest, row))
        checks.report(differ[tf.newaxis], [_UNEQUAL_SHAPES])
        is_traced = not tf.executing_eagerly()
        sizes = [n if n is not None and is_traced else row[i] for i, n in enumerate(own[1:])]
        shape = [tf.reduce_sum(counts), *sizes]
        wanted = tf.cast(tf.reduce_prod(shape), tf.int32)
        missing = tf.maximum(wanted - tf.size(flat), 0)
    return tf.reshape(tf.pad(flat, [[0, missing]])[:wanted], shape)


def _to_all(comm: Communicator, own: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    with comm.on_host():
        sent = tf.broadcast_to(sizes[:, tf.newaxis], [comm.size, comm.size])
    return comm.all_to_all(tf.tile(tf.reshape(own, [-1]), [comm.size]), sent)


def _gather_floats(
    comm: Communicator, part: tf.Tensor, sizes: tf.Tensor, weight: tf.Tensor
) -> tf.Tensor:
    with comm.on_host():
        returned = tf.broadcast_to(sizes, [comm.size, comm.size])

    @custom_gradient
    def gathered(own: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tf.Tensor:
            flat = tf.math.multiply_no_nan(tf.reshape(upstream, [-1]), weight)
            parts = tf.reshape(comm.all_to_all(flat, returned), [comm.size, tf.size(own)])
            summed = tf.reshape(tf.reduce_sum(parts, axis=0), tf.shape(own))
            return tf.math.divide_no_nan(summed, weight)

        return _to_all(comm, own, sizes), backward

    return gathered(part)
