"""Lets all processes train on logs as they are, through converted copies in the cache."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from densedemo import __version__
from densedemo.data.batches.fileset import left_out_note
from densedemo.data.converters import cache
from densedemo.data.converters.feature_config import FeatureConfig, read_feature_config
from densedemo.data.format.datafile import is_data_file
from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup

Where = str | Sequence[str] | None  # the tests that pick rows
Part = tuple[Sequence[str], Where]  # files or globs, and the rows to take


class Logs:
    """The logs of one Reader. It holds their copies for as long as it lasts."""

    def __init__(
        self,
        comm: ProcessGroup,
        features: str | os.PathLike[str] | Mapping[str, object] | None = None,
    ) -> None:
        self._comm, self._features = comm, features
        self._copies: list[cache.CachedCopy] = []
        self.notes: list[str] = []  # for the user

    def as_data_files(self, training: Part, evaluation: Part) -> list[tuple[list[str], str]]:
        """Returns the data files to read and what to call them, for training and for evaluation.

        Rows of logs that are evaluated on are left out of the training. It is a collective.
        """
        if self._features is None and not (training[1] or evaluation[1]):
            return [(list(files), "") for files, _ in (training, evaluation)]
        plans = self._comm.collectively(
            lambda: [self._plan(*training, evaluation), self._plan(*evaluation)]
        )
        self.make_copies()
        return plans

    def copy_of(self, logs: Sequence[str], settings: object, write: Callable[[str], object]) -> str:
        """Returns the path of a copy that `make_copies` will fill. See `cache.CachedCopy`."""
        self._copies.append(cache.CachedCopy(logs, (__version__, settings), write))
        return str(self._copies[-1].path)

    def make_copies(self) -> None:
        """Converts the logs in one process of each host, while the others wait. It is a collective."""
        with watchdog.phase("converting the logs"):
            self._comm.gather(lambda: cache.remove_unused() if self._copies else None)
            for wait in (False, True):
                self._comm.gather(partial(self._make, wait))

    def _make(self, wait: bool) -> None:
        for copy in self._copies:
            copy.make(wait)

    def _plan(
        self, files: Sequence[str], where: Where, evaluation: Part = ((), None)
    ) -> tuple[list[str], str]:
        """Returns the data files for one part, some of which are yet to be made, and their name."""
        tests, name = _tests(where), ", ".join(files)
        if not files or self._features is None or any(map(is_data_file, expand(files))):
            if tests or (self._features is not None and not files and not self._copies):
                raise DenseDemoError(
                    "--where and --eval_where pick rows of logs that --features describes. Data files and "
                    "shards have been converted already: pass --where to `densedemo convert`."
                )
            return list(files), name
        config = read_feature_config(self._features).joined_with(FeatureConfig(where=tests))
        if config.where:
            name += f" where {' and '.join(config.where)}"
        logs, eval_tests = expand(files), _tests(evaluation[1])
        evaluated = expand(evaluation[0]) if evaluation[0] else []
        shared = _also_among(logs, evaluated)
        held_out = dict.fromkeys(shared, eval_tests) if eval_tests else {}
        if held_out and not tests:
            name += " without the evaluation rows"
        elif shared and not eval_tests:
            logs = self._without(
                logs, shared, is_all_evaluated=not tests and len(evaluated) == len(shared)
            )
        settings = msgspec.to_builtins(config), [held_out.get(log) for log in logs]
        return [self.copy_of(logs, settings, partial(_convert, logs, config, held_out))], name

    def _without(self, logs: list[str], shared: list[str], is_all_evaluated: bool) -> list[str]:
        """Returns the logs that are not evaluated on as a whole."""
        if len(shared) < len(logs):
            self.notes.append(left_out_note(shared))
            left_out = set(shared)
            return [log for log in logs if log not in left_out]
        if is_all_evaluated:  # as for a data file that is named as both, only training is refused
            return logs
        raise DenseDemoError(
            f"all rows of {shared[0]} are evaluated on, so none is left to train on. Pick the "
            "evaluation rows with --eval_where."
        )


def _also_among(logs: list[str], others: list[str]) -> list[str]:
    """Returns the logs that are one of the others, or a copy of one."""
    by_size = defaultdict(list)
    for other in filter(os.path.isfile, others):
        by_size[os.path.getsize(other)].append(other)
    return [
        log
        for log in filter(os.path.isfile, logs)
        if any(
            os.path.samefile(log, other) or filecmp.cmp(log, other, shallow=False)
            for other in by_size[os.path.getsize(log)]
        )
    ]


def _tests(where: Where) -> list[str]:
    return [where] if isinstance(where, str) else list(where or ())


def _convert(
    files: Sequence[str], config: FeatureConfig, held_out: Mapping[str, Sequence[str]], output: str
) -> None:
    from densedemo.data.converters.conversion import Options  # imports pyarrow
    from densedemo.data.converters.table import convert

    convert(Options(files, output, held_out=held_out), config)
