"""The soft-prefix forward pass against transformers' own, one row at a time."""

import numpy as np
import pytest
import torch

from layertap.extractor.onednn import fast_linears
from layertap.extractor.prefixed import GREEDY, Prefixed
from tests import samples

MODELS = ["gemma4", "gemma4-small", "gemma3", "llama", "granite", "gpt_neox"]
pytestmark = pytest.mark.parametrize("name", MODELS)


def as_prefix(backbone, ids):
    """Padding's own embeddings, as a small Gemma 4 looks a soft slot up as padding; or else any tokens'."""
    ids = [0] * len(ids) if getattr(backbone.decoder, "hidden_size_per_layer_input", 0) else ids
    return ids, backbone.model.get_input_embeddings()(torch.tensor(ids))


def plain_logits(backbone, ids):
    return backbone.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float()


def test_losses_are_those_of_the_plain_model_whatever_shares_the_batch(backbones, name):
    backbone, contexts, targets = backbones(name), [[], [40, 41, 42], [50]], [[60] * 12, [70], [80, 81, 1]]
    ids, soft = zip(*(as_prefix(backbone, [2, 20 + row, 30]) for row in range(3)))
    losses = Prefixed(backbone).losses(torch.stack(soft), contexts, targets)
    for loss, first, context, target in zip(losses, ids, contexts, targets):
        logits = plain_logits(backbone, first + context + target)[-len(target) - 1 : -1]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum")
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_batched_samples_are_those_that_the_plain_model_gives_for_the_same_draws(backbones, name):
    backbone, contexts = backbones(name), [[40] * 9, []]
    model = Prefixed(backbone)
    model._stops = stops = np.arange(1, 400, 10)  # so that samples leave the batch at different steps
    ids, soft = zip(*(as_prefix(backbone, [2, 20 + row]) for row in range(2)))
    draws = np.random.default_rng(0).random((2, 4, 10), np.float32)
    draws[:, 0] = GREEDY
    found = model.sample(torch.stack(soft), contexts, draws)
    assert len({len(sample) for sample in found}) > 2
    for place, (sample, numbers) in enumerate(zip(found, draws.reshape(8, -1))):
        logits = plain_logits(backbone, ids[place // 4] + contexts[place // 4] + sample)[-len(sample) - 1 :]
        below = logits.double().softmax(1).cumsum(1)
        drawn = [int(a.argmax() if u < 0 else (b <= u).sum()) for a, b, u in zip(logits, below, numbers)]
        assert drawn[: len(sample)] == sample
        assert len(sample) == 10 or drawn[-1] in stops


def test_a_text_is_reencoded_with_one_bos_as_if_alone(backbones, name):
    backbone, texts = backbones(name), [*samples.sentences(3, longest=40), "dog", "dog", "a <eos> cat"]
    for layer, pooling in [(0, "mean"), (3, "last"), (6, "mean")]:
        for text, state in zip(texts, Prefixed(backbone).encode(texts, layer, pooling)):
            ids = [2, *backbone.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]]
            hidden = backbone.model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[layer][0]
            np.testing.assert_allclose(state, hidden[1:].mean(0) if pooling == "mean" else hidden[-1], atol=2e-4)


def test_the_fast_products_give_the_same_gradient_and_leave_the_model_as_it_was(backbones, name):
    backbone = backbones(name)
    inputs = Prefixed(backbone)._inputs(soft := torch.ones(1, 2, 32, requires_grad=True), [[30, 31]], "right")

    def gradient():
        hidden = backbone.decoder(**inputs, use_cache=False).last_hidden_state
        return torch.autograd.grad(backbone.logits(hidden)[0, -1, 50], soft, retain_graph=True)[0]

    with fast_linears(backbone.model):
        fast = gradient()
    assert not any("forward" in vars(module) for module in backbone.model.modules())
    torch.testing.assert_close(fast, gradient(), atol=1e-5, rtol=1e-3)
