"""Times the embedding step in PyTorch, with sparse gradients or with FBGEMM's fused kernels."""

import argparse
from collections.abc import Callable

import numpy as np
import torch

from densedemo.bench.programs import common
from densedemo.bench.programs.workloads import Workload, embedding_arguments
from densedemo.runtime.host import machine

Step = Callable[[torch.Tensor, torch.Tensor], object]  # takes keys and their vectors' gradient


def fbgemm_step(args: argparse.Namespace, work: Workload, offsets: torch.Tensor) -> Step:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    rules = {"sgd": ops.OptimType.EXACT_SGD, "rowwise_adagrad": ops.OptimType.EXACT_ROWWISE_ADAGRAD}
    if args.optimizer not in rules:
        raise SystemExit(f"FBGEMM has {' and '.join(rules)} on the CPU, not {args.optimizer}")
    place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, work.width, *place) for rows in work.rows],
        optimizer=rules[args.optimizer],
        learning_rate=common.RATE,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    return lambda keys, upstream: table(keys, offsets).backward(upstream)


def sparse_step(args: argparse.Namespace, work: Workload, offsets: torch.Tensor) -> Step:
    if len(work.rows) > 1:
        raise SystemExit("the pytorch case has one table; use fbgemm")
    rules = {
        "sgd": torch.optim.SGD,
        "adagrad": torch.optim.Adagrad,
        "lazy_adam": torch.optim.SparseAdam,
    }
    if args.optimizer not in rules:
        raise SystemExit(
            f"PyTorch's sparse optimizers are {', '.join(rules)}, not {args.optimizer}"
        )
    weight = torch.empty(args.rows, args.width).uniform_(-0.05, 0.05).requires_grad_()
    optimizer = rules[args.optimizer]([weight], lr=common.RATE)
    functions = torch.nn.functional

    def step(keys: torch.Tensor, upstream: torch.Tensor) -> None:
        optimizer.zero_grad()
        if args.bag:
            vectors = functions.embedding_bag(keys, weight, offsets[:-1], mode="sum", sparse=True)
        else:
            vectors = functions.embedding(keys, weight, sparse=True)
        vectors.backward(upstream)
        optimizer.step()

    return step


def main() -> None:
    args = embedding_arguments(["fbgemm", "pytorch"])
    if args.growing:
        raise SystemExit("PyTorch and FBGEMM have no growing table")
    torch.set_num_threads(machine.usable_cores())
    work = Workload.of(args)
    keys, gradient = work.inputs()
    batches = [torch.from_numpy(np.concatenate(batch, axis=None)) for batch in keys]
    offsets = torch.from_numpy(np.cumsum([0, *np.repeat(work.bag_sizes, work.samples)]))
    upstream = torch.from_numpy(gradient)
    step = (fbgemm_step if args.engine == "fbgemm" else sparse_step)(args, work, offsets)
    seconds = [
        common.seconds_of(step, batches[i % len(batches)], upstream) for i in range(args.steps)
    ]
    common.write_record(args.output_dir, seconds, len(upstream), ["torch", "fbgemm-gpu-cpu"])


if __name__ == "__main__":
    main()
