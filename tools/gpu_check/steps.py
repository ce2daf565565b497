"""A workload's step on a bare core, and the same step in PyTorch's sparse embeddings."""

from functools import partial

import numpy as np
import torch

from densedemo.arrays import Tensor
from densedemo.bench.programs.common import RATE
from densedemo.kernels.caches import SLOT_BYTES, CacheSpec
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import Adagrad, RowStep, rule_named
from densedemo.kernels.shard import Refusal, ShardSpec
from densedemo.kernels.tables import TableSpec
from tools.gpu_check.array_shard import ArrayShard, handles
from tools.gpu_check.ctypes_core import Batch, Core, Optimizer, array_of
from tools.gpu_check.workloads import Workload

_KEYS_PER_INSERTION = 1 << 22


class CoreStep:
    """Makes the calls of a lone worker's ops. Descriptors and results are allocated beforehand."""

    def __init__(
        self, core: Core, work: Workload, keys: list[np.ndarray], gradient: np.ndarray
    ) -> None:
        self._core, self._work = core, work
        xp = core.xp
        rule = rule_named(work.optimizer or "sgd")
        self._tables = [
            TableSpec(f"t{i}", work.width, max_rows_per_worker=rows)
            if work.growing
            else TableSpec(f"t{i}", work.width, rows=rows)
            for i, rows in enumerate(work.rows)
        ]
        row_bytes = 4 * (work.width + sum(rule.state_widths(work.width))) + SLOT_BYTES
        size = int(work.cached * sum(work.rows) * row_bytes)
        cache = CacheSpec(id(self), size) if size else None
        self._shards = [
            ArrayShard(core, ShardSpec(t, RowWise(1), cache=cache)) for t in self._tables
        ]
        for shard in self._shards:
            shard.reset_state(rule.state_widths(work.width), rule.state_fill)
        self._handles = handles(self._shards)
        step = RowStep.of(np, rule, RATE, 1)  # the first, which is the one that is compared
        self._scale = xp.ones(1, np.float32)
        self._optimizers = array_of(Optimizer, [Optimizer.of(step)] * len(work.rows))

        self._keys, self._gradient = list(map(xp.array, keys)), xp.array(gradient)
        self.outputs = xp.empty_like(self._gradient)
        self._found = xp.empty_like(self._keys[0])
        self._rows = xp.empty_like(self._found) if work.growing else self._found
        self._bounds = xp.empty((len(work.rows), 2), np.int64)
        self.refusals = xp.zeros((len(work.rows), len(Refusal)), np.float32)
        self._forward = [
            self._batch(k, work.bag, rows=self._found, vectors=self.outputs) for k in self._keys
        ]
        backward = {"found": self._found, "rows": self._rows, "vectors": self._gradient}
        self._backward = [self._batch(k, work.bag, **backward) for k in self._keys]

    def lookup(self, step: int) -> None:
        self._core.lookup(self._handles, self._forward[step % len(self._keys)], self._bounds)

    def __call__(self, step: int) -> None:
        self.lookup(step)
        batch = self._backward[step % len(self._keys)]
        if self._work.optimizer and self._work.growing:
            self._core.insert_missing(self._handles, batch, self.refusals)
        if self._work.optimizer:
            self._core.update(self._handles, self._optimizers, batch, self._scale)

    def create_all_rows(self) -> None:
        """Fills a workload's one growing table, so that its lookups find every key."""
        xp, (rows,) = self._core.xp, self._work.rows
        for start in range(0, rows, _KEYS_PER_INSERTION):
            keys = xp.arange(start, min(start + _KEYS_PER_INSERTION, rows), dtype=np.int64)[
                np.newaxis
            ]
            batch = self._batch(keys, 0, found=xp.full_like(keys, -1), rows=xp.empty_like(keys))
            self._core.insert_missing(self._handles, batch, self.refusals)
            self._core.synchronize()
        assert self._shards[0].row_count() == rows

    def vectors(self, keys: np.ndarray) -> np.ndarray:
        """Returns the current vectors of keys whose shape is [tables, n]."""
        xp = self._core.xp
        asked = xp.array(keys, order="C")
        vectors = xp.empty((*keys.shape, self._work.width), np.float32)
        batch = self._batch(asked, 0, rows=xp.empty_like(asked), vectors=vectors)
        self._core.lookup(self._handles, batch, None)
        return self._core.to_host(vectors)

    def _batch(self, keys: Tensor, bag: int, **arrays: Tensor) -> Batch:
        splits = np.arange(0, keys.shape[1] + 1, bag) if bag else None  # only its length is used
        features = []
        for i, table in enumerate(self._tables):
            request = Request(table, keys[i], splits, bag_size=bag)
            features.append(self._core.feature(i, request, **{n: a[i] for n, a in arrays.items()}))
        return Batch.of(features, len(self._tables))


class TorchStep:
    """The step in PyTorch. All tables are one fixed matrix of zeros, so it too launches once for all."""

    def __init__(
        self, device: str, work: Workload, keys: list[np.ndarray], gradient: np.ndarray
    ) -> None:
        self._work, self._starts = work, np.cumsum([0, *work.rows[:-1]])[:, np.newaxis]
        self._keys = [torch.from_numpy(batch + self._starts).flatten().to(device) for batch in keys]
        self._gradient = torch.from_numpy(gradient).flatten(0, 1).to(device)
        self._offsets = torch.arange(len(self._gradient), device=device) * work.bag
        shape, trained = (sum(work.rows), work.width), bool(work.optimizer)
        self._weight = weight = torch.zeros(shape, device=device, requires_grad=trained)
        self._squares = torch.full((shape[0], 1), Adagrad.state_fill, device=device)
        optimizers = {
            "sgd": partial(torch.optim.SGD, [weight], RATE),
            "lazy_adam": partial(torch.optim.SparseAdam, [weight], RATE, eps=1e-7),
            "adam": partial(torch.optim.Adam, [weight], RATE, eps=1e-7, fused=True),
        }
        if work.optimizer == "rowwise_adagrad":
            self._update = self._rowwise_adagrad
        elif work.optimizer:
            self._update = optimizers[work.optimizer]().step

    def __call__(self, step: int) -> None:
        keys, functions = self._keys[step % len(self._keys)], torch.nn.functional
        sparse = self._work.optimizer != "adam"  # which steps every row, and takes a dense gradient
        if self._work.bag:
            vectors = functions.embedding_bag(
                keys, self._weight, self._offsets, mode="sum", sparse=sparse
            )
        else:
            vectors = functions.embedding(keys, self._weight, sparse=sparse)
        if self._work.optimizer:
            vectors.backward(self._gradient)
            self._update()
            self._weight.grad = None

    def vectors(self, keys: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(keys + self._starts).to(self._weight.device)
        return np.asarray(self._weight.detach()[rows].cpu().numpy())

    def _rowwise_adagrad(self) -> None:
        """Steps the rows by row-wise Adagrad, which PyTorch lacks."""
        summed = self._weight.grad.coalesce()
        rows, gradients = summed.indices()[0], summed.values()
        squares = self._squares[rows] + gradients.square().mean(1, keepdim=True)
        self._squares[rows] = squares
        self._weight.data.index_add_(0, rows, gradients * (squares + 1e-7).rsqrt(), alpha=-RATE)
