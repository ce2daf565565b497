"""Keeps the list of hosts that may connect to this process, and applies it to the process's ports."""

import errno
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from densedemo.comm.firewall import addresses, sockets
from densedemo.comm.firewall.addresses import EVERYONE, TRUSTED
from densedemo.comm.firewall.bpf import Network
from densedemo.comm.firewall.gate import Gate
from densedemo.comm.firewall.libraries import environment
from densedemo.comm.ports import reserved_port
from densedemo.errors import DenseDemoError

_SECONDS_TO_ACCEPT = 10
_GIVE_UP = f"Behind a firewall of your own, {TRUSTED}={','.join(EVERYONE)} leaves the ports open."


class Firewall:
    """Guards ports. They admit this host, the trusted networks, and the peers that it is told of."""

    def __init__(self, gates: Iterable[Gate] = ()) -> None:
        self.gates = list(gates)
        self._trusted = addresses.trusted()
        self._is_off = self._trusted == addresses.networks(EVERYONE)
        self._peer_addresses: set[str] = set()
        self._resolved: dict[str, set[str]] = {}  # by host name

    def admit(self, peers: Iterable[str]) -> None:
        """Admits the addresses that the job's hosts say they have, in place of those given before."""
        self._peer_addresses = set(peers)
        self._apply()

    def look_up(self, hosts: Iterable[str]) -> None:
        """Admits the addresses that these names have now. One that is not found keeps its earlier ones."""
        self._resolved |= {host: ips for host in hosts if (ips := addresses.resolve(host))}
        self._apply()

    @contextmanager
    def grpc_port(self, port: int = 0) -> Iterator[int]:
        """Yields a guarded port for a gRPC server of TensorFlow's that starts inside the block.

        Port 0 stands for a free one. That server listens on all interfaces, and runs any graph that it is
        sent. The gate is there first and stays longer, so the server is never open to strangers.
        """
        if self._is_off:
            with ExitStack() as stack:
                yield port or stack.enter_context(reserved_port())
            return
        try:
            gate = Gate.before(_family_of_grpc(), port)
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise DenseDemoError(f"cannot listen on port {port}: {error.strerror}.") from error
            raise _left_open("gRPC's port", error) from error
        self._add(gate)
        with environment({"TF_GRPC_REUSE_PORT": "1"}):
            yield gate.port
        for host, its_port, *_ in sockets.listening_addresses():
            if its_port == gate.port and host != gate.host:
                raise _left_open("gRPC's port", f"it listens on {host}")

    @contextmanager
    def covering(self, library: str, make_progress: Callable[[], object]) -> Iterator[None]:
        """Closes the ports that a library opens inside the block. The program's own stay as they are.

        `make_progress` has the library accept the connections that wait for it.
        """
        before = sockets.listening_addresses()
        yield
        if self._is_off:
            return
        for address in sockets.listening_addresses() - before:
            if sockets.ip_of(address).is_loopback:
                continue
            deadline = time.monotonic() + _SECONDS_TO_ACCEPT
            while True:
                try:
                    self._cover(address)
                    break
                except OSError as error:  # A connection that is not yet accepted holds the port.
                    if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                        raise _left_open(f"{library}'s port {address[1]}", error) from error
                make_progress()
                time.sleep(0.001)

    def drop_strangers(self) -> None:
        """Ends the connections that other hosts made while a port was still open."""
        ports = {gate.port for gate in self.gates}
        this_host = addresses.networks(["127.0.0.0/8", "::1", *addresses.of_this_host()])
        admitted = [*self._admitted(), *this_host]
        for sock in sockets.of_this_process():
            with suppress(OSError):  # A socket that only listens has no peer.
                peer = sockets.ip_of(sock.getpeername())
                is_stranger = not any(peer in network for network in admitted)
                if sock.getsockname()[1] in ports and is_stranger:
                    sock.shutdown(socket.SHUT_RDWR)

    def _cover(self, address: tuple[str, int]) -> None:
        """Puts a gate beside the socket that listens at this address."""
        for sock in sockets.of_this_process():
            if sock.getsockname()[1] == address[1]:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        for sock in sockets.of_this_process():
            if sockets.listens(sock) and sock.getsockname() == address:
                self._add(Gate.beside(sock))
                return

    def _add(self, gate: Gate) -> None:
        self.gates.append(gate)
        self._apply()

    def _admitted(self) -> list[Network]:
        # An address that this host has too, such as that of Docker's bridge, is not a peer's.
        peers = self._peer_addresses.union(*self._resolved.values()) - set(addresses.of_this_host())
        return addresses.networks([*peers, *map(str, self._trusted)])

    def _apply(self) -> None:
        networks = self._admitted()
        try:
            for gate in self.gates:
                gate.admit(networks)
        except OSError as error:
            raise DenseDemoError(
                f"the job's hosts have {len(networks):,} separate addresses, which is more than the "
                f"kernel's filter holds ({error.strerror}). Set {TRUSTED} to networks that take them in."
            ) from error


def _left_open(what: str, why: object) -> DenseDemoError:
    return DenseDemoError(f"{what} cannot be closed to other hosts ({why}). {_GIVE_UP}")


def _family_of_grpc() -> socket.AddressFamily:
    """Returns the family of gRPC's socket. It is IPv6, for both versions, unless `::1` cannot be bound."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return socket.AF_INET
    return socket.AF_INET6
