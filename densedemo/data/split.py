"""Split a data file into a set of shards, one for each worker."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack

from densedemo import console
from densedemo.data.datafile import open_data_file
from densedemo.data.header import ShardInfo
from densedemo.data.interactions import holds_interactions
from densedemo.data.paths import shard_path
from densedemo.data.samples import Samples
from densedemo.data.writer import write_samples
from densedemo.errors import DenseDemoError
from densedemo.files import refuse_overwrite, staged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--filename", default="./data.file", help="the file to split")
    add("--split_num", type=console.positive_int, default=2, help="how many shards")
    add("--save_prefix", default="./data_", help="shard i is <prefix><i>.file")


def run(args: argparse.Namespace) -> None:
    source, count = open_data_file(args.filename), args.split_num
    if holds_interactions(source.schema):
        raise DenseDemoError(
            f"{source.path} holds interactions, and every worker needs all of them to draw "
            "negatives. Give the runners the file itself."
        )
    if count > source.samples:
        raise DenseDemoError(
            f"{source.path} has {source.samples:,} samples, too few for {count:,} shards. "
            "Lower --split_num."
        )
    paths = [shard_path(args.save_prefix, index) for index in range(count)]
    for path in paths:
        refuse_overwrite(path, [source.path])
    each, spare = divmod(source.samples, count)
    bounds = [index * each + min(index, spare) for index in range(count + 1)]
    step = source.schema.samples_per_chunk()

    # No shard takes its name before all are written.
    with ExitStack() as stack, console.progress(source.samples, " samples", source.path) as bar:

        def chunks(first: int, last: int) -> Iterator[Samples]:
            for start in range(first, last, step):
                stop = min(start + step, last)
                yield source.read_with_ids(slice(start, stop))
                bar.update(stop - start)

        for index, path in enumerate(paths):
            write_samples(
                stack.enter_context(staged(path)),
                source.schema,
                chunks(bounds[index], bounds[index + 1]),
                ShardInfo(source.content_id, index, count),
            )
    console.info(f"Wrote {source.samples:,} samples to {count} shards, {paths[0]} to {paths[-1]}")
