"""The published loop, the best plain loop, layertap's engine and the device's matrix rate, in one run.

    python -m benchmarks.extraction captions_val2017.json val2017/

With a GPU the model is Gemma 4 31B's shape with random weights; without, SmolVLM-256M. Each figure is the best of
`--repeats` timings after a warm-up, from files and strings to every layer's pooled states on the host.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from torch import nn

from benchmarks import gemma4_shape
from benchmarks.baselines import Loops, synchronize
from layertap.extractor import checkpoint
from layertap.extractor.blocks import FlatVisionBlock
from layertap.extractor.engine import Inputs
from layertap.extractor.linears import replace_linears
from layertap.extractor.plan import Hardware, make_plan
from layertap.extractor.replica import LocalReplica
from layertap.extractor.worker import Task

BLOCK_ROWS = 1024
COMPARED_ROWS = 16


def timed(run, repeats):
    best = np.inf
    for _ in range(repeats):
        result = None  # free the last run's states first
        synchronize()
        start = time.perf_counter()
        result = run()
        synchronize()
        best = min(best, time.perf_counter() - start)
    return best, result


def first_rows(parts, order):
    """(layer, row, dim) of the input's first rows, from batches in any order."""
    rows = [part[:, at] for part in parts for at in range(part.shape[1])]
    return np.stack([rows[at] for at in np.argsort(order)[:COMPARED_ROWS]], axis=1)


def difference(found, expected):
    return (np.linalg.norm(found - expected, axis=2) / np.linalg.norm(expected, axis=2)).mean(1).tolist()


class KeepFirst:
    """A sink that keeps only the rows that are compared."""

    def states(self, parts):
        return {
            layer: {
                int(n): states[layer][0, at].copy()
                for numbers, states in parts
                for at, n in enumerate(numbers)
                if n < COMPARED_ROWS
            }
            for layer in parts[0][1]
        }


def run_engine(replica, group, contents, depth):
    numbered = list(enumerate(contents))
    blocks = [dict(numbered[start : start + BLOCK_ROWS]) for start in range(0, len(numbered), BLOCK_ROWS)]
    futures = [replica.submit(Task(Inputs(group, block), frozenset(range(depth + 1)), KeepFirst())) for block in blocks]
    outcomes = [future.result() for future in futures]
    first = outcomes[0].by_layer
    states = np.array([[first[layer][row] for row in sorted(first[layer])] for layer in range(depth + 1)])
    return states, sum(outcome.tokens for outcome in outcomes)


def linears(module):
    return [part for part in module.modules() if isinstance(part, nn.Linear)]


@torch.no_grad()
def matrix_rate(blocks, tokens, seconds=4.0):
    """FLOP/s of the blocks' own linear layers back to back, on random data, with the kernels that layertap uses."""
    layers = linears(blocks)
    weight = layers[0].weight
    inputs = {size: torch.randn(tokens, size).to(weight) for size in {layer.in_features for layer in layers}}
    fast = nn.ModuleList(layers)
    replace_linears(fast, fp8=False)

    def sweep():
        for layer, kernel in zip(layers, fast):
            kernel(inputs[layer.in_features])

    count = max(1, round(seconds / timed(sweep, 2)[0]))
    elapsed, _ = timed(lambda: [sweep() for _ in range(count)], 1)
    return 2 * tokens * sum(layer.weight.numel() for layer in layers) * count / elapsed


def tower_flops(replica, tower_parameters, vision, paths):
    """The tower's linear layers and attention, on the patches that are not padding."""
    from PIL import Image

    frontend, total = replica.links[0].worker.engine.frontend, 0
    for path in paths:
        pixels = frontend.image(Image.open(path).convert("RGB")).arrays["pixel_values"]
        patches = pixels.shape[1] if pixels.ndim == 3 else pixels.shape[-1] ** 2 // vision.patch_size**2
        total += 2 * patches * tower_parameters + 4 * patches**2 * vision.hidden_size * vision.num_hidden_layers
    return total


def load(arguments, folder):
    if arguments.model == "gemma4-31b":
        return gemma4_shape.build(folder, arguments.tokenizer, arguments.blocks)
    hardware = Hardware.here()
    recipe = checkpoint.model_recipe(arguments.model, dtype=hardware.default_dtype)
    model = tf.AutoModelForImageTextToText.from_pretrained(
        arguments.model, dtype=recipe.dtype, device_map=hardware.kind
    )
    return model.eval().requires_grad_(False), tf.AutoProcessor.from_pretrained(arguments.model), recipe


