"""The port that a worker tells its peers stays its own until gRPC listens on it."""

import socket
from types import SimpleNamespace

import pytest

from densedemo.comm import mpi
from densedemo.runtime.launch import Launch, split_address


def test_the_port_is_still_held_when_grpc_binds_it(monkeypatch):
    def start_server(devices, rank, addresses):
        _, port = split_address(addresses[0])
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)):  # with SO_REUSEADDR, like gRPC
            return "listening"

    world = SimpleNamespace(allgather=lambda own: [own, own])
    monkeypatch.setattr(mpi, "start_strategy", start_server)
    monkeypatch.setenv("no_grpc_proxy", "")
    assert mpi._connect(Launch(launcher="openmpi", size=2), None, world) == "listening"
