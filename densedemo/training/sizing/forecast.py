"""Sizes a job from a sample of its data, in one process and without training."""

import math
from typing import Any

import numpy as np

from densedemo.comm.base import Communicator
from densedemo.embedding.kernels.choice import check_suit
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.runtime.host import machine
from densedemo.training import builders
from densedemo.training.config import RunConfig
from densedemo.training.inputs.reader import BatchSource, as_batch
from densedemo.training.sizing import estimates
from densedemo.training.sizing.probe import ModelProbe, input_bytes, without_weights
from densedemo.training.tasks import task_for

_SAMPLED_KEYS = 1 << 24
_SAMPLED_STEPS = 512


def forecast(config: RunConfig, comm: Communicator, workers: int) -> dict[str, Any]:
    gpus = estimates.on_gpus(config)
    kernels = estimates.kernels_of(config, gpus)
    try:
        check_suit(kernels, gpus, config.system.table_device)
    except DenseDemoError as error:
        raise DenseDemoError(f"the {kernels} kernels do not suit this job: {error}.") from error
    reader = builders.open_data(comm, config)
    needed = input_bytes(reader.schema, reader.global_batch_size)
    if needed > max(machine.memory_limit_bytes(), machine.memory_bytes()):
        raise DenseDemoError(
            f"plan reads whole batches, and would need {needed / 2**30:,.1f} GB for that. Lower "
            "--global_batch_size, or plan on a larger host."
        )
    catalog.find_model(config.model.model)  # so that the user's module loads in the main thread
    return without_weights(lambda: _figures(config, comm, reader, workers, kernels, gpus))


def _figures(
    config: RunConfig,
    comm: Communicator,
    reader: BatchSource,
    workers: int,
    kernels: str,
    gpus: bool,
) -> dict[str, Any]:
    model = builders.build_model(comm, config, reader.schema, task_for(reader.batches))
    probe = ModelProbe(model, reader)
    steps = min(builders.total_steps(config, reader.steps_per_epoch), reader.steps_per_epoch)
    usage = _usage(probe, reader, workers, steps)
    memory = estimates.memory_per_worker(config, kernels, probe, reader, workers, usage)
    tables_on_host = config.system.table_device == "cpu"
    on_gpu = estimates.gpu_bytes(memory, kernels, tables_on_host) if gpus else 0
    sent = estimates.bytes_sent_per_step(config, probe, workers, usage)
    processes = 1 if config.runner.backend == "mirrored" else workers
    return {
        "runner": config.runner.name,
        "workers": workers,
        "kernels": kernels,
        "global_batch_size": reader.global_batch_size,
        "tables": {
            table.name: {
                "width": table.width,
                "grows": not table.rows,
                "rows": table.rows or round(usage.grown_rows[table]),
                "max_rows_per_worker": table.max_rows_per_worker,
            }
            for table in probe.tables
        },
        "memory_bytes": memory | {"total": sum(memory.values())},
        "sent_bytes": sent | {"total": sum(sent.values())},
        "gpu_bytes": on_gpu,
        "one_host_bytes": estimates.host_bytes(memory, workers, processes) - on_gpu * workers,
        "host_limit_bytes": machine.memory_limit_bytes(),
    }


def _usage(probe: ModelProbe, reader: BatchSource, workers: int, steps: int) -> estimates.Usage:
    """Counts keys in batches spread over the run, and extends their growth by a power law."""
    size = reader.global_batch_size
    first = reader.batches.train_batch(0, 0)
    largest_slice = np.arange(size) < math.ceil(size / workers)
    mine = {name: column[largest_slice] for name, column in first.items()}
    own_keys = probe.keys(as_batch(mine)[0])
    distinct = {table: float(len(np.unique(keys))) for table, keys in own_keys.items()}
    growing = [table for table in probe.tables if not table.rows]
    per_step = max(1, min(workers, size) * sum(len(keys) for keys in own_keys.values()))
    sampled = min(steps, _SAMPLED_STEPS, max(2, _SAMPLED_KEYS // per_step)) if growing else 0
    seen = {table: [np.zeros(0, np.int64)] for table in growing}
    for i in range(sampled):
        keys = probe.keys(as_batch(reader.batches.train_batch(0, i * steps // sampled))[0])
        for table in growing:
            seen[table].append(np.unique(keys[table]))
    grown = {}
    for table, parts in seen.items():
        half, whole = (len(np.unique(np.concatenate(some))) for some in (parts[::2], parts))
        grown[table] = float(whole)
        if half and sampled < steps:
            exponent = math.log(whole / half) / math.log(sampled / (sampled // 2))
            grown[table] *= (steps / sampled) ** min(exponent, 1.0)
    return estimates.Usage(grown, distinct, {table: len(keys) for table, keys in own_keys.items()})
