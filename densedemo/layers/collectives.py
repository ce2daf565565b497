"""Collectives for a model's own layers, with gradients. Every worker calls them in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.context import current, current_or_none
from densedemo.embedding.keras_bridge import KerasStep, deferring_checks
from densedemo.embedding.placeholder import current_placeholder
from densedemo.errors import DenseDemoError
from densedemo.layers import global_batch
from densedemo.layers.fusion import needs_stock_ops

_uses: ContextVar[list[bool]] = ContextVar("uses")
_accumulates = ContextVar("accumulates", default=False)


def all_gather(values: Nest, return_start: bool = False) -> Nest:
    """Returns all workers' `values`, joined along the first axis in the order of the global batch.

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
    tensors = [part for part in tf.nest.flatten(values) if part is not None]
    global_batch.check_gatherable(values)
    _note_use()
    start = tf.constant(0, tf.int64)
    if tensors and (comm := _communicator()):
        weight = _gradient_weight(tf.shape(tensors[0])[0])
        with deferring_checks(keras_step()):
            values, start = global_batch.gather(comm, values, weight)
    return (values, start) if return_start else values


def global_sum(values: Tensor) -> Tensor:
    """Returns the sum of all workers' `values`, over all axes, as a float32 with gradients.

    It makes a penalty, or the loss of your own `compute_loss` or `train_step`, the same on any worker count.
    The values are those of samples. For a penalty on weights alone, use `tf.reduce_sum`.

    Example:
        penalty = 1e-4 * densedemo.global_sum(tf.square(tf.ones([8, 16])))
    """
    refuse_accumulation("global_sum")
    values = _per_sample_floats(values, "global_sum")
    return tf.reduce_sum(stack_over_workers(tf.reduce_sum(values), tf.shape(values)[0]))


