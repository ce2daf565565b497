"""A real `densedemo serve` over time: versions, updates, restarts, overload and its end."""

import json
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import densedemo
from tests.support import internals, processes
from tests.support.catalog import KEYS, Catalog
from tests.support.fork_server import forked
from tests.support.model_server import ModelServer, half_sent, publish, request

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shelf(cluster, tmp_path_factory):
    """A folder with the exports of steps 1 and 4 and the updates `to2` and `to3`, and each step's scores."""
    import keras

    keras.config.set_dtype_policy("float32")
    internals.use_engine("native")
    folder, catalog, scores, older = tmp_path_factory.mktemp("shelf"), Catalog(), {}, None
    for step in (1, 2, 3, 4):
        newer, scores[step] = catalog.learn(200, folder / "ck"), catalog.scores()
        since = older if step in (2, 3) else None
        name = f"to{step}" if since else f"step{step}"
        densedemo.export(
            newer, folder / name, tables="internal" if step == 4 else "external", since=since
        )
        older = newer
    return folder, scores


def step_served(stub, scores, **options):
    """Returns the step whose scores the server gives, all of them."""
    answer = stub.Predict(request(key=KEYS), 60, **options).outputs["output"].float_val
    (step,) = (step for step in scores if np.allclose(answer, scores[step], atol=1e-5))
    return step


def test_it_follows_versions_and_updates_while_it_answers_and_after_a_restart(shelf, here):
    folder, scores = shelf
    Path("base").mkdir()
    with ModelServer("base", **forked()) as server, ThreadPoolExecutor(2) as clients:
        server.until("has no version to serve yet")
        assert server.http("/readyz")[0] == server.http(":predict", {"inputs": [1]})[0] == 503
        publish(folder / "step1", "base/1")
        server.until("Serving version 1")
        stub, done = server.stub(), threading.Event()

        def ask():
            return list(iter(lambda: 0 if done.is_set() else step_served(stub, scores), 0))

        seen = [clients.submit(ask) for _ in "ab"]
        try:
            publish(folder / "to3", "base/updates/a")
            server.until("base/updates/a waits: it follows step 2")
            assert server.metric("densedemo_updates_waiting") == 1
            publish(folder / "to2", "base/updates/b", damaged="assets.extra/rows.bin")
            server.until(
                "Skipped base/updates/b: assets.extra/rows.bin is cut short, or fails its checksum"
            )
            assert step_served(stub, scores) == 1 and server.metric("densedemo_skipped") == 1
            publish(folder / "to2", "base/updates/b")
            server.until("Updated version 1 to step 3")
            assert step_served(stub, scores) == server.metric("densedemo_model_step") == 3

            publish(folder / "step4", "base/11", damaged="saved_model.pb")
            server.until("Skipped base/11")
            states = [
                (each["version"], each["state"])
                for each in server.http("")[1]["model_version_status"]
            ]
            assert states == [("11", "END"), ("1", "AVAILABLE")]
            publish(folder / "step4", "base/10")
            server.until("Serving version 10")
            assert step_served(stub, scores) == 4
        finally:
            done.set()
        for steps in (client.result() for client in seen):
            assert steps == sorted(steps) and len(set(steps)) > 1
        shutil.rmtree("base/10")
        server.until(lambda: step_served(stub, scores) == 3)
        for signature in ("update", "attach"):
            assert (
                "no signature"
                in server.http(":predict", {"signature_name": signature, "inputs": [1]})[1]["error"]
            )
        assert server.http(":predict", {"instances": [5000]})[1] == {
            "error": "keys outside the fixed table few: 5000"
        }
    with ModelServer("base", **forked()) as server:
        server.until("Serving version 1, which is step 3")
        assert step_served(server.stub(), scores) == 3


