"""Finds the files of a log. A folder is a table, as Spark, Hive, DuckDB and pandas write it."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from densedemo.data.paths import expand_pattern, natural_order, refuse_repeats
from densedemo.errors import DenseDemoError
from densedemo.files import Location, locate
from densedemo.object_stores.paths import AccessDeniedError, Entry, ObjectPath, reaching

REQUESTS_AT_ONCE = 16  # for work that mostly waits for a store or a disk
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# In a folder, Spark and Hive pass over these names, at any depth.
_HIDDEN = re.compile(r"\..*|_[^=]*|.*_\$folder\$|.*\._COPYING_", re.DOTALL)
# A pattern is the user's own choice, so of its matches only what writers are known to leave goes.
_MARKER = re.compile(
    r"(.*/)?(_SUCCESS|_(common_)?metadata|_(started|committed)_[^/]*|\.[^/]*\.crc|_temporary(/.*)?"
    r"|[^/]*\._COPYING_)"
)
# These formats keep deleted and replaced rows in their files, which only their own log tells apart.
_TABLE_FORMATS = {
    r"_delta_log/": "a Delta Lake table",
    r"\.hoodie/": "a Hudi table",
    r"_spark_metadata/": "the output of a Spark stream",
    r"metadata/[^/]*\.metadata\.json$": "an Iceberg table",
    r"delete_delta_[0-9_]+/|base_[0-9]{7}[^/]*/": "a transactional table of Hive",
}
_TABLE_LOGS = ("_delta_log", ".hoodie", "_spark_metadata")  # the folders among those

Partition = tuple[tuple[str, str], ...]  # the names and values of folders such as `day=2024-05-01`


@dataclass(frozen=True)
class LogFile:
    """One file of a log.

    Attributes:
        path: its name or URL, as the user would write it.
        identity: it is the same for all names of the file.
        version: it changes when the file is written to.
        partition: the columns of its path below the folder that was named. They win over its own.
        outer_partition: those in the name that the user gave. They count only where it has no such
            column itself, since a folder called `user=ann` or `lr=0.1` may be no part of a table.
        is_part: whether it is a part of a table, and so may be empty or lack a column of the others.
    """

    path: str
    size: int
    identity: str
    version: str
    partition: Partition = ()
    outer_partition: Partition = ()
    is_part: bool = False

    @property
    def is_remote(self) -> bool:
        return isinstance(locate(self.path), ObjectPath)

    @contextmanager
    def open(self, buffering: int | None = None) -> Iterator[IO[bytes]]:
        """Yields the file's bytes. It has no name, from which a library might guess its format."""
        if isinstance(place := locate(self.path), ObjectPath):
            with (
                reaching(place),
                place.open() if buffering is None else place.open("rb", 0) as file,
            ):
                yield file
            return
        try:
            descriptor = os.open(place, os.O_RDONLY)
        except OSError as error:
            raise _unreadable(error) from error
        with open(descriptor, "rb") as file:
            yield file

    def start(self, length: int) -> bytes:
        """Returns the file's first bytes."""
        with self.open(buffering=0) as file:
            return file.read(length)


def find_logs(patterns: Sequence[str], repeats: bool = False) -> list[LogFile]:
    """Returns the files that these names, patterns and folders stand for, in order.

    Without `repeats`, a file that comes twice is refused.
    """
    names = [
        name
        for pattern in patterns
        for name in expand_pattern(pattern)
        if name == pattern or not _MARKER.fullmatch(name)
    ]
    if not names:
        raise DenseDemoError("the list of files is empty. Name at least one.")
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        files = list(chain(*threads.map(_files_at, names)))
    if not repeats:
        refuse_repeats((file.identity, file.path) for file in files)
    if not (files := [file for file in files if file.size or not file.is_part]):
        raise DenseDemoError(f"all files of {', '.join(patterns)} are empty. Check the name.")
    if [file.path for file in files] != list(patterns[:1]):  # One file by itself is what it is.
        _refuse_table_formats(", ".join(patterns), [f"{name}/" for name in names])
        for root in dict.fromkeys(chain(*map(_table_roots, names))):
            _refuse_table_formats(str(root), _signs_of_formats(root))
    return files


