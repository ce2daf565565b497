"""A real S3 server on loopback."""

import contextlib
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request

import pyarrow.fs

from tests.support.processes import environment, require

USER, PASSWORD = "made-up-key", "made-up-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Minio:
    """`env` points a client at it, and keeps the client from looking anywhere else."""

    def __init__(self, folder):
        self._program = shutil.which("minio", path=environment()["PATH"])
        require(self._program, "MinIO")
        self._folder, self._address = folder, f"127.0.0.1:{free_port()}"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ENDPOINT_URL_S3": "",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def start(self):
        self.process = subprocess.Popen(
            [
                self._program,
                "server",
                "--quiet",
                "--address",
                self._address,
                self._folder / "objects",
            ],
            env=environment(
                HOME=str(self._folder),
                MINIO_ROOT_USER=USER,
                MINIO_ROOT_PASSWORD=PASSWORD,
                MINIO_UPDATE="off",
                MINIO_BROWSER="off",
            ),
            stdout=subprocess.DEVNULL,
        )
        for _ in range(600):
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://{self._address}/minio/health/cluster", timeout=5)
                return
            time.sleep(0.05)
        raise AssertionError("MinIO did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        """pyarrow's own, with none of densedemo's code."""
        return pyarrow.fs.S3FileSystem(
            access_key=USER,
            secret_key=PASSWORD,
            region="us-east-1",
            endpoint_override=f"http://{self._address}",
            allow_bucket_creation=True,
        )

    def new_bucket(self):
        self.client().create_dir(name := f"b{secrets.token_hex(6)}")
        return name

    def keys(self, prefix):
        infos = self.client().get_file_info(pyarrow.fs.FileSelector(prefix, True, recursive=True))
        return sorted(info.path.removeprefix(f"{prefix}/") for info in infos if info.is_file)

    def copy(self, source, target, up=True):
        """Copies a file or a folder to the server, or from it."""
        systems = pyarrow.fs.LocalFileSystem(), self.client()
        source_filesystem, destination_filesystem = systems if up else systems[::-1]
        pyarrow.fs.copy_files(str(source), str(target), source_filesystem, destination_filesystem)
