"""The IP addresses of this host, of its peers, and of the networks that the user trusts."""

import ipaddress
import os
import socket
from collections.abc import Iterable

import psutil

from densedemo.comm.firewall.bpf import Network
from densedemo.errors import DenseDemoError

TRUSTED = "DENSEDEMO_TRUSTED_NETWORKS"
EVERYONE = ("0.0.0.0/0", "::/0")


def of_this_host() -> list[str]:
    """Returns the addresses from which this host may connect to another."""
    working = {name for name, state in psutil.net_if_stats().items() if state.isup}
    assigned = {
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name.partition(":")[0] in working and entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    # Every interface has a link-local IPv6 address, and a host of containers has hundreds.
    return sorted(
        str(address)
        for address in assigned
        if not address.is_loopback and not (address.version == 6 and address.is_link_local)
    )


def resolve(host: str) -> set[str]:
    """Returns a host's addresses. An unknown name, such as that of a pod yet to start, has none."""
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()


def trusted() -> list[Network]:
    """Returns the networks that DENSEDEMO_TRUSTED_NETWORKS names."""
    try:
        return networks(os.environ.get(TRUSTED, "").replace(",", " ").split())
    except ValueError as error:
        raise DenseDemoError(
            f"{TRUSTED} cannot be used: {error}. It should look like 10.1.0.0/16,fd00::7."
        ) from error


def networks(texts: Iterable[str]) -> list[Network]:
    """Returns the fewest networks that hold exactly these addresses and networks."""
    parsed = [ipaddress.ip_network(text) for text in texts]
    ipv4 = [address for address in parsed if isinstance(address, ipaddress.IPv4Network)]
    ipv6 = [address for address in parsed if isinstance(address, ipaddress.IPv6Network)]
    return [*ipaddress.collapse_addresses(ipv4), *ipaddress.collapse_addresses(ipv6)]
