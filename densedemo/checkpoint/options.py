"""The options that training goes on with after a checkpoint: its rule, and its tables' limits."""

from collections.abc import Iterable, Iterator

from densedemo.checkpoint.format.manifest import Manifest, TableInfo
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.training.optimizer import Optimizer


def pass_on_rule(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Gives the checkpoint's rule to an optimizer that was made without naming one."""
    saved = checkpoint.manifest.optimizer
    if optimizer.names_rule or saved in (None, optimizer.rule.name):
        return
    if optimizer.built:
        raise DenseDemoError(
            f"{checkpoint.path} was trained with {saved}, and this optimizer, which names no rule, "
            f"is already in use with {optimizer.rule.name}. Restore before training, or make it as "
            f"densedemo.Optimizer({saved!r})."
        )
    optimizer.take_rule(str(saved))


def limits_of(saved: TableInfo) -> dict[str, int]:
    """The arguments of `Table` that kept a saved table from growing without bound."""
    if not (had := saved.lifetimes):
        return {}
    limits = {
        "admit_after": had.admit_after if had.admit_after > 1 else None,
        "expire_after": had.expire_after,
        "capacity": had.capacity,
    }
    return {option: value for option, value in limits.items() if value}


def dropped_limits(
    manifest: Manifest, tables: Iterable[Table]
) -> Iterator[tuple[Table, dict[str, int]]]:
    """Each table that lacks some of the limits that it was saved with, and those limits."""
    saved = {info.name: limits_of(info) for info in manifest.tables}
    for table in tables:
        had = saved.get(table.name, {})
        if dropped := {option: n for option, n in had.items() if not getattr(table, option)}:
            yield table, dropped
