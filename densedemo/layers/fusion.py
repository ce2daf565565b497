"""Chooses between a layer's fused op and its twin in stock ops.

A twin is the definition of what the op computes. It runs on a GPU unless the op has a CUDA kernel, on the
portable kernels, under XLA, in exports, and wherever else a graph may have to do without densedemo's ops.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.embedding import checks
from densedemo.embedding.context import current_or_none
from densedemo.embedding.gradients import Backward, custom_gradient
from densedemo.embedding.placeholder import current_placeholder
from densedemo.kernels.compiled.kernels import CompiledKernels
from densedemo.kernels.compiled.layers import FusedLayers, Pass

P = ParamSpec("P")
_CACHED_FLOATS = 2**17
_stock_only = ContextVar("stock_only", default=False)


@contextmanager
def stock_ops_only() -> Iterator[None]:
    """Makes the dense layers that are called in the block use TensorFlow's own ops, and no fused ones.

    It serves to compare the two, or to rule the fused ops out as the cause of a fault. A graph keeps the
    ops that it was traced with. On several workers, layers that talk to the others are refused in it.

    Example:
        layer, rows = densedemo.Dense(8, "relu"), tf.ones([2, 16])
        with densedemo.stock_ops_only():
            expected = layer(rows)
    """
    token = _stock_only.set(True)
    try:
        yield
    finally:
        _stock_only.reset(token)


def needs_stock_ops() -> bool:
    """Returns whether the caller is inside `stock_ops_only`."""
    return _stock_only.get()


def compiled_kernels() -> CompiledKernels | None:
    """Returns the native or the CUDA kernels, if the caller may use their ops.

    Any graph might be exported or compiled by the user, unless it is one of densedemo's steps or has
    looked keys up already.
    """
    context = None if needs_stock_ops() or current_placeholder() else current_or_none()
    kernels = context.engine.dense_kernels if context else None
    if not isinstance(kernels, CompiledKernels):
        return None
    graph = checks.current_graph()
    if graph is None or checks.is_step(graph):
        return kernels
    has_our_ops = any(op.type.startswith("DenseDemo") for op in graph.get_operations())
    return kernels if has_our_ops else None


def fused_layers(dtype: tf.DType, has_cuda_kernel: bool = False) -> FusedLayers | None:
    """Returns the fused ops if the caller may use them on inputs of this type."""
    kernels = None if dtype == tf.float64 else compiled_kernels()
    return kernels.layers if kernels and (has_cuda_kernel or kernels.name == "native") else None


def is_wide(values: Tensor, *_: Tensor) -> bool:
    """Returns whether rows are wide enough for the ops, which work along them in whole registers."""
    return bool(values.shape[-1] and values.shape[-1] >= 3)


def stay_in_cache(*weights: Tensor) -> bool:
    """Returns whether an op that reads these weights for every few items will find them in the cache."""
    return sum(weight.shape.num_elements() for weight in weights) <= _CACHED_FLOATS


def twin_of(
    op: Callable[Concatenate[FusedLayers, P], Pass],
    suits: Callable[..., bool] = lambda *_: True,
    output_type: tf.DType | None = None,
    has_cuda_kernel: bool = False,
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Decorates a twin, so that the fused `op` runs in its place wherever it can.

    The positional arguments are the tensors and weights that get gradients. The op computes in float32,
    and its output is given the type of the first, unless the twin has another `output_type`.
    `suits` takes the same arguments, and tells from their shapes whether the op is the better of the two.
    """

    def decorate(twin: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @functools.wraps(twin)
        def call(*operands: Tensor, **settings: Any) -> Tensor:
            tensors = [tf.convert_to_tensor(operand) for operand in operands]
            dtype = tensors[0].dtype
            layers = fused_layers(dtype, has_cuda_kernel)
            if not (layers and suits(*tensors)):
                return twin(*(tf.cast(tensor, dtype) for tensor in tensors), **settings)
            output = _differentiable(
                functools.partial(op, layers, **settings),
                functools.partial(twin, **settings),
                [tf.cast(tensor, tf.float32) for tensor in tensors],
            )
            return tf.cast(output, output_type or dtype)

        return call

    return decorate


def _differentiable(
    op: Callable[..., Pass], twin: Callable[..., Tensor], operands: Sequence[Tensor]
) -> Tensor:
    """Returns the op's output. Its gradient is the op's own, and the gradient of that is the twin's."""

    @custom_gradient
    def forward(*inputs: Tensor) -> tuple[Tensor, Backward]:
        output, backward = op(*inputs)

        @custom_gradient
        def gradients(upstream: Tensor, *given: Tensor) -> tuple[list[Tensor], Backward]:
            return backward(upstream), functools.partial(_second_order, twin, [upstream, *given])

        return output, lambda upstream: gradients(tf.convert_to_tensor(upstream), *operands)

    return forward(*operands)


def _second_order(
    twin: Callable[..., Tensor], tensors: Sequence[Tensor], *slopes: Tensor
) -> list[Tensor | None]:
    """Returns the gradients of a backward pass, given its upstream gradient and its operands."""
    upstream, *operands = sources = [tf.identity(tensor) for tensor in tensors]
    with tf.GradientTape() as outer:
        outer.watch(sources)
        with tf.GradientTape() as inner:
            inner.watch(operands)
            output = twin(*operands)
        gradients = inner.gradient(output, operands, upstream, tf.UnconnectedGradients.ZERO)
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    return outer.gradient(gradients, sources, list(slopes))
