"""Splits a data file into a set of shards."""

from densedemo import console
from densedemo.data.format.datafile import DataFile
from densedemo.data.format.header import ShardInfo
from densedemo.data.format.writer import check_data_output, write_samples
from densedemo.data.paths import shard_path
from densedemo.errors import DenseDemoError
from densedemo.files import claimed, refuse_overwrite, staging, writing


def split(source: DataFile, count: int, prefix: str) -> list[str]:
    """Writes `count` shards of consecutive samples, and returns their paths."""
    if source.schema.holds_interactions:
        raise DenseDemoError(
            f"{source.path} holds interactions, and every worker needs all of them to draw "
            "negatives. Give the runners the file itself."
        )
    if source.schema.holds_sequences:
        raise DenseDemoError(
            f"{source.path} holds sequences, which every epoch shuffles among all workers. Give the "
            "runners the file itself."
        )
    if count > source.samples:
        raise DenseDemoError(
            f"{source.path} has {source.samples:,} samples, too few for {count:,} shards. "
            "Lower --split_num."
        )
    paths = [shard_path(prefix, index) for index in range(count)]
    for path in paths:
        refuse_overwrite(path, [source.path])
        check_data_output(path, generated=source.schema.is_generated, shard=True)
    size, spare = divmod(source.samples, count)
    bounds = [index * size + min(index, spare) for index in range(count + 1)]
    # No shard takes its name before all are written.
    with (
        claimed(paths[0]),
        staging() as stage,
        console.progress(source.samples, " samples", source.path) as bar,
    ):
        for index, path in enumerate(paths):
            chunks = source.chunks(bounds[index], bounds[index + 1])
            shard = ShardInfo(source.content_id, index, count)
            with writing(path):
                write_samples(stage(path), source.schema, chunks, shard, progress=bar.update)
    return paths
