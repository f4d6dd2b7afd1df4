"""`layertap serve` against a plain service, each in a process of its own, with this one as the load generator.

    python -m benchmarks.service lookup s3://bucket/scratch
    python -m benchmarks.service search s3://bucket/scratch [--rows 1000000]
    python -m benchmarks.service soak s3://bucket/scratch [--seconds 600]
    python -m benchmarks.service outage s3://bucket/scratch     needs an http:// AWS_ENDPOINT_URL

Stores of clustered vectors are made under the prefix, and reused by later runs.
"""

import argparse
import asyncio
import io
import json
import multiprocessing
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import aiohttp
import httpx
import numpy as np
import orjson
import psutil

from benchmarks.relay import Relay
from layertap.store import import_states, open_store
from layertap.store.errors import NotFoundError

LAYERTAP = Path(sys.executable).with_name("layertap")
NPY = {"Accept": "application/x-npy"}
CLUSTERS, LATENT, SPREAD, RUN = 1000, 64, 0.8, 16
STUDY_ROWS = 123_287


@cache
def _space(width):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((CLUSTERS, LATENT), (LATENT, width), width)]


def _run(number, width):
    (centres, projection, offset), rng = _space(width), np.random.default_rng([1, number])
    latent = centres[rng.integers(CLUSTERS, size=RUN)] + SPREAD * rng.standard_normal((RUN, LATENT), np.float32)
    return latent @ projection / 8 + 0.3 * rng.standard_normal((RUN, width), np.float32) + 2 * offset


