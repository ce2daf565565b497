"""The files that a user has named, as one table."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

from densedemo.data.sources.columnar import columnar_source
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.listing import LogFile
from densedemo.data.sources.source import Source
from densedemo.data.sources.text import TextSource
from densedemo.data.sources.tfrecord import tfrecord_source
from densedemo.errors import DenseDemoError
from densedemo.object_stores.paths import StoreError

_START_BYTES = 4096


class Log:
    """Opens the files of a log, and knows which columns any of them has."""

    def __init__(self, files: Sequence[LogFile], hints: Hints, encoding: str | None) -> None:
        self.files, self._hints, self._encoding = files, hints, encoding
        self._has: dict[str, bool] = {}
        self._searching = threading.Lock()

    def open(self, file: LogFile) -> Source | None:
        """Opens a file, whose format is told from its content. A part that holds nothing gives None."""
        start = file.start(_START_BYTES)
        source = (
            columnar_source(file, start)
            or tfrecord_source(file, start)
            or TextSource(file, self._hints, self._encoding)
        )
        if source.width and (source.header or source.first_cells(0)):
            return source
        if file.is_part:
            return None
        raise DenseDemoError(
            f"{file.path} is empty: it has no rows. Check the name, or copy it again."
        )

    def first(self) -> Source:
        """Returns the first file that holds anything."""
        for source in filter(None, map(self.open, self.files)):
            return source
        raise DenseDemoError(f"{self.files[0].path} and all other parts are empty. Check the name.")

    def open_if_sound(self, file: LogFile) -> Source | None:
        """Opens a file, and passes over one that cannot be read, because `--where` may leave it out."""
        try:
            return self.open(file)
        except StoreError:
            raise
        except DenseDemoError:
            return None

    def newest_first(self) -> Iterator[Source]:
        """Yields the files from the last, which has the columns that were added later."""
        return filter(None, map(self.open_if_sound, reversed(self.files)))

    def having(self, name: str) -> Iterator[tuple[Source, int]]:
        """Yields the files that have this column, newest first, each with the column's index."""
        for source in self.newest_first():
            with suppress(LookupError):
                yield source, source.index_of(name)

    def has_column(self, name: str) -> bool:
        with self._searching:
            if name not in self._has:
                self._has[name] = any(self.having(name))
            return self._has[name]

    def check_lacking(self, source: Source, used: Sequence[int] = ()) -> None:
        """Refuses a column that this part was asked for and that no part has, and a part without any."""
        for name, message in source.lacks.items():
            if not self.has_column(name):
                raise DenseDemoError(message)
        if source.lacks and source.has_rows and used and all(map(source.is_constant, used)):
            raise DenseDemoError(
                f"{next(iter(source.lacks.values()))} It has none of the columns that are used, so it is "
                "hardly a part of this table. Move it away, or name the parts by a pattern."
            )
