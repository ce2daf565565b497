"""A directory of checkpoints, as all processes of a job see it. Every function is a collective."""

import os
import secrets
import time
from pathlib import Path

from densedemo import console
from densedemo.checkpoint.chain import Chain
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.manifest import DamagedError, stated_checksum
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import local_path, writing
from densedemo.runtime import watchdog
from densedemo.runtime.folder_locks import lock_folder
from densedemo.runtime.group import ProcessGroup

_SECONDS_TO_APPEAR = 5  # a network file system shows a new file late


class CheckpointDirectory:
    """The folder that one model saves to or resumes from. It knows which checkpoints are that model's."""

    def __init__(self, comm: ProcessGroup, path: str | os.PathLike[str]) -> None:
        self._comm, self.path = comm, comm.collectively(lambda: local_path(path))
        self.newest: Path | None = None  # that this job wrote or resumed from
        # What tells the optimizer that `newest` was saved with, while the model goes on from there.
        self.saved_with: object = None
        self._own: dict[str, int | None] = {}  # checksums by name, in the first process
        self._damaged: list[Path] = []
        self._locked, self.chain = False, Chain()

    def lock(self) -> None:
        """Checks that all processes can write one and the same folder, and that no other job does."""
        if self._locked:
            return
        directory, comm = self.path, self._comm

        def begin() -> str:
            if folder.is_checkpoint(directory):
                raise DenseDemoError(
                    f"{directory} is one checkpoint. Name the folder that holds it."
                )
            lock_folder(directory)
            return folder.begin(directory).name

        probe = directory / comm.on_first(begin)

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
            comm.gather(write_probe)
        except SharedError:
            folder.abandon(probe)
            raise
        comm.on_first(lambda: folder.abandon(probe))
        self._locked = True

    def refuse_others(self, cure: str) -> None:
        """Refuses a folder with a checkpoint that the model has neither written nor gone on from."""

        def check() -> None:
            damaged = {path.name for path in self._damaged}
            for path in folder.checkpoints_in(self.path):
                if path.name not in damaged and not self._is_own(path):
                    raise DenseDemoError(
                        f"{self.path} already holds checkpoints, up to {path.name}, that this model "
                        f"has neither saved nor restored. {cure}, or name another folder."
                    )

        self._comm.on_first(check)

    def find(self) -> Checkpoint | None:
        """The newest whole checkpoint. To go on from it, call `continue_from`."""
        with watchdog.phase("checking a checkpoint"):
            checkpoint, self._damaged = _find_whole(self._comm, self.path)
        self.newest = self.newest if checkpoint else None
        return checkpoint

    def continue_from(self, name: str) -> None:
        """The model has the state of this checkpoint, so that and all older ones count as its own."""
        self.newest = newest = self.path / name

        def note() -> None:
            self._own = {
                path.name: stated_checksum(path)
                for path in folder.checkpoints_in(self.path)
                if folder.order(path) <= folder.order(newest)
            }

        self._comm.on_first(note)

    def add(self, path: Path, crc32: int, saved_with: object) -> None:
        """Notes a checkpoint that the model has written. It is no collective."""
        self.newest, self.saved_with, self._own[path.name] = path, saved_with, crc32
        self.chain.complete(path, crc32)

    def _is_own(self, path: Path) -> bool:
        """The name alone does not tell, as the folder may have been emptied and filled again."""
        if path.name not in self._own:
            return False
        return stated_checksum(path) == self._own[path.name] or folder.has_damaged_manifest(path)

    def prepare_to_save(self, step: int) -> None:
        self.lock()
        self.refuse_others("Restore the newest into it first")
        if self.newest and step < folder.step_of(self.newest):
            raise SharedError(f"step {step} comes before {self.newest}. Name another folder.")
        self._comm.on_first(lambda: list(map(folder.set_aside, self._damaged)))
        self._damaged = []


def open_checkpoint(comm: ProcessGroup, path: str) -> Checkpoint:
    """The checkpoint at `path`, or the newest in it, which must be whole."""
    with watchdog.phase("checking a checkpoint"):
        place = comm.collectively(lambda: local_path(path))
        checkpoint, _ = _find_whole(comm, place, fall_back=False)
    if not checkpoint:
        raise SharedError(str(folder.none_found(place)))
    return checkpoint


def _find_whole(
    comm: ProcessGroup, path: Path, fall_back: bool = True
) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint whose every byte is sound, and the newer, damaged ones."""
    candidates = list(map(Path, comm.on_first(lambda: list(map(str, folder.candidates(path))))))
    damage: list[str] = []
    opened: dict[Path, Checkpoint] = {}

    def check(candidate: Path) -> str | None:
        try:
            checkpoint = Checkpoint.open(candidate)
            checkpoint.verify(comm.process_index, comm.process_count)
            opened[candidate] = checkpoint
        except DamagedError as error:
            return error.fact
        return None

    for number, candidate in enumerate(candidates if fall_back else candidates[:1]):
        facts = list(filter(None, comm.gather(lambda: check(candidate))))  # noqa: B023
        if not facts:
            if damage and comm.is_first:
                console.warn(
                    f"FALLING BACK to the older checkpoint {candidate}, so the steps after it are "
                    f"lost: {'; '.join(damage)}."
                )
            return opened[candidate], candidates[:number]
        damage += [facts[0]] * (facts[0] not in damage)  # deltas share their parent's
    if damage:
        raise SharedError(f"{'; '.join(damage)}. Copy the checkpoint again, or name a whole one.")
    return None, []
