"""TensorFlow Serving's gRPC API, and gRPC's own health checks."""

import math
from collections.abc import Awaitable, Callable, Mapping

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataRequest,
    GetModelMetadataResponse,
)
from tensorflow_serving.apis.get_model_status_pb2 import (
    GetModelStatusRequest,
    GetModelStatusResponse,
)
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

from densedemo.arrays import Array
from densedemo.serving.server.inputs import DEEPEST
from densedemo.serving.server.refusals import Code, RefusalError
from densedemo.serving.server.service import Service

_MOST_PENDING = 50_000
_STRING = tf.string.as_datatype_enum
# The field of a tensor that has its values, for the usual types.
_FIELDS = {
    dtype.as_datatype_enum: (field, np.dtype(dtype.as_numpy_dtype))
    for dtype, field in [
        (tf.string, "string_val"),
        (tf.float32, "float_val"),
        (tf.float64, "double_val"),
        (tf.int32, "int_val"),
        (tf.int64, "int64_val"),
        (tf.bool, "bool_val"),
    ]
}


def new_server(service: Service) -> grpc.aio.Server:
    """Returns a server without ports. gRPC answers any other method with UNIMPLEMENTED."""
    options = {
        "grpc.max_receive_message_length": service.settings.max_request_bytes,
        # gRPC cancels calls at random once 1,000 wait for Python, and counts those whose clients have gone.
        "grpc.server.max_pending_requests": _MOST_PENDING,
        "grpc.server.max_pending_requests_hard_limit": _MOST_PENDING,
        "grpc.so_reuseport": 0,  # A second server on the port would silently take half the clients.
    }
    api, server = _Api(service), grpc.aio.server(options=list(options.items()))
    methods = {
        "tensorflow.serving.PredictionService": {
            "Predict": _method(api.predict, PredictRequest),
            "GetModelMetadata": _method(api.metadata, GetModelMetadataRequest),
        },
        "tensorflow.serving.ModelService": {
            "GetModelStatus": _method(api.status, GetModelStatusRequest)
        },
        "grpc.health.v1.Health": {"Check": _method(api.health, health_pb2.HealthCheckRequest)},
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*each) for each in methods.items()]
    )
    return server


def _method(
    answer: Callable[[Message, str], Awaitable[Message]], kind: type[Message]
) -> grpc.RpcMethodHandler:
    """Returns the handler that gives `answer` a request of this kind, and its header `authorization`."""

    async def handle(request: bytes, context: grpc.aio.ServicerContext) -> bytes:
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        try:
            return (await answer(kind.FromString(request), authorization)).SerializeToString()
        except DecodeError:
            refusal = RefusalError(f"the request is no {kind.__name__}")
        except RefusalError as error:
            refusal = RefusalError(str(error), error.code)
        context.set_code(grpc.StatusCode[refusal.code.name])
        context.set_details(str(refusal))
        return b""

    return grpc.unary_unary_rpc_method_handler(handle)


class _Api:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def predict(self, request: PredictRequest, authorization: str) -> PredictResponse:
        with self._service.predicting("grpc", authorization):
            model, signature = self._service.signature(request.model_spec)
            if unknown := set(request.output_filter) - signature.fetches.keys():
                raise RefusalError(f"there is no output {min(unknown)!r:.80} for output_filter")
            given = _as_arrays(request.inputs, self._service.settings.max_request_bytes)
            outputs = await self._service.predict(model, signature, given)
            response = PredictResponse()
            response.model_spec.name = request.model_spec.name
            response.model_spec.signature_name = signature.name
            response.model_spec.version.value = model.version
            for name in request.output_filter or outputs:
                _fill(
                    response.outputs[name], outputs[name], signature.definition.outputs[name].dtype
                )
            return response

    async def metadata(
        self, request: GetModelMetadataRequest, authorization: str
    ) -> GetModelMetadataResponse:
        self._service.authenticate(authorization)
        if list(request.metadata_field) != ["signature_def"]:
            raise RefusalError("metadata_field must be signature_def")
        return self._service.metadata(request.model_spec)

    async def status(
        self, request: GetModelStatusRequest, authorization: str
    ) -> GetModelStatusResponse:
        self._service.authenticate(authorization)
        return self._service.status(request.model_spec)

    async def health(self, *_: object) -> health_pb2.HealthCheckResponse:
        return health_pb2.HealthCheckResponse(
            status="SERVING" if self._service.is_ready else "NOT_SERVING"
        )


def _as_arrays(protos: Mapping[str, TensorProto], most_bytes: int) -> dict[str, Array]:
    """A tensor's last value is repeated until its shape is full, so a small one may stand for a huge one."""
    arrays, room = {}, most_bytes
    for name in protos:
        proto = protos[name]
        shape, texts = [dim.size for dim in proto.tensor_shape.dim], proto.string_val
        if len(shape) > DEEPEST or min(shape, default=0) < 0:
            raise RefusalError(f"{name} has a size below 0, or over {DEEPEST} dimensions")
        count = math.prod([size or 1 for size in shape])
        room -= count + ((count - len(texts)) * len(texts[-1]) if 0 < len(texts) < count else 0)
        if room < 0:
            raise RefusalError(
                f"the inputs' shapes stand for over {most_bytes:,} bytes", Code.OUT_OF_RANGE
            )
        try:
            arrays[name] = _as_array(proto, shape)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise RefusalError(f"{name} is no sound tensor ({error})") from None
    return arrays


def _as_array(proto: TensorProto, shape: list[int]) -> Array:
    """`tf.make_ndarray` takes several times as long for a small tensor."""
    if proto.dtype not in _FIELDS or (proto.tensor_content and proto.dtype != _STRING):
        return tf.make_ndarray(proto)
    field, dtype = _FIELDS[proto.dtype]
    values = getattr(proto, field)[:]
    values += (values[-1:] or [b"" if proto.dtype == _STRING else 0]) * (
        math.prod(shape) - len(values)
    )
    return np.array(values, dtype).reshape(shape)


def _fill(proto: TensorProto, values: Array, dtype: int) -> None:
    """Clients of TensorFlow Serving read fields such as `float_val`, and not `tensor_content`."""
    if dtype not in _FIELDS:
        proto.CopyFrom(tf.make_tensor_proto(values))
        return
    field, kind = _FIELDS[dtype]
    values = np.asarray(values, kind)
    proto.dtype = dtype
    proto.tensor_shape.SetInParent()
    for size in values.shape:
        proto.tensor_shape.dim.add(size=size)
    getattr(proto, field).extend(values.ravel().tolist())
