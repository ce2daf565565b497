"""Turns the names, lists and patterns that a user types into the names of files."""

import glob
import os
import re
from collections.abc import Hashable, Iterable, Sequence

import bracex
import wcmatch.glob

from densedemo import limits
from densedemo.errors import DenseDemoError
from densedemo.files import locate
from densedemo.object_stores.paths import ObjectPath, refuse_credentials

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
    paths = [path for pattern in patterns for path in expand_pattern(pattern)]
    if not paths:
        raise DenseDemoError("the list of files is empty. Name at least one.")
    if not repeats:
        refuse_repeats(
            (_identity(path), path) for path in paths if _is_url(path) or os.path.exists(path)
        )
    return paths


def expand_pattern(pattern: str) -> list[str]:
    """Returns the names that one name, pattern or comma-separated list stands for."""
    refuse_credentials(pattern)
    pattern = os.path.expanduser(pattern)
    if _exists(pattern):
        return [pattern]
    if len(items := _list_items(pattern)) > 1:
        listed = (path for item in items if item for path in expand_pattern(item))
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


def absolute(name: str) -> str:
    """Returns a path or a URL that means the same from any working directory."""
    return name if _is_url(name) else os.path.join(os.getcwd(), os.path.expanduser(name))


def absolute_patterns(patterns: Sequence[str]) -> list[str]:
    """Does the same for what `expand` takes. A list is split at its commas."""
    anchored = []
    for pattern in map(os.path.expanduser, patterns):
        is_one = len(_list_items(pattern)) == 1 or _matches(pattern)
        for item in map(
            os.path.expanduser, filter(None, [pattern] if is_one else _list_items(pattern))
        ):
            is_name = _is_url(item) or os.path.exists(item)
            anchored.append(
                absolute(item) if is_name else os.path.join(glob.escape(os.getcwd()), item)
            )
    return anchored


def refuse_repeats(files: Iterable[tuple[Hashable, str]]) -> None:
    """Refuses two names that stand for one file. Each comes after what identifies its file."""
    first_names: dict[Hashable, str] = {}
    for identity, path in files:
        if first := first_names.get(identity):
            also = "" if first == path else f", once as {path}"
            raise DenseDemoError(
                f"{first} is named twice{also}, so its rows would count twice. Name each file "
                "once, and check whether two patterns match it."
            )
        first_names[identity] = path


def natural_order(path: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts day_2 before day_10, and day_01 before day_1."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path


def _is_url(name: str) -> bool:
    """Returns whether a name is one URL of an object store, and not a list of them."""
    return (
        name.count("://") == 1 and not os.path.exists(name) and isinstance(locate(name), ObjectPath)
    )


def _exists(name: str) -> bool:
    return locate(name).exists() if _is_url(name) else os.path.exists(name)


def _identity(path: str) -> Hashable:
    if _is_url(path):
        return locate(path)
    status = os.stat(path)  # some file systems number no inodes
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _matches(word: str) -> list[str]:
    if _exists(word):
        return [word]
    if _is_url(word) and (pattern := ObjectPath.parse(word)):
        found = list(map(str, _matches_in_store(pattern))) if glob.escape(word) != word else []
    else:
        found = wcmatch.glob.glob(word, flags=wcmatch.glob.GLOBSTAR)
    return sorted(found, key=natural_order)


def _matches_in_store(pattern: ObjectPath) -> list[ObjectPath]:
    """Lists only those folders that the pattern leads through, up to any `**`."""
    if glob.escape(str(pattern.key)) == str(pattern.key):
        return [pattern]
    top = pattern
    while "**" in str(top.parent.key):
        top = top.parent
    return [
        entry.path
        for folder in _matches_in_store(top.parent)
        for entry in folder.entries(recursive="**" in top.name)
        if wcmatch.glob.globmatch(
            str(entry.path.key), str(pattern.key), flags=wcmatch.glob.GLOBSTAR
        )
    ]


def _list_items(pattern: str) -> list[str]:
    """Splits a list at the commas that are not part of a pattern."""
    items: list[str] = []
    for piece in _SEPARATING_COMMA.split(pattern):
        if items and items[-1].count("{") > items[-1].count("}"):
            items[-1] += f",{piece}"
        else:
            items.append(piece)
    return items
