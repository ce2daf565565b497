"""Tells from their headers whether data files have samples in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from densedemo.data.format.datafile import DataFile
from densedemo.errors import DenseDemoError


def check_no_file_beside_its_shards(files: Iterable[DataFile]) -> None:
    """Refuses files that come from one file, which a pattern such as `data*.file` easily matches."""
    splits: dict[str, dict[int, str]] = defaultdict(dict)  # a path for each count of shards
    for file in files:
        whole, count = (file.shard.set_id, file.shard.count) if file.shard else (file.content_id, 0)
        splits[whole].setdefault(count, file.path)
    for paths in splits.values():
        if len(paths) > 1:
            first, second, *_ = paths.values()
            raise DenseDemoError(
                f"{first} and {second} come from one file, whose samples would count twice. Name "
                "either a file or one set of its shards."
            )


def find_leak(training: Iterable[DataFile], evaluation: Iterable[DataFile]) -> str | None:
    """Returns the message to refuse training with, if a training file holds evaluation samples."""
    held_out: dict[Hashable, list[DataFile]] = defaultdict(list)
    for file in evaluation:
        for origin in _origins(file):
            held_out[origin].append(file)
    for file in training:
        for origin in _origins(file):
            for other in held_out.get(origin, ()):
                if not _are_siblings(file, other):
                    cure = "Evaluate on other samples, or hold some out with --eval_fraction."
                    if file.schema.is_generated:
                        cure += " gen-data makes other samples with another --seed."
                    return (
                        f"the evaluation samples of {other.path} would be trained on: "
                        f"{file.path} has them too, or some of them. {cure}"
                    )
    return None


def _origins(file: DataFile) -> Iterator[Hashable]:
    """Yields names for the sets of samples that this file holds, or holds a part of."""
    if not file.samples:
        return
    yield file.content_id
    if file.shard:
        yield file.shard.set_id
    if file.schema.is_generated and not (file.shard and file.shard.index):
        # Files that were generated alike begin with the same samples, however many they have.
        schema = file.schema
        flags = sorted(item for item in schema.source.items() if item[0] != "global_batch_size")
        yield repr(flags), schema.slots, schema.nnz, schema.floats, schema.key_ranges


def _are_siblings(one: DataFile, other: DataFile) -> bool:
    """Returns whether the two files are different shards of one split."""
    a, b = one.shard, other.shard
    return bool(a and b and (a.set_id, a.count) == (b.set_id, b.count) and a.index != b.index)
