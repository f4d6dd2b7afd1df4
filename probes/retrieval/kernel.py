"""The same `cca` for a few thousand wide pairs, from two Gram matrices, without decomposing either of them."""

import torch
from torch import Tensor

from ..algebra import add_gram, device, inner, spectrum
from . import cca
from .cca import Cca, Components, Standardised
from .heads import SIDES, Rows, chunks
from .pairs import Pairs
from .sources import Source, Sources

_UNSPANNED = 1e-3


class _Sample(Standardised):
    """One side's fitted rows. A direction is a weighting of those rows."""

    def __init__(self, source: Source, rows: Rows) -> None:
        super().__init__(source, rows)
        self._states = self.standardised(rows)
        self._gram = add_gram(torch.zeros(len(rows), len(rows), device=device()), self._states).div_(len(rows))

    def coordinates(self, rows: Rows) -> Tensor:
        return torch.cat([inner(self.standardised(part), self._states) for part in chunks(rows, self.source.width)])

    def weights(self, directions: Tensor) -> Tensor:
        return inner(directions, self._states.T) * self.scale

    def inverse(self, ridge: float) -> Tensor:
        ridged = self._gram.clone()
        ridged.diagonal().add_(ridge)
        return torch.cholesky_inverse(torch.linalg.cholesky(ridged))


class KernelCca(Cca):
    """With a side's Gram matrix K, let H = K (K + r)^-1. The correlations squared are the eigenvalues of H_x H_y."""

    def __init__(self, sources: Sources, pairs: Pairs) -> None:
        self._samples = {side: _Sample(sources[side], pairs.rows(side)) for side in SIDES}
        self.axes = dict(self._samples)

    @staticmethod
    def suits(sources: Sources, pairs: Pairs) -> bool:
        return cca.EXACT_RANK < len(pairs) == len(pairs.texts) < min(source.width for source in sources.values())

    def components(self, ridge: float) -> Components:
        x, y = (self._samples[side].inverse(ridge) for side in SIDES)

        def hat(rows: Tensor, inverse: Tensor) -> Tensor:
            return rows - ridge * inner(rows, inverse)

        basis = cca.leading_subspace(lambda rows: hat(hat(rows, x), y), len(x))
        to_images = inner(basis, x)
        variates = basis - ridge * to_images
        to_texts = inner(variates, y)
        # Within the basis: whiten the image directions, then order them by how well the texts predict them.
        variances, vectors = spectrum(inner(basis, variates))
        spanned = max(1, int((variances > _UNSPANNED).sum()))
        whiten = (vectors * variances.clamp(min=_UNSPANNED).rsqrt()[:, None])[:spanned]
        values, order = cca.leading_roots(inner(inner(whiten, inner(variates, variates - ridge * to_texts)), whiten))
        mix = inner(order, whiten.T)
        texts = inner(mix, to_texts.T).div_(values.clamp(min=1e-12)[:, None])
        return Components(values, {"images": inner(mix, to_images.T), "texts": texts})
