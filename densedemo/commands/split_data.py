"""Split a data file into a set of shards, one for each worker."""

import argparse

from densedemo import console, limits
from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.split import split


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filename", default="./data.file", help="the data file to split")
    add(
        "--split_num",
        type=console.up_to(limits.SHARDS),
        default=2,
        help="the number of shards to write",
    )
    add(
        "--save_prefix",
        default="./data_",
        help="the start of the shards' paths; the prefix ./data_ gives ./data_0.file, "
        "./data_1.file and so on",
    )


def run(args: argparse.Namespace) -> None:
    source, count = open_data_file(args.filename), args.split_num
    paths = split(source, count, args.save_prefix)
    console.info(f"Wrote {source.samples:,} samples to {count} shards, {paths[0]} to {paths[-1]}")
