"""Builds a job's model only if the job fits in its host's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.placement.replicated import reduced_floats
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.planning import estimates
from densedemo.planning.probe import ModelProbe, without_weights
from densedemo.runner.config import RunConfig
from densedemo.runtime.host import machine
from densedemo.training.inputs.reader import BatchSource


def build_if_it_fits(
    build: Callable[[], keras.Model], config: RunConfig, reader: BatchSource, comm: Communicator
) -> keras.Model:
    """A built-in model is first built without weights, to be sized.

    A user's function may keep its layers or load their weights, so it is called only once, and
    stopped as soon as its weights alone pass the limit.
    """
    with checks.memory_for("the model's dense weights", "Use fewer or smaller layers"):
        if comm.devices.gpus or comm.pod:  # servers see to their own memory
            return build()
        if config.model.model in catalog.built_in():
            without_weights(lambda: _check_fits(build(), config, reader, comm))
            return build()
        with _limiting_weights(comm.devices.processes_on_host, config.system.memory_limit_gb):
            model = build()
    _check_fits(model, config, reader, comm)
    return model


def _check_fits(
    model: keras.Model, config: RunConfig, reader: BatchSource, comm: Communicator
) -> None:
    """Counts what is certain, and so not the rows that growing tables will add."""
    probe, kernels = ModelProbe(model, reader), estimates.kernels_of(config, gpus=False)
    placements = Placements(comm.size, config.system.placement)
    copied = [table for table in probe.tables if placements.asked_for(table) == "replicated"]
    usage = estimates.Usage(
        {table: len(table.fixed_keys) for table in copied},
        reduced_bytes=4 * sum(map(reduced_floats, copied)),
    )
    memory = estimates.memory_per_worker(
        config, kernels, probe, reader, comm.size, usage, comm.size
    )
    processes = comm.devices.processes_on_host
    workers = comm.devices.count * processes
    needed = estimates.host_bytes(memory, workers, processes)
    if needed > (limit := machine.memory_limit_bytes(config.system.memory_limit_gb)):
        largest = max(memory, key=memory.__getitem__).replace("_", " ")
        raise _too_large(
            limit,
            f"this host's {workers} worker{'s' * (workers > 1)} would need about "
            f"{needed / 2**30:,.1f} GB, most of it for {largest}",
        )


@contextmanager
def _limiting_weights(processes: int, limit_gb: float | None) -> Iterator[None]:
    needed, limit = processes * estimates.RUNTIME_BYTES, machine.memory_limit_bytes(limit_gb)

    def create(create_next: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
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
