"""The files in launch/ against their checkers."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.background import Job
from tests.support.processes import ROOT, require, run

MANIFESTS = ROOT / "launch/kubernetes"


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
@pytest.mark.parametrize("name", ["mpijob.yaml", "tfjob.yaml", "tfjob_servers.yaml"])
def test_the_manifests_fit_the_schemas(name):
    import kubernetes_validate

    text = (MANIFESTS / name).read_text()
    job, volume = yaml.safe_load(text), yaml.safe_load((MANIFESTS / "volume.yaml").read_text())
    assert (
        job["apiVersion"] == "kubeflow.org/v1"
        and f"claimName: {volume['metadata']['name']}}}" in text
    )
    check(job, f"KubeflowOrgV1{job['kind']}")
    kubernetes_validate.validate(volume, "1.33", strict=True)
    for misspelt in ("backoffLimit", "topologyKey" if "topologyKey" in text else "mountPath"):
        with pytest.raises((KeyError, kubernetes_validate.ValidationError)):
            check(
                yaml.safe_load(text.replace(misspelt, misspelt.lower())),
                f"KubeflowOrgV1{job['kind']}",
            )


@pytest.mark.parametrize(("name", "field"), [("mpijob", "mpi"), ("tfjob", "tf")])
def test_pods_that_train_have_shared_memory_and_time_to_save(name, field):
    specs = yaml.safe_load((MANIFESTS / f"{name}.yaml").read_text())["spec"][f"{field}ReplicaSpecs"]
    for role, spec in specs.items():
        pod = spec["template"]["spec"]
        (container,) = pod["containers"]
        assert (spec["restartPolicy"], pod["terminationGracePeriodSeconds"]) == ("OnFailure", 300)
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
        if role != "Launcher":
            mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
            volumes = {volume["name"]: volume for volume in pod["volumes"]}
            assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


@pytest.mark.slow
def test_retry_ends_on_success_on_a_missing_command_and_when_told_to(here):
    retry = MANIFESTS / "retry.sh"
    run([retry, "sh", "-c", "echo >>starts; [ $(wc -l <starts) = 2 ]"], timeout=30)
    assert Path("starts").read_text() == "\n\n"
    assert run([retry, "no-such-command"], check=False, timeout=30).returncode == 127
    with Job([retry, "sh", "-c", "exit 3"]) as job:
        job.until("starts again", timeout=30)
        job.process.terminate()
        assert job.wait(3) == 3
