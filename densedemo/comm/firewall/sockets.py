"""Reaches the TCP sockets of this process, whichever library has made them."""

import errno
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator


def borrow(descriptor: int) -> socket.socket:
    """Returns a second handle on a socket. Closing it leaves the first as it was."""
    copy = os.dup(descriptor)
    try:  # SOCK_NONBLOCK sets no flag here. It keeps Python from setting one for its default timeout.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
    except OSError:
        os.close(copy)
        raise


def of_this_process() -> Iterator[socket.socket]:
    """Yields a handle on each TCP socket, and closes it when the next is asked for."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            sock = borrow(descriptor)
        except OSError as error:
            if error.errno in (errno.EBADF, errno.ENOTSOCK):  # It has been closed meanwhile.
                continue
            raise
        with sock:
            is_internet = sock.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and sock.proto == socket.IPPROTO_TCP:
                yield sock


def listens(sock: socket.socket) -> bool:
    return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def listening_addresses() -> set[tuple[str, int]]:
    return {sock.getsockname() for sock in of_this_process() if listens(sock)}


def ip_of(address: tuple[str, int]) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Returns a socket address's IP address. One of the form `::ffff:a.b.c.d` comes back as IPv4."""
    parsed = ipaddress.ip_address(address[0])
    return getattr(parsed, "ipv4_mapped", None) or parsed
