"""Serve exported models over TensorFlow Serving's REST and gRPC protocols."""

import argparse
import importlib.util
import os
import re
import sys
from dataclasses import fields
from typing import Any

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.runtime import loading
from densedemo.runtime.host import onednn
from densedemo.runtime.host.allocator import use_allocator
from densedemo.serving.server.settings import Settings

_PACKAGES = ("aiohttp", "grpc_health", "prometheus_client", "tensorflow_serving")
_port = console.number(int, lambda n: 0 <= n < 2**16, "a port from 0 to 65535")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, description: str, **options: Any) -> None:
        default = getattr(Settings, name, None)
        parser.add_argument(f"--{name}", help=description, default=default, **options)

    add("model_name", "the name by which clients ask for the model", required=True, metavar="NAME")
    add(
        "model_base_path",
        "the folder, or its URL, that has the versions as folders with numbers for names, and their "
        "updates under `updates`",
        required=True,
        metavar="DIR",
    )
    add("host", "the address to listen on; 0.0.0.0 lets other hosts in")
    add("port", "the port for gRPC; 0 takes any that is free", type=_port)
    add(
        "rest_api_port",
        "the port for REST, health checks and metrics; 0 takes any that is free",
        type=_port,
    )
    add("tls_certificate", "a certificate in PEM, with which both ports speak TLS", metavar="FILE")
    add("tls_key", "the private key of that certificate", metavar="FILE")
    add(
        "token_file",
        "a file with the token, of 16 characters or more, that clients must send as "
        "`Authorization: Bearer TOKEN`",
        metavar="FILE",
    )
    add(
        "max_request_mb",
        "the size of the largest request that is taken",
        type=console.number(float, lambda mb: 0.001 <= mb <= 1024, "from 0.001 to 1024"),
    )
    add(
        "max_request_rows",
        "the most samples or candidates in one request",
        type=console.positive_int,
    )
    add(
        "max_request_ids",
        "the most ids and items of lists in one request",
        type=console.positive_int,
    )
    add(
        "max_batch_size",
        "the most samples that requests are joined into; 1 turns batching off",
        type=console.positive_int,
    )
    add(
        "max_enqueued_requests",
        "the most requests in progress; any further one is refused at once",
        type=console.positive_int,
    )
    add(
        "num_batch_threads",
        "the batches that run at once (default: one for every two cores)",
        type=console.positive_int,
    )
    add(
        "file_system_poll_wait_seconds",
        "the pause between two looks for new versions and updates",
        type=console.positive_float,
    )
    add(
        "drain_seconds",
        "how long requests in progress may still take after SIGTERM",
        type=console.not_negative,
    )


def run(args: argparse.Namespace) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", args.model_name):
        raise DenseDemoError(
            "--model_name is a part of URLs, and so takes only letters, digits and _.-"
        )
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise DenseDemoError("the server needs more packages. Run: pip install -e '.[serve]'")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    onednn.keep_off()
    use_allocator()
    loading.load_tensorflow(verbose=False)
    from densedemo.serving.server.main import serve

    serve(Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)}))
    # Python would end under a thread that is still loading a version, which TensorFlow does not survive.
    sys.stdout.flush()
    os._exit(0)
