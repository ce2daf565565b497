"""The figures of `densedemo plan`: it sizes a job in one process and without training."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from densedemo.comm.base import Communicator
from densedemo.embedding.placement.registry import Placements
from densedemo.errors import DenseDemoError
from densedemo.kernels.choice import check_suit
from densedemo.models import catalog
from densedemo.planning import estimates, forecast, placing, summary
from densedemo.planning.cluster import Cluster
from densedemo.planning.layout import Layout, SampledRun
from densedemo.planning.probe import ModelProbe, input_bytes, without_weights
from densedemo.runner import builders
from densedemo.runner.config import RunConfig
from densedemo.runtime.host import machine, nvml


def figures_for(
    config: RunConfig, comm: Communicator, workers: int, cluster: Cluster, with_forecast: bool
) -> dict[str, Any]:
    gpus = estimates.on_gpus(config)
    kernels = estimates.kernels_of(config, gpus)
    try:
        check_suit(kernels, gpus, config.system.table_device)
    except DenseDemoError as error:
        raise DenseDemoError(f"the {kernels} kernels do not suit this job: {error}.") from error
    if with_forecast and config.stock:
        raise DenseDemoError(
            f"--forecast knows the sharded engine's exchange, and not that of {config.stock}."
        )
    reader = builders.open_data(comm, config)
    needed = input_bytes(reader.schema, reader.global_batch_size)
    if needed > max(
        machine.memory_limit_bytes(config.system.memory_limit_gb), machine.memory_bytes()
    ):
        raise DenseDemoError(
            f"plan reads whole batches, and would need {needed / 2**30:,.1f} GB for that. Lower "
            "--global_batch_size, or plan on a larger host."
        )
    catalog.find_model(config.model.model)  # so that the user's module loads in the main thread

    def work_out() -> dict[str, Any]:
        model = builders.build_model(comm, config, reader)
        steps = builders.total_steps(config, reader.steps_per_epoch)
        run = SampledRun.of(config, kernels, ModelProbe(model, reader), reader, workers, steps)
        sizer = _Sizer(run, cluster, gpus)
        return sizer.job() | ({"forecast": sizer.curves()} if with_forecast else {})

    return without_weights(work_out)


@dataclass(frozen=True)
class _Sizer:
    run: SampledRun
    cluster: Cluster
    gpus: bool

    def job(self) -> dict[str, Any]:
        run, workers = self.run, self.run.workers
        layout = self._lay_out(workers, run.config.system.placement)
        memory, sent = layout.fullest_memory(), layout.sent()
        on_gpu, spare = self._gpu_bytes(memory), layout.table_bytes.max() - layout.table_bytes
        one_host = (
            estimates.host_bytes(memory, workers, self._processes(workers)) - on_gpu * workers
        )
        return {
            "runner": run.config.runner.name,
            "workers": workers,
            "kernels": run.kernels,
            "global_batch_size": run.reader.global_batch_size,
            "tables": {
                table.name: {
                    "width": table.width,
                    "grows": not table.rows,
                    "rows": table.rows or round(run.grown_rows[table]),
                    "most_rows_on_a_worker": round(layout.rows[table].max()),
                    "max_rows_per_worker": table.max_rows_per_worker,
                    **summary.describe(choice),
                }
                for table, choice in layout.plan.items()
            },
            "memory_bytes": memory | {"total": sum(memory.values())},
            "sent_bytes": {name: round(each.mean()) for name, each in sent.items()},
            "by_worker": {
                name: [round(n) for n in numbers.tolist()]
                for name, numbers in (
                    ("memory_bytes", sum(memory.values()) - spare),
                    ("sent_bytes", sent["total"]),
                    ("lookups", layout.load.lookups),
                )
            },
            "gpu_bytes": on_gpu,
            "one_host_bytes": one_host - (0 if self._tables_on_gpus else round(spare.sum())),
            "host_limit_bytes": machine.memory_limit_bytes(self.run.config.system.memory_limit_gb),
        }

    def curves(self) -> dict[str, list[dict[str, Any]]]:
        """By --placement: the one asked for, beside the default."""
        counts = sorted({*forecast.WORKER_COUNTS, self.run.workers})
        names = dict.fromkeys([self.run.config.system.placement or "rows", "rows"])
        return {name: [self._point(workers, name) for workers in counts] for name in names}

    def _point(self, workers: int, placement: str) -> dict[str, Any]:
        layout = self._lay_out(workers, placement)
        memory = layout.fullest_memory()
        on_gpu, own = self._gpu_bytes(memory), sum(memory.values()) - memory["runtime"]
        fits = on_gpu <= self._gpu_memory and own - on_gpu <= self._share_of_a_host(workers)
        return {
            "workers": workers,
            "placements": dict(Counter(choice.placement.name for choice in layout.plan.values())),
            "memory_bytes": on_gpu if self._tables_on_gpus else sum(memory.values()) - on_gpu,
            "fits": fits,
            "sent_bytes": round(layout.sent()["total"].max()),
            **forecast.step_of(layout, self.cluster, self._per_host(workers)),
        }

    def _lay_out(self, workers: int, placement: str | None) -> Layout:
        memory = self._gpu_memory if self._tables_on_gpus else self._share_of_a_host(workers)
        return self.run.lay_out(Placements(workers, placement), memory, self._tables_on_gpus)

    @property
    def _tables_on_gpus(self) -> bool:
        return self.gpus and self.run.config.system.table_device != "cpu"

    @property
    def _gpu_memory(self) -> float:
        stated = self.cluster.gpu_memory_gb
        return placing.GPU_PART * (
            stated * 2**30 if stated else nvml.least_memory_bytes() or 80 * 2**30
        )

    def _gpu_bytes(self, memory: dict[str, int]) -> int:
        return (
            estimates.gpu_bytes(memory, self.run.kernels, not self._tables_on_gpus)
            if self.gpus
            else 0
        )

    def _per_host(self, workers: int) -> int:
        return min(self.cluster.workers_per_host or (8 if self.gpus else self.run.workers), workers)

    def _processes(self, workers: int) -> int:
        return 1 if self.run.config.runner.backend == "mirrored" else workers

    def _share_of_a_host(self, workers: int) -> float:
        here = self._per_host(workers)
        return placing.share_of_a_host(
            here, self._processes(here), self.run.config.system.memory_limit_gb
        )
