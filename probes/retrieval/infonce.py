"""The published contrastive head: one affine map a side, trained on first captions."""

import torch
from torch import Tensor

from ..algebra import array, device, inner, tensor
from .heads import MAX_DIMS, SIDES, Tower, mean_of
from .pairs import Pairs
from .sources import Sources, Towers

TEMPERATURE = 0.05
LEARNING_RATE = 1e-3
BATCH = 1024
EPOCHS = 40
SMALLEST_BATCH = 8


def fit_infonce(sources: Sources, pairs: Pairs, seed: int) -> Towers:
    """Holds the training states in memory. Draws the same numbers as `nn.Linear` and `randperm` under this seed."""
    pairs = pairs.first_captions()
    raw = [sources[side].read(pairs.rows(side)) for side in SIDES]
    means = [mean_of(iter([states])) for states in raw]
    states = [tensor(side).sub_(tensor(mean)) for side, mean in zip(raw, means)]
    generator = torch.Generator().manual_seed(seed)
    maps = [_affine(side.shape[1], generator) for side in states]
    optimiser = torch.optim.Adam([values for both in maps for values in both], LEARNING_RATE, fused=True)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(pairs), generator=generator).to(device()).split(BATCH):
            if len(batch) >= SMALLEST_BATCH:
                _set_gradients(maps, [side.index_select(0, batch) for side in states])
                optimiser.step()
    return {
        side: Tower(sources[side].inputs, mean, array(weight), array(bias))
        for side, mean, (weight, bias) in zip(SIDES, means, maps)
    }


def _affine(width: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    weight, bias = (
        torch.empty(shape).uniform_(-(width**-0.5), width**-0.5, generator=generator).to(device())
        for shape in ((MAX_DIMS, width), (MAX_DIMS,))
    )
    return weight, bias


def _set_gradients(maps: list[tuple[Tensor, Tensor]], batch: list[Tensor]) -> None:
    """Of the mean of the row and column cross-entropies. Written out because autograd cannot use `inner`'s kernel."""
    outputs = [inner(states, weight).add_(bias) for states, (weight, bias) in zip(batch, maps)]
    norms = [output.norm(dim=1, keepdim=True).clamp_(min=1e-12) for output in outputs]
    images, texts = (output.div_(norm) for output, norm in zip(outputs, norms))
    # Cosines over the temperature stay within 20 of zero, so one plain exponential serves both softmaxes.
    odds = inner(images, texts).div_(TEMPERATURE).exp_()
    errors = (odds.sum(1, keepdim=True).reciprocal_() + odds.sum(0).reciprocal_()).mul_(odds)
    errors.diagonal().sub_(2)
    pulls = inner(errors, texts.T), inner(errors.T, images.T)
    for (weight, bias), states, vectors, norm, pull in zip(maps, batch, (images, texts), norms, pulls):
        pull.addcmul_(vectors, torch.linalg.vecdot(pull, vectors)[:, None], value=-1)
        pull.div_(norm * (2 * TEMPERATURE * len(pull)))
        weight.grad, bias.grad = inner(pull.T, states.T), pull.sum(0)
