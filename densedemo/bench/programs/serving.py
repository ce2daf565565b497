"""Times an exported model: its signatures in this process, and `densedemo serve` over gRPC on loopback."""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import count, cycle
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc
import numpy as np
import psutil
import pyarrow.parquet as pq

from densedemo.arrays import Array
from densedemo.bench.programs import common, served_models
from densedemo.bench.programs.served_models import CANDIDATE, Server
from densedemo.runtime import loading
from densedemo.runtime.host import onednn

if TYPE_CHECKING:
    from tensorflow_serving.apis.predict_pb2 import PredictRequest

T = TypeVar("T")
# Each step's seconds, its samples, and other figures.
Timed = tuple[list[float], int, dict[str, float]]
Call = Callable[[bytes], Awaitable[bytes]]
_INPUTS = ("user_id", "tab", "hour", "history", *CANDIDATE)
_REQUESTS_A_STEP = 500
_SECONDS_A_PHASE = 3


def main() -> None:
    engines = {"signature": _in_process, "grpc": _over_grpc, "clients": _clients}
    engines |= {"schedule": _on_schedule, "external": _external}
    parser = common.parser_for(__doc__, list(engines))
    parser.add_argument("--model", default="din")
    parser.add_argument("--tables", default="internal")
    parser.add_argument("--signature", choices=["rank", "serving_default"], default="rank")
    parser.add_argument("--candidates", type=int, default=500)
    parser.add_argument("--history", type=int, default=50)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--max_batch_size", type=int, default=1024)
    parser.add_argument("--table_gb", type=float, default=4)
    parser.add_argument(
        "--cold", action="store_true", help="drop the table from the page cache first"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.output_dir) as name:
        if args.engine != "external":
            served_models.export_ranker(
                Path(name), args.model, args.tables, args.engine == "schedule"
            )
        onednn.keep_off()  # as in the server
        loading.load_tensorflow(verbose=False)
        seconds, samples, figures = engines[args.engine](Path(name), args)
    common.write_record(
        args.output_dir, seconds, samples, ["tensorflow", "grpcio"], metrics=figures
    )


def _in_process(folder: Path, args: argparse.Namespace) -> Timed:
    """One user's candidates, through a signature that is called here."""
    from densedemo.serving.server.model import Model

    model, inputs = Model(1, folder / "base/1"), _candidates(folder, args)
    signature = model.signatures[args.signature]
    return (
        [common.seconds_of(model.call, signature, inputs) for _ in range(args.steps)],
        args.candidates,
        {},
    )


def _over_grpc(folder: Path, args: argparse.Namespace) -> Timed:
    """The same from one client, which serializes each request and parses each reply."""
    from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

    request = _request(_candidates(folder, args), args.signature)
    with served_models.serving(folder) as server, grpc.insecure_channel(server.address) as channel:
        predict = PredictionServiceStub(channel).Predict
        return [common.seconds_of(predict, request) for _ in range(args.steps)], args.candidates, {}


def _clients(folder: Path, args: argparse.Namespace) -> Timed:
    """Many clients with one row each, which all ask again as soon as they have their answers."""
    requests = _single_rows(folder)

    async def run(call: Call) -> list[float]:
        return [await _at_full_load(call, requests, args.clients) for _ in range(args.steps)]

    with served_models.serving(folder, f"--max_batch_size={args.max_batch_size}") as server:
        return _with_call(server, run), _REQUESTS_A_STEP, {}


def _on_schedule(folder: Path, args: argparse.Namespace) -> Timed:
    """Single rows at half of the full load, in phases without updates and with two a second, in turn.

    A request's time counts from when it was due, so a stall delays all that should have been sent meanwhile.
    """
    requests, updates = _single_rows(folder), zip(count(), cycle(["forth", "back"]))
    (folder / "base/updates").mkdir()

    async def publish() -> None:
        while True:
            number, name = next(updates)
            shutil.copytree(folder / name, folder / "next", copy_function=os.link)
            (folder / "next").rename(folder / f"base/updates/{number}")
            await asyncio.sleep(0.5)

    async def run(call: Call) -> tuple[list[float], list[float], float]:
        full = np.median([await _at_full_load(call, requests, args.clients) for _ in range(9)])
        rate, calm, busy = _REQUESTS_A_STEP / float(full) / 2, [], []
        for _ in range(args.steps):
            calm += await _at_rate(call, requests, rate)
            publishing = asyncio.create_task(publish())
            busy += await _at_rate(call, requests, rate)
            publishing.cancel()
            await asyncio.sleep(0.3)
        return calm, busy, rate

    with served_models.serving(folder, "--file_system_poll_wait_seconds=0.25") as server:
        calm, busy, rate = _with_call(server, run)
    without, with_updates = (1000 * float(np.percentile(times, 99)) for times in (calm, busy))
    print(
        f"At {rate:,.0f} requests a second, p99 is {without:.1f} ms, and {with_updates:.1f} with updates"
    )
    return busy, 1, {"p99_ms": with_updates, "p99_growth": with_updates / without}


