"""Ports and addresses for gRPC. Nothing here imports TensorFlow."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from densedemo.runtime.launch import split_address


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yields a free port, which the kernel gives to no other socket meanwhile but which gRPC can bind.

    Linux lets two sockets bind one port if both set SO_REUSEADDR, as gRPC does, and the first does
    not listen. gRPC listens on IPv4 and IPv6, so the port must be free in both.
    """
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as holder:
        if both:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def unproxied(addresses: Sequence[str]) -> list[str]:
    """Exempts these addresses from any HTTP proxy, which gRPC would otherwise use, and returns them."""
    hosts = sorted({split_address(address)[0] for address in addresses})
    before = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [before, *hosts]))  # noqa: SIM112
    return list(addresses)
