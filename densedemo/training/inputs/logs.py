"""Lets all processes read logs, and data files in object stores, through copies in the cache."""

import functools
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import msgspec

from densedemo import console
from densedemo.data.batches.fileset import left_out_note
from densedemo.data.format.datafile import FOR_LOGS, is_data_file
from densedemo.data.paths import expand
from densedemo.data.sources.listing import LogFile, find_logs
from densedemo.errors import DenseDemoError
from densedemo.files import locate
from densedemo.object_stores.paths import ObjectPath
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.process import current_launch

if TYPE_CHECKING:  # These import pyarrow, which a job on data files does without.
    from densedemo.data.converters.cache import Cache
    from densedemo.data.converters.cached_logs import Copy
    from densedemo.data.converters.table import TableConversion

Where = str | Sequence[str] | None  # the tests that pick rows
Selection = tuple[Sequence[str], Where]  # files, patterns or folders, and the rows to take
_START_BYTES = 1 << 16


class LogCopies:
    """The copies of one Reader's logs. It holds them for as long as it lasts.

    Its copies of logs have the `kept_columns` too.
    """

    def __init__(
        self,
        comm: ProcessGroup,
        features: str | os.PathLike[str] | Mapping[str, object] | None = None,
        kept_columns: Sequence[str] = (),
    ) -> None:
        self._comm, self._features, self.kept_columns = comm, features, kept_columns
        self.has_logs = False  # whether any of the copies is that of a log
        self._copies: list[Copy] = []
        self.notes: list[str] = []  # for the user

    def as_data_files(
        self, training: Selection, evaluation: Selection
    ) -> list[tuple[list[str], str]]:
        """Returns the data files to read and what to call them, for training and for evaluation.

        Rows of logs that are evaluated on are left out of the training. It is a collective.
        """
        has_urls = any("://" in name for name in (*training[0], *evaluation[0]))
        if self._features is None and not (training[1] or evaluation[1] or has_urls):
            return [(list(files), "") for files, _ in (training, evaluation)]
        with watchdog.phase("listing the logs"):
            plans = self._comm.collectively(
                lambda: [self._plan(*training, evaluation), self._plan(*evaluation)]
            )
        self.make_copies()
        return plans

    def converted(self, table: "TableConversion", settings: object) -> str:
        """Returns the path of a log's copy, which `make_copies` will fill. See `ConvertedLog`."""
        from densedemo.data.converters.cached_logs import ConvertedLog

        self.has_logs = True
        return self._add(ConvertedLog(self._cache, table, settings))

    def on_disk(self, data_file: str) -> str:
        """Returns a data file's path, or if it is in an object store, that of a copy for `make_copies`."""
        if not isinstance(place := locate(data_file), ObjectPath):
            return data_file
        from densedemo.data.converters.cached_logs import DownloadedFile

        if not is_data_file(data_file):
            find_logs([data_file])  # It says so if there is no such file.
            raise DenseDemoError(f"{data_file} is not a densedemo data file. {FOR_LOGS}")
        return self._add(DownloadedFile(self._cache, place, find_logs([data_file])[0]))

    def make_copies(self) -> None:
        """Makes the copies. Processes that share a cache share the work. It is a collective."""
        comm, copies, processes = self._comm, self._copies, current_launch().local_size

        def for_each(work: Callable[["Copy"], object]) -> None:
            comm.collectively(lambda: list(map(work, copies)))

        with watchdog.phase("converting the logs"):
            for_each(lambda copy: self._cache.hold(copy.entries()))
            comm.collectively(lambda: self._cache.evict() if copies else None)
            for_each(lambda copy: copy.entry.remove_if_damaged(wait=False))
            for_each(lambda copy: copy.share(processes, comm.is_first, watchdog.progressed))
            for_each(lambda copy: copy.finish(comm.is_first, watchdog.progressed))
            warning = comm.collectively(lambda: self._cache.evict() if copies else None)
        if warning and comm.is_first:
            console.warn(warning)

    @functools.cached_property
    def _cache(self) -> "Cache":
        from densedemo.data.converters.cache import Cache

        return Cache()

    def _add(self, copy: "Copy") -> str:
        self._copies.append(copy)
        return str(copy.entry.path)

    def _plan(
        self, names: Sequence[str], where: Where, evaluation: Selection = ((), None)
    ) -> tuple[list[str], str]:
        """Returns the data files of one selection, some of which are yet to be made, and their name."""
        tests, title = _tests(where), ", ".join(names)
        logs = find_logs(names) if names and self._features is not None else []
        if self._features is None or not logs or are_data_files(logs):
            if tests or (self._features is not None and not names and not self._copies):
                raise DenseDemoError(
                    "--where and --eval_where pick rows of logs that --features describes. Data files and "
                    "shards have been converted already: pass --where to `densedemo convert`."
                )
            return list(map(self.on_disk, expand(names) if names else ())), title
        from densedemo.data.converters import table
        from densedemo.data.converters.conversion import Options
        from densedemo.data.converters.feature_config import FeatureConfig, read_feature_config

        config = read_feature_config(self._features).joined_with(FeatureConfig(where=tests))
        if config.where:
            title += f" where {' and '.join(config.where)}"
        eval_tests = _tests(evaluation[1])
        evaluated = (
            logs if evaluation[0] == names else find_logs(evaluation[0]) if evaluation[0] else []
        )
        shared = _also_among(logs, evaluated)
        held_out = {file.path: eval_tests for file in shared if eval_tests}
        if held_out and not tests:
            title += " without the evaluation rows"
        elif shared and not eval_tests:
            logs = self._without(
                logs, shared, is_all_evaluated=not tests and len(evaluated) == len(shared)
            )
        options = Options(names, files=logs, held_out=held_out, kept_columns=self.kept_columns)
        conversion = table.by_config(options, config)
        # A part's copy goes by the tests that its own rows must pass, so a sliding window reuses it.
        settings = msgspec.structs.replace(config, where=[]), self.kept_columns
        return [self.converted(conversion, settings)], title

    def _without(
        self, logs: list[LogFile], shared: list[LogFile], is_all_evaluated: bool
    ) -> list[LogFile]:
        """Returns the logs that are not evaluated on as a whole."""
        if len(shared) < len(logs):
            self.notes.append(left_out_note([file.path for file in shared]))
            left_out = set(shared)
            return [log for log in logs if log not in left_out]
        if is_all_evaluated:  # as for a data file that is named as both, only training is refused
            return logs
        raise DenseDemoError(
            f"all rows of {shared[0].path} are evaluated on, so none is left to train on. Pick the "
            "evaluation rows with --eval_where."
        )


def are_data_files(files: Sequence[LogFile]) -> bool:
    """Returns whether these are data files and no logs. Of many parts or objects, it asks only the first."""
    others = (file for file in files[1:] if not (file.is_part or file.is_remote))
    return any(is_data_file(file.path) for file in (files[0], *others))


def _also_among(logs: list[LogFile], others: list[LogFile]) -> list[LogFile]:
    """Returns the files that are one of the others, or a copy of one."""
    identities, alike = {other.identity for other in others}, defaultdict(list)
    for other in others:
        alike[other.size].append(other)

    @functools.cache
    def digest(file: LogFile, is_whole: bool) -> bytes:
        if not is_whole:
            return hashlib.sha256(file.start(_START_BYTES)).digest()
        with file.open() as stream:
            return hashlib.file_digest(cast(io.BufferedReader, stream), "sha256").digest()

    def is_copy(log: LogFile, other: LogFile) -> bool:
        return all(digest(log, is_whole) == digest(other, is_whole) for is_whole in (False, True))

    return [
        log
        for log in logs
        if log.identity in identities or any(is_copy(log, o) for o in alike[log.size])
    ]


def _tests(where: Where) -> list[str]:
    return [where] if isinstance(where, str) else list(where or ())