def test_no_damage_gets_a_version_served(shelf, here):
    from densedemo.serving.server.versions import Versions

    folder, _ = shelf
    for version in (1, 2, 3):
        publish(folder / ("step4" if version == 1 else "step1"), f"base/{version}")
    for version in (1, 2):
        shutil.rmtree(f"base/{version}/assets.extra")
    manifest = Path("base/3/assets.extra/densedemo.json")
    manifest.write_text(manifest.read_text().replace('"first_key":-3', '"first_key":-2'))
    Path("base/4").mkdir()
    Path("base/4/saved_model.pb").write_text("no model")
    versions = Versions(Path("base"))
    versions.refresh()
    reasons = {each.name: reason for each, reason in versions.skipped.items()}
    assert versions.model is None and reasons.keys() == set("1234")
    assert (
        "is missing" in reasons["1"] and "is missing" in reasons["2"] and "checksum" in reasons["3"]
    )
    shutil.copytree(folder / "step1/assets.extra", "base/2/assets.extra")
    versions.refresh()
    assert (versions.model.version, versions.model.manifest.step) == (2, 1)
    publish(folder / "step4", "base/2")
    versions.refresh()
    assert (versions.model.version, versions.model.manifest.step) == (2, 4)


def test_a_replaced_version_goes_although_garbage_holds_it(shelf, here):
    from densedemo.serving.server.versions import Versions

    publish(shelf[0] / "step1", "base/1")
    (versions := Versions(Path("base"))).refresh()
    old, cycle = weakref.ref(versions.model), [versions.model]
    cycle.append(cycle)  # The frames of a failed request make such a cycle.
    publish(shelf[0] / "step4", "base/2")
    versions.refresh()
    assert versions.model.version == 2 and old()
    del cycle
    versions.refresh()
    assert old() is None


def test_a_full_queue_refuses_at_once_and_sigterm_drains(shelf, here):
    import grpc

    folder, scores = shelf
    publish(folder / "step4", "base/1")
    body = json.dumps({"instances": KEYS[:2].tolist()}).encode()
    with ModelServer("base", "--max_enqueued_requests=2", **forked()) as server:
        server.until("Serving version 1")
        patient, leaving = half_sent(server, body), half_sent(server, body)
        server.until(lambda: server.metric("densedemo_requests_in_progress") == 2)
        assert server.http(":predict", body)[0] == 429
        with pytest.raises(grpc.RpcError) as caught:
            server.stub().Predict(request(key=KEYS), 60)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        leaving.close()
        server.until(lambda: server.http(":predict", body)[0] == 200)

        server.process.send_signal(signal.SIGTERM)
        server.until(lambda: server.curl("/readyz")[0] != 200)
        with patient:
            patient.sendall(body[-1:])
            reply = b"".join(iter(lambda: patient.recv(4096), b""))
        predictions = json.loads(reply.partition(b"\r\n\r\n")[2])["predictions"]
        np.testing.assert_allclose(np.ravel(predictions), scores[4][:2], atol=1e-5)
        assert server.wait() == 0 and "Traceback" not in server.output


def test_tls_and_a_token(shelf, here):
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    folder, scores = shelf
    publish(folder / "step4", "base/1")
    new_key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -out cert"
    processes.run(
        [
            *new_key.split(),
            "-keyout",
            "key",
            "-subj",
            "/CN=m",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ]
    )
    Path("token").write_text((token := "a-made-up-token-1234") + "\r\n")
    with ModelServer(
        "base", "--tls_certificate=cert", "--tls_key=key", "--token_file=token", **forked()
    ) as server:
        server.until("Serving version 1")
        trusting = "--cacert", "cert"
        for path, body in {":predict": ["-d", '{"inputs": [1]}'], "": [], "/metadata": []}.items():
            for given, status in {token: 200, token[:-1]: 401, "": 401}.items():
                header = "-H", f"Authorization: Bearer {given}"
                assert server.curl(f"/v1/models/m{path}", *trusting, *header, *body)[0] == status
        assert [server.curl(path, *trusting)[0] for path in ("/readyz", "/metrics")] == [200, 401]

        channel = grpc.secure_channel(
            server.address, grpc.ssl_channel_credentials(Path("cert").read_bytes())
        )
        signed = [("authorization", f"Bearer {token}")]
        assert step_served(server.stub(channel), scores, metadata=signed) == 4
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 60)
        assert health.status == health.SERVING
        for stub, headers, code in [
            (server.stub(channel), [], "UNAUTHENTICATED"),
            (server.stub(), signed, "UNAVAILABLE"),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                stub.Predict(request(key=KEYS), 60, metadata=headers)
            assert caught.value.code().name == code
        assert token not in server.output
