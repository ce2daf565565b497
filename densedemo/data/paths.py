"""From what a user typed to the names of files."""

import glob
import os
import re
from collections.abc import Sequence

from densedemo.errors import DenseDemoError


def shard_path(prefix: str, index: int) -> str:
    return f"{prefix}{index}.file"


def shards_on_disk(prefix: str) -> list[int]:
    """The numbers of the shards with this prefix that this machine can see."""
    tail = re.compile(re.escape(os.path.basename(prefix)) + r"(0|[1-9][0-9]*)\.file")
    names = map(os.path.basename, glob.glob(f"{glob.escape(prefix)}*.file"))
    return sorted(int(match[1]) for name in names if (match := tail.fullmatch(name)))


def expand(patterns: Sequence[str]) -> list[str]:
    """Expands comma-separated lists and globs. A file that has the very name always wins."""
    paths = []
    for pattern in patterns:
        if os.path.exists(pattern):
            paths.append(pattern)
        elif "," in pattern:
            paths += expand([part for part in pattern.split(",") if part])
        elif glob.escape(pattern) == pattern:
            paths.append(os.path.expanduser(pattern))
        elif matches := glob.glob(os.path.expanduser(pattern)):
            paths += sorted(matches, key=_natural_order)
        else:
            raise DenseDemoError(f"no file matches {pattern}. Check the pattern and the folder.")
    if not paths:
        raise DenseDemoError("the list of files is empty. Name at least one.")
    return paths


def _natural_order(path: str) -> list[str | int]:
    """Puts day_2 before day_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
