"""Hands this Python process's program to a fork server, and stands in for it. See ../fork_server.py."""

import json
import os
import signal
import socket
import sys

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def hand_over(addresses):
    """Exits as the forked program does. Neighbouring ranks, and neighbouring pods, use different servers."""
    task = json.loads(os.environ.get("TF_CONFIG") or "{}").get("task", {})
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", task.get("index", 0)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(addresses[rank % len(addresses)])
    socket.send_fds(connection, [b"\n"], [0, 1, 2])
    request = {"command": sys.orig_argv, "env": dict(os.environ), "folder": os.getcwd()}
    connection.sendall(f"{json.dumps(request)}\n".encode())

    replies = connection.makefile()
    pid = int(replies.readline())
    for number in FORWARDED:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(replies.readline())
    if status < 0:
        if -status in FORWARDED:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