class Bench:
    def __init__(self, arguments, folder):
        self.repeats, self.gpu = arguments.repeats, torch.cuda.is_available()
        annotations = json.loads(Path(arguments.captions).read_bytes())["annotations"]
        annotations.sort(key=lambda entry: (entry["image_id"], entry["id"]))
        photos = sorted(map(str, Path(arguments.images).absolute().glob("*.jpg")))
        self.inputs = {
            "texts": [entry["caption"].strip() for entry in annotations[arguments.skip :][: arguments.texts]],
            "images": [photos[(arguments.skip + index) % len(photos)] for index in range(arguments.photos)],
        }
        self.model, processor, self.recipe = load(arguments, folder)
        self.loops = Loops(self.model, processor)
        self.architecture = checkpoint.read_architecture(self.recipe.model)
        self.plan = make_plan(
            self.architecture,
            replace(Hardware.here(), count=1),
            self.recipe.dtype,
            self.recipe.depth,
            {"images": 10**6},
        )
        family, base = self.architecture.family, self.model.base_model
        self.blocks, self.tower = (
            base.get_submodule(family.decoder).layers,
            getattr(base, family.vision[0]).encoder.layers,
        )
        self.parameters = [sum(part.weight.numel() for part in linears(part)) for part in (self.blocks, self.tower)]
        self.rate = matrix_rate(self.blocks, self.plan.batch_tokens)
        self.rows, self.expected, self.errors = [], {}, {}

    def report(self, group, method, seconds, **more):
        row = {"collection": group, "method": method, "rows_per_s": len(self.inputs[group]) / seconds} | more
        for other in self.rows:
            if other["collection"] == group and other["method"] in ("published", "plain"):
                row[f"times_{other['method']}"] = row["rows_per_s"] / other["rows_per_s"]
        self.rows.append(row)
        print(
            {name: round(v, 3) if isinstance(v, float) else v for name, v in row.items()}, file=sys.stderr, flush=True
        )

    def baselines(self):
        sizes = {"texts": (32, 64, 128), "images": (1, 4)}
        if self.gpu:
            sizes = {"texts": (64, 128, 256), "images": (4, 8, 16)}
        for group, contents in self.inputs.items():
            published, plain = (getattr(self.loops, f"{name}_{group}") for name in ("published", "plain"))
            published(contents if self.gpu else contents[: len(contents) // 8])  # a GPU plans attention for each shape
            seconds, result = timed(partial(published, contents), self.repeats)
            self.report(group, "published", seconds)
            self.expected[group] = first_rows(*result)
            trials = {}
            with suppress(torch.OutOfMemoryError):
                for size in sizes[group]:
                    trials[size] = timed(partial(plain, contents, size), 1)[0]
            size = min(trials, key=trials.get)
            seconds, result = timed(partial(plain, contents, size), self.repeats)
            self.report(group, "plain", min(seconds, trials[size]), batch=size)
            self.errors[f"{group}: plain against published"] = difference(first_rows(*result), self.expected[group])

    def layertap(self, dtype):
        for index, block in enumerate(self.tower):
            self.tower[index] = block.block if isinstance(block, FlatVisionBlock) else block
        setups = self.plan.setups(replace(self.recipe, dtype=dtype), frozenset(self.inputs))
        replica = LocalReplica(setups, self.model.base_model)
        seconds, checks = timed(replica.start, 1)
        self.errors[f"{dtype}: each block against float32"] = [asdict(error) for error in checks]
        print(f"{dtype}: self-check and compilation took {seconds:.0f} s", file=sys.stderr)
        for group, contents in self.inputs.items():
            run = partial(run_engine, replica, group, contents, self.recipe.depth)
            first, _ = timed(run, 1)
            seconds, (states, tokens) = timed(run, self.repeats)
            flops = 2 * tokens * self.parameters[0]
            if group == "images":
                flops += tower_flops(replica, self.parameters[1], self.model.config.vision_config, contents)
            more = {"of_matrix_rate": flops / seconds / self.rate, "first_run_rows_per_s": len(contents) / first}
            self.report(group, f"layertap {dtype}", seconds, tokens_per_row=tokens / len(contents), **more)
            self.errors[f"{group}: {dtype} against published"] = difference(states, self.expected[group])
        replica.close()


def parse_arguments():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions", help="a COCO captions file")
    parser.add_argument("images", help="a folder of JPEG photos; they are repeated if there are too few")
    parser.add_argument("--model", default="gemma4-31b" if gpu else "HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for gemma4-31b")
    parser.add_argument(
        "--blocks", type=int, default=60, help="for gemma4-31b: a multiple of 6, fewer for a small card"
    )
    parser.add_argument("--texts", type=int, default=4096 if gpu else 1024)
    parser.add_argument("--photos", type=int, default=300 if gpu else 8)
    parser.add_argument("--skip", type=int, default=0, help="start at this row")
    parser.add_argument("--repeats", type=int, default=1 if gpu else 2)
    return parser.parse_args()


def main():
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(parse_arguments(), Path(folder))
        print(f"matrix rate: {bench.rate / 1e12:.3f} TFLOP/s", file=sys.stderr)
        bench.baselines()
        bench.layertap(bench.recipe.dtype)
        if bench.gpu and torch.cuda.get_device_capability() >= (8, 9):
            bench.layertap("fp8")
    device = torch.cuda.get_device_name() if bench.gpu else f"{torch.get_num_threads()} CPU cores"
    versions = {"torch": torch.__version__, "transformers": tf.__version__}
    print(
        json.dumps(
            {"device": device, **versions, "matrix_flops": bench.rate, "rows": bench.rows, "errors": bench.errors}
        )
    )


if __name__ == "__main__":
    main()
