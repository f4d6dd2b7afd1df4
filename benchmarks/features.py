"""Time and peak memory of each feature through each of its interfaces, on a small input and a large one.

    python -m benchmarks.features s3://bucket/scratch [--only search lens]

Needs an http:// AWS_ENDPOINT_URL, such as MinIO's; each request is delayed by 30 ms. The command line starts from
nothing. Python calls and baselines start with the libraries imported, but load their own model. HTTP goes to a service
that has its model loaded and its caches cold; its peak is that of the service so far, without its probe workers.
"""

import argparse
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np

from benchmarks import workloads
from benchmarks.relay import Relay

LAYERTAP = Path(sys.executable).with_name("layertap")
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DELAY_SECONDS = 0.03
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [f"layertap.{name}" for name in ("extractor.dispatch", "extractor.job", "probes.retrieval.profile")]
    + ["xarray", "s3fs", "tensorstore"]
)


@dataclass
class Case:
    feature: str
    size: str
    cli: list | None = None
    python: partial | None = None
    http: tuple | None = None
    baseline: partial | None = None


def call(name, *arguments, **options):
    return pkgutil.resolve_name(f"layertap.{name}")(*arguments, **options)


def look_up(url, ids):
    store = call("store:open_store", url)
    return store["images"].read_layers(store.layers, ids=ids)


def flags(options):
    listed = {name: ",".join(map(str, v)) if isinstance(v, list) else v for name, v in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in listed.items()]


def extractions(prefix, folder, scale):
    lengths = np.random.default_rng(1).lognormal(2.8, 1, 40 * scale).clip(1, 400).astype(int)
    for name, make, options in [
        (f"{40 * scale} texts of 1 to 400 words", partial(workloads.text_file, lengths=lengths), {}),
        (f"{scale} x 1,500 words", partial(workloads.text_file, lengths=[1500] * scale), {"max_tokens": 2048}),
        (f"{scale} x 12 megapixels", partial(workloads.photo_folder, count=scale), {}),
        (f"{4 * scale} blocks of 4 texts", partial(workloads.text_file, lengths=[8] * 16 * scale), {"shard_rows": 4}),
    ]:
        url, source = f"{prefix}-made/{(key := uuid.uuid4().hex[:8])}", make(folder / key)
        yield Case(
            "extract",
            name,
            ["extract", source, *flags(options | {"model": MODEL, "store": f"{url}-cli"})],
            partial(call, "extractor:extract", source, f"{url}-python", model=MODEL, **options),
            baseline=partial(
                workloads.plain_extract, source, url, MODEL, options.get("max_tokens", 512), options.get("shard_rows")
            ),
        )


def analysis(name, size, url, function=None, **options):
    """Each interface has its own seed, or it would find the last one's fits saved."""
    python = partial(call, function or f"probes:{name}", url, seed=1, **options)
    return Case(
        name, size, [name, url, *flags(options)], python, (url, "jobs", {"analysis": name, "seed": 2} | options)
    )


def reads(url, size, layers, ids):
    plain = partial(workloads.stock_info, url)
    yield Case("info", size, ["info", url], partial(call, "store:info", url), (url, "", None), plain)
    plain = partial(workloads.stock_read_everything, url, layers)
    yield Case("verify", size, ["verify", url], partial(call, "store:verify", url), baseline=plain)
    route, plain = (url, "images/features", {"ids": ids}), partial(workloads.stock_lookup, url, ids)
    yield Case("look up 16 ids, all layers", size, None, partial(look_up, url, ids), route, plain)


def queries(url, size, scale):
    text = workloads.texts([40 * scale])[0]
    for name, function, route, options, plain in [
        ("search", "probes:search", "search", {"id": "i0", "layer": 24}, partial(workloads.stock_search, url, 24)),
        ("search", "probes:search", "search", {"text": "a wet dog", "layer": 24}, None),
        ("verbalize", "probes.verbalizer:verbalize", "verbalize", {"id": "ti0"}, None),
    ]:
        python = partial(call, function, url, **options)
        yield Case(
            f"{name} by {next(iter(options))}", size, [name, url, *flags(options)], python, (url, route, options), plain
        )
    yield Case(
        "lens read",
        f"{40 * scale} words",
        ["lens", "read", *flags({"model": MODEL, "text": text})],
        partial(call, "probes.lens:read", MODEL, text=text),
        (url, "lens/read", {"text": text}),
        partial(workloads.plain_lens, MODEL, text),
    )