def _files_at(name: str) -> list[LogFile]:
    """Returns the one file of this name, or the parts of this folder."""
    if isinstance(place := locate(name), ObjectPath):
        if not (entry := place.entry()):
            raise DenseDemoError(f"{place.absence()}. Check the name.")
        if entry.is_file:
            return [_with_partition(_in_store(entry), name)]
        found = {
            str(e.path.key.relative_to(place.key)): e for e in place.entries(True) if e.is_file
        }
        return [_with_partition(_in_store(found[p]), name, p) for p in _parts(name, list(found))]
    try:
        if not os.path.isdir(name):
            return [_with_partition(_on_disk(name), name)]
        inside = [
            os.path.relpath(os.path.join(folder, file), name)
            for folder, _, files in os.walk(name, onerror=_unless_hidden, followlinks=True)
            for file in files
        ]
        parts = _parts(name, inside)
        return [_with_partition(_on_disk(os.path.join(name, p)), name, p) for p in parts]
    except OSError as error:
        raise _unreadable(error) from error


def _parts(folder: str, inside: list[str]) -> list[str]:
    """Returns those of a folder's files that hold its rows, in natural order."""
    _refuse_table_formats(folder, inside)
    if not (parts := [path for path in inside if not any(map(_HIDDEN.fullmatch, path.split("/")))]):
        raise DenseDemoError(f"the folder {folder} holds no file with rows. Check the name.")
    return sorted(parts, key=natural_order)


def _refuse_table_formats(folder: str, inside: Sequence[str]) -> None:
    for pattern, kind in _TABLE_FORMATS.items():
        if any(map(re.compile(f"(?:^|/)(?:{pattern})").search, inside)):
            raise DenseDemoError(
                f"{folder} is {kind}, whose files also hold rows that were deleted or replaced. Write "
                "its current rows out as plain Parquet."
            )


def _table_roots(name: str) -> list[Location]:
    """Returns where the table of a file or a partition may be. Iceberg keeps its rows under `data`."""
    place = locate(name)
    root = (place if isinstance(place, ObjectPath) else Path(os.path.abspath(place))).parent
    while "=" in root.name:
        root = root.parent
    return [root, root.parent] if root.name == "data" else [root]


def _signs_of_formats(root: Location) -> list[str]:
    """Returns the paths in a folder that may show its table format, without listing its rows' files."""
    logs = [f"{log}/" for log in _TABLE_LOGS if _names_in(root / log)]
    return logs + [f"metadata/{name}" for name in _names_in(root / "metadata")]


def _names_in(folder: Location) -> list[str]:
    """A user may lack the right to list what lies beside the files that they have named."""
    with suppress(OSError, AccessDeniedError):
        if isinstance(folder, ObjectPath):
            return [entry.path.name for entry in folder.files()]
        return os.listdir(folder)
    return []


def _unless_hidden(error: OSError) -> None:
    """Stops at a folder that cannot be listed, since its rows would be missing without a word."""
    if not _HIDDEN.fullmatch(os.path.basename(error.filename)):
        raise error


def _on_disk(path: str) -> LogFile:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DenseDemoError(
            f"{path} is a pipe or a device. Save its rows to a file, and name that."
        )
    real = os.path.realpath(path)
    identity = f"{status.st_dev}:{status.st_ino}" if status.st_ino else real  # Some have no inodes.
    version = f"{real} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return LogFile(path, status.st_size, identity, version)


def _in_store(entry: Entry) -> LogFile:
    url = str(entry.path)
    return LogFile(url, entry.size, url, f"{url} {entry.size} {entry.modified}")


def _with_partition(file: LogFile, name: str, inside: str = "") -> LogFile:
    """Adds the columns of the path of a file that has this `name`, or lies `inside` a folder of that name."""
    outer = _columns_in(name if inside else os.path.dirname(name))
    inner = _columns_in(os.path.dirname(inside))
    return replace(file, partition=inner, outer_partition=outer, is_part=bool(inside or outer))


def _columns_in(folders: str) -> Partition:
    """Writers escape the special characters of names and values as URLs do."""
    partition = {}
    for folder in folders.split("/"):
        name, is_column, value = (unquote(text) for text in folder.partition("="))
        if name and is_column:
            partition[name] = "" if value == _NULL_PARTITION else value
    return tuple(partition.items())


def _unreadable(error: OSError) -> DenseDemoError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return DenseDemoError(f"{error.filename} does not exist. Check the name.")
    return DenseDemoError(f"cannot read {error.filename}: {error.strerror}. Check its rights.")
