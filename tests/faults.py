"""Kills a real job with SIGKILL at seeded moments, resumes it, and compares its end bit for bit.

python -m tests.faults --trials=50
"""

import argparse
import contextlib
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import RUNNERS, launcher, run, runner_command

STEPS, SAVE_STEPS = 24, 4
FLAGS = [
    *("--data_filename=data.file", "--shuffle", f"--steps={STEPS}", "--optimizer=adam"),
    *("--embedding_vec_size=16", "--dense_units=16", "--num_dense_layers=1", "--resume"),
    *(f"--save_steps={SAVE_STEPS}", "--keep_checkpoints=2", "--log_every=1"),
]
# Every other round of the sharded runners has these too. Under exact Adam, saves are full and training waits.
LONG_LIVED = [
    *("--optimizer=lazy_adam", "--full_every=3", "--table_dtype=bf16", "--admit_after=2"),
    *("--expire_after=12", "--table_capacity=3000", "--evict=lfu", "--cut_every=3"),
]
MOMENTS = ("in a save", "in a step", "in a save", "near a save's end", "in start-up")


def command(runner, folder, more):
    return [
        *launcher(runner, 2),
        *runner_command(runner, 2, *FLAGS, *more, f"--checkpoint_dir={folder}"),
    ]


def prepare(folder):
    shape = ["--global_batch_size=256", "--iter_num=10", "--vocabulary_size=200000"]
    assert tool("gen-data", *shape, "--filename", folder / "data.file") == 0


def trial(folder, number, seed=0):
    """Returns what was done, and whether the kill left half a checkpoint behind."""
    draw, runner = random.Random(f"{seed}/{number}"), RUNNERS[number % len(RUNNERS)]
    more = LONG_LIVED if runner != "run_tf" and number // len(RUNNERS) % 2 else []
    name = runner + ", with deltas in the background" * bool(more)
    moment, straight, killed = MOMENTS[number % len(MOMENTS)], folder / name, folder / "killed"
    if not straight.exists():
        run(command(runner, straight, more), cwd=folder)  # Unforked, it has hash seeds of its own.
    shutil.rmtree(killed, ignore_errors=True)
    env = {} if moment == "in start-up" else forked()
    with Job(command(runner, killed, more), cwd=folder, **env) as job:
        job.until(lambda: len(job.workers()) == (1 if runner == "run_sok_mirrored" else 2))
        victims = draw.choice([[draw.choice(job.workers())], job.processes()])
        if moment == "in start-up":
            job.until("Data: ")
            time.sleep(draw.uniform(0, 0.3))
        elif moment == "in a step":
            job.until(f"Iteration: {draw.randrange(STEPS - SAVE_STEPS)},", pause=0.001)
            time.sleep(draw.uniform(0, 0.01))
        else:
            step = draw.randrange(SAVE_STEPS, STEPS - SAVE_STEPS, SAVE_STEPS)
            job.until(f"Iteration: {step - 1},", pause=0.001)
            if moment == "in a save":
                job.until(lambda: any(killed.glob(".unfinished-*/rows-*")), pause=0.0005)
                time.sleep(draw.uniform(0, 0.01))
            else:
                job.until((killed / f"step-{step:09d}").exists, pause=0.0002)
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        assert job.wait() != 0, job.output
    torn = any(killed.glob(".unfinished-*/*"))
    output = run(command(runner, killed, more), cwd=folder, **forked()).stdout
    assert "FALLING BACK" not in output, output
    checkpoints.assert_identical(checkpoints.newest(killed), checkpoints.newest(straight))
    steps = checkpoints.steps_in(killed)
    assert steps[-2:] == [STEPS - SAVE_STEPS, STEPS] and len(steps) <= (4 if more else 2)
    assert not any(killed.glob(".unfinished-*"))
    return f"{name}, {'one worker' if len(victims) == 1 else 'all processes'}, {moment}", torn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        for number in range(args.trials):
            what, torn = trial(Path(scratch), number, args.seed)
            counts[torn] += 1
            print(f"{number}: {what}{', tore a checkpoint' * torn}: identical", flush=True)
    assert counts[True] or args.trials < len(MOMENTS) * 2, "no kill fell into a save"
    print(f"All {args.trials} resumed runs are identical; {counts[True]} kills tore a checkpoint.")


if __name__ == "__main__":
    main()
