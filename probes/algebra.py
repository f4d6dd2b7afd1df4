"""Float32 matrix products on the fastest device and kernel at hand."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..extractor.linears import onednn_is_faster, product

_GRAM_BLOCK = 768
_SMALL_PRODUCT = 2**22


@cache
def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tensor(array: NDArray) -> Tensor:
    """On the CPU this shares the array's memory."""
    return torch.from_numpy(np.require(array, requirements="W")).to(device())


def array(values: Tensor) -> NDArray:
    return values.contiguous().cpu().numpy()


def inner(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    if left.numel() * len(right) >= _SMALL_PRODUCT and onednn_is_faster(right):
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()  # other strides get oneDNN's slow reference kernel
        return product(left, right)
    return left @ right.T


def inner_arrays(left: NDArray, right: NDArray) -> NDArray:
    """`inner` for NumPy callers, which also keeps NumPy's threads from competing with torch's."""
    return array(inner(tensor(left), tensor(right)))


def add_gram(total: Tensor, rows: Tensor) -> Tensor:
    """Add `rows @ rows.T` to the lower triangle of `total`, which is all that `eigh` reads."""
    rows = rows.contiguous()
    for start in range(0, len(rows), _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        total[start:end, :end] += inner(rows[start:end], rows[:end])
    return total


def spectrum(lower: Tensor) -> tuple[Tensor, Tensor]:
    """A positive semi-definite matrix's eigenvalues, largest first, and its eigenvectors as rows."""
    try:
        values, vectors = torch.linalg.eigh(lower)
    except torch.linalg.LinAlgError:  # float32 can fail to converge on many equal eigenvalues
        values, vectors = (part.float() for part in torch.linalg.eigh(lower.double()))
    return values.flip(0).clamp(min=0), vectors.T.flip(0).contiguous()


def unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=1)