def cases(prefix, folder, recipe, scale):
    """The large store has ten times the pairs of the published study."""
    yield Case("help", "", ["--help"])
    yield from extractions(prefix, folder, scale)
    count = 32 * scale
    wide, size = workloads.pairs_store(f"{prefix}/wide{scale}", count, range(61), 5376), f"{count} pairs, 61 x 5,376"
    yield from reads(wide, size, list(range(61)), [f"i{row}" for row in range(0, count, count // 16)])
    yield analysis("profile", size, wide, probes=["cosine"], poolings=["mean"])
    count = 500 * scale**2
    url, size = workloads.pairs_store(f"{prefix}/long{scale}", count, [8, 24], 576, recipe), f"{count:,} pairs, 2 x 576"
    yield from reads(url, size, [8, 24], [f"i{row}" for row in range(0, count, count // 16)][:16])
    yield from queries(url, size, scale)
    yield analysis("profile", size, url, probes=["cca", "fused"], poolings=["mean"])
    yield analysis("capacity", size, url, layer=24)
    yield analysis("scaling", size, url, probes=["cca"], poolings=["mean"], sizes=[100, count // 2], seeds=1)
    yield analysis("probe", size, url, label="label", layers=[24])


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1000


def _timed_call(function, environment, pipe):
    os.environ.update(environment)
    start = time.perf_counter()
    function()
    pipe.send((time.perf_counter() - start, peak_mb(os.getpid())))


def in_python(function):
    near, far = processes.Pipe()
    (process := processes.Process(target=_timed_call, args=(function, dict(os.environ), far))).start()
    process.join()
    assert process.exitcode == 0, function
    return near.recv()


def on_command_line(arguments):
    """A child's peak starts at its parent's size, so a small process runs the command and reports on it."""
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000)"
    )
    result = subprocess.run([sys.executable, "-c", measure, LAYERTAP, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return tuple(map(json.loads, result.stdout.split()))


def over_http(client, pid, url, route, body):
    base = f"/v1/stores/{url.rpartition('/')[2]}"
    client.get(f"{base}/heads").raise_for_status()  # the service has found the store
    start = time.perf_counter()
    headers = {"Accept": "application/x-npy"} if "features" in route else {}
    reply = client.post(f"{base}/{route}", json=body, headers=headers) if body else client.get(base)
    assert reply.is_success, reply.text
    while route == "jobs" and (job := client.get(f"{base}/jobs/{reply.json()['id']}").json())["state"] != "done":
        assert job["state"] in ("queued", "running"), job
        time.sleep(0.1)
    return time.perf_counter() - start, peak_mb(pid)


def run(given, folder):
    from layertap.extractor import model_recipe

    prefix, recipe = f"{given.prefix}/{uuid.uuid4().hex[:8]}", model_recipe(MODEL)
    warm = workloads.pairs_store(f"{prefix}/warm", 32, [8, 24], 576, recipe)
    command = [LAYERTAP, "serve", prefix, "--port=0", "--json", "--load-model", "--no-log-requests"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            client = httpx.Client(base_url=json.loads(server.stdout.readline())["url"], timeout=900)
            ask = partial(over_http, client, server.pid)
            for route in ("search", "lens/read"):
                ask(warm, route, {"text": "a dog"})
            ways = {
                "cli": on_command_line,
                "python": in_python,
                "http": lambda route: ask(*route),
                "baseline": in_python,
            }
            for case in (case for scale in given.scales for case in cases(prefix, folder, recipe, scale)):
                if not given.only or case.feature.split()[0] in given.only:
                    row = {"feature": case.feature, "input": case.size}
                    for name in [name for name in ways if getattr(case, name)]:
                        seconds, row[f"{name}_mb"] = ways[name](getattr(case, name))
                        row[f"{name}_s"] = round(seconds, 2)
                    print(json.dumps(row), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", help="where to leave the stores")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--only", nargs="+", help="features, by their first word")
    endpoint = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    relay = Relay((endpoint.hostname, endpoint.port), DELAY_SECONDS)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{relay.server_address[1]}"
    with tempfile.TemporaryDirectory() as scratch:
        run(parser.parse_args(), Path(scratch))
