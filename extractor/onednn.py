"""oneDNN's matrix products, forward and backward, lent to a frozen model that others share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .linears import product, suits_onednn


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, linear: nn.Linear) -> Tensor:
        context.weight = linear.weight
        # The result can be a view, which autograd would not let a later operation change in place.
        return product(values, linear.weight, linear.bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, context.weight.T), None


def _forward(linear: nn.Linear, values: Tensor) -> Tensor:
    return _Linear.apply(values, linear)


@contextmanager
def fast_linears(model: nn.Module) -> Iterator[None]:
    """Copies no weights, and leaves the model as it was. On a GPU it changes nothing."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.Linear and suits_onednn(module.weight):
                vars(module)["forward"] = partial(_forward, module)
                stack.callback(vars(module).pop, "forward")
        yield