def global_mean(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Returns the mean of all workers' `values`, over all axes, as a float32 with gradients.

    The mean of no values is 0.

    Args:
        weights: what each value counts for, such as a mask. They have the values' first axes, or all of them.

    Example:
        errors, keys = tf.ones([2, 3]), tf.constant([[7, 0, 0], [5, 9, 4]])
        loss = densedemo.global_mean(errors, keys != 0)  # over the items that are not padding
    """
    if weights is not None and isinstance(values, tf.RaggedTensor):
        weights = tf.ones_like(values, tf.float32) * with_rank(weights, values.shape.rank)
    values = _per_sample_floats(values, "global_mean")
    if weights is None:
        total = tf.reduce_sum(values)
        count = tf.cast(tf.size(values), tf.float32)
    else:
        refuse_accumulation("global_mean with weights")
        weights = with_rank(_flat_floats(weights), values.shape.rank)
        weights = tf.broadcast_to(weights, tf.shape(values))
        total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights))
        count = tf.reduce_sum(weights)
    by_worker = stack_over_workers(tf.stack([total, count]), tf.shape(values)[0])
    return tf.math.divide_no_nan(*tf.unstack(tf.reduce_sum(by_worker, axis=0)))


def with_rank(weights: Tensor, rank: int) -> Tensor:
    """Returns weights as float32, with axes of size 1 added or dropped at the end."""
    weights = tf.cast(weights, tf.float32)
    while weights.shape.rank < rank:
        weights = tf.expand_dims(weights, weights.shape.rank)
    while weights.shape.rank > rank:
        weights = tf.squeeze(weights, weights.shape.rank - 1)
    return weights


def first_row(rows: Tensor) -> Tensor:
    """Returns the place in the global batch of the first of this worker's `rows`, as an int64."""
    _note_use()
    if not (comm := _communicator()):
        return tf.constant(0, tf.int64)
    with comm.on_host():
        count = tf.cast(rows, tf.int64)
    return tf.reduce_sum(comm.all_gather(count)[: comm.rank()])


def stack_over_workers(value: Tensor, rows: Tensor) -> Tensor:
    """Returns all workers' `value` as `[workers, ...]`, with gradients.

    `value` is a float32 tensor of known shape, which sums up `rows` rows of this worker's batch.
    """
    _note_use()
    comm = _communicator()
    return global_batch.stack(comm, value, _gradient_weight(rows)) if comm else value[None]


def report_anywhere(failed: Tensor, message: str) -> None:
    """Fails the step on all workers, with this message, if `failed` is true on any of them."""
    flag = tf.cast(failed, tf.float32)[tf.newaxis]
    if comm := _communicator():
        flag = comm.all_reduce(flag)
    with deferring_checks(keras_step()):
        checks.report(flag > 0, [checks.Problem(message)])


@contextmanager
def noting_uses() -> Iterator[list[bool]]:
    """Yields a list that gains an item whenever a layer asks for more than its worker's samples."""
    token = _uses.set([])
    try:
        yield _uses.get()
    finally:
        _uses.reset(token)


@contextmanager
def accumulating(accumulates: bool) -> Iterator[None]:
    """Tells the layers in the block whether their batch is one of several micro-batches of a step."""
    token = _accumulates.set(accumulates)
    try:
        yield
    finally:
        _accumulates.reset(token)


def keras_step() -> KerasStep | None:
    """Returns the step of `fit` or `evaluate` that the caller is in, if any."""
    context = None if current_placeholder() else current_or_none()
    return context.keras.step() if context else None


def refuse_accumulation(what: str) -> None:
    """Refuses a step of several micro-batches, for a value that is no mean over their samples."""
    step = keras_step()
    if _accumulates.get() or (step and step.micro_batches > 1):
        raise DenseDemoError(
            f"gradient_accumulation_steps averages micro-batches by their samples, so {what} would not "
            "be that of one large batch. Use a mean over the samples, or a larger batch."
        )


def _note_use() -> None:
    _uses.get([]).append(True)


def _communicator() -> Communicator | None:
    """Returns the communicator, or None where there is nothing to exchange.

    That is so for a lone worker, for code that has the global batch, and while a model is built or exported.
    """
    context = None if global_batch.sees_all() else current_or_none()
    if not context or context.size == 1 or current_placeholder() or not context.comm.in_worker():
        return None
    if needs_stock_ops():
        raise DenseDemoError(
            "a layer that talks to other workers cannot run under XLA or in stock_ops_only. Leave out "
            "--xla, or call the layer outside that block."
        )
    return context.comm


def _as_tensors(values: Nest) -> Nest:
    """Returns a structure of tensors as such, and anything else, such as a list of numbers, as one tensor."""
    if not any(hasattr(leaf, "shape") for leaf in tf.nest.flatten(values)):
        return tf.convert_to_tensor(values)
    kept = tf.RaggedTensor | tf.SparseTensor | None
    return tf.nest.map_structure(
        lambda leaf: leaf if isinstance(leaf, kept) else tf.convert_to_tensor(leaf), values
    )


def _flat_floats(values: Tensor | tf.RaggedTensor) -> Tensor:
    if isinstance(values, tf.RaggedTensor):
        values = values.flat_values
    return tf.cast(values, tf.float32)


def _per_sample_floats(values: Tensor | tf.RaggedTensor, function: str) -> Tensor:
    """Returns the values as float32. It refuses those that are reduced already, or alike on all workers."""
    values = _flat_floats(values)
    if not values.shape.rank:
        raise DenseDemoError(
            f"{function} takes the values of the samples, not one number for a worker's part. Call it in "
            "place of tf.reduce_mean or tf.reduce_sum, and Keras's loss as "
            "compute_loss(x, *densedemo.all_gather((y, y_pred, sample_weight)))."
        )
    # In a program's own loop the samples may be constants of the graph, so nothing can be told there.
    comm = None if tf.executing_eagerly() else _communicator()
    is_in_a_step = comm and (checks.in_lockstep() or current().keras.step())
    is_alike = comm and is_in_a_step and global_batch.is_global(comm, values)
    if is_alike and tf.get_static_value(values) is None:
        raise DenseDemoError(
            f"{function} was given values that every worker has alike, such as weights or the result "
            "of all_gather, which would count once for each worker. Use tf.reduce_sum or tf.reduce_mean."
        )
    return values


def _gradient_weight(rows: Tensor) -> Tensor:
    """Returns what this worker's gradients will be multiplied by after the backward pass.

    `Trainer` takes the gradients of a worker's summed loss, so that is 1. `fit` and a program's own loop
    take those of its mean, and weigh them by its samples later: too late for what has crossed to others.
    """
    if checks.in_lockstep():
        return tf.constant(1.0)
    step = current().keras.step()
    samples = step.samples if step else current().forward_passes.latest_samples()
    return tf.cast(rows if samples is None else samples, tf.float32)
