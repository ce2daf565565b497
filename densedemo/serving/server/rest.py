"""TensorFlow Serving's REST API, with health checks and metrics."""

import asyncio
import base64
import json
from collections.abc import Mapping

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf import json_format
from prometheus_client import CONTENT_TYPE_LATEST
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.model_pb2 import ModelSpec

from densedemo.arrays import Array
from densedemo.serving.server.model import Arrays, Signature
from densedemo.serving.server.refusals import Code, RefusalError
from densedemo.serving.server.service import Service

_SECONDS_FOR_A_BODY = 10
_MODEL = "/v1/models/{name:[^/:]+}"
_PATHS = (_MODEL, _MODEL + "/versions/{version:[0-9]{1,18}}", _MODEL + "/labels/{label:[^/:]+}")


def application(service: Service) -> web.Application:
    api = _Api(service)
    app = web.Application(
        middlewares=[_errors_as_json], client_max_size=service.settings.max_request_bytes
    )
    app.on_response_prepare.append(api.close_if_draining)
    for path in _PATHS:
        app.router.add_post(f"{path}:predict", api.predict)
        app.router.add_get(f"{path}/metadata", api.metadata)
        app.router.add_get(path, api.status)
    app.router.add_get("/healthz", api.liveness)
    app.router.add_get("/readyz", api.readiness)
    for path in ("/metrics", "/monitoring/prometheus/metrics"):
        app.router.add_get(path, api.metrics)
    return app


class _Api:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def predict(self, request: web.Request) -> web.Response:
        with self._service.predicting("rest", request.headers.get("Authorization", "")):
            body, spec = _parsed(await self._body(request)), _model_spec(request)
            name = body.get("signature_name") or ""
            if not (isinstance(name, str) and name.isprintable()):
                raise RefusalError("'signature_name' must be a text")
            spec.signature_name = name
            model, signature = self._service.signature(spec)
            if ("instances" in body) == ("inputs" in body):
                raise RefusalError("the request must have either 'instances' or 'inputs'")
            if "inputs" in body:
                outputs = await self._service.predict(
                    model, signature, _named(signature, body["inputs"])
                )
                return _json(
                    {"outputs": _unless_single({n: _as_lists(n, a) for n, a in outputs.items()})}
                )
            if not (isinstance(instances := body["instances"], list) and instances):
                raise RefusalError("'instances' must be a list, and have at least one")
            outputs = await self._service.predict(
                model, signature, _as_columns(signature, instances), as_rows=True
            )
            return _json({"predictions": _as_rows(outputs, len(instances))})

    async def status(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        response = self._service.status(_model_spec(request))
        return _json(_as_dict(response))

    async def metadata(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        response, definitions = self._service.metadata(_model_spec(request)), SignatureDefMap()
        response.metadata["signature_def"].Unpack(definitions)
        metadata = {"signature_def": _as_dict(definitions)}
        return _json({"model_spec": _as_dict(response.model_spec), "metadata": metadata})

    async def liveness(self, _: web.Request) -> web.Response:
        return _json({})

    async def readiness(self, _: web.Request) -> web.Response:
        if not self._service.is_ready:
            raise RefusalError(
                "no version is loaded yet, or the server is ending", Code.UNAVAILABLE
            )
        return _json({})

    async def metrics(self, request: web.Request) -> web.Response:
        self._authenticate(request)
        return web.Response(
            body=self._service.metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def close_if_draining(self, _: web.Request, response: web.StreamResponse) -> None:
        """Tells a client not to send its next request to a server that is ending."""
        if self._service.is_draining:
            response.headers["Connection"] = "close"
            response.force_close()

    def _authenticate(self, request: web.Request) -> None:
        self._service.authenticate(request.headers.get("Authorization", ""))

    async def _body(self, request: web.Request) -> bytes:
        most = self._service.settings.max_request_bytes
        too_large = RefusalError(
            f"the request is larger than the limit of {most:,} bytes", Code.OUT_OF_RANGE
        )
        if (request.content_length or 0) > most:
            raise too_large
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                return await request.read()
        except TimeoutError:
            late = f"the request took over {_SECONDS_FOR_A_BODY} seconds to arrive"
            raise RefusalError(late, Code.DEADLINE_EXCEEDED) from None
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except web.RequestPayloadError as error:
            raise RefusalError(f"the request's body cannot be read ({error})") from None


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        return _json({"error": str(refusal)}, refusal.code.value)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        return _json({"error": f"Malformed request: {request.method} {request.path:.200}"}, 400)


def _model_spec(request: web.Request) -> ModelSpec:
    parts = {
        key: text.encode(errors="replace").decode() for key, text in request.match_info.items()
    }
    spec = ModelSpec(name=parts["name"], version_label=parts.get("label"))
    if "version" in parts:
        spec.version.value = int(parts["version"])
    return spec


def _parsed(body: bytes) -> dict[str, object]:
    """The standard library's parser takes NaN and Infinity, as TensorFlow Serving's does."""

    def decode_bytes(fields: dict[str, object]) -> object:
        is_bytes = len(fields) == 1 and isinstance(fields.get("b64"), str)
        return base64.b64decode(str(fields["b64"]), validate=True) if is_bytes else fields

    try:
        parsed = json.loads(body, object_hook=decode_bytes if b'"b64"' in body else None)
    except RecursionError:
        raise RefusalError("JSON Parse error: it is nested too deeply") from None
    except ValueError as error:
        raise RefusalError(f"JSON Parse error: {error}") from None
    if not isinstance(parsed, dict):
        raise RefusalError("the request must be a JSON object")
    return parsed


def _named(signature: Signature, values: object) -> Mapping[str, object]:
    """Returns the inputs by name. The only input of a signature needs none."""
    if isinstance(values, dict):
        return values
    if len(signature.inputs) != 1:
        raise RefusalError(f"give an object with the inputs {', '.join(signature.inputs)}")
    return dict.fromkeys(signature.inputs, values)


def _as_columns(signature: Signature, instances: list[object]) -> dict[str, object]:
    rows = [_named(signature, instance) for instance in instances]
    for number, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise RefusalError(f"instance {number} has other inputs than the first")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _as_rows(outputs: Arrays, count: int) -> list[object]:
    for name, values in outputs.items():
        if np.shape(values)[:1] != (count,):
            raise RefusalError(
                f"the output {name} has no row for each instance. Send 'inputs' instead"
            )
    columns = zip(*(_as_lists(name, values) for name, values in outputs.items()), strict=True)
    return [_unless_single(dict(zip(outputs, row, strict=True))) for row in columns]


def _unless_single(outputs: Mapping[str, object]) -> object:
    """The only output of a signature goes without its name."""
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _as_lists(name: str, values: Array) -> list[object]:
    values = np.asarray(values, object if isinstance(values, bytes) else None)
    if values.dtype == object:

        def as_json(text: bytes) -> object:
            is_binary = name.endswith("_bytes")
            return (
                {"b64": base64.b64encode(text).decode()}
                if is_binary
                else text.decode(errors="replace")
            )

        values = np.vectorize(as_json, [object])(values)
    elif values.dtype.kind not in "iub":
        values = values.astype(np.float64)
    lists: list[object] = values.tolist()
    return lists


def _as_dict(message: object) -> dict[str, object]:
    """Returns a message as TensorFlow Serving prints it, with the fields that have their defaults."""
    # The second argument has another name in each major version of protobuf.
    return json_format.MessageToDict(message, True, preserving_proto_field_name=True)


def _json(content: object, status: int = 200) -> web.Response:
    return web.json_response(content, status=status)
