"""The record of a run, in `run.json` and `results.yaml`."""

import json
import math
import platform
from pathlib import Path
from statistics import fmean
from typing import Any

import tensorflow as tf
import yaml

from densedemo import __version__
from densedemo.bench.timing import timing, warm_up_steps
from densedemo.comm.base import Communicator
from densedemo.files import check_replaceable, staged, starts_like
from densedemo.runner.reporting.listener import Listener, Progress, RunInfo
from densedemo.runtime.host import machine

RUN_JSON = "run.json"
_RESULTS = "results.yaml"
_BEGINNINGS = {
    RUN_JSON: rb'\{\s*"runner": "\w+",\s*"workers": ',
    _RESULTS: rb"results:\n- key: throughput\n",
}
_PACKAGES = ("keras", "numpy", "horovod", "mpi4py")


def describe(run: RunInfo, progress: Progress) -> dict[str, Any]:
    """A collective."""
    comm, batches = run.engine.comm, run.batches
    shapes = {
        "global_batch_size": batches.batch_size,
        "slot_num": batches.schema.slots,
        "nnz_per_slot": batches.schema.nnz,
    }
    waits = progress.wait_seconds[warm_up_steps(len(progress.wait_seconds)) :]
    return {
        "runner": run.runner,
        "workers": comm.pod.count("worker") if comm.pod else comm.size,
        "engine": run.engine.name,
        "kernels": run.engine.kernels,
        "precision": run.precision.used,
        "backend": comm.name,
        "config": run.flags | shapes,
        **_environment(comm),
        "data": {
            "steps_per_epoch": batches.steps_per_epoch,
            "dropped_samples": batches.dropped,
            "eval_samples": batches.eval_samples,
        },
        **timing(progress.step_seconds, batches.batch_size, workers_join_late=bool(comm.pod)),
        "input_wait_ms": 1000 * max(comm.gather(lambda: fmean(waits or [0.0]))),
        "first_step": progress.first_step,
        "metrics": progress.metrics,
        "evaluations": progress.evaluations,
    }


def _environment(comm: Communicator) -> dict[str, Any]:
    """A collective. Workers in one process all report that process's peak memory."""
    gpus = tf.config.get_visible_devices("GPU")
    processes = comm.gather(
        lambda: [machine.peak_rss_mb(), platform.node(), sorted(machine.allowed_cores())]
    )
    return {
        "peak_rss_mb": [peak for peak, _, _ in processes for _ in comm.local_ranks],
        "versions": {
            "densedemo": __version__,
            "python": platform.python_version(),
            "tensorflow": tf.__version__,
            **{name: machine.package_version(name) for name in _PACKAGES},
        },
        "hardware": {
            "hosts": len({host for _, host, _ in processes}),
            "platform": platform.platform(),
            "cpu": machine.cpu_name(),
            "cores": machine.usable_cores(),
            "cores_by_process": [cores for _, _, cores in processes],
            "threads_per_process": comm.devices.threads,
            "memory_gb": round(machine.memory_bytes() / 2**30, 1),
            "gpus": [tf.config.experimental.get_device_details(g).get("device_name") for g in gpus],
        },
    }


class RecordListener(Listener):
    def __init__(self, comm: Communicator, folder: Path) -> None:
        self._comm, self._folder = comm, folder
        comm.on_first(self._check_replaceable)

    def _check_replaceable(self) -> None:
        for name, beginning in _BEGINNINGS.items():
            kind = "the record of a densedemo run"
            check_replaceable(self._folder / name, kind, starts_like(beginning))

    def on_end(self, record: dict[str, Any]) -> None:
        self._comm.on_first(lambda: self._write(without_nan(record)))

    def _write(self, record: dict[str, Any]) -> None:
        metrics = record["metrics"]
        accuracies = [value for name, value in metrics.items() if name.split("/")[0] == "accuracy"]
        figures = [
            ("throughput", record["samples_per_second"], "samples/s"),
            ("latency", record["step_ms"] and record["step_ms"]["median"], "ms"),
            ("accuracy", next(iter(accuracies), metrics.get("hr_at_10")), "fraction"),
            *((name, value, "") for name, value in metrics.items() if name != "accuracy"),
        ]
        results = [{"key": k, "value": v and round(v, 6), "unit": unit} for k, v, unit in figures]
        with staged(self._folder / RUN_JSON) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n")
        with staged(self._folder / _RESULTS) as temporary:
            temporary.write_text(yaml.safe_dump({"results": results}, sort_keys=False))


def without_nan(value: Any) -> Any:
    """JSON has no NaN; the AUC of samples of one class becomes null."""
    if isinstance(value, dict):
        return {name: without_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
