"""The flags that a run takes over from the checkpoint which it continues, unless it gives its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from densedemo.checkpoint import options
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import LIFETIME_OPTIONS, Table
from densedemo.errors import SharedError
from densedemo.kernels.rules import rule_named
from densedemo.models.catalog import TABLE_FLAGS, ModelConfig
from densedemo.runner.config import RunConfig

_LIMITS = ("admit_after", "expire_after", "capacity")
_KEPT = (*LIFETIME_OPTIONS, "dtype", "optimizer")  # of a table's options


def with_saved_flags(
    config: RunConfig, checkpoint: Checkpoint, resumed: bool, engine: Engine
) -> RunConfig:
    """For `--resume` and `--init_from`, which both go on with the checkpoint's optimizer state."""
    saved = checkpoint.manifest.notes.get("run", {}).get("flags", {})
    tables = [table.name for table in checkpoint.manifest.tables]
    model = _with_table_flags(config.model, saved, tables)
    if not engine.freezes:
        _refuse_what_needs_a_core(config.model, model, checkpoint, engine)
    config = replace(config, model=model)
    if not config.names_optimizer and (rule := checkpoint.manifest.optimizer):
        if config.stock and not rule_named(rule).in_keras:
            raise SharedError(
                f"{checkpoint.path} was trained with {rule}, which {config.stock} does not have. Use a "
                "run_sok_* runner on its own engine, or name another --optimizer."
            )
        config = replace(
            config, train=replace(config.train, optimizer=saved.get("optimizer", rule))
        )
    # The caps on each worker's rows were sized by the placement.
    if resumed and not (config.system.placement or config.stock or config.runner.backend == "ps"):
        config = replace(config, system=replace(config.system, placement=saved.get("placement")))
    return config


def check_limits_kept(flags: ModelConfig, checkpoint: Checkpoint, tables: Sequence[Table]) -> None:
    """Limits that a program's own code had set come with no flag, and must not be lost either."""
    for table, dropped in options.dropped_limits(checkpoint.manifest, tables):
        for option in (
            option for option in dropped if option not in flags.table_options(table.name)
        ):
            flag = f"--{TABLE_FLAGS[option]} {table.name}="
            raise SharedError(
                f"table {table.name!r} has {option}={dropped[option]} in {checkpoint.path}, and would "
                f"go on without. Give {flag}{dropped[option]}, or {flag}none."
            )


def _with_table_flags(given: ModelConfig, saved: dict[str, Any], tables: list[str]) -> ModelConfig:
    """Of several values for a table the last wins, so the saved ones go first."""
    merged: dict[str, Any] = {}
    for name in (TABLE_FLAGS[option] for option in _KEPT):
        own = list(getattr(given, name) or ())
        patterns = {pattern for pattern, _ in own}
        kept = [(p, value) for p, value in saved.get(name) or () if not {p, "*"} & patterns]
        merged[name] = [*kept, *own] or None
    flags = replace(given, **merged)
    for table in tables:
        for option in _without_purpose(flags.table_options(table)):
            if option not in given.table_options(table):
                merged[TABLE_FLAGS[option]] = [*merged[TABLE_FLAGS[option]], (table, None)]
    return replace(given, **merged)


def _without_purpose(chosen: dict[str, Any]) -> list[str]:
    """The options that only refine a limit which the table no longer has."""
    has_purpose = {
        "evict": chosen.get("capacity"),
        "cut_every": any(map(chosen.get, _LIMITS)),
        "max_waiting": (chosen.get("admit_after") or 1) > 1,
    }
    return [option for option, has in has_purpose.items() if chosen.get(option) and not has]


def _refuse_what_needs_a_core(
    given: ModelConfig, merged: ModelConfig, checkpoint: Checkpoint, engine: Engine
) -> None:
    cures = {}
    for table in checkpoint.manifest.tables:
        own, chosen = given.table_options(table.name), merged.table_options(table.name)
        for option, plain in {**dict.fromkeys(_LIMITS), "dtype": "fp32"}.items():
            if option not in own and chosen.get(option, plain) != plain:
                cures[option] = f"--{TABLE_FLAGS[option]}={plain or 'none'}"
    if cures:
        raise SharedError(
            f"the tables of {checkpoint.path} keep their {', '.join(cures)}, which needs the native or "
            f"CUDA kernels, and this is {engine.description}. To go on without, give "
            f"{' '.join(cures.values())}."
        )
