"""Score data files with a checkpoint, into CSV or Parquet, in input order."""

import argparse
from contextlib import ExitStack

from densedemo import console
from densedemo.commands.export import add_checkpoint_arguments
from densedemo.embedding.kernels import KERNEL_CHOICES
from densedemo.files import local_path
from densedemo.runtime import exits, startup, watchdog
from densedemo.runtime.launch import Launch
from densedemo.serving.score_files import check_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under mpiexec or horovodrun the workers share the tables and the samples."
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    add(
        "--data_filename", required=True, nargs="+", metavar="FILE", help="files or globs, in order"
    )
    add("--output", required=True, metavar="FILE", help="ending in .csv or .parquet")
    add("--batch_size", type=console.positive_int, default=8192, help="on all workers together")
    add("--device", choices=["auto", "cpu", "gpu"], default="auto", help="auto takes GPUs, if any")
    add("--table_device", choices=["auto", "cpu"], default="auto", help="cpu: in host memory")
    add("--kernels", choices=KERNEL_CHOICES, default="auto", help="as in training")


def run(args: argparse.Namespace) -> None:
    several = Launch.detect().size > 1
    with ExitStack() as stack:
        joined = stack.enter_context(exits.ending_the_job()) if several else []
        check_name(local_path(args.output))
        if several:
            watchdog.start(watchdog.DEFAULT_TIMEOUT, "predicting", watchdog.Pace.LONG)
        tuning = startup.Tuning(table_device=args.table_device)
        joined.append(cluster := startup.join("auto", args.device, None, False, tuning))
        from densedemo.serving.scoring import score

        samples, path = score(args, cluster)
        if cluster.is_first:
            console.info(f"Wrote {samples:,} predictions of {path} to {args.output}")
