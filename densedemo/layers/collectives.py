"""Collectives for a model's own layers, with gradients. Every worker calls them in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.context import current, current_or_none
from densedemo.embedding.placeholder import current_placeholder
from densedemo.errors import DenseDemoError
from densedemo.keras_compat import keras_step
from densedemo.layers import global_batch
from densedemo.layers.interaction import only_stock_ops

_uses: ContextVar[list[bool]] = ContextVar("uses")
_accumulates = ContextVar("accumulates", default=False)


def all_gather(values: Any, return_start: bool = False) -> Any:
    """All workers' `values`, joined along the first axis in the order of the global batch.

    Call it in a layer, `compute_loss` or `train_step`. Workers may have different numbers of rows, or none.
    Gradients go back to the worker that each row came from, so the model trains as it would on one worker.

    Args:
        values: numbers, dense or ragged; or a tuple, list or dict of such, in which None stays None.
            Keras's masks stay with their tensors. The workers' other sizes must be equal.
        return_start: also return the place of this worker's first row, as an int64.

    Example:
        queries, own_items = tf.random.normal([2, 8, 16])
        items, start = densedemo.all_gather(own_items, return_start=True)
        logits = tf.matmul(queries, items, transpose_b=True)  # query i belongs to item start + i
    """
    values = _as_tensors(values)
    parts = [part for part in tf.nest.flatten(values) if part is not None]
    global_batch.check_gatherable(values)
    _note_use()
    start = tf.constant(0, tf.int64)
    if parts and (comm := _among_workers()):
        weight = _weight_of_loss(comm, tf.shape(parts[0])[0])
        values, start = global_batch.gather(comm, values, weight)
    return (values, start) if return_start else values


def global_sum(values: Any) -> tf.Tensor:
    """The sum of all workers' `values`, over all axes, as a float32 with gradients.

    It makes a penalty, or the loss of your own `compute_loss` or `train_step`, the same on any worker count.
    The values are those of samples. A penalty on weights alone takes `tf.reduce_sum`.

    Example:
        penalty = 1e-4 * densedemo.global_sum(tf.square(tf.ones([8, 16])))
    """
    _refuse_accumulation("global_sum")
    values = _of_samples(values, "global_sum")
    return tf.reduce_sum(stack_over_workers(tf.reduce_sum(values), tf.shape(values)[0]))


def global_mean(values: Any, weights: Any = None) -> tf.Tensor:
    """The mean of all workers' `values`, over all axes, as a float32 with gradients. That of none is 0.

    Args:
        weights: what each value counts for, such as a mask. They have the values' first axes, or all of them.

    Example:
        errors, keys = tf.ones([2, 3]), tf.constant([[7, 0, 0], [5, 9, 4]])
        loss = densedemo.global_mean(errors, keys != 0)  # over the items that are not padding
    """
    if weights is not None and isinstance(values, tf.RaggedTensor):
        weights = tf.ones_like(values, tf.float32) * with_rank(weights, values.shape.rank)
    values = _of_samples(values, "global_mean")
    if weights is None:
        own = tf.reduce_sum(values), tf.cast(tf.size(values), tf.float32)
    else:
        _refuse_accumulation("global_mean with weights")
        weights = tf.broadcast_to(
            with_rank(_as_floats(weights), values.shape.rank), tf.shape(values)
        )
        own = tf.reduce_sum(tf.math.multiply_no_nan(values, weights)), tf.reduce_sum(weights)
    sums = tf.reduce_sum(stack_over_workers(tf.stack(own), tf.shape(values)[0]), axis=0)
    return tf.math.divide_no_nan(*tf.unstack(sums))


def with_rank(weights: Any, rank: int) -> Any:
    """Weights as float32, with axes of size 1 added or dropped at the end."""
    weights = tf.cast(weights, tf.float32)
    while weights.shape.rank < rank:
        weights = tf.expand_dims(weights, weights.shape.rank)
    while weights.shape.rank > rank:
        weights = tf.squeeze(weights, weights.shape.rank - 1)
    return weights


def first_row(rows: tf.Tensor) -> tf.Tensor:
    """The place in the global batch of the first of this worker's `rows`, as an int64."""
    _note_use()
    if not (comm := _among_workers()):
        return tf.constant(0, tf.int64)
    with comm.on_host():
        own = tf.cast(rows, tf.int64)
    return tf.reduce_sum(comm.all_gather(own)[: comm.rank()])


