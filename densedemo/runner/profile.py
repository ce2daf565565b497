"""Turns the workers' timelines into the profile of a run."""

from typing import TypedDict

import numpy as np

from densedemo import console
from densedemo.bench.timing import warm_up_steps
from densedemo.embedding.profiler import PHASES, Profiler

# In all other phases a worker may be waiting for the rest.
_OWN_WORK = ("input_wait", "lookup", "dense_forward_backward", "embedding_update", "dense_update")
_TRAFFIC = ("key", "vector", "all_reduce")
_COUNTS = (*(f"{kind}_bytes" for kind in _TRAFFIC), "keys", "distinct_keys", "lookups", "marks")


class Profile(TypedDict):
    """The field "profile" of run.json. Its lists have an entry for each worker."""

    bytes_sent: dict[str, list[float]]
    distinct_key_share: list[float]
    lookups: list[float]
    slowest_worker: int
    own_work_ms: list[float]
    overhead_ms: float


def describe(profiler: Profiler) -> tuple[dict[str, list[float]], Profile]:
    """A collective that returns each phase's milliseconds by worker, and the rest of the profile.

    The figures are means over the steps after the warm-up, so that the phases add up to the step.
    """

    def means_by_worker() -> list[dict[str, float]]:
        means = []
        for timeline in profiler.timelines:
            steady = timeline.steps[warm_up_steps(len(timeline.steps)) :]
            means.append(
                {n: float(np.mean([step[n] for step in steady])) for n in PHASES + _COUNTS}
            )
        return means

    workers = [worker for process in profiler.comm.gather(means_by_worker) for worker in process]

    def by_worker(name: str) -> list[float]:
        return [worker[name] for worker in workers]

    own_work = [sum(worker[phase] for phase in _OWN_WORK) for worker in workers]
    marks = workers[0]["marks"] * len(profiler.timelines)
    return {phase: by_worker(phase) for phase in PHASES}, Profile(
        bytes_sent={kind: by_worker(f"{kind}_bytes") for kind in _TRAFFIC},
        distinct_key_share=[worker["distinct_keys"] / max(worker["keys"], 1) for worker in workers],
        lookups=by_worker("lookups"),
        slowest_worker=int(np.argmax(own_work)),
        own_work_ms=own_work,
        overhead_ms=marks * profiler.cost_of_a_mark_ms(),
    )


def summary(phases: dict[str, list[float]], profile: Profile) -> list[str]:
    """Returns the lines that a run prints of what `describe` gave."""
    step = float(np.sum([np.mean(times) for times in phases.values()]))
    rows = [["Phase (ms a step)", "mean", "share", "least", "most"]]
    for phase, times in phases.items():
        mean, least, most = (f"{ms:.2f}" for ms in (np.mean(times), min(times), max(times)))
        rows.append([f"  {phase}", mean, f"{np.mean(times) / step:.1%}", least, most])
    sent = ", ".join(f"{k} {np.mean(v) / 2**20:,.2f} MB" for k, v in profile["bytes_sent"].items())
    slowest, own_work = profile["slowest_worker"], profile["own_work_ms"]
    return [
        *console.table(rows, [26, 10, 8, 10, 10]),
        f"Sent by a worker in a step: {sent}",
        f"Distinct keys, or pooled bags: {np.mean(profile['distinct_key_share']):.1%} of a worker's keys",
        f"Slowest worker: {slowest}, with {own_work[slowest]:,.2f} ms of its own work "
        f"(mean {np.mean(own_work):,.2f})",
        f"Profiling overhead: about {profile['overhead_ms']:.2f} ms a step "
        f"({profile['overhead_ms'] / step:.1%}), and phases no longer overlap",
    ]
