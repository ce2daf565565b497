"""Refuses tables that do not fit in memory, and rows that do not fit their table."""

from collections.abc import Sequence

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding import checks
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.table import INITIALIZERS, Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.caches import ROW_BYTES_BESIDE_A_DISK
from densedemo.kernels.rules import Rule
from densedemo.runtime.host import machine


def check_fits(catalog: Catalog, tables: Sequence[Table], rule: Rule | None = None) -> None:
    """Refuses fixed tables that, with their optimizer state, exceed this host's memory.

    Linux would grant the memory, and then kill a process that touched it.
    """
    if not catalog.in_own_memory:
        return
    devices = catalog.comm.devices
    on_each_worker = 0.0
    by_owner = np.zeros(catalog.comm.size)  # This has the tables that only some workers own.
    is_divided_evenly, is_on_host = True, devices.tables_on_host
    for table in tables:
        state = sum(rule.for_table(table).state_widths(table.width)) if rule else 0
        tiers = catalog.caches.tiers_of(table)
        row_bytes = ROW_BYTES_BESIDE_A_DISK if tiers.on_disk else table.value_bytes + 4 * state
        size = (table.rows or 0) * row_bytes
        is_on_host |= tiers.device == "cpu"
        placement = catalog.placements[table]
        if placement.is_replicated:
            on_each_worker += size
        elif len(placement.owners) == placement.workers:
            on_each_worker += size / placement.workers
            continue
        else:
            by_owner[placement.owners] += size / len(placement.owners)
        is_divided_evenly &= size == 0
    workers_here = devices.count * devices.processes_on_host
    needed = workers_here * on_each_worker + max(by_owner.max(), workers_here * by_owner.mean())
    limit = machine.memory_limit_bytes(devices.memory_limit_gb)
    if needed > limit and is_on_host:
        other_placement = "" if is_divided_evenly else ", or the placement auto"
        raise DenseDemoError(
            f"the tables do not fit: this host's part of {', '.join(t.name for t in tables)} "
            f"needs {needed / 2**30:,.1f} GB, and it has {limit / 2**30:,.1f} GB. Use more "
            f"hosts, fewer rows, narrower vectors, --table_device disk, or an optimizer with less state"
            f"{other_placement}. --memory_limit_gb or DENSEDEMO_MEMORY_LIMIT_GB states another limit."
        )


def check_same_initializer(table: Table, saved: Initializer) -> None:
    """Refuses another kind of initializer. Steps that are traced can follow only another seed or scale."""
    if saved.normal != table.is_normal:
        raise DenseDemoError(
            f"table {table.name!r} was saved with the initializer {INITIALIZERS[saved.normal]}, and has "
            f"{table.initializer} here. Give it the one that it was trained with."
        )


def check_values_fit(table: Table, values: Array) -> None:
    if table.dtype != "float16":
        return
    if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
        raise DenseDemoError(
            f"table {table.name!r} is given values up to {largest:g}, too large for float16. Use bfloat16."
        )


def check_keys_fit(table: Table, keys: Array) -> None:
    if not table.rows:
        return
    outside = keys[(keys < table.first_key) | (keys >= table.fixed_keys.stop)]
    if len(outside):
        raise DenseDemoError(checks.key_outside(table).describe(outside[0]))
