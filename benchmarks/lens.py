"""The Jacobian fit against the device's matrix rate and a plain autograd loop, and the memory of a film.

    python -m benchmarks.lens

The fit is timed on one whole prompt, forward pass included. Its FLOPs are only the matrix products that it needs: the
input gradients of the blocks' linear layers and of attention, at the positions that count.
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import torch
import transformers as tf

from benchmarks.baselines import synchronize
from benchmarks.extraction import linears, matrix_rate, timed
from layertap.extractor import Backbone
from layertap.extractor.jacobians import Jacobians
from layertap.probes import lens
from tests import tiny_models

SKIP = 16


def plain_rows(backbone, ids, rows):
    """The usual loop: the prompt repeated down a batch, one kept graph, and a row for each copy in each pass.

    Returns the seconds that a whole prompt would take, and the first rows as (layer, row, dim).
    """
    states, batch = [], torch.tensor([ids] * rows, device=backbone.device)
    with ExitStack() as hooks:
        for layer in range(backbone.recipe.depth):
            hooks.enter_context(backbone.editing(layer, lambda values: states.append(values.requires_grad_())))
        hooks.enter_context(backbone.norm.register_forward_pre_hook(lambda _, given: states.append(given[0])))
        forward, _ = timed(lambda: backbone.decoder(input_ids=batch, use_cache=False), 1)
    directions = torch.zeros_like(last := states.pop())
    directions[range(rows), SKIP:-1, range(rows)] = 1
    backward, gradients = timed(lambda: torch.autograd.grad(last, states, directions, retain_graph=True), 2)
    found = torch.stack([gradient[:, SKIP:-1].float().mean(1).cpu() for gradient in gradients])
    return forward + backward * backbone.recipe.width / rows, found


def fit(model, dtype, tokens):
    backbone = Backbone.named(model, dtype=dtype)
    text, ids = backbone.architecture.text, np.random.default_rng(0).integers(20, 300, tokens).tolist()
    jacobians = Jacobians(Backbone.named(model, dtype=dtype), range(backbone.recipe.depth))
    positions, weights = tokens - 1 - SKIP, sum(layer.weight.numel() for layer in linears(backbone.blocks))
    seen = sum(range(SKIP + 1, tokens))  # keys under the causal mask
    attention = 8 * seen * text.num_attention_heads * text.head_dim * text.num_hidden_layers
    flops = backbone.recipe.width * (2 * weights * positions + attention)
    plain, expected = min((plain_rows(backbone, ids, rows) for rows in (4, 8)), key=lambda result: result[0])
    rates = [matrix_rate(backbone.blocks, 2048, 2.0)]
    seconds, found = timed(lambda: jacobians(ids, SKIP), 1)
    rates.append(matrix_rate(backbone.blocks, 2048, 2.0))
    return {
        "model": model,
        "dtype": backbone.recipe.dtype,
        "seconds_per_prompt": seconds,
        "gflops": flops / seconds / 1e9,
        "matrix_gflops": [rate / 1e9 for rate in rates],
        "share_of_matrix_rate": flops / seconds / max(rates),
        "plain_seconds_per_prompt": plain,
        "speedup": plain / seconds,
        "difference_from_plain": float((found[:, : expected.shape[1]] - expected).norm() / expected.norm()),
    }


def film(positions, vocabulary):
    """The peak of all tensors made while reading, logits and the rest."""
    with tempfile.TemporaryDirectory() as folder:
        settings = tiny_models.WINDOWED | {"vocab_size": vocabulary, "final_logit_softcapping": 30.0}
        tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**settings)).save_pretrained(folder)
        tiny_models.tokenizer().save_pretrained(folder)
        backbone = Backbone.named(folder)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            start = time.perf_counter()
            reading = lens.read(backbone, text=" dog" * (positions - 1), film=0, track=["cat", "red"])
            synchronize()
            seconds = time.perf_counter() - start
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return {
        "positions": len(reading.positions),
        "layers": len(reading.layers),
        "vocabulary": vocabulary,
        "all_logits_gb": 4e-9 * positions * len(reading.layers) * vocabulary,
        "peak_gb": float(np.cumsum([event.nbytes() for event in events]).max()) / 1e9,
        "seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--positions", type=int, default=1000)
    parser.add_argument("--vocabulary", type=int, default=262_144)
    options = parser.parse_args()
    results = {"threads": torch.get_num_threads(), "fit": fit(options.model, options.dtype, options.tokens)}
    print(json.dumps(results | {"film": film(options.positions, options.vocabulary)}, indent=2))


if __name__ == "__main__":
    main()
