"""Jobs over separate hosts, and the Kubernetes manifests' own commands on them."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support import checkpoints
from tests.support.background import Job
from tests.support.data import tool
from tests.support.hosts import Hosts
from tests.support.pods import RUN_PS, Pods, last_step, take_steps
from tests.support.processes import PYTHONPATH, ROOT, project_launcher, run, runner_command
from tests.support.tiers import case

MODEL = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=adam", "--learning_rate=0.01"]
MODEL += ["--log_every=1"]
LAUNCHED = ["run_tf", "run_sok_mpi", "run_sok_horovod"]
pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(here):
    tool("gen-data", "--global_batch_size=48", "--iter_num=6", "--vocabulary_size=300")
    with Hosts(here) as made:
        yield made


def over_two_hosts(hosts, runner, each, *command):
    Path("hostfile").write_text(f"alpha slots={each}\nbeta slots={each}\n")
    return [
        *hosts.on("alpha"),
        *project_launcher(runner, 2 * each),
        "-f",
        "hostfile",
        "-i",
        "eth0",
        *command,
    ]


@pytest.mark.parametrize(
    ("runner", "per_host"), [("run_sok_mpi", 1), *(case(r, 2, release=True) for r in LAUNCHED)]
)
def test_two_hosts_with_only_their_own_shards_match_one_worker(hosts, train, runner, per_host):
    tool("split-data", "--split_num=4")
    flags = [*MODEL, "--eval_fraction=0.2"]
    alone = train(*flags, "--data_filename_prefix=data_", "--checkpoint_dir=alone")
    for shard in range(4):
        shutil.move(f"data_{shard}.file", ("alpha", "beta")[shard // 2])
    flags += ["--data_filename_prefix=local/data_", "--checkpoint_dir=ckpt", "--output_dir=out"]
    command = runner_command(runner, 2 * per_host, *flags)
    run(over_two_hosts(hosts, runner, per_host, *command), **hosts.env)
    record = json.loads(Path("out/run.json").read_text())
    assert (record["workers"], record["hardware"]["hosts"]) == (2 * per_host, 2)
    np.testing.assert_allclose(record["losses"], alone["losses"], rtol=1e-5)
    assert record["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)
    checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


@pytest.mark.release
@pytest.mark.parametrize("runner", LAUNCHED)
def test_a_cut_link_ends_the_job_within_the_timeout(hosts, runner):
    command = runner_command(runner, 2, *MODEL, "--steps=100000000", "--timeout=15")
    with Job(over_two_hosts(hosts, runner, 1, *command), **hosts.env) as job:
        job.until("Iteration: 20,")
        hosts.cut("beta")
        assert job.wait(15) != 0
        assert re.search(r"worker 1 does not answer; it was at step \d+, in phase", job.output)


@pytest.mark.release
def test_doctor_compares_the_hosts(hosts):
    doctor = over_two_hosts(hosts, "run_sok_mpi", 1, sys.executable, "-m", "densedemo", "doctor")
    env = hosts.env | {"PYTHONPATH": f"{PYTHONPATH}:{hosts.folder}/local"}
    assert "All 2 workers reach each other" in (output := run(doctor, **env).stdout)
    assert "on alpha, beta" in output
    Path("beta/keras-3.0.dist-info").mkdir()
    Path("beta/keras-3.0.dist-info/METADATA").write_text("Name: keras\nVersion: 3.0\n")
    done = run(doctor, check=False, **env)
    assert done.returncode and "worker 1 on beta has keras 3.0" in done.stdout


def container_command(hosts, template, *more):
    """With the volume and the image's copy of the project where they are here."""
    (container,) = template["spec"]["containers"]
    places = {"=/etc/densedemo/": f"={hosts.folder}/", "/opt/densedemo/": f"{ROOT}/"}
    init, separator, *command = container.get("command", ["tini", "--"])
    assert (init, separator) == ("tini", "--")
    words = [*command, *container.get("args", [])]
    words = [re.sub("|".join(places), lambda match: places[match[0]], word) for word in words]
    return [*words, *MODEL, *more] if "args" in container else words


def replicas(name, field):
    """It also writes the job's file, in the working directory, which stands for the volume too."""
    _, files, job = yaml.safe_load_all((ROOT / "launch/kubernetes" / name).read_text())
    Path("job.toml").write_text(files["data"]["job.toml"].replace("/data/", f"{Path.cwd()}/"))
    return job["spec"][field]


