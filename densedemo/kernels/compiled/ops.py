"""The op library, and the arguments that several of its ops share. `csrc/ops/definitions.h` lists them."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.kernels.errors import explaining_caches
from densedemo.kernels.requests import AnyRequest
from densedemo.kernels.tables import TableShape
from densedemo.runtime.devices import HOST


class Ops:
    """The ops on one core: `ops.insert_missing(...)` runs DenseDemoInsertMissing."""

    def __init__(self, module: ModuleType, core: str) -> None:
        self._module, self._core = module, core

    def __getattr__(self, name: str) -> Callable[..., Nest]:
        op = partial(getattr(self._module, f"dense_demo_{name}"), core=self._core)
        return explaining_caches()(op)


def layout_of(requests: Sequence[AnyRequest], tables: Sequence[TableShape]) -> dict[str, list[int]]:
    """Returns the attributes that `RequestLayout` in csrc/ops/requests.h reads."""
    numbers = {table: i for i, table in enumerate(tables)}
    return {
        "parts": [len(request.tables) for request in requests],
        "table_of": [numbers[table] for request in requests for table in request.tables],
        "bag_sizes": [size for request in requests for size in request.bag_sizes],
        "widths": [table.width for table in tables],
    }


def bags_of(requests: Sequence[AnyRequest]) -> dict[str, Nest]:
    """Returns the arguments that describe the requests' bags. An empty tensor stands for None."""
    no_splits, no_weights = tf.zeros([0], tf.int64), tf.zeros([0])
    return {
        "splits": [no_splits if all(r.bag_sizes) else r.splits for r in requests],
        "weights": [no_weights if r.weights is None else r.weights for r in requests],
        "combiners": [request.combiner for request in requests],
    }


def on_host(value: Tensor, dtype: tf.DType) -> Tensor:
    """Converts an argument named host_*. A constant would otherwise be made on the GPU, and copied back."""
    with tf.device(HOST):
        return tf.convert_to_tensor(value, dtype)
