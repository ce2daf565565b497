"""Puts a filter in front of a listening socket that belongs to a library.

Linux may refuse SO_ATTACH_FILTER to a process without privileges. But any process may let several
sockets listen on one port (SO_REUSEPORT), with a program that chooses among them. So a second socket,
the sink, shares the library's port. It never answers, and the program gives it all strangers.
"""

import ctypes
import select
import socket
import struct
from collections.abc import Collection
from dataclasses import dataclass

from densedemo.comm.firewall import bpf, sockets

# Python's socket module has no names for these options.
_SO_ATTACH_REUSEPORT_CBPF, _IP_MINTTL, _IPV6_MINHOPCOUNT = 51, 21, 73
_HIGHEST_TTL = 255
_FILL_MILLISECONDS = 10_000


@dataclass(frozen=True)
class Gate:
    """A port that admits only this host, until `admit` says otherwise.

    The sink stays open until the process has ended, even while Python shuts down. Were it to close
    before the library's socket, the kernel would give that one the strangers again.

    Attributes:
        descriptor: the file descriptor of the sink.
        host, port: where the sink and the library listen.
        place: the sink's number, 0 or 1. The kernel numbers a port's sockets as they begin to listen.
    """

    descriptor: int
    host: str
    port: int
    place: int

    @classmethod
    def before(cls, family: socket.AddressFamily, port: int) -> "Gate":
        """Returns a gate for a library that will listen on all interfaces, with SO_REUSEPORT.

        Port 0 stands for a free one.
        """
        with socket.socket(family) as sink:
            if family == socket.AF_INET6:
                sink.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sink.bind(("", port))  # SO_REUSEPORT is not set yet, so another job's port is an error.
            return cls._listening(sink, place=0)

    @classmethod
    def beside(cls, listener: socket.socket) -> "Gate":
        """Returns a gate for a socket that listens already. All sockets on its port need SO_REUSEPORT."""
        with socket.socket(listener.family) as sink:
            if listener.family == socket.AF_INET6:
                only = socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
                sink.setsockopt(*only, listener.getsockopt(*only))
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            sink.bind(listener.getsockname())
            return cls._listening(sink, place=1)

    @classmethod
    def _listening(cls, sink: socket.socket, place: int) -> "Gate":
        # Until its queue is full, this keeps a peer's connection from being lost in the sink.
        _set_ttl_option(sink, _IP_MINTTL, _IPV6_MINHOPCOUNT)
        sink.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        sink.listen(1)
        _attach(sink, bpf.always(place))
        _fill_queue(sink)
        host, port = sink.getsockname()[:2]
        gate = cls(sink.detach(), host, port, place)
        gate.admit([])
        return gate

    def admit(self, networks: Collection[bpf.Network]) -> None:
        """Replaces, in one step, the networks that may connect. Connections that exist are left."""
        with sockets.borrow(self.descriptor) as sink:
            _attach(sink, bpf.by_source(networks, admitted=1 - self.place, refused=self.place))


def _attach(sink: socket.socket, program: list[bpf.Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(instruction.pack() for instruction in program))
    # The kernel refuses the longest length that the field can hold, as it would a longer one.
    header = struct.pack("HP", min(len(program), 2**16 - 1), ctypes.addressof(code))
    sink.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, header)


def _fill_queue(sink: socket.socket) -> None:
    """Fills the sink's queue of unaccepted connections, so that it ignores every further request."""
    with socket.socket(sink.family) as filler:
        _set_ttl_option(filler, socket.IP_TTL, socket.IPV6_UNICAST_HOPS)
        filler.setblocking(False)
        filler.connect_ex(sink.getsockname())  # An address of all zeros means this host.
        queue = select.poll()
        queue.register(sink, select.POLLIN)
        if not queue.poll(_FILL_MILLISECONDS):
            raise OSError("this host cannot connect to itself")
    sink.listen(0)


def _set_ttl_option(sock: socket.socket, for_ipv4: int, for_ipv6: int) -> None:
    sock.setsockopt(socket.IPPROTO_IP, for_ipv4, _HIGHEST_TTL)
    if sock.family == socket.AF_INET6:
        sock.setsockopt(socket.IPPROTO_IPV6, for_ipv6, _HIGHEST_TTL)
