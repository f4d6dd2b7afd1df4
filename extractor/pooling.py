"""Pool on the device, and move only the pooled vectors off it, while the next block runs."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..store.errors import ModelError
from .packing import Batch


def upload(array: NDArray, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host need not wait for the work already queued."""
    if device.type != "cuda":
        return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)
    pinned = torch.empty(array.shape, dtype=torch.from_numpy(np.empty(0, array.dtype)).dtype, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Pooled:
    """One batch's states, as they arrive on the host."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.numbers, self.device = batch.numbers, device
        self._bags, self._starts = upload(batch.bags, device), upload(batch.bag_starts, device)
        self._states: dict[int, Tensor] = {}
        self._sound: dict[int, Tensor] = {}
        self._arrived: torch.cuda.Event | None = None

    def add(self, layer: int, hidden: Tensor, *, keep: bool = True) -> None:
        """Pool (..., dim) hidden states in float32. Without `keep`, only check them."""
        self.take(layer, embedding_bag(self._bags, hidden.flatten(0, -2).float(), self._starts, mode="mean"), keep)

    def take(self, layer: int, states: Tensor, keep: bool = True) -> None:
        peaks = states.abs().amax(dim=1)
        # An embedding may be zero, as a padding token's is; a block's output may not.
        self._sound[layer] = self._download((peaks.isfinite() & ((peaks > 0) | (layer == 0))).all())
        if keep:
            self._states[layer] = self._download(states.view(-1, len(self.numbers), states.shape[1]))

    def wait(self) -> dict[int, NDArray[np.float32]]:
        """By layer, (pooling, item, dim). Raises `ModelError` if any vector is zero or not finite."""
        if self._arrived:
            self._arrived.synchronize()
        for layer, sound in self._sound.items():
            if not sound:
                raise ModelError(
                    f"Layer {layer} came out as zeros, NaN or infinity, so the job has stopped and that block is not "
                    "committed. Suspect the weights, the device, or the link between two stages."
                )
        return {layer: states.numpy() for layer, states in self._states.items()}

    def _download(self, tensor: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return tensor
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            host = tensor.to("cpu", non_blocking=True)
        tensor.record_stream(stream)
        self._arrived = torch.cuda.Event(blocking=True)
        self._arrived.record(stream)
        return host
