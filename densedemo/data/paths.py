"""Turns the names, lists and patterns that a user types into the names of files."""

import glob
import os
import re
from collections.abc import Sequence

import bracex
import wcmatch.glob

from densedemo import limits
from densedemo.errors import DenseDemoError

_SEPARATING_COMMA = re.compile(r",(?![^\[]*\])")  # one that is not between brackets


def shard_path(prefix: str, index: int) -> str:
    return f"{prefix}{index}.file"


def shards_on_disk(prefix: str) -> list[int]:
    """Returns the numbers of the shards with this prefix that this machine can see."""
    tail = re.compile(re.escape(os.path.basename(prefix)) + r"(0|[1-9][0-9]*)\.file")
    names = map(os.path.basename, glob.glob(f"{glob.escape(prefix)}*.file"))
    return sorted(int(match[1]) for name in names if (match := tail.fullmatch(name)))


def expand(patterns: Sequence[str], repeats: bool = False) -> list[str]:
    """Returns the files that these names, patterns and comma-separated lists stand for.

    Patterns match as in bash with `globstar`, but a file that has the very name always wins.
    Without `repeats`, a file that comes twice is refused.
    """
    paths = [path for pattern in patterns for path in _expand(os.path.expanduser(pattern))]
    if not paths:
        raise DenseDemoError("the list of files is empty. Name at least one.")
    if not repeats:
        _refuse_repeats(paths)
    return paths


def _expand(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    if len(items := _list_items(pattern)) > 1:
        listed = (path for item in items if item for path in _expand(os.path.expanduser(item)))
        return _matches(pattern) or list(listed)  # a folder's name may have a comma
    try:
        words = bracex.expand(pattern, keep_escapes=True, limit=limits.NAMES.most)
    except (bracex.ExpansionLimitException, RecursionError) as error:
        raise DenseDemoError(
            f"{pattern} passes the limit of {limits.NAMES.most:,} {limits.NAMES.of}. Use * instead."
        ) from error
    paths = []
    for word in words:
        if not (found := _matches(word)) and glob.escape(word) != word:
            raise DenseDemoError(f"no file matches {word}. Check the pattern and the folder.")
        paths += found or [word]
    return paths


def _matches(word: str) -> list[str]:
    if os.path.exists(word):
        return [word]
    return sorted(wcmatch.glob.glob(word, flags=wcmatch.glob.GLOBSTAR), key=_natural_order)


def _list_items(pattern: str) -> list[str]:
    """Splits a list at the commas that are not part of a pattern."""
    items: list[str] = []
    for piece in _SEPARATING_COMMA.split(pattern):
        if items and items[-1].count("{") > items[-1].count("}"):
            items[-1] += f",{piece}"
        else:
            items.append(piece)
    return items


def _refuse_repeats(paths: Sequence[str]) -> None:
    first_names: dict[object, str] = {}
    for path in filter(os.path.exists, paths):
        status = os.stat(path)  # some file systems number no inodes
        identity = (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
        if first := first_names.get(identity):
            also = "" if first == path else f", once as {path}"
            raise DenseDemoError(
                f"{first} is named twice{also}, so its rows would count twice. Name each file "
                "once, and check whether two patterns match it."
            )
        first_names[identity] = path


def _natural_order(path: str) -> list[str | int]:
    """Returns a sort key that puts day_2 before day_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))]
