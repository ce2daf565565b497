"""Gives an engine's tables their placements. One process runs the planner, and tells the others."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import keras

from densedemo import console
from densedemo.arrays import Nest
from densedemo.data.batches.base import Batches
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import SharedError
from densedemo.kernels.placement import placement_named
from densedemo.kernels.rules import Adam, Rule
from densedemo.planning import costs, memory, planner, report
from densedemo.planning.model_size import ModelSize
from densedemo.planning.sampling import KeySampler
from densedemo.plugins import RunOptions
from densedemo.runtime import watchdog
from densedemo.training.inputs import batches, feeding
from densedemo.training.optimizer import Optimizer

_SAMPLED_BATCHES = 8
# The tables get this part of a worker's memory where the rest of the model has not been sized.
_PART_FOR_TABLES = 0.75


def place_tables(
    model: keras.Model, data: Iterable[Nest], optimizer: Optimizer | None = None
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
    place_by_inputs(engine, model, inputs, optimizer.rule if optimizer else None)
    return {table.name: str(engine.placements[table]) for table in tables_of(model.weights)}


def place_by_inputs(
    engine: Engine, model: keras.Model, inputs: Sequence[Nest], rule: Rule | None
) -> None:
    """A collective that places the open tables by the `x` of some batches.

    The process with the most samples plans. Without a `rule`, the rows get room for Adam's state.
    """
    comm = engine.comm
    if not any(map(engine.placements.is_undecided, tables_of(model.weights))):
        return
    slices = [batches.divide(x, len(comm.local_ranks))[-1] for x in inputs]
    sizes = comm.gather(lambda: sum(int(batches.size_of(x)) for x in slices))

    def plan() -> planner.Plan:
        alike = [x for x in slices if batches.spec_of(x) == batches.spec_of(slices[0])]
        samples = KeySampler(model, alike[0]).sample(alike, engine.lookup.pools_bags)
        candidates = costs.candidates(
            engine.placements, samples, rule or Adam(), {}, engine.catalog.caches
        )
        return planner.plan(candidates, _PART_FOR_TABLES * memory.available_to_worker(comm))

    _apply(plan, engine, model, planning_process=sizes.index(max(sizes)))


def place_by_data(
    engine: Engine, model: keras.Model, data: Batches, options: RunOptions, steps: int
) -> None:
    """A collective that places a runner's open tables, just as `densedemo plan` does."""
    comm = engine.comm

    def plan() -> planner.Plan:
        kernels = (
            engine.kernels.removesuffix("-emulated") if engine.lookup.pools_bags else "portable"
        )
        run = costs.SampledRun(options, kernels, ModelSize(model, data), comm.size, steps)
        available = memory.available_to_worker(comm)
        return run.plan(engine.placements, available, not comm.devices.tables_on_host)

    _apply(plan, engine, model, planning_process=0)


def _apply(
    plan: Callable[[], planner.Plan], engine: Engine, model: keras.Model, planning_process: int
) -> None:
    """A collective in which one process calls `plan`, all take its choices, and the first prints them."""
    comm = engine.comm

    def decide() -> tuple[dict[str, tuple[str, int, int]], list[str]] | None:
        if comm.process_index != planning_process:
            return None
        choices = plan()
        placements = {table.name: choice.placement for table, choice in choices.items()}
        chosen = {name: (p.name, p.owners.start, p.owners.stop) for name, p in placements.items()}
        return chosen, report.placement_lines(choices)

    with watchdog.phase("placing the tables"):
        chosen, lines = comm.gather(decide)[planning_process]
    for table in filter(engine.placements.is_undecided, tables_of(model.weights)):
        kind, start, stop = chosen[table.name]
        placement = placement_named(kind, engine.placements.workers, range(start, stop))
        engine.placements.assign(table, placement, planned=True)
    if comm.is_first:
        for line in lines:
            console.info(line)
