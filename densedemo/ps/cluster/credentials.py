"""What lets a pod into its job: the job's secret, and certificates if the job uses TLS.

Both come from the environment, since command lines are public and flags are written into records.
"""

import hmac
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from densedemo.errors import DenseDemoError

JOB_SECRET = "DENSEDEMO_JOB_SECRET"
TLS_DIR = "DENSEDEMO_TLS_DIR"
_SHORTEST_SECRET = 16
_AUTHORITY, _CERTIFICATE, _KEY = "ca.crt", "tls.crt", "tls.key"  # As in a Kubernetes Secret.
_HOW_TO_MAKE_ONE = (
    f"Set {JOB_SECRET} on every pod to the same random text of {_SHORTEST_SECRET} characters or "
    "more, such as the output of `openssl rand -hex 32`"
)


@dataclass(frozen=True)
class Credentials:
    """What a pod shows to the others, and asks of them.

    Attributes:
        token: goes with every call. It is a hash of the secret, which itself is never sent.
        tls_dir: the folder of the certificates, if the job uses TLS.
    """

    token: bytes = field(repr=False)
    tls_dir: Path | None = None

    @classmethod
    def from_environment(cls) -> "Credentials":
        """Returns the credentials that the two variables give, and refuses a weak secret."""
        secret = os.environ.get(JOB_SECRET, "").strip()  # A file's last newline is no part of it.
        if not secret:
            raise DenseDemoError(
                "a job with parameter servers needs a secret, or anyone could read and change its "
                f"model. {_HOW_TO_MAKE_ONE}."
            )
        if len(secret) < _SHORTEST_SECRET:
            raise DenseDemoError(f"the job's secret is too short. {_HOW_TO_MAKE_ONE}.")
        folder = os.environ.get(TLS_DIR)
        token = hmac.digest(os.fsencode(secret), b"a call between densedemo's pods", "sha256")
        return cls(token, Path(folder) if folder else None)

    def for_client(self) -> grpc.ChannelCredentials | None:
        """Returns what checks another pod's certificate, or None without TLS."""
        if not self.tls_dir:
            return None
        authority = self.tls_dir / _AUTHORITY
        try:  # gRPC would only say that each connection has failed.
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
            return grpc.ssl_channel_credentials(authority.read_bytes())
        except OSError as error:
            raise self._unusable(f"the authority's certificate as {_AUTHORITY}", error) from error

    def for_server(self) -> grpc.ServerCredentials | None:
        """Returns this pod's certificate and key, or None without TLS."""
        if not self.tls_dir:
            return None
        certificate, key = self.tls_dir / _CERTIFICATE, self.tls_dir / _KEY
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
            return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        except OSError as error:
            files = f"this pod's certificate as {_CERTIFICATE}, and its unencrypted key as {_KEY}"
            raise self._unusable(files, error) from error

    def _unusable(self, files: str, error: OSError) -> DenseDemoError:
        return DenseDemoError(
            f"{TLS_DIR} is {self.tls_dir}, which must hold {files}, in PEM format ({error.strerror})."
        )