@pytest.mark.release
def test_the_tfjob_resumes_after_losing_a_pod_and_only_its_chief_restarts(hosts, train):
    specs = replicas("tfjob.yaml", "tfReplicaSpecs")
    assert {role: spec["replicas"] for role, spec in specs.items()} == {"Chief": 1, "Worker": 1}
    cluster = {"chief": ["beta:2222"], "worker": ["alpha:2222"]}
    Path("no_mpi").mkdir()
    Path("no_mpi/mpi4py.py").write_text("raise ImportError('no MPI here')")

    def pod(role, *more):
        task = {"type": role.lower(), "index": 0}
        config = json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})
        host = cluster[role.lower()][0].partition(":")[0]
        command = [*hosts.on(host), *container_command(hosts, specs[role]["template"], *more)]
        return Job(command, TF_CONFIG=config, PYTHONPATH=f"{PYTHONPATH}:no_mpi")

    with pod("Worker", "--steps=100000000") as worker:
        with pod("Chief", "--steps=100000000") as chief:
            chief.until("Iteration: 3,")
            chief.workers()[0].kill()
            assert chief.wait() != 0
        # Kubeflow counts this restart. The worker's container has none to count.
        with pod("Chief", "--steps=100000000") as chief:
            chief.until("Iteration: 3,")
            assert worker.process.poll() is None and "starts again" in worker.output
            worker.process.terminate()  # as when its pod is evicted
            assert (chief.wait(), worker.wait()) == (143, 143), chief.output[-2000:] + worker.output
    (step,) = checkpoints.steps_in("checkpoints")
    with (
        pod("Chief", f"--steps={step + 3}") as chief,
        pod("Worker", f"--steps={step + 3}") as worker,
    ):
        assert (chief.wait(), worker.wait()) == (0, 0), chief.output + worker.output
        assert f"at step {step}" in chief.output and "Iteration" not in worker.output
    train(*MODEL, f"--steps={step + 3}", "--checkpoint_dir=alone")
    checkpoints.assert_close(checkpoints.newest("checkpoints"), checkpoints.newest("alone"))


@pytest.mark.release
def test_the_tfjob_with_servers_outlives_each_kind_of_pod(hosts):
    specs = {
        role.lower(): spec
        for role, spec in replicas("tfjob_servers.yaml", "tfReplicaSpecs").items()
    }
    assert {role: spec["replicas"] for role, spec in specs.items()} == {
        "chief": 1,
        "worker": 10,
        "ps": 4,
        "evaluator": 1,
    }
    cluster = {
        "chief": ["alpha:2222"],
        "ps": ["beta:2222"],
        "worker": ["gamma:2222", "alpha:2223"],
        "evaluator": ["beta:2223"],
    }

    def pod(role, index=0, steps=100000000):
        host = cluster[role][index].partition(":")[0]
        command = container_command(
            hosts, specs[role]["template"], f"--steps={steps}", "--timeout=60"
        )
        return pods.start(role, index, [*hosts.on(host), *command])

    with Pods(cluster) as pods:
        chief, server, *workers = pod("chief"), pod("ps"), pod("worker"), pod("worker", 1)
        take_steps(chief, 50)
        hosts.cut("gamma")  # a worker's node is gone
        take_steps(chief, 50)
        server.process.terminate()  # as in a drain: it holds on for a checkpoint
        assert (chief.wait(), server.wait()) == (143, 143), chief.output[-2000:] + server.output
        (step,) = checkpoints.steps_in("checkpoints")
        assert step == last_step(chief) + 1
        # Kubeflow counts the chief's restart. The other containers have none to count.
        workers[1].until("starts again")
    cluster["worker"][0] = "beta:2224"
    with Pods(cluster) as pods:
        started = [
            pod(role, i, step + 30) for role, own in cluster.items() for i in range(len(own))
        ]
        assert [each.wait() for each in started] == [0] * 5, [
            each.output[-2000:] for each in started
        ]
        chief, evaluator = started[0].output, started[-1].output
    assert f"at step {step:,}" in chief
    assert re.findall(r"auc=.*", evaluator)[-1] == re.findall(r"auc=.*", chief)[-1]


def test_parameter_server_strategy_gives_one_workers_answer(hosts, train):
    flags = [
        *MODEL,
        "--optimizer=adagrad",
        "--learning_rate=0.3",
        "--eval_fraction=0.2",
        "--eval_every=1",
    ]
    train(*flags, "--checkpoint_dir=alone")  # evaluating after each step leaves nothing stale
    run([*hosts.on("alpha"), *RUN_PS, *flags, "--tf", "--num_ps=2", "--checkpoint_dir=ckpt"])
    checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


@pytest.mark.release
def test_the_mpijob_saves_when_a_worker_pod_or_its_launcher_is_ended(hosts):
    specs = replicas("mpijob.yaml", "mpiReplicaSpecs")
    Path("hostfile").write_text(
        "".join(f"{h} slots=1\n" for h in ("alpha", "beta")[: specs["Worker"]["replicas"]])
    )
    operator = {
        "OMPI_MCA_plm_rsh_agent": str(hosts.folder / "bin/ssh"),
        "OMPI_MCA_orte_default_hostfile": str(hosts.folder / "hostfile"),
    }
    command = container_command(
        hosts, specs["Launcher"]["template"], "--steps=100000000", "--output_dir=out"
    )
    idle = [*hosts.on("beta"), *container_command(hosts, specs["Worker"]["template"])]
    with Job(idle) as pod, Job([*hosts.on("gamma"), *command], **operator) as job:
        job.until("Iteration: 3,")
        pod.process.terminate()  # as in a drain
        assert pod.wait() == 0, pod.output  # Kubeflow fails the job on any other status
        (step,) = checkpoints.steps_in("checkpoints")  # saved before the pod was gone
        assert job.wait() != 0, job.output[-3000:]  # so the launcher is restarted
    with Job([*hosts.on("gamma"), *command], **operator) as job:
        job.until(f"Iteration: {step + 3},")
        job.process.terminate()
        assert job.wait() == 143, job.output[-3000:]
    record = json.loads(Path("out/run.json").read_text())
    assert (record["backend"], record["hardware"]["hosts"]) == ("Horovod", 2)
    assert record["first_step"] == step
    assert checkpoints.steps_in("checkpoints") == [step, step + len(record["losses"])]
