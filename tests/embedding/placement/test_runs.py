"""Placements as the runners, `plan` and the library offer them."""

import json
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.embedding import programs
from tests.support.data import tool
from tests.support.jobs import MIRRORED, MPI, THREE, Cluster
from tests.support.tiers import case

BAGS = [
    "--table_sizes=9000,2,9000,9000,40000",
    "--bag_sizes=6,1,6,6,2",
    "--distribution=scattered_zipf",
    "--global_batch_size=600",
    "--iter_num=6",
]
MODEL = ["--model=dlrm", "--bottom_mlp=32", "--top_mlp=1", "--optimizer=rowwise_adagrad"]


@pytest.fixture
def bags(here):
    tool("gen-data", *BAGS)


@pytest.fixture
def planned(cluster, capsys):
    def plan(*flags):
        capsys.readouterr()
        assert tool("plan", "--json", *MODEL, *flags) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def placements_in(plan):
    return {name: (t["placement"], t["first_owner"]) for name, t in plan["tables"].items()}


def job_on_new_data(cluster, name, data_flags, flags, legs=((),)):
    program = partial(programs.generate_and_train, cluster.runner, tuple(data_flags), legs)
    return cluster.job(name, "--data_filename={out}/data.file", *MODEL, *flags, program=program)


def profiled(cluster, *flags, release=True):
    name = "planned" + "".join(flags)
    job = job_on_new_data(cluster, name, BAGS, [*flags, "--profile"])
    return case(job, list(flags), release=release, id=str(job))


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        profiled(THREE, "--placement=auto", release=False),
        profiled(Cluster("run_sok_mirrored", 3), "--placement=whole", "--precision=bf16"),
        profiled(Cluster("run_sok_horovod", 3), "--placement=hashed"),
        profiled(THREE, "--placement=auto", "--kernels=portable"),
    ],
)
def test_a_run_is_placed_as_planned_and_sends_within_5_percent_of_the_plan(
    launched, planned, job, flags
):
    data = f"--data_filename={launched.output(job)}/data.file"
    plan = planned("--workers=3", f"--runner={job.cluster.runner}", data, *flags)
    ((record, _),) = launched.record(job)
    if flags == ["--placement=auto"]:
        assert {kind for kind, _ in placements_in(plan).values()} == {"whole", "replicated", "rows"}
    for name, (kind, owner) in placements_in(plan).items():
        assert record["placements"][name] == kind + f" on {owner}" * (kind == "whole")
    sent = np.sum(list(record["profile"]["bytes_sent"].values()), axis=0)
    np.testing.assert_allclose(plan["by_worker"]["sent_bytes"], sent, rtol=0.05)
    np.testing.assert_allclose(
        plan["by_worker"]["lookups"], record["profile"]["lookups"], rtol=0.05
    )


EVEN_KEYS = job_on_new_data(
    MIRRORED,
    "even-keys",
    ["--key_step=2", "--table_sizes=5000,3", "--global_batch_size=1000", "--iter_num=3"],
    ["--checkpoint_dir={out}/ck", "--resume"],
    legs=(("--stop_at_iter=1",), ("--stop_at_iter=2", "--placement=auto"), ()),
)


@pytest.mark.parametrize("job", [EVEN_KEYS])
def test_even_keys_are_reported_and_the_cure_outlasts_a_resume(launched, here, train, job):
    (first, said), (cured, planning), (last, silence) = launched.record(job)
    assert "Worker 0 looks up" in said and "table slot_0" in said and "hashed" in said
    assert "Placements." in planning and "Placements." not in silence
    assert "looks up" not in planning + silence
    assert last["placements"] == cured["placements"] and last["placements"]["slot_0"] == "hashed"
    losses = first["losses"] + cured["losses"] + last["losses"]
    alone = train(*MODEL, f"--data_filename={launched.output(job)}/data.file")
    np.testing.assert_allclose(losses, alone["losses"], rtol=1e-5)


def test_the_plan_keeps_within_the_memory_and_says_why(bags, planned):
    flags = ["--workers=3", "--placement=auto", "--device=gpu", "--vocabulary_size=4000000"]
    free = planned(*flags)
    tight = planned(*flags, "--gpu_memory_gb=0.5")
    assert "whole" in str(placements_in(free)) and "whole" not in str(placements_in(tight))
    assert "memory" in tight["tables"]["list_0"]["reason"]


def test_the_plan_sees_a_cap_that_even_keys_will_reach(here, cluster, capsys):
    tool("gen-data", "--key_step=2", "--vocabulary_size=3000", "--iter_num=4")
    flags = ["plan", "--workers=2", "--max_vocabulary_size_per_gpu=2000", "--num_dense_layers=0"]
    for placement, warns in (("rows", True), ("hashed", False)):
        tool(*flags, f"--placement={placement}")
        assert ("Use --placement hashed" in "".join(capsys.readouterr())) == warns


def test_a_forecast_follows_the_links_and_is_plotted(here, bags, planned):
    cluster = ["--workers_per_host=2", "--host_link_gb_per_s=4", "--latency_us=0", "--compute_ms=3"]
    plan = planned(
        "--workers=2", "--placement=auto", *cluster, "--network_gb_per_s=1", "--forecast=f.svg"
    )
    slower = planned("--workers=2", *cluster, "--network_gb_per_s=0.5", "--forecast")["forecast"][
        "rows"
    ]
    points = plan["forecast"]["rows"]
    assert [point["workers"] for point in points] == [2**n for n in range(11)]
    assert points[0]["samples_per_second"] == pytest.approx(300 / 0.003)
    assert plan["forecast"]["auto"][1]["sent_bytes"] == max(plan["by_worker"]["sent_bytes"])
    assert slower[1] == points[1]  # on one host
    assert slower[-1]["step_ms"]["vectors"] == pytest.approx(2 * points[-1]["step_ms"]["vectors"])
    assert points[1]["step_ms"]["all_reduce"] == pytest.approx(
        plan["sent_bytes"]["dense_gradients"] / 4e6
    )
    assert "Forecast, not measured" in "".join(ElementTree.parse("f.svg").getroot().itertext())


def test_what_cannot_be_placed_is_refused(bags, refused, cluster):
    stock = ["--runner=run_tf", "--optimizer=sgd", "--placement=hashed"]
    assert "by rows" in refused("plan", *MODEL[:-1], *stock)
    growing = ["--max_vocabulary_size_per_gpu=99", "--placement=replicated"]
    assert "only a fixed table can be replicated" in refused("plan", *MODEL, *growing)
    assert "must end in .svg" in refused("plan", *MODEL, "--forecast=plot.png")
    assert "as many --table_sizes" in refused("gen-data", "--bag_sizes=2,3", "--table_sizes=9,9,9")


@pytest.mark.parametrize("job", [MPI.job("fit-placed", program=programs.fit_placed_tables)])
def test_fit_takes_placed_tables_and_processes_that_disagree_are_stopped(launched, job):
    first, second = launched.records(job)
    assert first.count("Call densedemo.place_tables") == 1 and second == ""
