"""Best-of-K against sampling and re-encoding one candidate at a time, with a store's newest prefix.

    python -m benchmarks.verbalizer STORE [--queries 3] [-k 32] [--generate]

Uses the GPU when there is one, and prints one JSON object. The ways take turns on each query.
"""

import argparse
import json
import sys
import time
from collections import Counter

import numpy as np
import torch

from layertap.extractor import Backbone
from layertap.probes.verbalizer.corpus import TOKENS, Corpus
from layertap.probes.verbalizer.prefixes import load_prefix
from layertap.probes.verbalizer.speaker import Speaker
from layertap.store import open_store


def batched(speaker, vector, draws):
    """Layertap's way. Returns each candidate's tokens and state."""
    tokens = speaker.model.sample(speaker._soft(vector), [[]], draws[None])
    return tokens, speaker.encode(speaker.model.texts(tokens), vector[0] * 0)


def one_at_a_time(speaker, vector, draws):
    """The same code and the same draws, so the same work: oneDNN, a KV cache, no blocks past the layer."""
    found = [batched(speaker, vector, row[None]) for row in draws]
    return [tokens for (tokens,), _ in found], np.concatenate([states for _, states in found])


def with_generate(speaker, vector, draws):
    """transformers' `generate` and plain forward. It draws other candidates."""
    backbone, end = speaker.model.backbone, speaker.model.end
    soft, tokens, states = speaker._soft(vector).to(backbone.dtype), [], []
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, "eos_token_id": end, "pad_token_id": end}
    mask = torch.ones(soft.shape[:2], dtype=torch.long, device=soft.device)
    for _ in draws:
        made = backbone.model.generate(inputs_embeds=soft, attention_mask=mask, **options)[0].tolist()
        tokens.append([token for token in made if token != end])
        ids = torch.tensor([backbone.frontend.texts(speaker.model.texts(tokens[-1:]))[0].ids], device=soft.device)
        hidden = backbone.decoder(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        states.append(hidden[speaker.info.layer][0, -1].float().cpu().numpy())
    return tokens, np.array(states)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--queries", type=int, default=3)
    parser.add_argument("-k", type=int, default=32)
    parser.add_argument("--generate", action="store_true", help="also time transformers' generate")
    options = parser.parse_args()
    store, rng = open_store(options.store), np.random.default_rng(0)
    prefix = load_prefix(store, "plain", None, None, None)
    corpus = Corpus(store, prefix.info.layer, prefix.info.pooling)
    speaker = Speaker(Backbone.of(store.recipe), prefix, TOKENS)
    vectors = corpus.read(corpus.one_a_group(corpus.unseen(prefix.seen), rng)[: options.queries + 1])
    ways = [batched, one_at_a_time] + [with_generate] * options.generate
    seconds, tokens, same = Counter(), Counter(), 0
    torch.manual_seed(0)
    for way in ways:
        way(speaker, vectors[:1], np.full((2, TOKENS), 0.3, np.float32))
    for vector in vectors[1:]:
        draws, found = rng.random((options.k, TOKENS), np.float32), {}
        for way in ways:
            began = time.perf_counter()
            found[way], _ = way(speaker, vector[None], draws)
            seconds[way.__name__] += time.perf_counter() - began
            tokens[way.__name__] += sum(map(len, found[way]))
            print(dict(seconds), dict(tokens), file=sys.stderr, flush=True)
        same += sum(ours == theirs for ours, theirs in zip(found[batched], found[one_at_a_time]))
    rows = [
        {"way": name, "seconds_a_query": spent / options.queries, "tokens": tokens[name]}
        | {"times_slower": spent / seconds["batched"]}
        for name, spent in seconds.items()
    ]
    about = {"model": store.recipe.model, "dtype": store.recipe.dtype, "device": str(speaker.model.device)}
    counts = {"threads": torch.get_num_threads(), "candidates": options.queries * options.k, "same_candidates": same}
    print(json.dumps(about | counts | {"rows": rows}, indent=1))


if __name__ == "__main__":
    main()