def vectors(start, stop, width):
    """Overlapping clusters in 64 dimensions, spread over `width` with noise and a shared offset. Fixed by row."""
    runs = [_run(number, width) for number in range(start // RUN, -(-stop // RUN))]
    return np.concatenate(runs)[start % RUN :][: stop - start]


def same(served, drawn):
    """The product that draws a row rounds differently with another number of threads."""
    return served.shape == drawn.shape and np.allclose(served, drawn, rtol=0, atol=1e-4)


def grow(url, rows, width):
    have = 0
    with suppress(NotFoundError):
        have = len(open_store(url)["images"])
    for start in range(have, rows, step := 2**27 // width):
        ids = np.array([f"i{row}" for row in range(start, min(rows, start + step))])
        states = vectors(start, start + len(ids), width)[None]
        import_states({"layer": np.array([1]), "images/id": ids, "images/mean": states}, url)
    return url


@contextmanager
def service(kind, url, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    plain = [sys.executable, "-m", "benchmarks.plain_service", url, port]
    began, address = time.perf_counter(), f"http://127.0.0.1:{port}"
    process = psutil.Popen(
        plain if kind == "plain" else [LAYERTAP, "serve", url, "--port", port],
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        with httpx.Client(timeout=600) as client:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    client.get(f"{address}/readyz").raise_for_status()
                    break
                time.sleep(0.02)
            client.ready_s, client.process = time.perf_counter() - began, process
            client.base_url = f"{address}/v1/stores/{url.rsplit('/', 1)[1]}/"
            yield client
    finally:
        process.terminate()
        process.wait()


def lookup(arguments):
    """256 random rows as .npy. Cold rows were never asked for before; warm ones were."""
    rows, width = 20_480, 5376
    url, table = grow(f"{arguments.prefix}/wide", rows, width), []
    batches = np.random.default_rng(2).permutation(rows)[: 256 * 11].reshape(11, 256)
    for kind in ("plain", "layertap"):
        with service(kind, url) as client:

            def ask(batch, headers=NPY, client=client):
                began = time.perf_counter()
                reply = client.post(
                    "images/features", json={"ids": [f"i{r}" for r in batch], "layer": 1}, headers=headers
                )
                seconds = time.perf_counter() - began
                found = (
                    np.load(io.BytesIO(reply.content))
                    if headers
                    else np.float32(orjson.loads(reply.content)["vectors"])
                )
                assert same(found[-1], vectors(batch[-1], batch[-1] + 1, width)[0])
                return seconds * 1000

            ask(batches[0])
            row = {"service": kind, "ready_s": client.ready_s}
            row |= {name: statistics.median(map(ask, batches[1:])) for name in ("cold_ms", "warm_ms")}
            if kind == "layertap":
                row["warm_json_ms"] = statistics.median(ask(batch, {}) for batch in batches[1:])
                row |= {f"{name}_speedup": table[0][f"{name}_ms"] / row[f"{name}_ms"] for name in ("cold", "warm")}
            table.append(row)
    return table


async def hammer(client, connections, seconds, request):
    """Each connection repeats `request(session, number)` until the time is up. Returns the latencies."""
    latencies, end, numbers = [], time.perf_counter() + seconds, iter(range(10**9))

    async def connection(session):
        while (began := time.perf_counter()) < end:
            await request(session, next(numbers))
            latencies.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(str(client.base_url), headers={"Content-Type": "application/json"}) as session:
        await asyncio.gather(*(connection(session) for _ in range(connections)))
    return latencies


def _queries(count):
    """Fresh draws, far past any stored row."""
    return [
        orjson.dumps({"vector": v, "layer": 1, "k": 10}, option=orjson.OPT_SERIALIZE_NUMPY)
        for v in vectors(10**8, 10**8 + count, 1024)
    ]


def search(arguments):
    """Queries a second at 8 connections, and recall@10 against the flat index's answers."""
    url, bodies, table, answers = (
        grow(f"{arguments.prefix}/n{arguments.rows}", arguments.rows, 1024),
        _queries(1000),
        [],
        {},
    )
    built = json.loads(
        subprocess.check_output([LAYERTAP, "index", url, "--layer", "1", "--json"], stderr=subprocess.DEVNULL)
    )
    index = {name: built[name] for name in ("seconds", "size", "lists", "probes", "candidates", "recall")}
    table.append({"index": index, "build_peak_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6})
    for kind in ("plain", "layertap"):
        found = answers[kind] = {}

        async def ask(session, number, found=found):
            async with session.post("search", data=bodies[number % len(bodies)], raise_for_status=True) as reply:
                found[number % len(bodies)] = await reply.read()

        with service(kind, url) as client:
            began = time.perf_counter()
            for body in bodies[:2]:
                client.post("search", content=body, headers={"Content-Type": "application/json"}).raise_for_status()
            while client.process.cpu_percent(0.5) > 10:  # layertap fetches the gallery in the background
                pass
            warm_up, began = time.perf_counter() - began, time.perf_counter()
            latencies = asyncio.run(hammer(client, 8, arguments.seconds or 15, ask))
            row = {
                "service": kind,
                "warm_up_s": warm_up,
                "queries_per_s": len(latencies) / (time.perf_counter() - began),
            }
            table.append(
                row
                | {"median_ms": 1000 * statistics.median(latencies), "rss_gb": client.process.memory_info().rss / 1e9}
            )
    both = answers["plain"].keys() & answers["layertap"].keys()
    exact, ours = ([{r["id"] for r in orjson.loads(found[n])["results"]} for n in both] for found in answers.values())
    table[-1] |= {"recall_at_10": np.mean([len(a & b) / 10 for a, b in zip(exact, ours)]), "compared": len(both)}
    table[-1]["speedup"] = table[-1]["queries_per_s"] / table[-2]["queries_per_s"]
    return table


def _keep_appending(url, committed):
    while True:
        grow(url, committed.value + 100, 1024)
        committed.value += 100
        time.sleep(3)


def soak(arguments):
    """64 connections look up rows, the newest among them, and search, while another process appends."""
    url = grow(f"{arguments.prefix}/growing", arguments.rows, 1024)
    context, rng = multiprocessing.get_context("spawn"), np.random.default_rng(3)
    committed = context.Value("q", first := len(open_store(url)["images"]))
    counts, memory = {"errors": 0, "wrong": 0}, {}

    async def ask(session, number):
        row = int(committed.value - 1 - rng.integers(100) if number % 5 == 0 else rng.integers(committed.value))
        expected = vectors(row, row + 1, 1024)
        path, body = ("images/features", {"ids": [f"i{row}"]}) if number % 2 else ("search", {"id": f"i{row}", "k": 10})
        try:
            async with session.post(path, json=body | {"layer": 1}, headers=NPY, raise_for_status=True) as reply:
                data = await reply.read()
        except aiohttp.ClientError as error:
            counts["errors"] += 1
            return print(f"After {time.perf_counter() - began:.0f} s: {error}", file=sys.stderr)
        if number % 2:
            counts["wrong"] += not same(np.load(io.BytesIO(data)), expected)
        else:  # the best hit's score must be that of its own vector, up to the mean's sampling error
            best = orjson.loads(data)["results"][0]
            pair = (
                np.concatenate([expected, vectors(other := int(best["id"][1:]), other + 1, 1024)]) - 2 * _space(1024)[2]
            )
            counts["wrong"] += bool(
                abs(pair[0] @ pair[1] / np.prod(np.linalg.norm(pair, axis=1)) - best["score"]) > 0.02
            )
        if number % 100 == 0:
            memory[int((time.perf_counter() - began) / 60)] = round(client.process.memory_info().rss / 1e9, 3)

    appender = context.Process(target=_keep_appending, args=(url, committed), daemon=True)
    with service("layertap", url) as client:
        appender.start()
        began = time.perf_counter()
        latencies = asyncio.run(hammer(client, 64, arguments.seconds or 600, ask))
        appender.kill()
    row = {
        "requests": len(latencies),
        "appended": committed.value - first,
        "p99_ms": 1000 * np.quantile(latencies, 0.99),
    }
    return [counts | row | {"rss_gb_by_minute": list(memory.values())}]


def outage(arguments):
    """Seconds to the first 503 once the storage goes silent or drops connections, and to a 200 once it is back."""
    url, table = grow(f"{arguments.prefix}/small", 4096, 1024), []
    endpoint, unread = httpx.URL(os.environ["AWS_ENDPOINT_URL"]), iter(range(10**9))
    relay = Relay((endpoint.host, endpoint.port))
    with service("layertap", url, AWS_ENDPOINT_URL=f"http://127.0.0.1:{relay.server_address[1]}") as client:

        def seconds_to(status):
            began = time.perf_counter()
            while client.get(f"images/features?layer=1&id=i{next(unread) % 4096}").status_code != status:
                time.sleep(0.02)
            return time.perf_counter() - began

        for state in ("silent", "reset"):
            seconds_to(200)
            relay.become(state)
            row = {"outage": state, "first_503_s": seconds_to(503), "next_503_s": seconds_to(503)}
            relay.become("up")
            table.append(row | {"recovery_s": seconds_to(200), "ready_s": client.ready_s})
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["lookup", "search", "soak", "outage"])
    parser.add_argument("prefix")
    parser.add_argument("--rows", type=int, default=STUDY_ROWS)
    parser.add_argument("--seconds", type=int, help="Of load: by default 15 for search, 600 for soak.")
    given = parser.parse_args()
    print(json.dumps({"rows": globals()[given.benchmark](given)}, indent=1))
