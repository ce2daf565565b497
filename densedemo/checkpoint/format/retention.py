"""Decides which checkpoint of a folder is the best, and which ones may go."""

import re
from typing import NamedTuple

from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.manifest import read_manifest
from densedemo.errors import DenseDemoError
from densedemo.files import Location
from densedemo.object_stores.paths import StoreError

_LOWER_IS_BETTER = r"loss|error|entropy|(^|_)(r?mse|mae|ne)$"
_HIGHER_IS_BETTER = r"auc|accuracy|precision|recall|f1|ndcg|hr_at"
# In a name such as "auc/error_rate", only the part before the label says what is measured.
_BEFORE_A_LABEL = r"(val_)?(g?auc|accuracy|logloss|ne|calibration|rmse|recall_at_\d+)(?=/)"


class Goal(NamedTuple):
    metric: str
    falls: bool


def goal_of(keep_best: str) -> Goal:
    """Returns a metric's name without any "min:" or "max:", and whether it should fall."""
    if keep_best.startswith(("min:", "max:")):
        return Goal(keep_best[4:], keep_best.startswith("min:"))
    name = keep_best.lower()
    if match := re.match(_BEFORE_A_LABEL, name):
        name = match[0]
    falls = bool(re.search(_LOWER_IS_BETTER, name))
    if falls == bool(re.search(_HIGHER_IS_BETTER, name)):
        raise DenseDemoError(
            f"it is not known whether {keep_best} should fall or rise. "
            f"Write min:{keep_best} or max:{keep_best}."
        )
    return Goal(keep_best, falls)


def is_better(keep_best: str, value: float, than: float | None) -> bool:
    """Returns whether a value of this metric beats another. Any value beats None."""
    _, falls = goal_of(keep_best)
    return than is None or (value < than if falls else value > than)


def metrics_of(checkpoint: Location) -> dict[str, float]:
    """Returns the metrics that a checkpoint was saved with, or none if it cannot be read."""
    try:
        return read_manifest(checkpoint).notes.get("metrics", {})
    except StoreError:  # The best checkpoint must not be removed because one request has failed.
        raise
    except DenseDemoError:
        return {}


def best_in(directory: Location, keep_best: str) -> tuple[Location | None, float | None]:
    """Returns the earliest of the checkpoints with the best value of a metric, and that value."""
    metric, _ = goal_of(keep_best)
    best, best_value = None, None
    for path in reversed(folder.checkpoints_in(directory)):
        value = metrics_of(path).get(metric)
        if value is not None and is_better(keep_best, value, best_value):
            best, best_value = path, value
    return best, best_value


def prune(directory: Location, keep: int | None, keep_best: str | None) -> None:
    """Links the best checkpoint, and removes all but it, the newest `keep` and the parents of those.

    If no checkpoint has the metric, the one that an earlier save has linked stays the best.
    """
    best = best_in(directory, keep_best)[0] if keep_best else None
    best = best or folder.linked_best(directory)
    if best:
        folder.link_best(best)
    if keep:
        for path in _unneeded(folder.checkpoints_in(directory), keep, best):
            folder.medium_of(path).remove(path)


def _unneeded(newest_first: list[Location], keep: int, best: Location | None) -> list[Location]:
    """Returns the checkpoints that may go.

    Damage to one link spoils the rest of its chain, so with `keep` above 1 two full checkpoints stay.
    """
    kept = {best, *newest_first[:keep]}
    full = []
    for number, path in enumerate(newest_first):  # A parent comes after its delta.
        try:
            parent = read_manifest(path).parent
        except StoreError:
            raise
        except DenseDemoError:
            if path in kept:  # It may need any of the older ones.
                kept.update(newest_first[number:])
            continue
        if not parent:
            full.append(path)
        elif path in kept:
            kept.add(path.with_name(parent.name))
    kept.update(full[: min(keep, 2)])
    return [path for path in newest_first if path not in kept]
