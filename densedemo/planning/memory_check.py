"""Builds a runner's model only if the job fits in its host's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.data.batches.base import Batches
from densedemo.embedding.placement.registry import Placements
from densedemo.errors import DenseDemoError
from densedemo.planning import memory
from densedemo.planning.model_size import ModelSize, without_weights
from densedemo.plugins import RunOptions
from densedemo.runtime.host import machine


def build_if_it_fits(
    build: Callable[[], keras.Model], comm: Communicator, batches: Batches, options: RunOptions
) -> keras.Model:
    """Returns the model that `build` makes, or refuses a job that needs too much memory.

    A built-in model is first built without weights, to be sized. A user's function may keep its layers
    or load their weights, so it is called only once, and stopped as soon as its weights pass the limit.
    """
    if comm.devices.gpus or not options.rows_in_own_memory:
        return build()
    limit = machine.memory_limit_bytes(options.settings.memory_limit_gb)
    if options.model_is_built_in:
        without_weights(lambda: _check_fits(ModelSize(build(), batches), comm, options, limit))
        return build()
    with _limiting_weights(comm.devices.processes_on_host, limit):
        model = build()
    _check_fits(ModelSize(model, batches), comm, options, limit)
    return model


def _check_fits(model: ModelSize, comm: Communicator, options: RunOptions, limit: int) -> None:
    """Counts only what is certain, and so not the rows that growing tables will add."""
    placements = Placements(comm.size, options.placement)
    tables = {}
    for table in model.tables:
        is_replicated = placements.requested(table) == "replicated"
        rows = len(table.fixed_keys) / (1 if is_replicated else comm.size)
        tables[table] = memory.TableUsage(rows, is_replicated=is_replicated)
    kernels = memory.kernels_for(options.settings, on_gpus=False)
    by_purpose = memory.MemoryModel(options, kernels, model, comm.size).of_worker(tables, comm.size)
    processes = comm.devices.processes_on_host
    workers = comm.devices.count * processes
    needed = memory.bytes_on_host(by_purpose, workers, processes)
    if needed > limit:
        largest = max(by_purpose, key=by_purpose.__getitem__).replace("_", " ")
        raise _too_large(
            limit,
            f"this host's {workers} {'workers' if workers > 1 else 'worker'} would need about "
            f"{needed / 2**30:,.1f} GB, most of it for {largest}",
        )


@contextmanager
def _limiting_weights(processes: int, limit: int) -> Iterator[None]:
    """Refuses the first new variable with which so many processes would pass the host's limit."""
    needed = processes * memory.RUNTIME_BYTES

    def create(create_next: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        nonlocal needed
        variable = create_next(**options)
        needed += processes * variable.dtype.size * (variable.shape.num_elements() or 0)
        if needed > limit:
            raise _too_large(
                limit,
                f"with the model's dense weights this host needs over {needed / 2**30:,.1f} GB",
            )
        return variable

    with tf.variable_creator_scope(create):
        yield


def _too_large(limit: int, need: str) -> DenseDemoError:
    return DenseDemoError(
        f"the job does not fit in memory: {need}, and the limit is "
        f"{limit / 2**30:,.1f} GB. Use more hosts, smaller tables or layers, "
        "or a smaller batch; `densedemo plan` shows the parts, and --memory_limit_gb sets the limit."
    )
