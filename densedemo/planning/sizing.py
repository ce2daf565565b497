"""Works out the figures of `densedemo plan`, in one process and without training."""

from collections import Counter
from collections.abc import Callable

import keras

from densedemo.data.batches.base import Batches
from densedemo.embedding.placement.registry import Placements
from densedemo.errors import DenseDemoError
from densedemo.kernels.choice import check_suit
from densedemo.planning import forecast, memory, report
from densedemo.planning.cluster import Cluster
from densedemo.planning.costs import PlannedRun, SampledRun
from densedemo.planning.model_size import ModelSize, input_bytes, without_weights
from densedemo.plugins import RunOptions
from densedemo.runtime.host import machine, nvml

_FORECAST_WORKERS = tuple(2**n for n in range(11))


class Sizer:
    """Sizes the job that a runner would run on so many workers of a cluster."""

    def __init__(self, runner: str, options: RunOptions, workers: int, cluster: Cluster) -> None:
        self.runner = runner
        self.options = options
        self.workers = workers
        self.cluster = cluster
        self._host_limit = machine.memory_limit_bytes(options.settings.memory_limit_gb)
        self._on_gpus = memory.runs_on_gpus(options.settings)
        self._tables_on_gpus = self._on_gpus and options.settings.table_device != "cpu"
        self._kernels = memory.kernels_for(options.settings, self._on_gpus)
        try:
            check_suit(self._kernels, self._on_gpus, self.options.settings.table_device)
        except DenseDemoError as error:
            raise DenseDemoError(
                f"the {self._kernels} kernels do not suit this job: {error}."
            ) from error

    def figures(
        self, build: Callable[[], keras.Model], batches: Batches, steps: int, with_forecast: bool
    ) -> report.JobFigures:
        """Returns the job's figures. `build` is called in another thread, where weights take no memory."""
        needed = input_bytes(batches.schema, batches.batch_size)
        if needed > max(self._host_limit, machine.memory_bytes()):
            raise DenseDemoError(
                f"plan reads whole batches, and would need {needed / 2**30:,.1f} GB for that. Lower "
                "--global_batch_size, or plan on a larger host."
            )

        def work_out() -> report.JobFigures:
            model = ModelSize(build(), batches)
            run = SampledRun(self.options, self._kernels, model, self.workers, steps)
            figures = self._job_figures(run)
            if with_forecast:
                counts = sorted({*_FORECAST_WORKERS, self.workers})
                figures["forecast"] = {}
                for placement in dict.fromkeys([self.options.placement or "rows", "rows"]):
                    points = [self._forecast_point(run, count, placement) for count in counts]
                    figures["forecast"][placement] = points
            return figures

        return without_weights(work_out)

    def _job_figures(self, run: SampledRun) -> report.JobFigures:
        workers = self.workers
        planned = self._plan(run, workers, self.options.placement)
        fullest, sent = planned.memory_of_fullest(), planned.bytes_sent()
        on_gpu = self._bytes_on_gpu(fullest)
        less_than_fullest = planned.table_bytes.max() - planned.table_bytes
        on_host = (
            memory.bytes_on_host(fullest, workers, self._processes(workers)) - on_gpu * workers
        )
        if not self._tables_on_gpus:
            on_host -= round(less_than_fullest.sum())
        tables: dict[str, report.TableFigures] = {}
        for table, choice in planned.choices.items():
            tables[table.name] = {
                "width": table.width,
                "grows": not table.rows,
                "rows": round(run.final_rows(table)),
                "most_rows_on_a_worker": round(run.final_rows(table) * planned.shares(table).max()),
                "max_rows_per_worker": table.max_rows_per_worker,
                **report.describe(choice),
            }
        return report.JobFigures(
            runner=self.runner,
            workers=workers,
            kernels=run.kernels,
            global_batch_size=run.model.batches.batch_size,
            tables=tables,
            memory_bytes=fullest | {"total": sum(fullest.values())},
            sent_bytes={purpose: round(by_worker.mean()) for purpose, by_worker in sent.items()},
            by_worker={
                "memory_bytes": report.rounded(sum(fullest.values()) - less_than_fullest),
                "sent_bytes": report.rounded(sent["total"]),
                "lookups": report.rounded(planned.load.lookups),
            },
            gpu_bytes=on_gpu,
            one_host_bytes=on_host,
            host_limit_bytes=self._host_limit,
        )

    def _forecast_point(
        self, run: SampledRun, workers: int, placement: str
    ) -> report.ForecastPoint:
        """Returns the job on so many workers, each with the slice of a batch that it has as given."""
        planned = self._plan(run, workers, placement)
        fullest = planned.memory_of_fullest()
        on_gpu = self._bytes_on_gpu(fullest)
        on_host = sum(fullest.values()) - on_gpu
        fits_host = on_host - fullest["runtime"] <= self._share_of_host(workers)
        samples = run.model.batches.batch_size / self.workers
        ms = forecast.step_ms(planned, self.cluster, self._per_host(workers), samples)
        return report.ForecastPoint(
            workers=workers,
            placements=dict(Counter(choice.placement.name for choice in planned.choices.values())),
            memory_bytes=on_gpu if self._tables_on_gpus else on_host,
            fits=on_gpu <= self._gpu_memory and fits_host,
            sent_bytes=round(planned.bytes_sent()["total"].max()),
            step_ms=ms,
            samples_per_second=1000 * workers * samples / ms["total"] if ms["total"] else 0.0,
        )

    def _plan(self, run: SampledRun, workers: int, placement: str | None) -> PlannedRun:
        available = self._gpu_memory if self._tables_on_gpus else self._share_of_host(workers)
        return run.plan(Placements(workers, placement), available, self._tables_on_gpus)

    @property
    def _gpu_memory(self) -> float:
        """The bytes that a worker can use of its GPU."""
        stated = self.cluster.gpu_memory_gb
        whole = stated * 2**30 if stated else nvml.least_memory_bytes() or 80 * 2**30
        return memory.USABLE_PART_OF_GPU * whole

    def _bytes_on_gpu(self, by_purpose: dict[str, int]) -> int:
        if not self._on_gpus:
            return 0
        return memory.bytes_on_gpu(by_purpose, self._kernels, self._tables_on_gpus)

    def _per_host(self, workers: int) -> int:
        """Returns how many of so many workers share a host."""
        return min(self.cluster.workers_per_host or (8 if self._on_gpus else self.workers), workers)

    def _processes(self, workers: int) -> int:
        return 1 if self.options.settings.backend == "mirrored" else workers

    def _share_of_host(self, workers: int) -> float:
        per_host = self._per_host(workers)
        return memory.share_of_host(self._host_limit, per_host, self._processes(per_host))
