"""Finds a checkpoint whose every byte is sound. The processes share the work, so these are collectives."""

from functools import partial

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.format.storage import DamagedError
from densedemo.errors import SharedError
from densedemo.files import Location, Name, locate
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup


def open_checkpoint(comm: ProcessGroup, name: Name) -> Checkpoint:
    """Returns the checkpoint of this name, or the newest in this folder, which must be whole."""
    path = comm.collectively(lambda: folder.named(name))
    checkpoint, _ = newest_whole(comm, path, fall_back=False)
    if not checkpoint:
        raise SharedError(str(folder.none_found(path)))
    return checkpoint


def newest_whole(
    comm: ProcessGroup, path: Location, fall_back: bool = True
) -> tuple[Checkpoint | None, list[Location]]:
    """Returns the newest whole checkpoint, and the newer, damaged ones that it has passed over.

    Having no checkpoint gives None, and having only damaged ones is an error.
    """
    opened: dict[Location, Checkpoint] = {}

    def find_damage(candidate: Location) -> str | None:
        try:
            opened[candidate] = Checkpoint.open(candidate)
            opened[candidate].verify(comm.process_index, comm.process_count)
        except DamagedError as error:
            return error.fact
        return None

    with watchdog.phase("checking a checkpoint"):
        names = comm.on_first(lambda: list(map(str, folder.candidates(path))))
        candidates = list(map(locate, names if fall_back else names[:1]))
        facts: list[str] = []
        for number, candidate in enumerate(candidates):
            fact = next(filter(None, comm.gather(partial(find_damage, candidate))), None)
            if not fact:
                if facts and comm.is_first:
                    console.warn(
                        f"FALLING BACK to the older checkpoint {candidate}, so the steps after it are "
                        f"lost: {'; '.join(facts)}."
                    )
                return opened[candidate], candidates[:number]
            if fact not in facts:  # Deltas share the damage of their parent.
                facts.append(fact)
    if facts:
        raise SharedError(f"{'; '.join(facts)}. Copy the checkpoint again, or name a whole one.")
    return None, []
