"""Turns the workers' timelines into the profile of a run."""

from typing import Any

import numpy as np

from densedemo import console
from densedemo.bench.timing import warm_up_steps
from densedemo.embedding.phases import PHASES, Profiler

# In the other phases a worker may be waiting for the rest.
_OWN_WORK = ("input_wait", "lookup", "dense_forward_backward", "embedding_update", "dense_update")
_COUNTS = (
    "key_bytes",
    "vector_bytes",
    "all_reduce_bytes",
    "keys",
    "distinct_keys",
    "lookups",
    "marks",
)


def describe(profiler: Profiler) -> dict[str, Any]:
    """A collective. Figures are means over the steps after warm-up, so that phases add up."""

    def means() -> list[dict[str, float]]:
        steady = [t.steps[warm_up_steps(len(t.steps)) :] for t in profiler.timelines]
        return [
            {n: float(np.mean([s[n] for s in steps])) for n in PHASES + _COUNTS} for steps in steady
        ]

    workers = [worker for process in profiler.comm.gather(means) for worker in process]
    own_work = [sum(worker[phase] for phase in _OWN_WORK) for worker in workers]
    marks = workers[0]["marks"] * len(profiler.timelines)
    return {
        "phases_ms": {phase: [worker[phase] for worker in workers] for phase in PHASES},
        "profile": {
            "bytes_sent": {
                kind: [worker[f"{kind}_bytes"] for worker in workers]
                for kind in ("key", "vector", "all_reduce")
            },
            "distinct_key_share": [w["distinct_keys"] / max(w["keys"], 1) for w in workers],
            "lookups": [worker["lookups"] for worker in workers],
            "slowest_worker": int(np.argmax(own_work)),
            "own_work_ms": own_work,
            "overhead_ms": marks * profiler.cost_of_a_mark_ms(),
        },
    }


def summary(record: dict[str, Any]) -> list[str]:
    phases, profile = record["phases_ms"], record["profile"]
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
