"""The MLP probe: the same size and training at every layer, and for every control."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from ..algebra import inner
from .examples import Examples
from .linear import Fit, loss, wanted

HIDDEN = 128
BATCH = 256
RATE = 3e-3
DECAY = 0.3
AVERAGING = 0.05
MAX_CHECKS = 100
CHECK_STEPS = 10
"""Between two checks of the validation loss: this many steps, or half an epoch if that is more."""
PATIENCE_STEPS = 150
PATIENCE_CHECKS = 4


def fit_mlp(states: Tensor, examples: Examples, seed: int) -> Fit:
    """AdamW from a start that gives the baseline. Of the running means of the weights, the best on validation rows."""
    targets, generator = wanted(examples), torch.Generator().manual_seed(seed)
    shapes = [(HIDDEN, states.shape[1]), (HIDDEN,), (outputs := len(examples.classes) or 1, HIDDEN), (outputs,)]

    def parts(flat: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(flat.split([torch.Size(s).numel() for s in shapes]), shapes)]

    def scored(flat: Tensor) -> tuple[float, Fit]:
        first, first_bias, last, last_bias = parts(flat.clone())
        fit = Fit([(first, first_bias), (last, last_bias)])
        return loss(fit.outputs(states[examples.validation]), targets[examples.validation]), fit

    flat = states.new_zeros(sum(torch.Size(shape).numel() for shape in shapes))
    weights = parts(flat)
    weights[0].copy_(torch.randn(shapes[0], generator=generator) / (3 * states.shape[1]) ** 0.5)
    if examples.classes:
        weights[3].copy_((torch.bincount(targets[examples.fit], minlength=outputs).clamp(min=1)).log().log_softmax(0))
    mean, momentum, squares = flat.clone(), torch.zeros_like(flat), torch.zeros_like(flat)
    best, best_step = scored(flat), 0
    between = max(CHECK_STEPS, examples.fitted // (2 * BATCH))
    for step, rows in enumerate(islice(_batches(examples.fitted, generator, states.device), MAX_CHECKS * between), 1):
        gradient = _gradient(weights, states.index_select(0, rows), targets[rows])
        # torch.optim's first use imports the compiler, which takes longer than most of these fits.
        momentum.lerp_(gradient, 0.1)
        squares.lerp_(gradient.square_(), 0.001)
        size = RATE * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        flat.mul_(1 - RATE * DECAY).addcdiv_(momentum, squares.sqrt().add_(1e-8), value=-size)
        mean.lerp_(flat, max(AVERAGING, 1 / step))
        if step % between == 0:
            if (latest := scored(mean))[0] < best[0]:
                best, best_step = latest, step if latest[0] < 0.998 * best[0] else best_step
            if step - best_step >= max(PATIENCE_STEPS, PATIENCE_CHECKS * between):
                break
    return best[1]


def _batches(count: int, generator: torch.Generator, device: torch.device) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count, generator=generator).to(device).tensor_split(-(-count // BATCH))


def _gradient(weights: list[Tensor], states: Tensor, targets: Tensor) -> Tensor:
    """Of the mean cross-entropy, or half the squared error, by hand: autograd cannot use `inner`'s kernel."""
    first, first_bias, last, last_bias = weights
    hidden = inner(states, first).add_(first_bias).relu_()
    outputs = torch.addmm(last_bias, hidden, last.T)
    if targets.is_floating_point():
        errors = outputs - targets[:, None]
    else:
        errors = outputs.softmax(1).clamp_(min=1e-12) - functional.one_hot(targets, len(last))
    errors /= len(states)
    back = (errors @ last).mul_(hidden.sign())
    pieces = inner(back.T.contiguous(), states.T), back.sum(0), errors.T @ hidden, errors.sum(0)
    return torch.cat([piece.ravel() for piece in pieces])
