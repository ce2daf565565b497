"""Ten minutes of changing versions and updates, under clients that ask, hang up and send nonsense."""

import contextlib
import itertools
import json
import shutil
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import densedemo
from tests.support.catalog import KEYS, Catalog
from tests.support.model_server import ModelServer, half_sent, publish, request
from tests.support.tiers import on_native_kernels

SECONDS = 600


@pytest.mark.release
@pytest.mark.timeout(SECONDS + 300)
@on_native_kernels
def test_no_score_is_wrong_and_memory_stays_flat(engine, here):
    import grpc

    catalog, kinds = Catalog(), ("internal", "external")
    (older, old_scores), (newer, new_scores) = (
        (catalog.learn(n), catalog.scores()) for n in (350, 20)
    )
    for kind in kinds:
        densedemo.export(older, kind, tables=kind, updatable=True)
        densedemo.export(newer, f"{kind}-forth", tables=kind, since=older)
        densedemo.export(older, f"{kind}-back", tables=kind, since=newer)
    publish("internal", "base/1")
    with ModelServer("base") as server, ThreadPoolExecutor(8) as clients:
        server.until("Serving version 1")
        end, stub, memory = time.monotonic() + SECONDS, server.stub(), []

        def over_grpc(keys, _):
            return stub.Predict(request(key=keys), 60).outputs["output"].float_val

        def over_rest(keys, _):
            return np.ravel(server.http(":predict", {"instances": keys.tolist()})[1]["predictions"])

        def hanging_up(keys, random):
            with half_sent(server, json.dumps({"instances": keys.tolist()}).encode()) as connection:
                connection.sendall(b"}" * random.integers(2))
            with contextlib.suppress(grpc.RpcError):
                stub.Predict(request(key=keys), random.random() / 500)

        def with_nonsense(keys, random):
            assert server.http(":predict", {"instances": [*keys.tolist(), 5000]})[0] == 400
            assert server.http(":predict", random.bytes(200))[0] == 400
            with pytest.raises(grpc.RpcError):
                stub.Predict(request(key=keys.astype(str)), 60)

        def client(seed, ask):
            random, seen = np.random.default_rng(seed), Counter()
            while time.monotonic() < end:
                rows = random.integers(len(KEYS), size=random.integers(1, 200))
                if (answer := ask(KEYS[rows], random)) is not None:
                    fits = [
                        np.allclose(answer, each[rows], atol=1e-5)
                        for each in (old_scores, new_scores)
                    ]
                    seen[fits.index(True)] += 1
            return seen

        roles = [over_grpc, over_grpc, over_grpc, over_rest, over_rest, hanging_up, with_nonsense]
        running = [clients.submit(client, *role) for role in enumerate(roles)]
        for version in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(2)):
            for each in filter(Future.done, running):
                each.result()
            kind = kinds[version % 2]
            publish(kind, f"base/{version}", damaged="variables/variables.index")
            server.until(f"Skipped base/{version}:")
            shutil.rmtree("base/updates", ignore_errors=True)
            publish(kind, f"base/{version}")
            server.until(f"Serving version {version},")
            shutil.rmtree(f"base/{version - 1}")
            for number, way in enumerate(["forth", "back"] * 10):
                publish(f"{kind}-{way}", f"base/updates/{number}")
                server.until(
                    lambda n=number, v=version: server.output.count(f"Updated version {v} ") > n
                )
            usage = psutil.Process(server.process.pid).memory_info()
            memory.append((usage.rss - usage.shared) >> 20)
        answers = sum((each.result() for each in running), Counter())
        updates = server.metric("densedemo_updates_total")
        print(
            f"{answers.total():,} answers, {updates:,.0f} updates; private MB by version: {memory}"
        )
        assert min(answers[0], answers[1]) > 1000 and "Traceback" not in server.output
        assert server.metric("densedemo_requests_in_progress") == 0
        quarter = len(memory) // 4
        assert np.median(memory[-quarter:]) < 1.05 * np.median(memory[quarter : 2 * quarter])
