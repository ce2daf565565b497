"""Gives a checkpoint's contents to a model and its optimizer, on any number of workers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest

import keras

from densedemo.arrays import Array
from densedemo.checkpoint import migration, vocabularies
from densedemo.checkpoint.contents import Optimizer, initializers_in, variable_groups
from densedemo.checkpoint.format.manifest import Manifest, TableInfo
from densedemo.checkpoint.format.parts import StoredRows
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.protocol import TableHistory
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.placement import Placement, placement_named
from densedemo.kernels.shard import ShardRows
from densedemo.layers import preprocessing, seeds
from densedemo.runtime import watchdog
from densedemo.runtime.scopes import outside_scopes

_NamedShape = tuple[str, tuple[int, ...]]


def restore(
    engine: Engine,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
    same_rows: bool = True,
) -> None:
    """A collective that replaces the state of a model, and of its optimizer if that is given.

    No batch may be in flight. Without `same_rows`, a table need only have room for the checkpoint's keys.
    """
    comm = engine.comm
    tables = {table.name: table for table in tables_of(model.weights)}

    def read() -> None:
        read_rows(engine, checkpoint, tables, with_state=optimizer is not None)
        assign_arrays(checkpoint, model, optimizer)
        if optimizer and optimizer.accumulator:
            optimizer.accumulator.write_rows(dict(checkpoint.arrays("accumulated/")))

    with watchdog.phase("restoring a checkpoint"):
        keep_placements(engine, checkpoint.manifest, tables.values())
        if optimizer:
            optimizer.prepare(model.trainable_weights, engine)
        comm.collectively(lambda: check_fits(engine, checkpoint, model, optimizer, same_rows))
        comm.collectively(lambda: outside_scopes(lambda: vocabularies.restore(checkpoint, model)))
        comm.collectively(lambda: outside_scopes(read))
        outside_scopes(lambda: seeds.give_each_worker_its_own(comm, model))


def keep_placements(engine: Engine, manifest: Manifest, tables: Iterable[Table]) -> None:
    """Places the tables that are yet to be placed as they were, if there are as many workers as then."""
    placements = engine.placements
    if len(manifest.parts) != placements.workers:
        return
    saved = {info.name: info for info in manifest.tables}
    for table in filter(placements.is_undecided, tables):
        if (info := saved.get(table.name)) and info.rows == table.rows:
            wanted = placements.requested(table)
            if wanted == info.placement or (wanted == "auto" and info.planned):
                placements.assign(table, _saved_placement(info, manifest), info.planned)


def read_rows(
    engine: Engine, checkpoint: Checkpoint, tables: Mapping[str, Table], with_state: bool
) -> None:
    """Replaces the rows and initial values of these tables, which the checkpoint must have.

    A table takes optimizer state only if it is of its own kind, and likewise initial values.
    """
    infos = checkpoint.manifest.tables
    initializers = initializers_in(checkpoint.manifest)
    for name, table in tables.items():
        if initializers[name].normal == table.is_normal:
            engine.store.reseed(table, initializers[name])
        engine.store.clear(table)
    for info in infos:
        if engine.lifetimes and info.name in tables:
            tally = info.lifetimes.tally if info.lifetimes else {}
            engine.lifetimes.restore_history(tables[info.name], TableHistory(info.clock, tally))
    for number, keys, matrices, stats in _local_pieces(engine, checkpoint, tables):
        table = tables[infos[number].name]
        takes_state = with_state and infos[number].state == engine.catalog.state_of(table)
        engine.store.insert(
            table, ShardRows(keys, matrices if takes_state else matrices[:1], stats)
        )
        watchdog.progressed()


def assign_arrays(checkpoint: Checkpoint, model: keras.Model, optimizer: Optimizer | None) -> None:
    """Assigns the dense weights and seeds by their order, and the optimizer's variables by their names."""
    for group, variables in variable_groups(model, optimizer).items():
        in_order = list(variables.values())
        for place, (name, array) in enumerate(_arrays_of(checkpoint, group, optimizer)):
            variable = variables[name] if group == "optimizer" else in_order[place]
            variable.assign(array)
    preprocessing.after_loading(model)


def check_fits(
    engine: Engine,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
    same_rows: bool,
) -> None:
    """Refuses a checkpoint of another model or optimizer, and names the first difference."""
    for_tables = _table_differences(engine, checkpoint, model, optimizer, same_rows)
    difference = next(for_tables, None) or next(
        _array_differences(checkpoint, model, optimizer), None
    )
    if difference:
        what, saved, ours = difference
        raise DenseDemoError(
            f"{checkpoint.path} does not fit: {what} is {saved} there, and {ours} here. Use the model "
            "and optimizer that it was trained with; `densedemo inspect` shows them. To go on with "
            "another optimizer, use --initial_weights. To take what fits into a changed model, use "
            "--warm_start or densedemo.warm_start."
        )


def has_room(table: Table, checkpoint: Checkpoint, number: int) -> bool:
    """Returns whether a table can take all keys of the saved table with this number."""
    return not table.rows or all(key in table.fixed_keys for key in checkpoint.key_range(number))


def inherit_rule(checkpoint: Checkpoint, optimizer: Optimizer) -> None:
    """Gives the checkpoint's rule to an optimizer that was made without naming one."""
    saved = checkpoint.manifest.optimizer
    if optimizer.names_rule or saved is None or saved == optimizer.rule.name:
        return
    if optimizer.built:
        raise DenseDemoError(
            f"{checkpoint.path} was trained with {saved}, and this optimizer, which names no rule, "
            f"is already in use with {optimizer.rule.name}. Restore before training, or make it as "
            f"densedemo.Optimizer({saved!r})."
        )
    optimizer.take_rule(saved)


