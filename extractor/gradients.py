"""Backward passes of a frozen model through oneDNN, for many gradients at once of one forward pass.

Each is an operator with a `vmap` rule, which folds the gradients into the rows of a matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

ATTENTION = "layertap-gradients"


def product(values: Tensor, weight: Tensor) -> Tensor:
    """`values @ weight.T`."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, None, "none", [], "")


_linear_backward = torch.library.custom_op("layertap::linear_backward", product, mutates_args=())


@_linear_backward.register_vmap
def _(_: Any, axes: tuple[int, ...], gradients: Tensor, weight: Tensor) -> tuple[Tensor, int]:
    return product(gradients.movedim(axes[0], 0), weight), 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, linear: "GradientLinear") -> Tensor:
        context.transposed = linear.transposed
        return nn.functional.linear(values, linear.weight, linear.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _linear_backward(gradient, context.transposed), None


class GradientLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.transposed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.T.contiguous(), 1024)

    def forward(self, values: Tensor) -> Tensor:
        return _Linear.apply(values, self)


def _attention_gradients(gradients: Tensor, saved: list[Tensor], scale: float) -> list[Tensor]:
    """(many, 1, query, head, dim) gradients of the output, to those of the queries, keys and values.

    All that is `saved` leads with the key head; a group of query heads and their tokens are one axis.
    """
    queries, keys, values, weights, outputs = saved
    (many, _, length, heads, _), (groups, sources, _) = gradients.shape, keys.shape
    grouped = gradients[:, 0].permute(2, 1, 0, 3).reshape(groups, -1, many, gradients.shape[-1])
    of_queries = queries.new_empty(many, 1, heads, length, queries.shape[-1])
    of_keys, of_values = (part.new_empty(many, 1, *part.shape) for part in (keys, values))
    for head, gradient in enumerate(grouped):
        scores = product(gradient, values[head])
        scores.sub_((gradient * outputs[head, :, None]).sum(2, keepdim=True)).mul_(weights[head, :, None])
        of_queries.view(many, *queries.shape)[:, head] = product(scores, keys[head].T * scale).transpose(0, 1)
        transposed = product(queries[head].T * scale, scores.flatten(1).T)
        of_keys[:, 0, head] = transposed.view(-1, many, sources).permute(1, 2, 0)
        of_values[:, 0, head] = product(weights[head].T, gradient.flatten(1).T).view(sources, many, -1).transpose(0, 1)
    return [of_queries, of_keys, of_values]


@torch.library.custom_op("layertap::attention_backward", mutates_args=())
def _attention_backward(gradient: Tensor, saved: list[Tensor], scale: float) -> list[Tensor]:
    return [part[0] for part in _attention_gradients(gradient[None], saved, scale)]


@_attention_backward.register_vmap
def _(_: Any, axes: Any, gradients: Tensor, saved: list[Tensor], scale: float) -> tuple[list[Tensor], list[int]]:
    return _attention_gradients(gradients.movedim(axes[0], 0), saved, scale), [0, 0, 0]


class _Attention(torch.autograd.Function):
    """One sequence: (1, head, token, dim) to (1, token, head, dim)."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        (_, heads, length, dim), groups = query.shape, key.shape[1]
        queries, keys, values = query.reshape(groups, -1, dim), key[0].contiguous(), value[0].contiguous()
        scores = (queries @ keys.mT * scale).view(heads, length, -1) + (0 if mask is None else mask[0])
        weights = scores.softmax(2, dtype=torch.float32).to(query.dtype).view(groups, -1, key.shape[2])
        outputs = weights @ values
        context.saved, context.scale = [queries, keys, values, weights, outputs], scale
        return outputs.view(1, heads, length, -1).transpose(1, 2).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_attention_backward(gradient, context.saved, context.scale), None, None


def _attend(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return _Attention.apply(query, key, value, attention_mask, float(options["scaling"])), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, eager_mask)
