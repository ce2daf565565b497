"""Real jobs on alpha and beta, none of whose workers' ports answers gamma."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.background import Job
from tests.support.hosts import NAMES, Hosts
from tests.support.pods import on_this_host
from tests.support.processes import launcher, project_launcher, run, runner_command
from tests.support.tiers import case

pytestmark = pytest.mark.slow
ENDLESS = ["--use_synthetic_data", "--global_batch_size=16", "--dense_units=8"]
ENDLESS += ["--log_every=1", "--num_dense_layers=1", "--steps=100000000"]
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
PROGRAM = """
import socket, sys, time, densedemo
own = socket.create_server(("", 0))
context = densedemo.init(*sys.argv[1:])
print(f"own port {own.getsockname()[1]}.", flush=True)
context.comm.barrier()
print(f"joined by {context.comm.name}", flush=True)
time.sleep(600)
"""


@pytest.fixture
def hosts(here):
    with Hosts(here) as made:
        if not socket.has_dualstack_ipv6():
            pytest.skip("this kernel has no IPv6")
        for i, name in enumerate(NAMES):
            made.add_address(name, f"fd77::{i + 1}/64")
        yield made


def ports_of(hosts, host, job):
    """Those on which the job's workers and their children listen, beyond loopback."""
    ids = {p.pid for w in workers_of(job) for p in (w, *w.children(recursive=True))}
    ports = set()
    for line in run([*hosts.on(host), "ss", "-Hltnp"]).stdout.splitlines():
        address, _, port = line.split()[3].rpartition(":")
        is_theirs = ids & set(map(int, re.findall(r"pid=(\d+)", line)))
        if is_theirs and address not in ("127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"):
            ports.add(int(port))
    return ports


def workers_of(job):
    """A lone worker of a program has no sentinel, and is the job's first process."""
    return job.workers() or [psutil.Process(job.process.pid)]


def open_to_gamma(hosts, host, ports, ipv6=True):
    number = NAMES.index(host) + 1
    addresses = [f"10.77.0.{number}", *[f"fd77::{number}"] * ipv6]
    options = {"family": socket.AF_INET6, "dualstack_ipv6": True}
    with hosts.call(host, lambda: socket.create_server(("", 0), **options)) as control:
        assert all(hosts.connects("gamma", a, control.getsockname()[1], 30) for a in addresses)

    def is_open(port):
        return any(hosts.connects("gamma", address, port, 0.3) for address in addresses)

    with ThreadPoolExecutor(8) as threads:
        return {port for port, it in zip(ports, threads.map(is_open, ports), strict=True) if it}


@pytest.mark.parametrize(
    ("runner", "ipv6"), [("run_sok_mpi", True), case("run_tf", False, release=True)]
)
def test_on_one_host_a_worker_has_one_port_and_it_is_closed(hosts, runner, ipv6):
    if not ipv6:  # as in most containers, where gRPC then takes another kind of socket
        switch = Path("/proc/sys/net/ipv6/conf/all/disable_ipv6")
        hosts.call("alpha", switch.write_text, "1")
    command = [*launcher(runner, 2), *runner_command(runner, 2, *ENDLESS)]
    with Job([*hosts.on("alpha"), *UNPRIVILEGED, *command]) as job:
        job.until("Iteration: 1,")
        assert "MultiWorkerMirroredStrategy" in job.output
        assert len(ports := ports_of(hosts, "alpha", job)) == 2
        assert not open_to_gamma(hosts, "alpha", ports, ipv6)


@pytest.mark.release
@pytest.mark.parametrize("how", ["mpi", "gloo", "alone"])
def test_on_one_host_horovod_opens_no_port(hosts, how):
    """From another host, horovodrun tells the workers to use eth0."""
    program = launcher("run_sok_horovod", 2)[0]
    start = [program, f"--{how}", "-np", 2, "-H", "alpha:2", "--network-interface", "eth0"]
    start = hosts.on("alpha") if how == "alone" else [*hosts.on("beta"), *start]
    Path("program.py").write_text(PROGRAM)
    with Job([*start, sys.executable, "program.py", "horovod"], **hosts.env) as job:
        job.until("joined by Horovod")
        job.until(lambda: job.output.count("own port") == (1 if how == "alone" else 2))
        assert ports_of(hosts, "alpha", job) == own_ports(job)


