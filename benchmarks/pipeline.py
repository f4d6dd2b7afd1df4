"""What Ray stages and store writes cost beside the bare engine, and how memory grows with the rows.

    python -m benchmarks.pipeline overhead captions.json images/ s3://bucket/scratch
    python -m benchmarks.pipeline memory captions.json images/ s3://bucket/scratch --model SMALL_MODEL

Overhead is timed from the end of the self-check to the last commit, on the same rows and cores. The bare engine and
the job take turns, and the best time of each counts.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path

from benchmarks.extraction import run_engine, timed
from layertap.extractor import checkpoint, extract
from layertap.extractor.inputs import Options, locate_images, read_input
from layertap.extractor.plan import Hardware, make_plan
from layertap.extractor.replica import LocalReplica


def overhead(arguments):
    hardware, rows = Hardware.here(), []
    recipe = checkpoint.model_recipe(arguments.model, dtype=hardware.default_dtype)
    architecture = checkpoint.read_architecture(arguments.model)
    for group, limit in (("texts", arguments.texts // 5), ("images", arguments.photos)):
        source = arguments.captions if group == "texts" else arguments.images
        dataset = read_input(source, Options(limit=limit, only=group))
        locate_images(dataset, source, None)
        contents = dataset.groups[group].contents
        plan = make_plan(architecture, hardware, recipe.dtype, recipe.depth, {group: len(contents)}, 1, 1)
        replica = LocalReplica(plan.setups(recipe, frozenset([group])))
        replica.start()
        engine = whole = math.inf
        for _ in range(arguments.repeats):
            engine = min(engine, timed(partial(run_engine, replica, group, contents, recipe.depth), 1)[0])
            store = f"{arguments.prefix}/{uuid.uuid4().hex[:8]}"
            job = extract(source, store, model=arguments.model, limit=limit, only=group, stages=2, replicas=1)
            whole = min(whole, job.seconds)
        replica.close()
        row = {
            "collection": group,
            "engine_rows_per_s": len(contents) / engine,
            "job_rows_per_s": len(contents) / whole,
        }
        rows.append(row | {"overhead": whole / engine - 1})
    return rows


def memory(arguments):
    captions, rows = read_input(arguments.captions, Options(only="texts")).texts.contents, []
    for count in (arguments.texts, 10 * arguments.texts):
        with tempfile.TemporaryDirectory() as folder:
            lines = (" ".join(captions[row % len(captions)].split()) for row in range(count))
            (source := Path(folder, "texts.txt")).write_text("\n".join(lines))
            command = [Path(sys.executable).with_name("layertap"), "extract", source, "--model", arguments.model]
            process = subprocess.Popen(
                [*command, "--store", f"{arguments.prefix}/{uuid.uuid4().hex[:8]}"], stdout=sys.stderr
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            rows.append({"texts": count, "peak_mb": usage.ru_maxrss / 1e3})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["overhead", "memory"])
    parser.add_argument("captions", help="a COCO captions file")
    parser.add_argument("images", help="a folder of photos")
    parser.add_argument("prefix", help="where to leave the stores")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--texts", type=int, default=4096)
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(json.dumps({"rows": globals()[given.benchmark](given)}, indent=1))
