"""Score data files with a checkpoint, into CSV or Parquet, in input order."""

import argparse
import os
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING

from densedemo import console, limits, startup
from densedemo.checkpoint.format.held import held
from densedemo.commands.convert import add_text_flags
from densedemo.commands.export import add_checkpoint_arguments, add_top_k
from densedemo.data.converters.conversion import Options
from densedemo.data.format.datafile import is_data_file, open_data_file
from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError
from densedemo.files import claimed, locate
from densedemo.flags import add_flags, read_flags
from densedemo.kernels import KERNEL_CHOICES
from densedemo.runtime import exits, watchdog
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import DEFAULT_TIMEOUT, Settings
from densedemo.serving.output_files import check_suffix
from densedemo.tiers import TierFlags

if TYPE_CHECKING:
    from densedemo.embedding.context import Context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under mpiexec or horovodrun the workers share the tables and the samples."
    add_checkpoint_arguments(parser)
    add_data_arguments(parser, "score")
    add = parser.add_argument
    add(
        "--output",
        required=True,
        metavar="FILE",
        help="the file to write the scores to, whose name must end in .csv or .parquet",
    )
    add(
        "--id_column",
        action=console.Once,
        metavar="COL",
        help="a column of the logs to write beside each score",
    )
    add(
        "--item_vectors",
        action="store_true",
        help="for a two-tower model: write the vector of each distinct item, in place of scores; "
        "the output must be Parquet",
    )
    add(
        "--by_key",
        action="store_true",
        help="with --item_vectors: accept a data file that has no id column, and tell the items "
        "by their keys alone",
    )
    add_top_k(parser)
    add_worker_arguments(parser)


def add_data_arguments(parser: argparse.ArgumentParser, verb: str) -> None:
    """Adds the flags that say which samples a checkpoint's model is to run on."""
    add = parser.add_argument
    add(
        "--data_filename",
        required=True,
        nargs="+",
        action=console.LastList,
        metavar="FILE",
        help=f"the data files to {verb}, as files, globs or URLs that are read in order; a model with "
        "named features also takes logs that were not converted, and folders of them",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="TEST",
        help=f'{verb} only the rows of the logs that pass this test, such as "date>20220504"',
    )
    add(
        "--skip_bad_rows",
        action="store_true",
        help="leave out and count the rows of logs that cannot be read, instead of stopping at the first",
    )
    add_text_flags(add)


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `start_workers` reads."""
    add = parser.add_argument
    add(
        "--batch_size",
        type=console.positive_int,
        default=8192,
        help="the samples that are scored at once, on all workers together",
    )
    add(
        "--device",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="what the workers compute on; auto takes GPUs where there are any",
    )
    add(
        "--kernels",
        choices=KERNEL_CHOICES,
        default="auto",
        help="the code that works on the tables; auto is native for tables in host memory, and "
        "cuda for tables on a GPU",
    )
    add_flags(parser, TierFlags)


def start_workers(args: argparse.Namespace, activity: str) -> "Context":
    """Sets this process up, alone or as one of a launcher's, and loads TensorFlow."""
    _check_batch_size(args.batch_size, args.data_filename)
    if Launch.detect().size > 1:
        watchdog.start(DEFAULT_TIMEOUT, activity, watchdog.Pace.LONG)
    return startup.start(
        Settings(
            device=args.device, kernels=args.kernels, **asdict(read_flags(vars(args), TierFlags))
        )
    )


def run(args: argparse.Namespace) -> None:
    several = Launch.detect().size > 1
    with exits.ending_the_job() if several else nullcontext(), ExitStack() as stack:
        check_suffix(locate(args.output), ".csv")
        if args.item_vectors and not args.output.lower().endswith(".parquet"):
            raise DenseDemoError(f"vectors go into Parquet, so {args.output} must end in .parquet.")
        if args.by_key and not args.item_vectors:
            raise DenseDemoError("--by_key is for --item_vectors. Leave it out.")
        context = start_workers(args, "predicting")
        from densedemo.serving.scoring import score  # imports TensorFlow, which is set up by now

        context.comm.on_first(lambda: stack.enter_context(claimed(args.output)))
        checkpoint = stack.enter_context(held(args.checkpoint, context.comm))
        data = Options(
            args.data_filename,
            args.output,
            skip_bad_rows=args.skip_bad_rows,
            id_column=args.id_column,
            encoding=args.encoding,
            where=args.where,
            column_names=args.column_names,
        )
        samples = score(
            context.engine,
            checkpoint,
            args.model,
            data,
            args.batch_size,
            args.item_vectors,
            args.by_key,
            args.top_k,
        )
        if context.is_first:
            what = "item vectors" if args.item_vectors else "predictions"
            console.info(f"Wrote {samples:,} {what} of {checkpoint.path} to {args.output}")


def _check_batch_size(batch_size: int, files: list[str]) -> None:
    """Refuses a batch past the limit. A batch ends with its file, so any size will do for small files."""
    if batch_size > limits.BATCH.most:
        largest = max(
            open_data_file(path).samples
            if os.path.exists(path) and is_data_file(path)
            else batch_size
            for path in expand(files)
        )
        limits.BATCH.check(min(batch_size, largest), "--batch_size")