def own_ports(job):
    return set(map(int, re.findall(r"own port (\d+)\.", job.output)))


@pytest.mark.release
def test_on_two_hosts_a_programs_grpc_and_mpi_are_closed_and_its_own_port_is_not(hosts):
    Path("hostfile").write_text("alpha slots=1\nbeta slots=1\n")
    Path("program.py").write_text(PROGRAM)
    start = [*project_launcher("run_sok_mpi", 2), "-f", "hostfile", "-i", "eth0"]
    command = [*start, *UNPRIVILEGED, sys.executable, "program.py"]
    with Job([*hosts.on("alpha"), *command], **hosts.env) as job:
        job.until(lambda: job.output.count("joined by MultiWorkerMirroredStrategy") == 2)
        for host, address in [("alpha", "10.77.0.1"), ("beta", "10.77.0.2")]:
            ports = ports_of(hosts, host, job)
            assert len(ports) >= 3  # the program's, gRPC's and MPI's
            assert not open_to_gamma(hosts, host, ports - own_ports(job))
            (own,) = ports & own_ports(job)
            assert hosts.connects("gamma", address, own, 30)


def tf_config_worker(hosts, host, addresses, index, *flags, **env):
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    command = [*hosts.on(host), *runner_command("run_sok_mpi", 2, *ENDLESS, *flags)]
    return Job(command, TF_CONFIG=json.dumps(config), **env)


@pytest.mark.release
def test_a_name_in_tf_config_may_come_late_and_move(hosts):
    """As a pod's does. The address that it had before is a stranger's again."""
    names, addresses = hosts.folder / "etc_hosts", ["alpha:2222", "pod:2222"]
    known = names.read_text()
    with tf_config_worker(hosts, "alpha", addresses, 0) as first:
        first.until(lambda: hosts.connects("alpha", "127.0.0.1", 2222, 1), pause=0.2)
        assert not open_to_gamma(hosts, "alpha", [2222])
        names.write_text(f"{known}10.77.0.3 pod\n")
        first.until(lambda: hosts.connects("gamma", "10.77.0.1", 2222, 1))
        names.write_text(f"{known}10.77.0.2 pod\n")
        with tf_config_worker(hosts, "beta", addresses, 1) as second:
            first.until("Iteration: 1,")
            for host, job in [("alpha", first), ("beta", second)]:
                assert ports_of(hosts, host, job) == {2222}
                assert not open_to_gamma(hosts, host, [2222])


@pytest.mark.release
def test_a_peer_that_connects_from_another_address_needs_a_trusted_network(hosts):
    hosts.add_address("beta", "10.77.0.9/24")  # its connections still come from 10.77.0.2
    addresses = ["10.77.0.1:2222", "10.77.0.9:2222"]
    with (
        tf_config_worker(hosts, "alpha", addresses, 0, "--timeout=60") as first,
        tf_config_worker(hosts, "beta", addresses, 1, "--timeout=60"),
    ):
        first.until("name those in DENSEDEMO_TRUSTED_NETWORKS")
        assert "Iteration" not in first.output
    with (
        tf_config_worker(
            hosts, "alpha", addresses, 0, DENSEDEMO_TRUSTED_NETWORKS="10.77.0.2"
        ) as first,
        tf_config_worker(hosts, "beta", addresses, 1),
    ):
        first.until("Iteration: 1,")
        assert not open_to_gamma(hosts, "alpha", [2222])


@pytest.mark.release
def test_the_servers_of_tensorflows_own_strategy_are_closed(hosts):
    with Job([*hosts.on("alpha"), *on_this_host(1, 1, "--tf", *ENDLESS)]) as job:
        job.until("Iteration: 1,")
        assert len(ports := ports_of(hosts, "alpha", job)) == 3
        assert not open_to_gamma(hosts, "alpha", ports)
