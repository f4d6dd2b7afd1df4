"""Backward passes of a frozen model through oneDNN, for many gradients at once of one forward pass.

Each is an operator with a `vmap` rule, which folds the gradients into the rows of a matrix product.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from .linears import product

ATTENTION = "layertap-gradients"
_CACHED_TOKENS = 512


def _broadcasting(function: Callable[[Tensor, list[Tensor]], Tensor]) -> Any:
    """An operator of a backward pass that takes gradients with any leading axes."""
    operator = torch.library.custom_op(f"layertap::{function.__name__}", function, mutates_args=())
    operator.register_vmap(lambda _, axes, gradients, saved: (function(gradients.movedim(axes[0], 0), saved), 0))
    return operator


@_broadcasting
def linear_backward(gradients: Tensor, saved: list[Tensor]) -> Tensor:
    return product(gradients, saved[0])


@_broadcasting
def norm_backward(gradients: Tensor, saved: list[Tensor]) -> Tensor:
    scale, outputs, shrink = saved
    along = torch.einsum("...d,...d->...", gradients, outputs)
    return (gradients * scale).addcmul_(along[..., None], shrink, value=-1)


@_broadcasting
def gated_backward(gradients: Tensor, saved: list[Tensor]) -> Tensor:
    """A few gradients at a time, so that the wide middle stays in the cache."""
    down, slopes, gate_and_up = saved
    parts = gradients.reshape(-1, len(slopes), gradients.shape[-1]).split(max(1, _CACHED_TOKENS // len(slopes)))
    results = [product((product(part, down)[:, :, None] * slopes).flatten(2), gate_and_up) for part in parts]
    return torch.cat(results).view(gradients.shape)


class _Known(torch.autograd.Function):
    """Puts outputs that were computed outside the graph into it, with their backward pass."""

    @staticmethod
    def forward(context: Any, _: Tensor, outputs: Tensor, operator: Any, saved: list[Tensor]) -> Tensor:
        context.operator, context.saved = operator, saved
        return outputs.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.operator(gradient, context.saved), None, None, None


def _transposed(*linears: Any) -> Tensor:
    weight = torch.cat([linear.weight for linear in linears])
    return torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), 1024)


class _Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear, self.weight, self.saved = linear, linear.weight, [_transposed(linear)]

    def forward(self, values: Tensor) -> Tensor:
        return _Known.apply(values, self.linear(values.detach()), linear_backward, self.saved)


class _Norm(nn.Module):
    """An RMS norm. Its gain is read from its output, as models store it in different ways."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm, self.epsilon = norm, norm.eps if hasattr(norm, "eps") else norm.variance_epsilon

    def forward(self, values: Tensor) -> Tensor:
        plain, outputs = values.detach().float(), self.norm(values.detach())
        power = plain.square().mean(-1, keepdim=True) + self.epsilon
        gain = self.norm(plain.new_ones(plain.shape[-1])) * (1 + self.epsilon) ** 0.5
        saved = (gain * power.rsqrt(), outputs, plain / (power * plain.shape[-1]))
        return _Known.apply(values, outputs, norm_backward, [part.to(outputs) for part in saved])


class _Gated(nn.Module):
    """down(act(gate(x)) * up(x)), for one sequence."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.mlp, self.down, self.gate_and_up = mlp, _transposed(mlp.down_proj), _transposed(mlp.gate_proj, mlp.up_proj)

    def forward(self, values: Tensor) -> Tensor:
        gate, up = self.mlp.gate_proj(values.detach()), self.mlp.up_proj(values.detach())
        active, backward = torch.func.vjp(self.mlp.act_fn, gate)[:2]
        slopes = torch.stack([backward(up)[0], active], -2).flatten(0, -3)
        saved = [self.down, slopes, self.gate_and_up]
        return _Known.apply(values, self.mlp.down_proj(active * up), gated_backward, saved)


def accelerate(module: nn.Module, *, known: bool) -> None:
    """Replace linear layers in place; and if the architecture is `known`, RMS norms and gated MLPs as well."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, _Linear(child))
        elif known and type(child).__name__.endswith("RMSNorm"):
            setattr(module, name, _Norm(child))
        elif known and name == "mlp":
            setattr(module, name, _Gated(child))
        else:
            accelerate(child, known=known)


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
