"""Probe speed against a plain torch loop of the published recipe, and a worker's peak memory, on synthetic states.

    python -m benchmarks.probes speed  [--pairs 5000] [--width 5376] [--repeats 1] [--full-svd]
    python -m benchmarks.probes memory [--pairs 123287] [--width 5376] [--probes cosine,cca] [--store DIR]

Both use the GPU when there is one, and print one JSON object.
"""

import argparse
import json
import multiprocessing
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.nn import functional

from layertap.probes.algebra import device, inner
from layertap.probes.retrieval import cca
from layertap.probes.retrieval.fitting import Plan, profile_layer
from layertap.probes.retrieval.pairs import split_store
from layertap.store import import_states, open_store

LAYER = 1
LATENT = 512
BLOCK = 4096


def make_store(url, pairs, width):
    """Each side has its own noise with a power-law spectrum and a large mean, and a weak view of a shared latent."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    decay = torch.arange(1, width + 1) ** -0.5
    sides = [(normal(width, width) * decay, normal(width, LATENT) * decay[:LATENT], 10 * normal(width)) for _ in "it"]
    for start in range(0, pairs, BLOCK):
        ids = np.arange(start, min(start + BLOCK, pairs)).astype(str)
        latent = normal(len(ids), LATENT)
        images, texts = (
            (inner(normal(len(ids), width), noise) + 0.17 * inner(latent, signal) + mean).numpy()[None]
            for noise, signal, mean in sides
        )
        states = {"images/mean": images, "texts/mean": texts, "texts/last": texts}
        import_states(
            states | {"layer": np.array([LAYER]), "images/id": ids, "texts/id": ids, "texts/image_id": ids}, url
        )


def split_of(store):
    return split_store(store, [LAYER])[0]


def published_loop(images, texts, train, test):
    """The baseline: states already on the device, fused Adam, one fit, no validation and nothing saved."""
    torch.manual_seed(0)
    images, texts = images - images[train].mean(0), texts - texts[train].mean(0)
    heads = [torch.nn.Linear(images.shape[1], 1024).to(device()) for _ in "it"]
    optimiser = torch.optim.Adam([values for head in heads for values in head.parameters()], 1e-3, fused=True)

    def cosines(rows):
        return functional.normalize(heads[0](images[rows])) @ functional.normalize(heads[1](texts[rows])).T

    for _ in range(40):
        for batch in train[torch.randperm(len(train))].split(1024):
            if len(batch) >= 8:
                logits, labels = cosines(batch) / 0.05, torch.arange(len(batch), device=device())
                loss = (functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)) / 2
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
    with torch.no_grad():
        return float((cosines(test).argmax(1).cpu() == torch.arange(len(test))).float().mean())


def our_layer(store, probe):
    """A worker's whole job for one head: read, tune on validation rows, refit, score every protocol and save."""
    with tempfile.TemporaryDirectory() as out:
        (outcome,) = profile_layer(store, Plan(split_of(store), [probe], ["mean"], 0, out), LAYER)
    return float(np.mean(np.array(outcome.test[""].ranks) == 1))


def others_cpu():
    machine = psutil.cpu_times()
    return machine.user + machine.system - time.process_time()


def timed(function, *arguments):
    """`other_load` is how many cores other processes used meanwhile: well above 0, the time is not to be trusted."""
    start, others = time.perf_counter(), others_cpu()
    r1 = function(*arguments)
    seconds = time.perf_counter() - start
    print(f"{function.__name__}: {seconds:.1f} s, R@1 {r1:.3f}", file=sys.stderr)
    return {"seconds": round(seconds, 3), "r1": round(r1, 4), "other_load": round((others_cpu() - others) / seconds, 2)}


def speed(url, options):
    store = open_store(url)
    split = split_of(store)
    states = [torch.from_numpy(store[side].read(LAYER)).to(device()) for side in ("images", "texts")]
    rows = [torch.from_numpy(pairs.images).to(device()) for pairs in (split.train, split.test)]
    arms = {"published_loop": (published_loop, *states, *rows)}
    arms |= {probe: (our_layer, store, probe) for probe in options.probes or ("cca", "infonce")}
    published_loop(*(side[:64] for side in states), torch.arange(32), torch.arange(32, 64))  # loads torch's kernels
    if device().type == "cuda":
        for function, *arguments in arms.values():
            function(*arguments)
    runs = [{name: timed(*arm) for name, arm in arms.items()} for _ in range(options.repeats)]
    result = {name: min((run[name] for run in runs), key=lambda run: run["seconds"]) for name in arms}
    for arm in result.values():
        arm["speedup"] = round(result["published_loop"]["seconds"] / arm["seconds"], 2)
    if options.full_svd:
        cca.EXACT_RANK = options.width
        result["cca_with_full_svd"] = timed(our_layer, store, "cca")
    return result


def worker(url, probe):
    result = timed(our_layer, open_store(url), probe)
    # Unlike getrusage's figure, this one does not carry over from the parent process.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    on_gpu = {"peak_gpu_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)} if device().type == "cuda" else {}
    return result | {"peak_gb": round(peak / 1e9, 2)} | on_gpu


def memory(url, options):
    result = {}
    for probe in options.probes or ("cosine", "cca"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            result[probe] = fresh.submit(worker, url, probe).result()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--pairs", type=int)
    parser.add_argument("--width", type=int, default=5376)
    parser.add_argument("--repeats", type=int, default=1, help="Each arm's fastest run is shown.")
    parser.add_argument("--full-svd", action="store_true", help="Also time cca without subspace iteration.")
    parser.add_argument("--probes", type=lambda names: names.split(","))
    parser.add_argument("--store", help="Keep the synthetic store here, and reuse it if it exists.")
    options = parser.parse_args()
    measure, pairs = {"speed": (speed, 5000), "memory": (memory, 123_287)}[options.what]
    with tempfile.TemporaryDirectory() as folder:
        url = options.store or f"{folder}/synthetic.zarr"
        if not Path(url).exists():
            make_store(url, options.pairs or pairs, options.width)
        images = open_store(url)["images"]
        hardware = torch.cuda.get_device_name() if device().type == "cuda" else platform.machine()
        facts = {"pairs": len(images), "width": images.width, "device": hardware, "threads": torch.get_num_threads()}
        print(json.dumps(facts | {"torch": torch.__version__} | measure(url, options), indent=1))


if __name__ == "__main__":
    main()
