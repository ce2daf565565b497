"""What a checkpoint holds of a model and its optimizer, and restoring that on any number of workers."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from densedemo.checkpoint import migration, vocabularies
from densedemo.checkpoint.format import parts
from densedemo.checkpoint.format.manifest import Manifest, TableInfo
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.weights import dense_weights
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.protocol import TableHistory
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.placement import Placement, placement_named
from densedemo.kernels.shard import ShardRows
from densedemo.layers import preprocessing
from densedemo.layers.seeds import give_each_worker_its_own, seeds_of
from densedemo.runtime import watchdog
from densedemo.runtime.scopes import outside_scopes
from densedemo.training.optimizer import Optimizer

_BUILD_IT_ALIKE = (
    "Use the model and optimizer that it was trained with; `densedemo inspect` shows them. To take "
    "what fits into a changed model, use --warm_start or densedemo.warm_start."
)


def read(
    engine: Engine,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
    same_rows: bool = True,
) -> None:
    """A collective. Without `same_rows`, a table need only have room for the checkpoint's keys."""
    manifest = checkpoint.manifest
    comm, tables = engine.comm, {table.name: table for table in tables_of(model.weights)}
    if current().engine is engine:
        current().drain(afresh=True)
    keep_placements(engine, manifest, tables.values())
    if optimizer:
        optimizer.prepare(model.trainable_weights, engine)
    comm.collectively(lambda: check_fits(engine, checkpoint, model, optimizer, same_rows))
    comm.collectively(lambda: outside_scopes(lambda: vocabularies.restore(checkpoint, model)))

    def read_own() -> None:
        for name, initializer in initializers_in(manifest).items():
            engine.store.reseed(tables[name], initializer)
        for table in tables.values():
            engine.store.clear(table)
        read_rows(engine, checkpoint, tables, with_state=optimizer is not None)
        assign_arrays(checkpoint, model, optimizer)
        if optimizer and optimizer.accumulator:
            optimizer.accumulator.write_rows(dict(checkpoint.arrays("accumulated/")))

    comm.collectively(lambda: outside_scopes(read_own))
    outside_scopes(lambda: give_each_worker_its_own(comm, model))


def keep_placements(engine: Engine, manifest: Manifest, tables: Iterable[Table]) -> None:
    """On as many workers, tables that are yet to be placed go where they went before."""
    saved, placements = {info.name: info for info in manifest.tables}, engine.placements
    for table in (
        filter(placements.is_undecided, tables) if len(manifest.parts) == placements.workers else ()
    ):
        if (info := saved.get(table.name)) and info.rows == table.rows:
            asked = placements.requested(table)
            if asked == info.placement or (asked == "auto" and info.planned):
                placements.assign(table, _placement_of(info, manifest), info.planned)


def _placement_of(info: TableInfo, manifest: Manifest) -> Placement:
    owners = range(info.owners[0], info.owners[1] + 1) if info.owners else None
    return placement_named(info.placement, len(manifest.parts), owners)


def read_rows(
    engine: Engine, checkpoint: Checkpoint, tables: Mapping[str, Table], with_state: bool
) -> None:
    """Fills tables that were just cleared. They take optimizer state only of their own kind."""
    infos = checkpoint.manifest.tables
    for info in (info for info in infos if info.name in tables):
        if engine.lifetimes:
            engine.lifetimes.restore_history(
                tables[info.name],
                TableHistory(info.clock, info.lifetimes.tally if info.lifetimes else {}),
            )
    for number, keys, matrices, marks in _own_pieces(engine, checkpoint, tables):
        table = tables[infos[number].name]
        takes_state = with_state and infos[number].state == engine.catalog.state_of(table)
        engine.store.insert(
            table, ShardRows(keys, matrices if takes_state else matrices[:1], marks)
        )
        watchdog.progressed()


def _own_pieces(
    engine: Engine, checkpoint: Checkpoint, tables: Mapping[str, Table]
) -> Iterator[parts.StoredRows]:
    """Only the pieces that can have rows for this process."""
    wanted: dict[int, set[int]] = defaultdict(set)
    for number, info in enumerate(checkpoint.manifest.tables):
        if info.name not in tables:
            continue
        saved = _placement_of(info, checkpoint.manifest)
        for part in engine.placements[tables[info.name]].parts_to_read(
            engine.catalog.local_owners, saved
        ):
            wanted[part].add(number)
    for part in sorted(wanted):
        yield from checkpoint.pieces([part], only=wanted[part])


def assign_arrays(checkpoint: Checkpoint, model: keras.Model, optimizer: Optimizer | None) -> None:
    for group, variables in variable_groups(model, optimizer).items():
        for place, (name, array) in enumerate(_arrays(checkpoint, group, optimizer)):
            variable = variables[name] if group == "optimizer" else list(variables.values())[place]
            variable.assign(array)
    preprocessing.after_loading(model)


