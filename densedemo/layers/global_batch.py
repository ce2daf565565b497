"""Joins the workers' parts of a batch, with gradients, and tells which tensors come from joined parts alone.

A term of the loss that comes from joined parts alone is the same on every worker. The job's gradient is the
mean of the workers', weighted by their samples, and so equals that term's gradient on the global batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.gradients import custom_gradient
from densedemo.errors import DenseDemoError

_JOINED = "densedemo/joined"  # The name of a graph's collection of joined tensors.
# These ops have state, and yet depend on nothing but their inputs and the weights.
_READ_WEIGHTS = ("ReadVariableOp", "ResourceGather", "If", "While", "StatefulPartitionedCall")
_sees_all = ContextVar("sees_all", default=False)
_UNEQUAL_SHAPES = checks.Problem(
    "all_gather, or a loss or metric of your own, needs the global batch, and the workers' parts differ "
    "in a size other than the first. Pad sequences to one length on all workers."
)


@contextmanager
def seeing_all() -> Iterator[None]:
    """Marks a block whose code is given the global batch already, so that nothing is joined a second time."""
    token = _sees_all.set(True)
    try:
        yield
    finally:
        _sees_all.reset(token)


def sees_all() -> bool:
    """Returns whether the caller is inside `seeing_all`."""
    return _sees_all.get()


def check_gatherable(values: Nest) -> None:
    """Refuses a structure with a tensor that `gather` cannot join."""
    for part in tf.nest.flatten(values):
        if part is None:
            continue
        if isinstance(part, tf.SparseTensor) or not part.shape.rank or part.dtype == tf.string:
            raise DenseDemoError(
                "all_gather, and a loss or metric of your own on several workers, take dense or ragged "
                f"numbers with a first axis, not a {type(part).__name__} of {part.dtype.name} and shape "
                f"{part.shape}."
            )


def gather(comm: Communicator, values: Nest, weight: Tensor) -> tuple[Nest, Tensor]:
    """Joins each tensor of a structure along its first axis. Also returns where this worker's rows start.

    `weight` is what this worker's gradients will be multiplied by. Keras's masks stay with their tensors.
    """
    check_gatherable(values)
    starts = []

    def join(part: Tensor | tf.RaggedTensor | None) -> Tensor | tf.RaggedTensor | None:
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


def stack(comm: Communicator, value: Tensor, weight: Tensor) -> Tensor:
    """Stacks the workers' float32 tensors, of one known shape. `weight` is as for `gather`."""
    rank = comm.rank()

    @custom_gradient
    def stacked(own: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(upstream: Tensor) -> Tensor:
            sent = tf.math.multiply_no_nan(tf.convert_to_tensor(upstream), weight)
            flat = tf.reshape(sent, [comm.size * math.prod(value.shape)])
            summed = comm.all_reduce(flat)
            return tf.math.divide_no_nan(tf.reshape(summed, [-1, *value.shape])[rank], weight)

        return comm.all_gather(own), backward

    return _mark_joined(stacked(value))


def mask_of(tensor: Tensor) -> Tensor | None:
    """Returns the mask that Keras has attached to a tensor, if any."""
    return getattr(tensor, "_keras_mask", None)


def is_global(comm: Communicator, term: Tensor) -> bool:
    """Returns whether a term depends on the batch only through what `gather` and `stack` returned.

    Eager tensors have no history, so there the workers compare their values, which is a collective.
    """
    term = tf.convert_to_tensor(term)
    if tf.executing_eagerly():
        values = comm.all_gather(tf.cast(tf.reduce_sum(term), tf.float32)).numpy()
        return np.allclose(values, values[0], rtol=1e-6, atol=0, equal_nan=True)
    graph = term.graph
    seen = set(map(id, [*graph.get_collection(_JOINED), *graph.internal_captures]))
    pending = [term]
    while pending:
        tensor = pending.pop()
        if id(tensor) in seen:
            continue
        op = tensor.op
        if op.type == "Placeholder" or (op.op_def.is_stateful and op.type not in _READ_WEIGHTS):
            return False
        seen.add(id(tensor))
        pending += op.inputs
    return True


def _mark_joined(joined: Tensor) -> Tensor:
    if not tf.executing_eagerly():
        joined.graph.add_to_collection(_JOINED, joined)
    return joined


def _gather_rows(comm: Communicator, part: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns all workers' rows of one dense tensor, and the place of this worker's first."""
    with comm.on_host():
        own_shape = tf.cast(tf.shape(part), tf.int64)
    shapes = comm.all_gather(own_shape)
    with comm.on_host():
        counts = shapes[:, 0]
        sizes = tf.reduce_prod(shapes, axis=1)
        start = tf.reduce_sum(counts[: comm.rank()])
    if part.dtype.is_floating:
        flat = _gather_floats(comm, tf.cast(part, tf.float32), sizes, weight)
    else:
        flat = _gather_flat(comm, tf.cast(part, tf.int64), sizes)
    whole = flat if part.shape.rank == 1 else _as_rows(comm, flat, shapes, part.shape)
    return _mark_joined(tf.cast(whole, part.dtype)), start


def _as_rows(comm: Communicator, flat: Tensor, shapes: Tensor, own: tf.TensorShape) -> Tensor:
    """Gives gathered numbers the shape of rows. `shapes` has each worker's, and `own` the static one.

    Workers whose rows differ in shape fail the step together, at its end. Nothing may raise before
    that, so the numbers are padded or cut to fit.
    """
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


def _gather_flat(comm: Communicator, own: Tensor, sizes: Tensor) -> Tensor:
    """Returns all workers' numbers end to end. `sizes` says how many each has."""
    with comm.on_host():
        sent = tf.broadcast_to(sizes[:, tf.newaxis], [comm.size, comm.size])
    return comm.all_to_all(tf.tile(tf.reshape(own, [-1]), [comm.size]), sent)


def _gather_floats(comm: Communicator, part: Tensor, sizes: Tensor, weight: Tensor) -> Tensor:
    """Does what `_gather_flat` does, and sends each gradient back to its number's worker."""
    with comm.on_host():
        returned = tf.broadcast_to(sizes, [comm.size, comm.size])

    @custom_gradient
    def gathered(own: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(upstream: Tensor) -> Tensor:
            flat = tf.math.multiply_no_nan(tf.reshape(upstream, [-1]), weight)
            parts = tf.reshape(comm.all_to_all(flat, returned), [comm.size, tf.size(own)])
            summed = tf.reshape(tf.reduce_sum(parts, axis=0), tf.shape(own))
            return tf.math.divide_no_nan(summed, weight)

        return _gather_flat(comm, own, sizes), backward

    return gathered(part)
