"""The flags of `densedemo serve`. Nothing here imports TensorFlow."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    model_base_path: str
    host: str = "127.0.0.1"
    port: int = 8500
    rest_api_port: int = 8501
    tls_certificate: str | None = None
    tls_key: str | None = None
    token_file: str | None = None
    max_request_mb: float = 4.0
    max_request_rows: int = 10_000
    max_request_ids: int = 500_000
    max_batch_size: int = 1024
    max_enqueued_requests: int = 256
    num_batch_threads: int | None = None
    file_system_poll_wait_seconds: float = 1.0
    drain_seconds: float = 25.0

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request_mb * 2**20)
