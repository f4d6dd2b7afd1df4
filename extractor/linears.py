"""Faster stand-ins for `nn.Linear`."""

import platform

import torch
from torch import Tensor, nn

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_FP8_ALIGNMENT = 16


def product(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`values @ weight.T + bias`, through oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")


class PackedLinear(nn.Module):
    """oneDNN on weights laid out once."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, 1024)
        self.bias = linear.bias

    def forward(self, values: Tensor) -> Tensor:
        return product(values, self.packed, self.bias)


def _quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / _FP8_MAX
    return (values.float() * scale.reciprocal()).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8), scale


class Fp8Linear(nn.Module):
    """A scale per token and per output channel. One scale for the whole batch would let neighbours change a row."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantise(linear.weight)
        self.quantised, self.scale, self.bias = nn.Buffer(weight), nn.Buffer(scale.view(1, -1)), linear.bias

    def forward(self, values: Tensor) -> Tensor:
        quantised, scale = _quantise(values.flatten(0, -2))
        output = torch._scaled_mm(
            quantised, self.quantised.t(), scale, self.scale, self.bias, out_dtype=values.dtype, use_fast_accum=True
        )
        return output.unflatten(0, values.shape[:-1])


def suits_onednn(weight: Tensor) -> bool:
    available = weight.is_cpu and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    return available and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_is_faster(weight: Tensor) -> bool:
    """Than torch's default, MKL. In float32 on AMD it is twice as fast with AVX-512, and a tenth slower without."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return suits_onednn(weight) and (wide or weight.dtype == torch.bfloat16)


def replace_linears(block: nn.Module, *, fp8: bool, packed: bool = True) -> None:
    """The compiler cannot take `packed` weights as a graph's inputs."""
    for name, module in list(block.named_modules()):
        if type(module) is not nn.Linear:
            continue
        if fp8 and "router" not in name and not any(size % _FP8_ALIGNMENT for size in module.weight.shape):
            block.set_submodule(name, Fp8Linear(module))
        elif packed and onednn_is_faster(module.weight):
            block.set_submodule(name, PackedLinear(module))
