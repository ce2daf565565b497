"""Opens the files that one process needs, and checks that all processes see the same data."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import TypedDict

from densedemo.data.batches.base import Peers
from densedemo.data.batches.overlap import check_no_file_beside_its_shards
from densedemo.data.compatibility import common_schema
from densedemo.data.format.datafile import DataFile, open_data_file
from densedemo.data.format.stored_schema import schema_from_json, schema_to_json
from densedemo.data.paths import expand, shard_path, shards_on_disk
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.hashing import salt


@dataclass
class FileSet:
    """Files to read one after another, or a set of shards to interleave."""

    name: str
    interleaved: bool
    sizes: list[int]  # samples in each file, opened here or not
    files: dict[int, DataFile]  # those opened here, by position
    schema: Schema
    content_ids: list[str]
    notes: list[str] = field(default_factory=list)

    def training_sizes(self, eval_fraction: float) -> list[int]:
        """Returns, for each file, how many of its first samples are trained on."""
        return [size - round(size * eval_fraction) for size in self.sizes]

    @property
    def identity(self) -> str:
        """A digest of the samples and their order, and not of the files' names. Checkpoints store it."""
        interleaved = self.interleaved and len(self.sizes) > 1
        return f"{salt(interleaved, *self.content_ids):016x}"


class _ShardSummary(TypedDict):
    """What the other processes need to know of a shard. It travels as JSON."""

    index: int
    path: str
    samples: int
    content: str
    schema: dict[str, object]
    set: list[object] | None
    misplaced: bool


def open_files(patterns: Sequence[str], peers: Peers, held_out: FileSet | None = None) -> FileSet:
    """Opens all these files in every process. If they are exactly one set of shards, it is interleaved.

    Files that are also in `held_out` are left out, unless none would remain.
    """
    files: list[DataFile] = []

    def open_all() -> list[str]:
        files.extend(open_data_file(path) for path in expand(patterns))
        check_no_file_beside_its_shards(files)
        return [file.content_id for file in files]

    name = ", ".join(patterns)
    seen = peers.gather(open_all)
    if any(content_ids != seen[0] for content_ids in seen):
        raise DenseDemoError(f"the workers see different data in {name}. Give all the same files.")
    notes = []
    evaluated = set(held_out.content_ids if held_out else ())
    shared = {file.path: None for file in files if file.samples and file.content_id in evaluated}
    if 0 < len(shared) < len(files):
        files = [file for file in files if file.path not in shared]
        notes.append(left_out_note(list(shared)))
    schema = common_schema({file.path: file.schema for file in files})
    shards = {file.shard.index: file for file in files if file.shard}
    sets = {(file.shard.set_id, file.shard.count) for file in files if file.shard}
    interleaved = False
    if len(sets) == 1 and len(shards) == len(files) > 1:
        ((_, count),) = sets
        interleaved = count == len(files)
        if interleaved:
            files = [shards[index] for index in range(count)]
        else:
            notes.append(
                f"{name} names {len(files)} of a set of {count} shards; reading them in turn."
            )
    sizes = [file.samples for file in files]
    contents = [file.content_id for file in files]
    return FileSet(name, interleaved, sizes, dict(enumerate(files)), schema, contents, notes)


def left_out_note(paths: Sequence[str]) -> str:
    """Returns the note that these files are not trained on."""
    others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return f"Training leaves out what is evaluated on: {paths[0]}{others}."


def open_shards(prefix: str, peers: Peers) -> FileSet:
    """Opens the shards `<prefix><i>.file`. Each process opens only those that it reads."""
    files: dict[int, DataFile] = {}

    def count_shards() -> int:
        present = shards_on_disk(prefix)
        if not present:
            raise _missing(prefix, peers.index)
        index = peers.index if peers.index in present else present[0]
        files[index] = probe = open_data_file(shard_path(prefix, index))
        # Files that record no set, such as the tutorial's, end at the highest number.
        return probe.shard.count if probe.shard else present[-1] + 1

    count = max(peers.gather(count_shards))

    def open_own() -> list[_ShardSummary]:
        own = peers.shards_to_read(count)
        for index in files.keys() - own:
            del files[index]
        for index in own:
            if not os.path.exists(shard_path(prefix, index)):
                raise _missing(prefix, index)
            files[index] = files.get(index) or open_data_file(shard_path(prefix, index))
        return [_summary(index, file) for index, file in files.items()]

    # Two processes may have opened the same shard, each its own copy.
    opened = sorted(chain(*peers.gather(open_own)), key=itemgetter("index"))
    for shard in opened:
        if shard["set"] != opened[0]["set"] or shard["misplaced"]:
            raise DenseDemoError(
                f"{shard['path']} is not shard {shard['index']} of the set that "
                f"{opened[0]['path']} belongs to. Run `densedemo split-data` again."
            )
    schema = common_schema({shard["path"]: schema_from_json(shard["schema"]) for shard in opened})
    shards = {shard["index"]: shard for shard in opened}.values()
    sizes = [shard["samples"] for shard in shards]
    contents = [shard["content"] for shard in shards]
    return FileSet(f"{prefix}*.file", True, sizes, files, schema, contents)


def _summary(index: int, file: DataFile) -> _ShardSummary:
    return {
        "index": index,
        "path": file.path,
        "samples": file.samples,
        "content": file.content_id,
        "schema": schema_to_json(file.schema),
        "set": [file.shard.set_id, file.shard.count] if file.shard else None,
        "misplaced": bool(file.shard and file.shard.index != index),
    }


def _missing(prefix: str, index: int) -> DenseDemoError:
    advice = "Copy it here, check the prefix, or run `densedemo split-data` again."
    if os.path.isfile(prefix):
        advice = f"{prefix} is a whole file: give it as --data_filename, without --data_splited=1."
    return DenseDemoError(f"the shard {shard_path(prefix, index)} is missing. {advice}")
