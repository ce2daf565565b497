"""Has the planner place a model's tables, in one process and for all."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import keras

from densedemo import console
from densedemo.comm.base import Communicator
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import SharedError
from densedemo.kernels.rules import Adam, Rule
from densedemo.planning import planner, summary
from densedemo.planning.estimates import RUNTIME_BYTES
from densedemo.planning.kernel_memory import bookkeeping_bytes
from densedemo.planning.replay import KeySample
from densedemo.runtime import watchdog
from densedemo.runtime.host import machine, nvml
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.key_probe import KeyProbe
from densedemo.training.optimizer import Optimizer

_SAMPLED_BATCHES = 8
_PART_FOR_TABLES = 0.75  # of a worker's memory, where the rest of the model has not been sized
GPU_PART = 0.9  # of a GPU's memory: CUDA and cuBLAS take the rest


def place_tables(
    model: keras.Model, data: Iterable[Any], optimizer: Optimizer | None = None
) -> dict[str, str]:
    """Places the "auto" and "whole" tables from the keys of up to eight batches, and prints why.

    Every process calls it, before the tables are used, restored or compiled. `Trainer` does so
    itself, with its first batch.

    Args:
        data: this process's batches, as `Trainer.train` takes them. Those of an iterator are used up.
        optimizer: whose state the rows need memory for; by default, Adam's.

    Returns:
        The placement of each table, by name.

    Example:
        densedemo.place_tables(model, data.train())
    """
    engine = current().engine
    inputs = engine.comm.collectively(
        lambda: [batches.as_tensors(batch)[0] for batch in islice(data, _SAMPLED_BATCHES)]
    )
    if not all(engine.comm.gather(lambda: bool(inputs))):
        raise SharedError("place_tables needs a batch in every process, even one of no samples.")
    with answered_by(feeding.shape_only):
        feeding.build(engine.comm, model, inputs[0])
    place_from(engine, model, inputs, optimizer)
    return {table.name: str(engine.placements[table]) for table in tables_of(model.weights)}


def place_from(
    engine: Engine, model: keras.Model, inputs: Sequence[Any], optimizer: Optimizer | None
) -> None:
    """A collective. It takes the `x` of some batches. The process with the most samples plans."""
    comm, tables = engine.comm, tables_of(model.weights)
    if not any(map(engine.placements.is_open, tables)):
        return
    own = [batches.divide(x, len(comm.local_ranks))[-1] for x in inputs]
    sizes = comm.gather(lambda: sum(int(batches.size_of(x)) for x in own))

    def plan() -> planner.Plan:
        alike = [x for x in own if batches.spec_of(x) == batches.spec_of(own[0])]
        samples = KeyProbe(model, alike[0]).sample(alike, engine.pools)
        rule, limit = (
            optimizer.rule if optimizer else Adam(),
            _PART_FOR_TABLES * memory_of_a_worker(comm),
        )
        return planner.plan(candidates(engine.placements, samples, rule, {}), limit)

    settle(engine, tables, plan, planning_process=sizes.index(max(sizes)))


def settle(
    engine: Engine,
    tables: Sequence[Table],
    plan: Callable[[], planner.Plan],
    planning_process: int = 0,
) -> None:
    """A collective, in which one process calls `plan`."""
    comm = engine.comm

    def decide() -> dict[str, Any] | None:
        if comm.process_index != planning_process:
            return None
        return {table.name: summary.describe(choice) for table, choice in plan().items()}

    with watchdog.phase("placing the tables"):
        chosen = comm.gather(decide)[planning_process]
    for table in filter(engine.placements.is_open, tables):
        engine.placements.settle(table, summary.placement_of(chosen[table.name]), planned=True)
    for line in summary.as_text(chosen) if comm.is_first else []:
        console.info(line)


def candidates(
    placements: Placements,
    samples: Mapping[Table, KeySample],
    rule: Rule,
    grown_rows: Mapping[Table, float],
) -> list[planner.Candidate]:
    def candidate(table: Table, sample: KeySample) -> planner.Candidate:
        row_bytes = table.value_bytes + 4 * sum(rule.for_table(table).state_widths(table.width))
        row_bytes += bookkeeping_bytes("native", table)
        rows = table.rows or grown_rows.get(table, len(sample.distinct))
        asked = placements.asked_for(table) if placements.is_open(table) else placements[table]
        return planner.Candidate(sample, asked, rows * row_bytes, placements.workers)

    return [candidate(table, sample) for table, sample in samples.items()]


def memory_of_a_worker(comm: Communicator) -> float:
    """Where its tables are."""
    devices = comm.devices
    if devices.tables_on_host:
        return share_of_a_host(
            devices.count * devices.processes_on_host,
            devices.processes_on_host,
            devices.memory_limit_gb,
        )
    return GPU_PART * nvml.least_memory_bytes()


def share_of_a_host(workers: int, processes: int, limit_gb: float | None) -> float:
    return (machine.memory_limit_bytes(limit_gb) - processes * RUNTIME_BYTES) / workers