def stack_over_workers(value: tf.Tensor, rows: Any) -> tf.Tensor:
    """`[workers, ...]` of a float32 tensor of known shape, which sums up so many rows of a batch."""
    _note_use()
    comm = _among_workers()
    return global_batch.stack(comm, value, _weight_of_loss(comm, rows)) if comm else value[None]


def report_anywhere(failed: tf.Tensor, message: str) -> None:
    """Fails the step on all workers if this is true on any."""
    flag = tf.cast(failed, tf.float32)[tf.newaxis]
    flag = comm.all_reduce(comm.prevent_folding(flag)) if (comm := _among_workers()) else flag
    checks.report(flag > 0, [checks.Problem(message)])


@contextmanager
def noting_uses() -> Iterator[list[bool]]:
    """The list gets an item whenever a layer looks beyond its worker's samples."""
    token = _uses.set([])
    try:
        yield _uses.get()
    finally:
        _uses.reset(token)


@contextmanager
def accumulating(does: bool) -> Iterator[None]:
    """`Trainer` says with this whether its step is one of several micro-batches."""
    token = _accumulates.set(does)
    try:
        yield
    finally:
        _accumulates.reset(token)


def _refuse_accumulation(what: str) -> None:
    context = None if current_placeholder() else current_or_none()
    step = context and keras_step.begin(context.comm)
    if _accumulates.get() or (step and step.micro_batches > 1):
        raise DenseDemoError(
            f"gradient_accumulation_steps averages micro-batches by their samples, so {what} would not "
            "be that of one large batch. Use a mean over the samples, or a larger batch."
        )


def _note_use() -> None:
    _uses.get([]).append(True)


def _among_workers() -> Communicator | None:
    """None for a lone worker, for code that has the global batch, and while a model is built or exported."""
    context = None if global_batch.sees_all() else current_or_none()
    if not context or context.size == 1 or current_placeholder() or not context.comm.in_worker():
        return None
    if only_stock_ops():
        raise DenseDemoError(
            "XLA cannot compile a layer that talks to other workers. Leave out --xla."
        )
    return context.comm


def _as_tensors(values: Any) -> Any:
    """A structure of tensors stays one. Anything else, such as a list of numbers, is one tensor."""
    if not any(hasattr(leaf, "shape") for leaf in tf.nest.flatten(values)):
        return tf.convert_to_tensor(values)
    kept = tf.RaggedTensor | tf.SparseTensor | None
    return tf.nest.map_structure(
        lambda leaf: leaf if isinstance(leaf, kept) else tf.convert_to_tensor(leaf), values
    )


def _as_floats(values: Any) -> tf.Tensor:
    return tf.cast(
        values.flat_values if isinstance(values, tf.RaggedTensor) else values, tf.float32
    )


def _of_samples(values: Any, function: str) -> tf.Tensor:
    """Refuses values that are reduced already, or that every worker has alike."""
    values = _as_floats(values)
    if not values.shape.rank:
        raise DenseDemoError(
            f"{function} takes the values of the samples, not one number for a worker's part. Call it in "
            "place of tf.reduce_mean or tf.reduce_sum, and Keras's loss as "
            "compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
        )
    # In a program's own loop the samples may be constants of the graph, so nothing can be told there.
    comm = None if tf.executing_eagerly() else _among_workers()
    is_in_a_step = comm and (checks.in_lockstep() or keras_step.begin(comm))
    is_alike = comm and is_in_a_step and global_batch.is_global(comm, values)
    if is_alike and tf.get_static_value(values) is None:
        raise DenseDemoError(
            f"{function} was given values that every worker has alike, such as weights or the result "
            "of all_gather, which would count once for each worker. Use tf.reduce_sum or tf.reduce_mean."
        )
    return values


def _weight_of_loss(comm: Communicator, rows: Any) -> tf.Tensor:
    """`Trainer` takes the gradients of a worker's summed loss. `fit` and a program's own loop take those
    of its mean, and weigh them by its samples later: too late for what has crossed to other workers.
    """
    if checks.in_lockstep():
        return tf.constant(1.0)
    samples = (
        step.samples
        if (step := keras_step.begin(comm))
        else current().forward_passes.latest_samples()
    )
    return tf.cast(rows if samples is None else samples, tf.float32)
