"""`--input_layer_partitioner`: gives a fixed table only as many servers as it has slices for."""

from collections.abc import Sequence

import numpy as np

from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table
from densedemo.kernels.placement import placement_named


def place(engine: Engine, tables: Sequence[Table], slice_bytes: int) -> None:
    """Larger tables go first, each to the neighbouring servers that hold the least."""
    if hasattr(engine.store, "slice_bytes"):  # The engine of --tf slices its variables itself.
        setattr(engine.store, "slice_bytes", slice_bytes)  # noqa: B010
        return
    placements, load = engine.placements, np.zeros(servers := engine.placements.workers)
    sizes = {
        t: t.rows * t.value_bytes
        for t in tables
        if t.rows and placements.requested(t) in ("rows", "hashed")
    }
    for table in sorted(sizes, key=sizes.__getitem__, reverse=True) if slice_bytes else ():
        if (count := max(1, sizes[table] // slice_bytes)) < servers:
            first = int(np.convolve(load, np.ones(count), "valid").argmin())
            load[first : first + count] += sizes[table] / count
            placements.assign(
                table,
                placement_named(
                    "hashed" if count > 1 else "whole", servers, range(first, first + count)
                ),
            )
