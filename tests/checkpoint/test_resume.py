"""Stopping and resuming across runners, worker counts and kernels, under the real launchers."""

import shutil

import numpy as np
import pytest

from tests.support import checkpoints, data
from tests.support.processes import RUNNERS, once, run_jobs

COMMON = ["--global_batch_size=12", "--steps=6", "--learning_rate=0.02", "--lr_schedule=cosine"]
DEMO = [
    *COMMON,
    "--data_filename=demo.file",
    "--dense_units=8",
    "--num_dense_layers=2",
    "--shuffle",
]
SCENARIOS = {  # an epoch of demo.file has four steps
    "demo": [*DEMO, "--optimizer=adam"],
    "ncf": [*COMMON, "--data_filename=ratings.file", "--model=ncf", "--optimizer=adam"],
    "growing": [*DEMO, "--optimizer=lazy_adam", "--max_vocabulary_size_per_gpu=99"],
}
NEXT = dict(zip(RUNNERS, [*RUNNERS[1:], RUNNERS[0]], strict=True))


def scenarios(*runners):
    return [name for name in SCENARIOS if name != "growing" or "run_tf" not in runners]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    def on_two(runner):
        folder, random = tmp_path_factory.mktemp(runner), np.random.default_rng(0)
        data.write(folder / "demo.file", random.integers(0, 90, (50, 3, 2)), np.arange(50) % 2, 90)
        data.write_table_and_ratings(folder)
        jobs = {}
        for name in scenarios(runner):
            flags = SCENARIOS[name]
            jobs[f"{name}_straight"] = [*flags, f"--checkpoint_dir={name}_straight"]
            resumed = [*flags, f"--checkpoint_dir={name}_same", "--resume"]
            jobs[f"{name}_half"], jobs[f"{name}_rest"] = [*resumed, "--stop_at_iter=3"], resumed
        return folder, run_jobs(runner, 2, folder, jobs)[0]

    def then_on_three(runner):
        (folder, _), jobs = first(runner), {}
        for name in scenarios(runner, NEXT[runner]):
            shutil.copytree(
                folder / f"{name}_same/step-000000003", folder / name / "step-000000003"
            )
            jobs[name] = [
                *SCENARIOS[name],
                f"--checkpoint_dir={name}",
                "--resume",
                "--kernels=portable",
            ]
        return run_jobs(NEXT[runner], 3, folder, jobs)[0]

    first = once(on_two)
    return first, once(then_on_three)


@pytest.mark.parametrize(("runner", "name"), [(r, n) for r in RUNNERS for n in scenarios(r)])
def test_resuming_is_equal_bit_for_bit(launched, runner, name):
    folder, outcomes = launched[0](runner)
    halves = outcomes[f"{name}_half"]["losses"], outcomes[f"{name}_rest"]["losses"]
    assert [len(half) for half in halves] == [3, 3]
    assert halves[0] + halves[1] == outcomes[f"{name}_straight"]["losses"]
    ends = [checkpoints.newest(folder / f"{name}_{kind}") for kind in ("same", "straight")]
    checkpoints.assert_identical(*ends)


@pytest.mark.parametrize(
    ("runner", "name"), [(r, n) for r in RUNNERS for n in scenarios(r, NEXT[r])]
)
def test_two_workers_then_three_of_another_runner_equal_a_straight_run(launched, runner, name):
    (folder, before), after = launched[0](runner), launched[1](runner)[name]
    assert (after["runner"], after["workers"], after["first_step"]) == (NEXT[runner], 3, 3)
    np.testing.assert_allclose(after["losses"], before[f"{name}_straight"]["losses"][3:], rtol=1e-5)
    straight = checkpoints.newest(folder / f"{name}_straight")
    checkpoints.assert_close(checkpoints.newest(folder / name), straight)
    manifest, arrays = checkpoints.manifest_of(straight), checkpoints.contents(straight)
    state = [f"{t['name']}/{matrix}" for t in manifest["tables"] for matrix in t["state"]]
    state += [array for array in arrays if array.startswith("optimizer/Adam/m")]
    assert len(state) > 2 * len(manifest["tables"])
    assert all(np.abs(arrays[array]).max() > 0 for array in state)
    assert arrays["optimizer/iterations"] == 6