def check_fits(
    engine: Engine,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
    same_rows: bool,
) -> None:
    """Names the first difference, before anything is changed."""
    manifest = checkpoint.manifest

    def differs(what: str, saved: object, own: object) -> DenseDemoError:
        return DenseDemoError(
            f"{checkpoint.path} does not fit: {what} is {saved} there, and {own} here. {_BUILD_IT_ALIKE}"
        )

    tables = {table.name: table for table in tables_of(model.weights)}
    if (names := sorted(info.name for info in manifest.tables)) != sorted(tables):
        raise differs("the list of tables", names, sorted(tables))
    if optimizer and not manifest.optimizer:
        raise differs("the optimizer", "missing", optimizer.rule.name)
    for number, info in enumerate(manifest.tables):
        table = tables[info.name]
        own = table_info(engine, table, engine.catalog.state_of(table) if optimizer else info.state)
        same = (own.rows, own.first_key) == (info.rows, info.first_key)
        if own.width != info.width or not (
            same if same_rows else has_room(table, checkpoint, number)
        ):
            raise differs(f"table {info.name!r}", _shape(info), _shape(own))
        if own.initializer != info.initializer:
            raise differs(
                f"the initializer of table {info.name!r}", info.initializer, own.initializer
            )
        if optimizer and own.state != info.state:
            rules = manifest.optimizer, optimizer.rule.name
            states = [
                ", ".join(i.state) or "none"
                if table.optimizer or rules[0] == rules[1]
                else f"{rule}'s ({', '.join(i.state) or 'none'})"
                for rule, i in zip(rules, (info, own), strict=True)
            ]
            raise differs(f"the optimizer state of table {info.name!r}", *states)
    for group, variables in variable_groups(model, optimizer).items():
        saved = [
            (a.name, tuple(a.shape)) for a in manifest.arrays if a.name.startswith(f"{group}/")
        ]
        wanted = [
            (f"{group}/{name}", tuple(variable.shape)) for name, variable in variables.items()
        ]
        if group == "optimizer":
            if migration.is_needed(checkpoint, optimizer):
                saved = [
                    (f"{group}/{n}", a.shape) for n, a in _arrays(checkpoint, group, optimizer)
                ]
            saved, wanted = sorted(saved), sorted(wanted)
        for theirs, ours in zip([*saved, None], [*wanted, None], strict=False):
            if _unnumbered(theirs) != _unnumbered(ours):
                shown = [f"{pair[0]} {pair[1]}" if pair else "absent" for pair in (theirs, ours)]
                raise differs("an array", *shown)


def has_room(table: Table, checkpoint: Checkpoint, number: int) -> bool:
    """Whether it takes all keys of the saved table with this number."""
    return not table.rows or all(key in table.fixed_keys for key in checkpoint.key_range(number))


def initializers_in(manifest: Manifest) -> dict[str, Initializer]:
    """What the keys without a row read when the checkpoint was saved, by table."""
    streams = manifest.notes.get("streams", {})
    seeded = {
        t.name: Initializer.of(manifest.seed, t.name, t.init_scale, t.initializer == "normal")
        for t in manifest.tables
    }
    return {name: replace(i, stream=streams.get(name, i.stream)) for name, i in seeded.items()}


def _arrays(
    checkpoint: Checkpoint, group: str, optimizer: Optimizer | None
) -> Iterable[tuple[str, np.ndarray]]:
    arrays = checkpoint.arrays(f"{group}/")
    if optimizer and group == "optimizer" and migration.is_needed(checkpoint, optimizer):
        return migration.with_own_accumulator(dict(arrays), optimizer).items()
    return arrays


def keras_config(model: keras.Model) -> Any:
    """What rebuilds the model for export, if Keras can describe it."""
    with suppress(TypeError, ValueError, NotImplementedError):
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config, allow_nan=False))
    return None


def variable_groups(model: keras.Model, optimizer: Optimizer | None) -> dict[str, dict[str, Any]]:
    groups = {"weights": dense_weights(model)}
    if optimizer:
        groups["optimizer"] = optimizer.state_variables()
        groups["seeds"] = {str(i): seed for i, seed in enumerate(seeds_of(model))}
    return groups


def _unnumbered(array: tuple[str, tuple[int, ...]] | None) -> object:
    """Keras numbers layers by how many the process has made, so weights are matched by order."""
    return array and (re.sub(r"_[0-9]+(?=/)|#[0-9]+$", "", array[0]), array[1])


def table_info(engine: Engine, table: Table, state: dict[str, int]) -> TableInfo:
    scale, placement = engine.catalog.initializer_of(table).scale, engine.placements[table]
    owners = (
        [placement.owners[0], placement.owners[-1]]
        if len(placement.owners) < placement.workers
        else None
    )
    rest: Any = (
        placement.name,
        owners,
        engine.placements.was_planned(table),
        table.initializer,
        table.dtype,
    )
    return TableInfo(table.name, table.width, table.rows, table.first_key, scale, state, *rest)


def _shape(info: TableInfo) -> str:
    kind = f"{info.rows:,} rows from key {info.first_key}" if info.rows else "growing"
    return f"{kind}, of width {info.width}"
