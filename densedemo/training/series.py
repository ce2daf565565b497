"""One job's checkpoints in one folder: claiming the folder, resuming, adding to it, and when to."""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
from filelock import FileLock, Timeout

from densedemo.checkpoint import state
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding.engines.base import active_engine
from densedemo.embedding.optimizer import Optimizer
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path, writing
from densedemo.runtime import watchdog

_SECONDS_TO_APPEAR = 5  # a network file system shows a new file late
_SECONDS_FOR_THE_LOCK = 15  # the workers of a killed job take a moment to go
_locks: dict[tuple[int, int], FileLock] = {}  # by device and inode; held until the process ends


class Series:
    """Every process makes one and calls the same methods.

    Attributes:
        newest: the checkpoint that this job last wrote or resumed from.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._cluster = active_engine().cluster
        self.directory = self._cluster.collectively(lambda: local_path(directory))
        self.newest: Path | None = None
        self._damaged: list[Path] = []
        self._claimed = False

    def claim(self) -> None:
        """Checks that all processes can write one and the same folder, and that no other job does."""
        if self._claimed:
            return
        directory, cluster = self.directory, self._cluster

        def begin() -> str:
            if folder.is_checkpoint(directory):
                raise DenseDemoError(
                    f"{directory} is one checkpoint. Name the folder that holds it."
                )
            with writing(directory):
                directory.mkdir(parents=True, exist_ok=True)
                _lock(directory)
            return folder.begin(directory).name

        probe = directory / state.on_first(cluster, begin)

        def write_probe() -> None:
            deadline = time.monotonic() + _SECONDS_TO_APPEAR
            with writing(directory):
                while not (directory.is_dir() and probe.name in os.listdir(directory)):
                    if time.monotonic() > deadline:
                        raise DenseDemoError(
                            f"{directory} is not the folder that worker 0 sees. Put checkpoints on "
                            "a file system that all hosts share."
                        )
                    time.sleep(0.1)
                (probe / secrets.token_hex(8)).write_text("writable")

        try:
            cluster.gather(write_probe)
        except SharedError:
            folder.abandon(probe)
            raise
        state.on_first(cluster, lambda: folder.abandon(probe))
        self._claimed = True

    def refuse_others(self, cure: str) -> None:
        """Refuses a folder with a checkpoint beyond where this job stands."""

        def check() -> None:
            found = [p for p in folder.checkpoints_in(self.directory) if p not in self._damaged]
            if found and not (self.newest and folder.order(found[0]) <= folder.order(self.newest)):
                raise DenseDemoError(
                    f"{self.directory} already holds checkpoints, up to {found[0].name}. {cure}, or "
                    "name another folder."
                )

        state.on_first(self._cluster, check)

    def find(self) -> Checkpoint | None:
        """The newest whole checkpoint, which the job then continues."""
        with watchdog.phase("checking a checkpoint"):
            checkpoint, self._damaged = state.find(self.directory)
        in_series = checkpoint and checkpoint.path != self.directory
        self.newest = checkpoint.path if checkpoint and in_series else None
        return checkpoint

    def best_value(self, metric: str) -> float | None:
        return state.on_first(self._cluster, lambda: folder.best_in(self.directory, metric)[1])

    def add(
        self,
        model: keras.Model,
        optimizer: Optimizer | None,
        step: int,
        notes: Mapping[str, Any],
        data_arrays: Mapping[str, np.ndarray],
        keep: int | None,
        keep_best: str | None,
    ) -> Path:
        with watchdog.phase("saving a checkpoint"):
            self.claim()
            self.refuse_others("Restore it first")
            if self.newest and step < folder.step_of(self.newest):
                raise SharedError(f"step {step} comes before {self.newest}. Name another folder.")
            state.on_first(self._cluster, lambda: list(map(folder.set_aside, self._damaged)))
            self._damaged = []
            metrics = state.on_first(  # a step that is saved again keeps those that it had
                self._cluster,
                lambda: notes.get("metrics") or folder.metrics_at(self.directory, step),
            )
            notes = {**notes, "metrics": metrics}
            self.newest = state.write(self.directory, model, optimizer, step, notes, data_arrays)
            state.on_first(self._cluster, lambda: folder.prune(self.directory, keep, keep_best))
        return self.newest


class Timetable:
    """When the next periodic checkpoint is due. `seconds` must be the same in all processes."""

    def __init__(self, steps: int | None, minutes: float | None) -> None:
        self._steps, self._minutes, self._saved_at = steps, minutes, 0.0

    def is_due(self, step: int, seconds: float) -> bool:
        late = self._minutes and seconds - self._saved_at >= 60 * self._minutes
        return bool(late or (self._steps and step % self._steps == 0))

    def saved(self, seconds: float) -> None:
        self._saved_at = seconds


def _lock(directory: Path) -> None:
    (path := (directory / ".lock").resolve()).touch()
    file = path.stat()
    lock = _locks.setdefault((file.st_dev, file.st_ino), FileLock(path, thread_local=False))
    try:
        with suppress(NotImplementedError):  # a file system without locks
            lock.acquire(_SECONDS_FOR_THE_LOCK)
    except Timeout as error:
        raise DenseDemoError(
            f"another running job saves to {directory}. End it, or name another folder."
        ) from error
