"""Generate a synthetic data file whose labels a model can learn."""

import argparse
import math
from itertools import accumulate, pairwise

import numpy as np

from densedemo import console, limits
from densedemo.data.batches.base import DEFAULT_BATCH_SIZE
from densedemo.data.format.writer import check_data_output, write_samples
from densedemo.data.schema import Schema, positional_schema
from densedemo.data.sources.generator import Generator, array_module, synthetic_histories
from densedemo.errors import DenseDemoError
from densedemo.files import check_room, claimed, staged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive, up_to = parser.add_argument, console.positive_int, console.up_to
    add("--filename", default="./data.file", help="the data file to write")
    add(
        "--global_batch_size",
        type=positive,
        default=DEFAULT_BATCH_SIZE,
        help="the samples in a batch; the runners take this as their default batch size for the file",
    )
    add("--iter_num", type=positive, default=60, help="the number of batches to write")
    add(
        "--slot_num",
        type=up_to(limits.SLOTS),
        help="the number of slots, or categorical columns, in a sample (default: 10)",
    )
    add(
        "--nnz_per_slot",
        type=up_to(limits.NNZ),
        help="the number of keys that a sample has in each slot (default: 2, or 1 with --table_sizes)",
    )
    add(
        "--vocabulary_size",
        type=positive,
        help="the number of possible keys, which is divided evenly among the slots (default: 8192)",
    )
    add(
        "--table_sizes",
        type=console.positive_ints,
        metavar="N,N,...",
        help="write samples shaped like Criteo's, with 13 floats and a slot for each N, which "
        "has N possible keys; "
        "with --slot_num, one size serves every slot",
    )
    add(
        "--bag_sizes",
        type=console.positive_ints,
        metavar="N,N,...",
        help="with --table_sizes: give each table a list of so many keys in every sample, in "
        "place of its slot",
    )
    add(
        "--history_length",
        type=up_to(limits.NNZ),
        metavar="N",
        help="with --table_sizes USERS,ITEMS,CATEGORIES: write samples for the din model, whose "
        "histories have 1 to N items",
    )
    add(
        "--key_step",
        type=positive,
        default=1,
        help="make every key a multiple of this number, to imitate ids with a pattern",
    )
    add(
        "--num_floats",
        type=up_to(limits.FLOATS, console.natural),
        help="the number of numeric features in a sample (default: 0, or 13 with --table_sizes)",
    )
    add(
        "--distribution",
        choices=["uniform", "zipf", "scattered_zipf"],
        default="uniform",
        help="how a slot's keys are drawn: uniform makes all equally likely, zipf makes the "
        "lowest ones frequent, and scattered_zipf spreads the frequent ones over the table",
    )
    add(
        "--labels",
        choices=["learnable", "random"],
        default="learnable",
        help="learnable labels are a noisy function of the keys, and random ones are coin flips",
    )
    add(
        "--seed",
        type=console.natural,
        default=0,
        help="the seed of the random numbers; the same seed and flags give the same file (default: 0)",
    )
    add(
        "--device",
        choices=["cpu", "gpu"],
        default="cpu",
        help="where the samples are generated; gpu needs CuPy",
    )


def run(args: argparse.Namespace) -> None:
    schema = _schema(args)
    samples = args.global_batch_size * args.iter_num
    check_data_output(args.filename, generated=True)
    check_room(
        args.filename, samples * _sample_bytes(schema), "Lower --iter_num or --global_batch_size"
    )
    generator = Generator(
        schema, args.seed, args.distribution, args.labels, array_module(args.device)
    )
    with (
        claimed(args.filename),
        staged(args.filename) as path,
        console.progress(samples, " samples", args.filename) as bar,
    ):
        write_samples(path, schema, generator.chunks(0, samples), progress=bar.update)
    console.info(f"Wrote {samples:,} samples ({schema.describe()}) to {args.filename}")


def _sample_bytes(schema: Schema) -> int:
    columns = sum(np.dtype(t).itemsize * math.prod(shape) for t, shape in schema.columns().values())
    items = sum(schema.source.get("bag_sizes", ()))
    return columns + np.dtype(schema.key_type).itemsize * items + 8 * schema.lists


def _schema(args: argparse.Namespace) -> Schema:
    """Returns the schema that the flags ask for, and refuses flags that contradict each other."""
    if args.table_sizes:
        sizes = args.table_sizes * ((args.slot_num or 1) if len(args.table_sizes) == 1 else 1)
        if args.vocabulary_size or args.slot_num not in (None, len(sizes)):
            raise DenseDemoError(
                f"--table_sizes gives {len(sizes)} slots and their sizes. Leave out "
                "--vocabulary_size and --slot_num."
            )
        nnz, floats = 1, 13
    else:
        slots, vocabulary = args.slot_num or 10, args.vocabulary_size or 8192
        if vocabulary < slots:
            raise DenseDemoError(
                f"--vocabulary_size={vocabulary} leaves no key for some of the {slots} slots. "
                "Make it at least --slot_num."
            )
        sizes, nnz, floats = (vocabulary // slots,) * slots, 2, 0
    sizes = [size * args.key_step for size in sizes]
    if sum(sizes) >= 2**63:
        raise DenseDemoError("--table_sizes add up to more keys than an int64 holds. Lower them.")
    source = {
        "kind": "synthetic",
        "seed": args.seed,
        "distribution": args.distribution,
        "labels": args.labels,
        "global_batch_size": args.global_batch_size,
    }
    source |= {"key_step": args.key_step} if args.key_step > 1 else {}
    if args.history_length:
        has_other_shape = args.bag_sizes or args.num_floats or args.nnz_per_slot
        if len(args.table_sizes or ()) != 3 or has_other_shape:
            raise DenseDemoError(
                "--history_length needs --table_sizes USERS,ITEMS,CATEGORIES, and no other shape."
            )
        return synthetic_histories(sizes, args.history_length, source)
    floats = floats if args.num_floats is None else args.num_floats
    schema = positional_schema(len(sizes), args.nnz_per_slot or nnz, floats=floats, source=source)
    if bags := args.bag_sizes:
        if not args.table_sizes or len(bags) != len(sizes) or args.nnz_per_slot:
            raise DenseDemoError("--bag_sizes needs as many --table_sizes, and no --nnz_per_slot.")
        limits.SAMPLE_KEYS.check(sum(bags), "--bag_sizes")
        schema = positional_schema(
            0, 1, len(bags), floats, source=source | {"bag_sizes": list(bags)}
        )
    limits.SAMPLE_KEYS.check(schema.slots * schema.nnz, "--slot_num times --nnz_per_slot")
    return schema.with_ranges(list(pairwise(accumulate(sizes, initial=0))))
