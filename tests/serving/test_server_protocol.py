"""What clients of TensorFlow Serving send, to a real `densedemo serve`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import feed, lake, processes
from tests.support.fork_server import forked
from tests.support.model_server import ModelServer, command, request

pytestmark = pytest.mark.slow
NAMES = ("user", "video", "topic", "seen", "seen_topics", "tags", "duration")
COLUMNS = {name: feed.columns()[name] for name in NAMES}  # with integers, and lists as lists
ROWS = [dict(zip(NAMES, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
CANDIDATE = ("video", "topic", "tags", "duration")


@pytest.fixture(scope="module")
def base(cluster, tmp_path_factory):
    return feed.exported_dien(tmp_path_factory)


@pytest.fixture(scope="module")
def scores(base):
    return pytest.approx(
        pq.read_table(base / "scores.parquet")["click_logit"].to_pylist(), abs=1e-5
    )


@pytest.fixture(scope="module")
def server(base):
    with ModelServer(
        base,
        "--max_request_mb=0.25",
        "--max_request_rows=500",
        "--max_request_ids=8000",
        **forked(),
    ) as server:
        server.until("Serving version 1")
        yield server
        assert "Traceback" not in server.output


def texts():
    return {name: tensor.numpy() for name, tensor in feed.request().items()}


def test_curl_gets_the_scores_of_predict_in_both_formats(server, scores, here):
    import tensorflow as tf

    def post(**body):
        status, reply = server.curl("/v1/models/m/versions/1:predict", "-d", json.dumps(body))
        assert status == 200, reply
        return reply

    as_texts = {
        n: [v.decode() if isinstance(v, bytes) else float(v) for v in c] for n, c in texts().items()
    }
    assert [row["click_logit"] for row in post(instances=ROWS)["predictions"]] == scores
    for columns in (COLUMNS, as_texts):
        assert post(inputs=columns)["outputs"]["click_logit"] == scores
    lake.write_tfrecord("log", ROWS)
    examples = [
        {"b64": base64.b64encode(r.numpy()).decode()} for r in tf.data.TFRecordDataset("log")
    ]
    predictions = post(signature_name="examples", instances=examples)["predictions"]
    assert [row["click_logit"] for row in predictions] == scores

    candidates = {name: COLUMNS[name] for name in CANDIDATE}
    pairs = [ROWS[5] | {name: row[name] for name in CANDIDATE} for row in ROWS]
    expected = pytest.approx(
        [row["click_logit"] for row in post(instances=pairs)["predictions"]], abs=1e-5
    )
    (ranked,) = post(signature_name="rank", instances=[ROWS[5] | candidates])["predictions"]
    assert ranked["click_logit"] == expected
    user = {name: [value] for name, value in ROWS[5].items()}
    assert (
        post(signature_name="rank", inputs=user | candidates)["outputs"]["click_logit"] == expected
    )


def test_the_real_grpc_client(server, scores):
    import grpc
    from tensorflow_serving.apis import (
        get_model_metadata_pb2,
        get_model_status_pb2,
        model_service_pb2_grpc,
    )

    stub = server.stub()
    for inputs in (texts(), texts() | {"video": np.array(COLUMNS["video"])}):
        response = stub.Predict(request(**inputs), 60)
        assert list(response.outputs["click_logit"].float_val) == scores
    assert (response.model_spec.version.value, response.model_spec.signature_name) == (
        1,
        "serving_default",
    )
    filtered = request(**texts())
    filtered.output_filter.append("like_probability")
    assert list(stub.Predict(filtered, 60).outputs) == ["like_probability"]

    asked = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "m"}, metadata_field=["signature_def"]
    )
    definitions = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(asked, 60).metadata["signature_def"].Unpack(definitions)
    assert set(definitions.signature_def["rank"].inputs) == set(NAMES)
    models = model_service_pb2_grpc.ModelServiceStub(grpc.insecure_channel(server.address))
    (status,) = models.GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"}), 60
    ).model_version_status
    assert (status.version, status.state) == (1, status.AVAILABLE)

    huge, other = request(**texts()), request(**texts())
    huge.inputs["user"].tensor_shape.dim[0].size = 200_000
    other.model_spec.name = "other"
    for bad, code in [
        (huge, "OUT_OF_RANGE"),
        (other, "NOT_FOUND"),
        (request(**texts() | {"user": ["x" * 2**18] * 2}), "RESOURCE_EXHAUSTED"),
        (request(**texts() | {"user": ["u1"]}), "INVALID_ARGUMENT"),
        (request("update", path=["/"]), "INVALID_ARGUMENT"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            stub.Predict(bad, 60)
        assert caught.value.code().name == code


def test_status_metadata_and_health(server):
    sound = {"error_code": "OK", "error_message": ""}
    assert server.http("") == (
        200,
        {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": sound}]},
    )
    _, metadata = server.http("/v1/models/m/metadata")
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    user = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"][
        "user"
    ]
    assert user["dtype"] == "DT_STRING" and user["tensor_shape"]["dim"] == [
        {"size": "-1", "name": ""}
    ]
    assert server.http("/healthz") == server.http("/readyz") == (200, {})
    for path in ("/v1/models/other", "/v1/models/m/versions/2"):
        assert server.http(path)[0] == 404


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        (b"{", 400, "JSON Parse error"),
        (b"\xff\xfe\xfd", 400, "JSON Parse error"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b" " * 300_000, 413, "larger than the limit"),
        ([], 400, "JSON object"),
        ({}, 400, "either 'instances' or 'inputs'"),
        ({"instances": []}, 400, "at least one"),
        ({"instances": [ROWS[0]] * 501}, 400, "501 samples, and the limit is 500"),
        ({"instances": [ROWS[0], {"user": "u"}]}, 400, "instance 1 has other inputs"),
        ({"instances": [{"usr": "u"}]}, 400, "duration is missing"),
        ({"instances": [ROWS[0] | {"video": 0.5}]}, 400, "video takes texts or whole numbers"),
        ({"instances": [ROWS[0] | {"video": [1]}]}, 400, "video has the shape [1, 1]"),
        ({"instances": [ROWS[0] | {"user": "\ud800"}]}, 400, "not Unicode"),
        ({"instances": [ROWS[0] | {"duration": "1"}]}, 400, "duration takes float32"),
        ({"instances": [ROWS[0] | {"duration": 1e300}]}, 400, "too large for float32"),
        (
            {"instances": [ROWS[0] | {"duration": json.loads("[" * 9 + "1" + "]" * 9)}]},
            400,
            "deeper",
        ),
        ({"instances": [ROWS[0] | {"seen": [1] * 9}]}, 400, "has them in different lengths"),
        ({"instances": [ROWS[0] | {"tags": [1] * 9000}]}, 400, "and the limit is 8,000"),
        ({"instances": [ROWS[0] | {"tags": "a|" * 9000}]}, 400, "and the limit is 8,000"),
        ({"instances": [ROWS[0] | {"duration": np.inf}]}, 400, "a number is infinite"),
        ({"inputs": COLUMNS | {"user": ["u"]}}, 400, "user has 1 samples"),
        ({"signature_name": "examples", "inputs": ["\x0a\x7f"]}, 400, ""),
        ({"signature_name": "update", "inputs": ["/"]}, 400, "no signature 'update'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(server, body, status, phrase):
    code, reply = server.http(":predict", body)
    assert (code, list(reply)) == (status, ["error"])
    assert phrase in reply["error"] and ".py" not in reply["error"]


def test_what_could_be_read_two_ways_is_not_guessed():
    from types import SimpleNamespace

    from densedemo.serving.manifest import Traits
    from densedemo.serving.server.inputs import as_arrays
    from densedemo.serving.server.model import Spec
    from densedemo.serving.server.refusals import RefusalError

    traits = Traits(lists=("tags",), candidates=("tags",))
    rank = SimpleNamespace(traits=traits, inputs={"tags": Spec(np.dtype(object), None)})
    for as_rows in (False, True):
        assert as_arrays(rank, {"tags": [["a,b", "c"]]}, 9, as_rows)["tags"].tolist() == [
            [b"a,b", b"c"]
        ]

    rank.traits = Traits(is_hexadecimal=True)
    with pytest.raises(RefusalError, match="hexadecimal ids, as texts"):
        as_arrays(rank, {"tags": ["0a", 10]}, 9)


def test_requests_are_batched_and_a_bad_one_fails_alone(server, scores):
    def ask(row):
        status, reply = server.http(":predict", {"instances": [row]})
        return reply["predictions"][0]["click_logit"] if status == 200 else status

    before = [server.metric(f"densedemo_batch_requests_{kind}") for kind in ("count", "sum")]
    with ThreadPoolExecutor(32) as clients:
        answers = list(
            clients.map(ask, [row for good in ROWS for row in (good, good | {"seen": [1] * 9})])
        )
    assert answers[::2] == scores and answers[1::2] == [400] * 90
    assert server.metric("densedemo_batch_requests_sum") - before[1] == 180
    assert server.metric("densedemo_batch_requests_count") - before[0] < 90


def test_only_loopback_is_open_and_a_port_is_not_shared(server, base):
    import psutil

    port = int(server.address.rpartition(":")[2])
    ports = {port, int(server.root.rpartition(":")[2])}
    listening = [
        c.laddr for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port in ports
    ]
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    done = processes.run(
        command(base, f"--port={port}", "--rest_api_port=0"), check=False, **forked()
    )
    processes.assert_one_clear_error(done, f"cannot listen on 127.0.0.1:{port}")
