"""The names in a folder of checkpoints."""

import re
import secrets
from collections.abc import Iterable

from densedemo.files import Location

BEST = "best"
HIDDEN = ".unfinished-"  # It begins the name of what no reader may find.
_STEP = re.compile(r"step-([0-9]+)(?:\.([0-9]+))?")


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def order(checkpoint: Location) -> tuple[int, int]:
    """Returns what checkpoints sort by: the step, and how often that step was saved before."""
    match = _STEP.fullmatch(checkpoint.name)
    assert match
    return int(match[1]), int(match[2] or 0)


def step_of(checkpoint: Location) -> int:
    return order(checkpoint)[0]


def next_name(step: int, taken: Iterable[Location]) -> str:
    """Returns the name of a step's next save. It is a new one, so that the step is never without any."""
    saves = [order(path)[1] for path in taken if step_of(path) == step]
    return f"step-{step:09d}" + (f".{max(saves) + 1}" if saves else "")


def hidden_name() -> str:
    return f"{HIDDEN}{secrets.token_hex(6)}"
