"""What the server does for a request, whichever protocol it came by."""

import asyncio
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec

from densedemo.runtime.host.machine import usable_cores
from densedemo.serving.server import inputs
from densedemo.serving.server.batching import Batcher
from densedemo.serving.server.metrics import Metrics
from densedemo.serving.server.model import Arrays, Model, Signature
from densedemo.serving.server.refusals import Code, RefusalError
from densedemo.serving.server.settings import Settings
from densedemo.serving.server.versions import Versions


class Service:
    """Only the event loop's thread may call it.

    Attributes:
        in_progress: the requests to predict that are being read, wait or run.
        is_draining: whether the server is about to end.
    """

    def __init__(self, settings: Settings, versions: Versions, token: bytes | None) -> None:
        self.settings, self._versions, self._token = settings, versions, token
        self.is_draining = False
        self.in_progress = 0
        self.metrics = Metrics(versions, lambda: self.in_progress)
        threads = settings.num_batch_threads or max(1, usable_cores() // 2)
        self._batcher = Batcher(threads, settings.max_batch_size, self.metrics.batches.observe)

    @property
    def is_ready(self) -> bool:
        return bool(self._versions.model) and not self.is_draining

    def authenticate(self, authorization: str) -> None:
        """Takes the header of that name."""
        scheme, _, token = authorization.encode(errors="replace").partition(b" ")
        if self._token and not (
            secrets.compare_digest(token, self._token) and scheme.lower() == b"bearer"
        ):
            raise RefusalError(
                "send the header `Authorization: Bearer TOKEN`", Code.UNAUTHENTICATED
            )

    @contextmanager
    def predicting(self, protocol: str, authorization: str) -> Iterator[None]:
        """Admits a request for the block, unless too many are in progress, and counts how it ends."""
        started, status = time.perf_counter(), Code.INTERNAL.name
        self.in_progress += 1
        try:
            self.authenticate(authorization)
            if self.in_progress > self.settings.max_enqueued_requests:
                raise RefusalError("the queue is full. Try again later", Code.RESOURCE_EXHAUSTED)
            yield
            status = "OK"
            self.metrics.seconds.labels(protocol).observe(time.perf_counter() - started)
        except RefusalError as refusal:
            status = refusal.code.name
            raise
        except (asyncio.CancelledError, ConnectionError):
            status = "CANCELLED"
            raise
        finally:
            self.in_progress -= 1
            self.metrics.requests.labels(protocol, status).inc()

    def signature(self, spec: ModelSpec) -> tuple[Model, Signature]:
        model, name = self._model(spec), spec.signature_name or "serving_default"
        if name not in model.signatures:
            raise RefusalError(
                f"there is no signature {name!r:.80}. There are {', '.join(model.signatures)}"
            )
        return model, model.signatures[name]

    async def predict(
        self, model: Model, signature: Signature, given: Mapping[str, object], as_rows: bool = False
    ) -> Arrays:
        arrays = inputs.as_arrays(signature, given, self.settings.max_request_ids, as_rows)
        rows, most = inputs.count_rows(signature, arrays), self.settings.max_request_rows
        if rows > most:
            raise RefusalError(f"the request has {rows:,} samples, and the limit is {most:,}")
        if not rows:
            raise RefusalError("the request has no samples")
        return await self._batcher.run(model, signature, arrays, rows)

    def metadata(self, spec: ModelSpec) -> get_model_metadata_pb2.GetModelMetadataResponse:
        model, definitions = self._model(spec), get_model_metadata_pb2.SignatureDefMap()
        for name, signature in model.signatures.items():
            definitions.signature_def[name].CopyFrom(signature.definition)
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        response.model_spec.name, response.model_spec.version.value = spec.name, model.version
        response.metadata["signature_def"].Pack(definitions)
        return response

    def status(self, spec: ModelSpec) -> get_model_status_pb2.GetModelStatusResponse:
        """Returns the served version, and those that were skipped, newest first."""
        self._check_name(spec)
        skipped = self._versions.skipped.items()
        reasons: dict[int, str | None] = {int(f.name): why for f, why in skipped if not f.is_update}
        reasons |= {model.version: None} if (model := self._versions.model) else {}
        response = get_model_status_pb2.GetModelStatusResponse()
        for version, reason in sorted(reasons.items(), reverse=True):
            if not spec.HasField("version") or spec.version.value == version:
                status = {"error_code": "DATA_LOSS", "error_message": reason} if reason else {}
                state = "END" if reason else "AVAILABLE"
                response.model_version_status.add(version=version, state=state, status=status)
        if not response.model_version_status:
            raise RefusalError(f"Could not find that version of model {spec.name}", Code.NOT_FOUND)
        return response

    def _model(self, spec: ModelSpec) -> Model:
        self._check_name(spec)
        if not (model := self._versions.model):
            raise RefusalError(f"no version of {spec.name} is loaded yet", Code.UNAVAILABLE)
        if spec.HasField("version") and spec.version.value != model.version:
            wanted = f"Specific({spec.name}, {spec.version.value})"
            raise RefusalError(f"Servable not found for request: {wanted}", Code.NOT_FOUND)
        return model

    def _check_name(self, spec: ModelSpec) -> None:
        if spec.name != self.settings.model_name:
            raise RefusalError(
                f"Servable not found for request: Latest({spec.name})", Code.NOT_FOUND
            )
        if spec.version_label:
            raise RefusalError(f"Unrecognized servable version label: {spec.version_label}")
