"""The fused layers, each as one op and one more for its gradient. The CUDA core has only self-attention.

`csrc/cpu/layers/` describes each layer's operands. They are float32 matrices or vectors.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.kernels.compiled.ops import Ops

# A layer's output, and the function that turns its gradient into those of all positional arguments.
Pass = tuple[Tensor, Callable[[Tensor], list[Tensor]]]
# They have the order of csrc/cpu/layers/dense.h. A sigmoid is left to Keras, whose losses use its logits.
ACTIVATIONS = ("linear", "relu", "tanh")


class FusedLayers:
    """Each method has the arguments of its twin in `densedemo.layers`, which says what it computes."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def dense(self, rows: Tensor, kernel: Tensor, *bias: Tensor, activation: str) -> Pass:
        shape = rows.shape[0], kernel.shape[1]
        return self._run("dense", [rows, kernel, *bias], shape, ACTIVATIONS.index(activation))

    def attention(
        self, items: Tensor, queries: Tensor, *rest: Tensor, layout: tf.RaggedTensor, pools: bool
    ) -> Pass:
        shape = queries.shape if pools else (None, 1)
        return self._run("attention", [items, queries, *rest], shape, pools, layout, saved=2)

    def gru(
        self,
        items: Tensor,
        kernel: Tensor,
        *rest: Tensor,
        layout: tf.RaggedTensor,
        returns_all: bool,
    ) -> Pass:
        shape = None if returns_all else layout.shape[0], kernel.shape[1] // 3
        return self._run("gru", [items, kernel, *rest], shape, returns_all, layout, saved=1)

    def next_item_loss(self, *operands: Tensor, layout: tf.RaggedTensor) -> Pass:
        return self._run("next_item_loss", operands, (layout.shape[0], 1), 0, layout, saved=2)

    def sum_items(self, items: Tensor, *, layout: tf.RaggedTensor) -> Pass:
        return self._run("sum_items", [items], (layout.shape[0], items.shape[1]), 0, layout)

    def join_items(self, *lists: Tensor) -> Pass:
        return self._run("join_items", lists, (None, sum(items.shape[1] for items in lists)))

    def moments(self, rows: Tensor) -> Pass:
        return self._run("moments", [rows], (3, rows.shape[1]))

    def pool_moments(self, by_worker: Tensor) -> Pass:
        return self._run("pool_moments", [by_worker], (2, by_worker.shape[-1]))

    def normalize(self, inputs: Tensor, *rest: Tensor, epsilon: float) -> Pass:
        return self._run("normalize", [inputs, *rest], inputs.shape, epsilon)

    def factorization(self, vectors: Tensor) -> Pass:
        return self._run("factorization", [vectors], (vectors.shape[0], 1), vectors.shape[1])

    def log_loss(self, logits: Tensor, labels: Tensor) -> Pass:
        return self._run("log_loss", [logits, labels], logits.shape)

    def dropout(self, values: Tensor, *, seeds: Tensor, rate: float) -> Pass:
        return self._run("dropout", [values], values.shape, integers=seeds, rate=rate)

    def silu(self, rows: Tensor) -> Pass:
        return self._run("silu", [rows], rows.shape)

    def normalize_rows(self, rows: Tensor, *, centres: bool) -> Pass:
        return self._run("normalize_rows", [rows], rows.shape, centres)

    def softmax_attention(
        self,
        *operands: Tensor,
        layout: tf.RaggedTensor,
        heads: int,
        rate: float,
        seeds: Tensor | None,
    ) -> Pass:
        shape = operands[0].shape
        return self._run(
            "softmax_attention", operands, shape, heads, layout, integers=seeds, rate=rate
        )

    def hstu_attention(
        self, *operands: Tensor, layout: tf.RaggedTensor, heads: int, times: Tensor | None
    ) -> Pass:
        return self._run(
            "hstu_attention", operands, operands[0].shape, heads, layout, integers=times
        )

    def sampled_softmax(
        self, *operands: Tensor, count: int, seeds: Tensor, keys: Tensor, pool: Tensor
    ) -> Pass:
        integers = tf.concat([seeds, keys, pool], 0)
        return self._run("sampled_softmax", operands, (None, 1), count, saved=1, integers=integers)

    def _run(
        self,
        layer: str,
        operands: Sequence[Tensor],
        shape: Sequence[int | None],
        option: float = 0,
        layout: tf.RaggedTensor | None = None,
        saved: int = 0,
        integers: Tensor | None = None,
        rate: float = 0,
    ) -> Pass:
        nothing = tf.zeros([0], tf.int64)
        inputs = (
            nothing if layout is None else layout.row_splits,
            nothing if integers is None else integers,
        )
        settings = {"option": float(option), "rate": float(rate)}

        def run(op: str, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
            function = getattr(self._ops, op)
            return list(function(list(tensors), *inputs, result_count=count, **settings))

        def backward(upstream: Tensor) -> list[Tensor]:
            gradients = run(f"{layer}_gradient", [upstream, *results, *operands], len(operands))
            for gradient, operand in zip(gradients, operands, strict=True):
                gradient.set_shape(operand.shape)
            return gradients

        results = run(layer, operands, 1 + saved)
        results[0].set_shape(shape)
        return results[0], backward
