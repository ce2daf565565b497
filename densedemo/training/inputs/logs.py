"""Has all processes read logs as they are, through converted copies."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from densedemo import __version__
from densedemo.data.datafile import is_data_file
from densedemo.data.described import copies
from densedemo.data.described.recipe import Recipe, read_recipe
from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup

Part = tuple[Sequence[str], str | Sequence[str] | None]  # files or globs, and the rows to take


class Logs:
    """It holds its copies as long as it lasts. Its methods are collectives."""

    def __init__(
        self, comm: ProcessGroup, features: str | os.PathLike[str] | Mapping[str, Any] | None = None
    ) -> None:
        self._comm, self._features, self._copies = comm, features, list[copies.Copy]()

    def as_data_files(self, parts: Sequence[Part]) -> list[tuple[list[str], str]]:
        """For each part, the files to read and what to call them."""
        if self._features is None and not any(where for _, where in parts):
            return [(list(files), "") for files, _ in parts]
        found = self._comm.collectively(lambda: [self._plan(*part) for part in parts])
        self.make_copies()
        return found

    def copy_of(self, logs: Sequence[str], recipe: object, write: Callable[[str], object]) -> str:
        """The path that `make_copies` will fill."""
        self._copies.append(copies.Copy(logs, (__version__, recipe), write))
        return str(self._copies[-1].path)

    def make_copies(self) -> None:
        """On each host one process converts, and the others wait for it in a collective."""
        with watchdog.phase("converting the logs"):
            self._comm.gather(lambda: copies.remove_unused() if self._copies else None)
            for wait in (False, True):
                self._comm.gather(partial(self._make, wait))

    def _make(self, wait: bool) -> None:
        for copy in self._copies:
            copy.make(wait)

    def _plan(self, files: Sequence[str], where: Any) -> tuple[list[str], str]:
        tests, name = [where] if isinstance(where, str) else list(where or ()), ", ".join(files)
        if not files or self._features is None or any(map(is_data_file, expand(files))):
            if tests or (self._features is not None and not files and not self._copies):
                raise DenseDemoError(
                    "--where and --eval_where pick rows of logs that --features describes. Data files and "
                    "shards have been converted already: pass --where to `densedemo convert`."
                )
            return list(files), name
        recipe = read_recipe(self._features).joined_with(Recipe(where=tests))
        path = self.copy_of(files, msgspec.to_builtins(recipe), partial(_convert, files, recipe))
        return [path], name + f" where {' and '.join(recipe.where)}" * bool(recipe.where)


def _convert(files: Sequence[str], recipe: Recipe, output: str) -> None:
    from densedemo.data.convert.conversion import Options  # imports pyarrow
    from densedemo.data.described.conversion import convert

    convert(Options(files, output), recipe)