def dropped_limits(
    manifest: Manifest, tables: Iterable[Table]
) -> Iterator[tuple[Table, dict[str, int]]]:
    """Yields each table that lacks limits which it was saved with, and those, as arguments of `Table`."""
    saved = {info.name: info.lifetimes for info in manifest.tables}
    for table in tables:
        if not (lifetimes := saved.get(table.name)):
            continue
        limits = {
            "admit_after": lifetimes.admit_after if lifetimes.admit_after > 1 else None,
            "expire_after": lifetimes.expire_after,
            "capacity": lifetimes.capacity,
        }
        if dropped := {name: n for name, n in limits.items() if n and not getattr(table, name)}:
            yield table, dropped


def _saved_placement(info: TableInfo, manifest: Manifest) -> Placement:
    owners = range(info.owners[0], info.owners[1] + 1) if info.owners else None
    return placement_named(info.placement, len(manifest.parts), owners)


def _local_pieces(
    engine: Engine, checkpoint: Checkpoint, tables: Mapping[str, Table]
) -> Iterator[StoredRows]:
    """Yields only the pieces that can have rows for this process."""
    tables_by_part: dict[int, set[int]] = defaultdict(set)
    for number, info in enumerate(checkpoint.manifest.tables):
        if info.name in tables:
            saved = _saved_placement(info, checkpoint.manifest)
            placement = engine.placements[tables[info.name]]
            for part in placement.parts_to_read(engine.catalog.local_owners, saved):
                tables_by_part[part].add(number)
    for part in sorted(tables_by_part):
        yield from checkpoint.pieces([part], only=tables_by_part[part])


def _arrays_of(
    checkpoint: Checkpoint, group: str, optimizer: Optimizer | None
) -> Iterable[tuple[str, Array]]:
    """Returns a group's arrays, under the names that today's variables have."""
    arrays = checkpoint.arrays(f"{group}/")
    if optimizer and group == "optimizer" and migration.is_needed(checkpoint, optimizer):
        return migration.convert(dict(arrays), optimizer).items()
    return arrays


def _table_differences(
    engine: Engine,
    checkpoint: Checkpoint,
    model: keras.Model,
    optimizer: Optimizer | None,
    same_rows: bool,
) -> Iterator[tuple[str, object, object]]:
    """Yields what differs, with how it was saved and how it is here. Only the first item is of use."""
    manifest = checkpoint.manifest
    tables = {table.name: table for table in tables_of(model.weights)}
    if (names := sorted(info.name for info in manifest.tables)) != sorted(tables):
        yield "the list of tables", names, sorted(tables)
    if optimizer and not manifest.optimizer:
        yield "the optimizer", "missing", optimizer.rule.name
    for number, saved in enumerate(manifest.tables):
        table = tables[saved.name]
        if same_rows:
            rows_fit = (table.rows, table.first_key) == (saved.rows, saved.first_key)
        else:
            rows_fit = has_room(table, checkpoint, number)
        if table.width != saved.width or not rows_fit:
            yield f"table {table.name!r}", _describe_size(saved), _describe_size(table)
        if table.initializer != saved.initializer:
            yield f"the initializer of table {table.name!r}", saved.initializer, table.initializer
        if optimizer and (state := engine.catalog.state_of(table)) != saved.state:
            theirs, ours = ", ".join(saved.state) or "none", ", ".join(state) or "none"
            if not table.optimizer and manifest.optimizer != optimizer.rule.name:
                theirs = f"{manifest.optimizer}'s ({theirs})"
                ours = f"{optimizer.rule.name}'s ({ours})"
            yield f"the optimizer state of table {table.name!r}", theirs, ours


def _array_differences(
    checkpoint: Checkpoint, model: keras.Model, optimizer: Optimizer | None
) -> Iterator[tuple[str, object, object]]:
    """Does for the variables what `_table_differences` does for the tables."""
    for group, variables in variable_groups(model, optimizer).items():
        prefix = f"{group}/"
        wanted = [(prefix + name, tuple(variable.shape)) for name, variable in variables.items()]
        saved = [
            (a.name, tuple(a.shape))
            for a in checkpoint.manifest.arrays
            if a.name.startswith(prefix)
        ]
        if optimizer and group == "optimizer":
            if migration.is_needed(checkpoint, optimizer):
                saved = [
                    (prefix + name, a.shape) for name, a in _arrays_of(checkpoint, group, optimizer)
                ]
            saved.sort()
            wanted.sort()
        for theirs, ours in zip_longest(saved, wanted):
            if not (theirs and ours) or _unnumbered(theirs) != _unnumbered(ours):
                yield "an array", _describe_array(theirs), _describe_array(ours)


def _unnumbered(array: _NamedShape) -> _NamedShape:
    """Drops the numbers in a name, because Keras numbers layers by how many the process has made."""
    name, shape = array
    return re.sub(r"_[0-9]+(?=/)|#[0-9]+$", "", name), shape


def _describe_array(array: _NamedShape | None) -> str:
    return f"{array[0]} {array[1]}" if array else "absent"


def _describe_size(table: Table | TableInfo) -> str:
    kind = f"{table.rows:,} rows from key {table.first_key}" if table.rows else "growing"
    return f"{kind}, of width {table.width}"