def _external(folder: Path, args: argparse.Namespace) -> Timed:
    """Requests of 500 bags of 20 keys, which follow Zipf's law, on a large external table."""
    rows = int(args.table_gb * 2**30 / (4 * served_models.WIDTH))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        apart.submit(served_models.export_large_table, folder, rows).result()
    if args.cold:
        with open(folder / "base/1/assets.extra/rows.bin", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    random = np.random.default_rng(0)
    # The multiplier scatters the frequent keys over the file.
    keys = [random.zipf(1.05, (500, 20)) % rows * 1_000_003 % rows for _ in range(args.steps)]
    requests = [_request({"keys": each}).SerializeToString() for each in keys]

    async def run(call: Call) -> list[float]:
        return [await _seconds_since(time.perf_counter(), call(request)) for request in requests]

    started = time.perf_counter()
    with served_models.serving(folder) as server:
        ready = time.perf_counter() - started
        seconds, memory = _with_call(server, run), psutil.Process(server.pid).memory_info()
    return (
        seconds,
        500,
        {"ready_seconds": ready, "private_mb": (memory.rss - memory.shared) / 2**20},
    )


def _columns(folder: Path, rows: int) -> dict[str, Array]:
    """Returns the first rows of the log as the raw values that `serving_default` takes."""
    columns = pq.read_table(folder / "log", columns=list(_INPUTS))[:rows].to_pydict()

    def text(cell: int | list[int]) -> bytes:
        return "|".join(map(str, cell if isinstance(cell, list) else [cell])).encode()

    texts = {name: np.array(list(map(text, cells)), object) for name, cells in columns.items()}
    return texts | {"duration_ms": np.array(columns["duration_ms"], np.float32)}


def _candidates(folder: Path, args: argparse.Namespace) -> dict[str, Array]:
    columns = _columns(folder, args.candidates)
    columns["history"][0] = b"|".join(np.resize(columns["video_id"], args.history))
    repeats = 1 if args.signature == "rank" else args.candidates
    return {
        n: cells if n in CANDIDATE else cells[:1].repeat(repeats) for n, cells in columns.items()
    }


def _single_rows(folder: Path) -> list[bytes]:
    columns = _columns(folder, _REQUESTS_A_STEP)
    rows = (
        {name: cells[i : i + 1] for name, cells in columns.items()} for i in range(_REQUESTS_A_STEP)
    )
    return [_request(row).SerializeToString() for row in rows]


def _request(inputs: Mapping[str, Array], signature: str = "") -> "PredictRequest":
    import tensorflow as tf
    from tensorflow_serving.apis.predict_pb2 import PredictRequest

    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    return PredictRequest(
        model_spec={"name": served_models.NAME, "signature_name": signature}, inputs=tensors
    )


def _with_call(server: Server, run: Callable[[Call], Awaitable[T]]) -> T:
    """The requests are serialized already, because the clients share the server's cores."""

    async def connected() -> T:
        async with grpc.aio.insecure_channel(server.address) as channel:
            return await run(channel.unary_unary("/tensorflow.serving.PredictionService/Predict"))

    return asyncio.run(connected())


async def _at_full_load(call: Call, requests: Sequence[bytes], clients: int) -> float:
    left = iter(requests)

    async def client() -> None:
        for request in left:
            await call(request)

    return await _seconds_since(
        time.perf_counter(), asyncio.gather(*(client() for _ in range(clients)))
    )


async def _at_rate(call: Call, requests: Sequence[bytes], rate: float) -> list[float]:
    started, pending = time.perf_counter(), []
    for number, request in zip(range(int(rate * _SECONDS_A_PHASE)), cycle(requests)):
        await asyncio.sleep((due := started + number / rate) - time.perf_counter())
        pending.append(asyncio.create_task(_seconds_since(due, call(request))))
    return await asyncio.gather(*pending)


async def _seconds_since(start: float, work: Awaitable[object]) -> float:
    await work
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
