"""The embedding step in PyTorch: sparse gradients, and FBGEMM's fused kernels, which TorchRec uses."""

import argparse
from typing import Any

import torch

from densedemo.bench.programs import common
from densedemo.runtime.host import machine


def fbgemm_step(args: argparse.Namespace, offsets: Any) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    rules = {"sgd": ops.OptimType.EXACT_SGD, "rowwise_adagrad": ops.OptimType.EXACT_ROWWISE_ADAGRAD}
    if args.optimizer not in rules:
        raise SystemExit(f"FBGEMM has {' and '.join(rules)} on the CPU, not {args.optimizer}")
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(args.rows, args.width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=rules[args.optimizer],
        learning_rate=common.RATE,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    return lambda keys, upstream: table(keys, offsets).backward(upstream)


def sparse_step(args: argparse.Namespace, offsets: Any) -> Any:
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
    optimizer, functions = rules[args.optimizer]([weight], lr=common.RATE), torch.nn.functional

    def step(keys: Any, upstream: Any) -> None:
        optimizer.zero_grad()
        if args.bag:
            vectors = functions.embedding_bag(keys, weight, offsets[:-1], mode="sum", sparse=True)
        else:
            vectors = functions.embedding(keys, weight, sparse=True)
        vectors.backward(upstream)
        optimizer.step()

    return step


def main() -> None:
    args = common.embedding_arguments(["fbgemm", "pytorch"])
    if args.growing:
        raise SystemExit("PyTorch and FBGEMM have no growing table")
    torch.set_num_threads(machine.usable_cores())
    keys, gradient = common.embedding_inputs(
        args.rows, args.width, args.keys, args.distribution, args.bag
    )
    batches, upstream = list(map(torch.from_numpy, keys)), torch.from_numpy(gradient)
    offsets = torch.arange(len(upstream) + 1) * (args.bag or 1)
    step = (fbgemm_step if args.engine == "fbgemm" else sparse_step)(args, offsets)
    seconds, _ = common.time_steps(lambda i: step(batches[i % len(batches)], upstream), args.steps)
    common.write_record(args.output_dir, seconds, len(upstream), ["torch", "fbgemm-gpu-cpu"])


if __name__ == "__main__":
    main()
