"""A real service, in a process of its own, over real stores."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from layertap.store import import_states
from tests import samples
from tests.conftest import wait_until

COMMAND = Path(sys.executable).with_name("layertap")
HOSTILE = "<img src=x onerror=\"document.title='hacked'\"> '$(id)' a/b"


@contextmanager
def serving(url, *options, **environment):
    """A client of `layertap serve`; its `process` is the server."""
    command = [COMMAND, "serve", str(url), "--port", "0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            with httpx.Client(
                base_url=json.loads(process.stdout.readline())["url"], timeout=90, trust_env=False
            ) as client:
                client.process = process
                wait_until(lambda: client.get("/readyz").status_code == 200)
                yield client
        finally:
            process.terminate()
            process.wait(60)


def planted(rows, width=16):
    """Pairs that match at layer 2 and are noise at layer 1. Each row's states depend only on its number."""
    rows = list(rows)
    noise = np.stack([np.random.default_rng(row).normal(size=(3, 2, width)) for row in rows], axis=2).astype(np.float32)
    noise[1:, 1] = noise[0, 1] + 0.3 * noise[1:, 1]
    return {
        "layer": np.array([1, 2]),
        "images/id": np.array([f"i{row}" for row in rows]),
        "images/mean": noise[0] + 3,
        "images/size": np.array(rows),
        "images/kind": np.array([("odd" if row % 2 else "even") for row in rows]),
        "texts/id": np.array([f"t{row}" for row in rows]),
        "texts/text": np.array([f"text {row}" for row in rows]),
        "texts/image_id": np.array([f"i{row}" for row in rows]),
        "texts/mean": noise[1],
        "texts/last": noise[2],
    }


@pytest.fixture(scope="session")
def stores(tmp_path_factory, tiny):
    """A folder with `planted` (profiled, image i7 failed) and `photos` (extracted by a tiny Gemma 4)."""
    from layertap.extractor import extract
    from layertap.probes import profile

    folder, data = tmp_path_factory.mktemp("stores"), tmp_path_factory.mktemp("photos")
    arrays = planted(range(200))
    arrays["images/mean"][:, 7] = np.nan
    import_states(arrays, folder / "planted.zarr", shard_rows=64)
    profile(folder / "planted.zarr", probes=["cca", "fused"])
    table = samples.pairs_file(data, range(60))
    with open(table, "a") as file:
        file.write('0.png,"' + HOSTILE.replace('"', '""') + '",0\n')
    extract(table, folder / "photos.zarr", model=tiny("gemma4"), layers=[1, 3, 6])
    (folder / "notes.txt").write_text("private")
    return folder


@pytest.fixture(scope="session")
def client(stores):
    with serving(stores) as client:
        yield client


@pytest.fixture(scope="session")
def model_client(stores):
    with serving(stores, "--load-model", LAYERTAP_TOKEN="write", LAYERTAP_READ_TOKEN="read") as client:
        client.headers["Authorization"] = "Bearer write"
        yield client
