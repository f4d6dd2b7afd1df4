"""Attention over flattened rows.

Blocks see all of a batch as one sequence, (1, token, dim), so their compiled code has a single varying size. Only
attention knows the rows, from its mask: (token, row length), additive, or empty when a row sees all of itself.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "layertap"
BAND = 256


def _cudnn_takes(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    """With grouped heads, on Hopper, where torch tries cuDNN's kernel first."""
    cuda = torch.backends.cuda
    hopper = torch.cuda.get_device_capability(query.device)[0] == 9
    return hopper and cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, value, bias, 0.0, False, True))


@torch.library.custom_op("layertap::attend", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """(1, head, token, dim) to (1, token, head, dim)."""
    length, heads = mask.shape[1], query.shape[1]
    query, key, value = (part[0].unflatten(1, (-1, length)).transpose(0, 1) for part in (query, key, value))
    bias = mask.view(-1, 1, length, length) if len(mask) else None
    if query.is_cuda and key.shape[1] < heads and not _cudnn_takes(query, key, value, bias):
        # CUDA's memory-efficient kernel, the one that takes both a mask and heads of 512, lacks grouped heads.
        key, value = (part.repeat_interleave(heads // key.shape[1], dim=1) for part in (key, value))
    kernel = partial(scaled_dot_product_attention, scale=scale, enable_gqa=key.shape[1] < heads)
    if query.is_cuda or bias is None or length <= BAND:
        output = kernel(query, key, value, bias)
    else:  # the kernel computes masked scores too, so each band of queries gets only the keys that it can see
        parts = []
        for queries, band in zip(query.split(BAND, 2), bias.split(BAND, 2)):
            seen = band.amax((0, 1, 2)).isfinite().nonzero()
            keys = slice(int(seen[0]), int(seen[-1]) + 1)
            parts.append(kernel(queries, key[:, :, keys], value[:, :, keys], band[..., keys]))
        output = torch.cat(parts, 2)
    return output.transpose(1, 2).flatten(0, 1).contiguous()[None]


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    if attention_mask is not None and attention_mask.ndim == 2:
        return attend(query, key, value, attention_mask, float(options["scaling"])), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_NAME, _forward)
AttentionMaskInterface.register(_NAME, sdpa_mask)


def install(model: nn.Module) -> None:
    """Let the model's blocks take flattened rows. Its plain forward is unchanged."""
    for module in model.modules():
        if config := getattr(module, "config", None):
            config._attn_implementation = _NAME
