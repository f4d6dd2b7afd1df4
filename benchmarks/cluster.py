"""The driver at a cluster's size.

    python -m benchmarks.cluster million s3://bucket/scratch --model SMALL_MODEL --format tar
    python -m benchmarks.cluster driver s3://bucket/scratch --replicas 64

`million` times the real command on a million rows, until its first block is handed out: new, and again after Ctrl-C.
`driver` is simulated: the driver, Ray and the commits are real, but stages only wait, at the 31B model's pace on an
H100, and write no states.
"""

import argparse
import asyncio
import io
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
import uuid
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from layertap.store import Recipe, open_store
from layertap.store.manifest import POOLINGS, Shard
from layertap.store.writer import open_writer

SHARD_ROWS = 10_000
ROWS_PER_SECOND = {"images": 30, "texts": 1000}
"""19.4 TFLOP an image, and 58.6 GFLOP for each of a caption's ten computed tokens, at 600 TFLOP/s."""


def write_input(folder, kind, rows):
    Image.new("RGB", (16, 16), "red").save(picture := io.BytesIO(), "PNG")
    picture = picture.getvalue()

    def entry(name, data):
        header = tarfile.TarInfo(name)
        header.size = len(data)
        return header.tobuf() + data + bytes(-len(data) % 512)

    if kind == "csv":
        with fsspec.open(f"{folder}/all.csv", "w") as file:
            file.write("id,text\n" + "".join(f"{row},a red square number {row}\n" for row in range(rows)))
    for first in range(0, rows, SHARD_ROWS) if kind != "csv" else []:
        ids = [f"{row:08}" for row in range(first, min(rows, first + SHARD_ROWS))]
        with fsspec.open(f"{folder}/{first:08}.{kind}", "wb") as file:
            if kind == "tar":
                file.write(b"".join(entry(f"{id_}.png", picture) for id_ in ids) + bytes(1024))
            else:
                pq.write_table(pa.table({"id": ids, "image": [picture] * len(ids)}), file, row_group_size=100)
    return f"{folder}/*.{kind}"


def run_until(command, ready):
    """Seconds to the progress line, and the peak memory. Ctrl-C comes once `ready(rows to do)` holds."""
    start, process, seconds, shown = time.monotonic(), subprocess.Popen(command, stderr=subprocess.PIPE), None, b""
    while chunk := process.stderr.read1():
        shown = shown[-2000:] + chunk
        if counts := re.findall(rb"\| (\d+)/(\d+),", shown):
            seconds = seconds or time.monotonic() - start
            if int(counts[-1][0]) and ready(int(counts[-1][1])):
                process.send_signal(signal.SIGINT)
                break
    process.stderr.read()
    assert seconds, shown.decode(errors="replace")
    return round(seconds, 1), round(os.wait4(process.pid, 0)[2].ru_maxrss / 1e3)


def million(given, place):
    source, store = write_input(f"{place}/input", given.format, given.rows), f"{place}/store.zarr"
    command = [Path(sys.executable).with_name("layertap"), "extract", source, "--model", given.model, "--store", store]
    row = {"format": given.format, "rows": given.rows}
    row["start_s"], row["peak_mb"] = run_until(command, lambda total: total == given.rows)
    row["resume_s"], _ = run_until(command, lambda total: True)
    import tensorstore  # noqa: F401 (imports are not timed)

    start = time.monotonic()
    collection = open_store(store)["texts" if given.format == "csv" else "images"]
    collection.read(1, ids=["0" if given.format == "csv" else "00000000"])
    return [row | {"open_and_look_up_s": round(time.monotonic() - start, 2)}]


class Waiting:
    """Many simulated replicas in one actor, as a small machine cannot hold a process for each."""

    def __init__(self):
        self.turns = {}

    async def run(self, replica, task):
        from layertap.extractor.engine import Notes
        from layertap.extractor.worker import Outcome

        group, rows = task.inputs.group, list(task.inputs.contents)
        async with self.turns.setdefault(replica, asyncio.Lock()):
            await asyncio.sleep(len(rows) / ROWS_PER_SECOND[group])
        cells = {row: os.urandom(16).hex() for row in rows} if group == "images" else {}
        checksums = tuple(int.from_bytes(os.urandom(4)) for _ in POOLINGS[group])
        shards = {layer: Shard(len(rows), (), tuple(value ^ layer for value in checksums)) for layer in task.layers}
        return Outcome(shards, Notes(hashes=cells, stamps=cells), cells, 0)


def driver(given, place):
    import ray

    from layertap.extractor import worker
    from layertap.extractor.cluster import ray_session
    from layertap.extractor.dispatch import Dispatcher
    from layertap.extractor.remote import as_future
    from layertap.extractor.work import Backlog

    class Simulated:
        def start(self):
            return []

        def submit(self, task):
            return as_future(actor.run.remote(id(self), task))

        def close(self):
            pass

    rows = []
    with ray_session():
        actor = ray.remote(Waiting).options(max_concurrency=10_000).remote()
        ray.get(actor.run.remote(0, worker.Task(worker.Inputs("texts", {}), frozenset(), None)))
        for group, pace in ROWS_PER_SECOND.items():
            count = max(1, round(given.seconds * pace / 1024)) * 1024 * given.replicas
            with open_writer(f"{place}/{group}", Recipe("simulated", 60, 5376)) as writer:
                ids = [f"{row:09}" for row in range(count)]
                contents = [f"s3://bucket/a/photo/or/a/caption/of/some/length/{id_}" for id_ in ids]
                writer.table(group, 1024).upsert(ids, {"source" if group == "images" else "text": contents})
                writer.add_layers(range(61))
                writer.commit()
                run = Dispatcher(writer, True, None)
                run.add(Backlog(writer, None, None).take(final=True))
                start, cpu = time.monotonic(), time.process_time()
                run.run(Simulated, lambda: given.replicas)
                seconds, cpu = time.monotonic() - start, time.process_time() - cpu
            row = {"collection": group, "replicas": given.replicas, "rows": count, "seconds": round(seconds, 1)}
            efficiency = count / pace / given.replicas / seconds
            rows.append(row | {"simulated_efficiency": round(efficiency, 3), "driver_cores": round(cpu / seconds, 2)})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["million", "driver"])
    parser.add_argument("prefix", help="where to leave the inputs and stores")
    parser.add_argument("--model", help="for million: a tiny vision-language model")
    parser.add_argument("--format", choices=["csv", "tar", "parquet"], default="parquet")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=35, help="for driver: each job's ideal length")
    arguments = parser.parse_args()
    found = globals()[arguments.benchmark](arguments, f"{arguments.prefix}/{uuid.uuid4().hex[:8]}")
    print(json.dumps({"rows": found}, indent=1))
