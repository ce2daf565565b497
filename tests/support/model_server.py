"""A real `densedemo serve`, with TensorFlow Serving's own client and with curl."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from tests.support import data
from tests.support.background import Job

ANY_PORTS = ["--port=0", "--rest_api_port=0"]


def command(base, *flags):
    return [
        sys.executable,
        "-m",
        "densedemo",
        "serve",
        "--model_name=m",
        f"--model_base_path={base}",
        *flags,
    ]


class ModelServer(Job):
    def __init__(self, base, *flags, **env):
        super().__init__(
            command(base, *ANY_PORTS, "--file_system_poll_wait_seconds=0.05", *flags), **env
        )

    def __enter__(self):
        try:
            self.until("gRPC at")
        except BaseException:
            self.__exit__()
            raise
        self.root, self.address = re.search(
            r"at (\S+)/v1/\S+ and gRPC at (\S+)", self.output
        ).groups()
        return self

    def http(self, path, body=None):
        """Returns the status, and the parsed reply. A path without a first slash follows the model's."""
        url = self.root + (path if path.startswith("/") else f"/v1/models/m{path}")
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            reply = urllib.request.urlopen(url, content, timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = "json" in reply.headers["Content-Type"]
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def curl(self, path, *arguments):
        done = subprocess.run(
            [
                "curl",
                "-s",
                "--noproxy",
                "*",
                "-w",
                " %{http_code}",
                self.root + path,
                *map(str, arguments),
            ],
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        body, _, status = done.stdout.rpartition(" ")
        return int(status), json.loads(body or "null")

    def metric(self, name):
        return float(
            re.search(rf"^{re.escape(name)} (\S+)$", self.http("/metrics")[1], re.MULTILINE)[1]
        )

    def stub(self, channel=None):
        import grpc
        from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

        return PredictionServiceStub(channel or grpc.insecure_channel(self.address))


def request(signature="", **inputs):
    import tensorflow as tf
    from tensorflow_serving.apis.predict_pb2 import PredictRequest

    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    return PredictRequest(model_spec={"name": "m", "signature_name": signature}, inputs=tensors)


def publish(source, target, damaged=None):
    shutil.copytree(source, ".copy")
    if damaged:
        data.flip_bit(Path(".copy", damaged), 70)
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(target, ignore_errors=True)
    Path(".copy").rename(target)


def half_sent(server, body):
    """Returns a connection whose request lacks only its last byte."""
    host, port = server.root.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), 30)
    head = f"POST /v1/models/m:predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:-1])
    return connection
