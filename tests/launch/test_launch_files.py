"""The files in launch/ against their checkers."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import internals
from tests.support.background import Job
from tests.support.processes import ROOT, require, run

MANIFESTS = ROOT / "launch/kubernetes"
JOBS = ["mpijob.yaml", "tfjob.yaml", "tfjob_servers.yaml"]


@pytest.mark.slow
def test_the_scripts_are_shellcheck_clean():
    require(shutil.which("shellcheck"), "shellcheck")
    scripts = [*ROOT.glob("launch/*.s[hb]*"), *ROOT.glob("tools/*.sh"), ROOT / ".ci/run"]
    scripts += MANIFESTS.glob("*.sh")
    assert len(scripts) == 9
    assert run(["shellcheck", "--external-sources", *scripts], cwd=ROOT).stdout == ""


def check(value, kind):
    """Against the models of Kubeflow's own SDK, and Kubernetes' strict schema for the pods in them."""
    import kubernetes_validate
    from kubeflow.training import models

    if kind in ("V1PodTemplateSpec", "V1ObjectMeta"):
        pod = {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "template" if "Pod" in kind else "metadata": value,
        }
        kubernetes_validate.validate(pod, "1.33", strict=True)
    elif match := re.fullmatch(r"dict\(str, (\w+)\)", kind):
        for item in value.values():
            check(item, match[1])
    elif kind.startswith("Kubeflow"):
        model = getattr(models, kind)
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, item in value.items():
            check(item, fields[key])
    else:
        assert type(value).__name__ == kind


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_manifests_fit_the_schemas(name):
    import kubernetes_validate

    text = (MANIFESTS / name).read_text()
    policy, _, job = yaml.safe_load_all(text)
    volume = yaml.safe_load((MANIFESTS / "volume.yaml").read_text())
    assert (
        job["apiVersion"] == "kubeflow.org/v1"
        and f"claimName: {volume['metadata']['name']}}}" in text
    )
    check(job, f"KubeflowOrgV1{job['kind']}")
    kubernetes_validate.validate(volume, "1.33", strict=True)
    kubernetes_validate.validate(policy, "1.33", strict=True)
    for misspelt in ("backoffLimit", "topologyKey" if "topologyKey" in text else "mountPath"):
        with pytest.raises((KeyError, kubernetes_validate.ValidationError)):
            *_, wrong = yaml.safe_load_all(text.replace(misspelt, misspelt.lower()))
            check(wrong, f"KubeflowOrgV1{job['kind']}")


@pytest.mark.slow
def test_the_deployment_fits_the_schemas_and_the_servers_flags():
    import kubernetes_validate

    from densedemo import console
    from densedemo.commands import serve

    deployment, service = yaml.safe_load_all((MANIFESTS / "serving.yaml").read_text())
    for manifest in (deployment, service):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    serve.add_arguments(parser := console.Parser())
    flags = parser.parse_args(container["args"][2:])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": flags.port, "http": flags.rest_api_port}
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + flags.drain_seconds < pod["spec"]["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("name", JOBS)
def test_every_pod_that_trains_mounts_a_file_that_its_runner_takes(name, here):
    import kubernetes_validate

    _, files, _ = yaml.safe_load_all((MANIFESTS / name).read_text())
    kubernetes_validate.validate(files, "1.33", strict=True)
    Path("job.toml").write_text(files["data"]["job.toml"])
    for role, spec in policy_and_replicas(name)[1].items():
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        if "args" in container:
            *_, module, flag = container["args"]
            assert flag == "--config=/etc/densedemo/job.toml"
            config = internals.parse(["--config=job.toml"], module.removeprefix("densedemo."))
            assert config.checkpoints.resume and config.system.intra == 4
        if role != "Launcher":
            assert {"name": "job", "mountPath": "/etc/densedemo"} in container["volumeMounts"]
            assert {"name": "job", "configMap": files["metadata"]} in pod["volumes"]


def policy_and_replicas(name):
    policy, _, job = yaml.safe_load_all((MANIFESTS / name).read_text())
    return policy, job["spec"]["mpiReplicaSpecs" if job["kind"] == "MPIJob" else "tfReplicaSpecs"]


@pytest.mark.parametrize("name", JOBS)
def test_a_policy_lets_just_the_jobs_pods_reach_each_other(name):
    policy, _ = policy_and_replicas(name)
    selector = policy["spec"]["podSelector"]
    assert (policy["kind"], policy["spec"]["policyTypes"]) == ("NetworkPolicy", ["Ingress"])
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": selector}]}]
    for other in JOBS:
        for spec in policy_and_replicas(other)[1].values():
            labels = spec["template"]["metadata"]["labels"]
            assert (selector["matchLabels"].items() <= labels.items()) == (other == name)


def test_every_pod_with_servers_takes_the_secret_that_the_manifest_says_to_create():
    text = (MANIFESTS / "tfjob_servers.yaml").read_text()
    name, key = re.search(r"create secret generic (\S+) --from-literal=(\w+)=", text).groups()
    source = {"secretKeyRef": {"name": name, "key": key}}
    for spec in policy_and_replicas("tfjob_servers.yaml")[1].values():
        (container,) = spec["template"]["spec"]["containers"]
        assert container["env"] == [{"name": "DENSEDEMO_JOB_SECRET", "valueFrom": source}]


@pytest.mark.parametrize("name", JOBS)
def test_a_pod_whose_retry_script_is_killed_is_replaced_and_not_restarted(name):
    """Kubeflow counts a container's restarts against backoffLimit, but not a pod's replacements."""
    for role, spec in policy_and_replicas(name)[1].items():
        (container,) = spec["template"]["spec"]["containers"]
        retries = container.get("command", [""])[-1].endswith("retry.sh")
        assert retries == (name != "mpijob.yaml" and role != "Chief")
        assert spec["restartPolicy"] == ("ExitCode" if retries else "OnFailure")


@pytest.mark.parametrize("name", ["mpijob.yaml", "tfjob.yaml"])
def test_pods_that_train_have_shared_memory_and_time_to_save(name):
    for role, spec in policy_and_replicas(name)[1].items():
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        assert pod["terminationGracePeriodSeconds"] == 300
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
        if role != "Launcher":
            mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
            volumes = {volume["name"]: volume for volume in pod["volumes"]}
            assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


@pytest.mark.slow
def test_retry_ends_on_success_on_a_missing_command_and_when_told_to(here):
    retry = MANIFESTS / "retry.sh"
    run([retry, "sh", "-c", "echo >>starts; [ $(wc -l <starts) = 2 ] || kill -KILL $$"], timeout=30)
    assert Path("starts").read_text() == "\n\n"
    assert run([retry, "no-such-command"], check=False, timeout=30).returncode == 127
    with Job([retry, "sh", "-c", "exit 3"]) as job:
        job.until("starts again", timeout=30)
        job.process.terminate()
        assert job.wait(3) == 143


@pytest.mark.parametrize("status", [0, 1, 75])
def test_retry_ends_an_evicted_pod_with_a_status_that_has_it_replaced(status):
    worker = f"trap 'exit {status}' TERM; echo started; while :; do sleep 0.05; done"
    with Job([MANIFESTS / "retry.sh", "sh", "-c", worker]) as job:
        job.until("started", timeout=30)
        job.process.terminate()
        assert job.wait(30) == 143
