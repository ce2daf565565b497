"""The flags that a run takes over from the checkpoint which it continues, unless it gives its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from densedemo.checkpoint import restoring
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import LIFETIME_OPTIONS, Table
from densedemo.errors import SharedError
from densedemo.kernels.rules import rule_named
from densedemo.models.catalog import TABLE_FLAGS, ModelConfig
from densedemo.runner.config import RunConfig

_LIMITS = ("admit_after", "expire_after", "capacity")
_INHERITED_TABLE_OPTIONS = (*LIFETIME_OPTIONS, "dtype", "optimizer")


def with_saved_flags(
    config: RunConfig, checkpoint: Checkpoint, resumed: bool, engine: Engine
) -> RunConfig:
    """Returns the config with the checkpoint's optimizer, table options and placement as defaults.

    It serves `--resume` and `--init_from`, which both go on with the checkpoint's optimizer state.
    """
    saved = checkpoint.manifest.notes.get("run", {}).get("flags", {})
    tables = [table.name for table in checkpoint.manifest.tables]
    model = _with_table_flags(config.model, saved, tables)
    if not engine.snapshots:
        _refuse_unsupported_options(config.model, model, checkpoint, engine)
    config = replace(config, model=model)
    if not config.names_optimizer and (rule := checkpoint.manifest.optimizer):
        if config.stock and not rule_named(rule).in_keras:
            raise SharedError(
                f"{checkpoint.path} was trained with {rule}, which {config.stock} does not have. Use a "
                "run_sok_* runner on its own engine. From lazy_adam you can also go on with "
                "--optimizer=adam, and from any rule with --initial_weights, which leaves its state behind."
            )
        train = replace(config.train, optimizer=saved.get("optimizer", rule))
        config = replace(config, train=train)
    # The caps on each worker's rows were sized by the placement.
    if (
        resumed
        and config.runner.inherits_placement
        and not (config.system.placement or config.stock)
    ):
        config = replace(config, system=replace(config.system, placement=saved.get("placement")))
    return config


def check_limits_kept(flags: ModelConfig, checkpoint: Checkpoint, tables: Sequence[Table]) -> None:
    """Refuses to lose a limit that a program's own code had set, and which so came with no flag."""
    for table, dropped in restoring.dropped_limits(checkpoint.manifest, tables):
        for option, value in dropped.items():
            if option not in flags.table_options(table.name):
                flag = f"--{TABLE_FLAGS[option]} {table.name}="
                raise SharedError(
                    f"table {table.name!r} has {option}={value} in {checkpoint.path}, and would "
                    f"go on without. Give {flag}{value}, or {flag}none."
                )


def _with_table_flags(given: ModelConfig, saved: dict[str, Any], tables: list[str]) -> ModelConfig:
    """Returns the given flags after the saved ones, since of several values for a table the last wins."""
    merged: dict[str, Any] = {}
    for option in _INHERITED_TABLE_OPTIONS:
        name = TABLE_FLAGS[option]
        stated = list(getattr(given, name) or ())
        patterns = {pattern for pattern, _ in stated}
        kept = [(p, value) for p, value in saved.get(name) or () if not {p, "*"} & patterns]
        merged[name] = [*kept, *stated] or None
    flags = replace(given, **merged)
    for table in tables:
        for option in _orphaned_options(flags, table):
            if option not in given.table_options(table):
                merged[TABLE_FLAGS[option]] = [*merged[TABLE_FLAGS[option]], (table, None)]
    return replace(given, **merged)


def _orphaned_options(flags: ModelConfig, table: str) -> list[str]:
    """Returns the options that only refine a limit which the table no longer has."""
    chosen = flags.table_options(table)
    has_purpose = {
        "evict": chosen.get("capacity"),
        "cut_every": any(map(chosen.get, _LIMITS)),
        "max_waiting": (chosen.get("admit_after") or 1) > 1,
    }
    return [option for option, has in has_purpose.items() if chosen.get(option) and not has]


def _refuse_unsupported_options(
    given: ModelConfig, merged: ModelConfig, checkpoint: Checkpoint, engine: Engine
) -> None:
    """Refuses inherited options that need the native or CUDA kernels, and names the flags that lift them."""
    cures = {}
    for table in checkpoint.manifest.tables:
        stated, chosen = given.table_options(table.name), merged.table_options(table.name)
        for option in (*_LIMITS, "dtype"):
            default = "fp32" if option == "dtype" else None
            if option not in stated and chosen.get(option, default) != default:
                cures[option] = f"--{TABLE_FLAGS[option]}={default or 'none'}"
    if cures:
        raise SharedError(
            f"the tables of {checkpoint.path} keep their {', '.join(cures)}, which needs the native or "
            f"CUDA kernels, and this is {engine.description}. To go on without, give "
            f"{' '.join(cures.values())}."
        )
