"""Times TorchRec's DLRM on one of our data files, with fused tables that its own planner shards."""

import argparse
import itertools
import os

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from densedemo.bench.programs import common
from densedemo.data.format.datafile import DataFile, open_data_file
from densedemo.runtime.host import machine
from densedemo.runtime.host.allocator import use_allocator


def batches_of(
    file: DataFile, args: argparse.Namespace, rank: int, names: list[str]
) -> list[Batch]:
    """Returns one worker's batches. They are made beforehand, so that TorchRec never waits for input."""
    share = args.global_batch_size // args.workers
    batches = []
    lows = np.array(file.schema.key_ranges)[:, 0]
    for step in range(min(args.steps, file.samples // args.global_batch_size)):
        first = step * args.global_batch_size + rank * share
        samples = file.read(slice(first, first + share))
        keys = torch.from_numpy((samples["keys"][:, :, 0].astype(np.int64) - lows).T.ravel())
        lengths = torch.ones(len(keys), dtype=torch.int32)
        sparse = torchrec.KeyedJaggedTensor.from_lengths_sync(names, keys, lengths)
        labels = torch.from_numpy(samples["labels"]).float()
        floats = torch.log1p(torch.from_numpy(samples["floats"]).clamp(min=0))
        batches.append(Batch(floats, sparse, labels))
    return batches


def work(rank: int, args: argparse.Namespace) -> None:
    """Trains as one of the workers. The first writes the record."""
    use_allocator()
    torch.set_num_threads(max(1, machine.usable_cores() // args.workers))
    rendezvous = (args.output_dir / "rendezvous").resolve().as_uri()
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=args.workers)
    file = open_data_file(args.data_filename)
    width = args.embedding_vec_size
    sizes = [high - low for low, high in file.schema.key_ranges or ()]
    names = [f"slot_{i}" for i in range(len(sizes))]
    tables = [
        torchrec.EmbeddingBagConfig(size, width, name, feature_names=[name])
        for name, size in zip(names, sizes, strict=True)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRM(bags, file.schema.floats, [512, 256, 64, width], [512, 256, 1])
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": common.RATE})
    cpu = torch.device("cpu")
    model = DistributedModelParallel(DLRMTrain(model), device=cpu)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adagrad(
        dense, lr=common.RATE, initial_accumulator_value=0.1, fused=True
    )
    batches = itertools.cycle(batches_of(file, args, rank, names))
    pipeline = TrainPipelineSparseDist(model, optimizer, cpu) if args.pipelined else None

    def step() -> float:
        if pipeline:
            return float(pipeline.progress(batches)[0])
        optimizer.zero_grad()
        loss, _ = model(next(batches))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    losses: list[float] = []
    seconds = [common.seconds_of(lambda: losses.append(step())) for _ in range(args.steps)]
    if rank == 0:
        packages = ["torch", "torchrec", "fbgemm-gpu-cpu"]
        common.write_record(
            args.output_dir, seconds, args.global_batch_size, packages, losses=losses
        )
    dist.barrier()
    os._exit(0)  # PyTorch now and then aborts while it tears down its threads.


def main() -> None:
    parser = common.parser_for(__doc__, ["torchrec"])
    add = parser.add_argument
    add("--data_filename", required=True)
    add("--model", choices=["dlrm"])
    add("--optimizer", choices=["rowwise_adagrad"], required=True)
    add("--pipelined", action="store_true", help="exchange the next batch's keys during the step")
    for name, default in (("global_batch_size", 2048), ("embedding_vec_size", 16)):
        add(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (args,), args.workers)


if __name__ == "__main__":
    main()
