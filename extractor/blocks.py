"""Call transformers' block modules on flattened rows, compiled or not."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Runner = Callable[[nn.Module, Tensor, dict[str, Any]], Tensor]


def run_eager(block: nn.Module, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
    return block.forward(hidden, **arguments)


@cache
def _compiled() -> Runner:
    # One entry for each kind of block: sliding, full, sharing KV or not, and the vision tower's.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch.compile(run_eager, fullgraph=False)


def run_compiled(block: nn.Module, hidden: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Weights are inputs of the graph and token counts are symbolic, so one compilation serves a kind of block."""
    mask = arguments["attention_mask"]
    for tensor in tree_leaves((hidden, arguments)):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1] if tensor is mask else 1 if tensor.ndim < 4 else 2)
    return _compiled()(block, hidden, arguments)


class FlatVisionBlock(nn.Module):
    """A vision tower's block for unpadded images of one size: flattened, and without a mask."""

    def __init__(self, block: nn.Module, run: Runner) -> None:
        super().__init__()
        self.block, self.run = block, run

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> Tensor:
        if attention_mask is not None:
            return self.block(hidden, attention_mask=attention_mask, **arguments)
        wanted = {name: arguments[name] for name in ("position_embeddings", "position_ids") if name in arguments}
        flat, wanted = tree_map_only(Tensor, lambda tensor: tensor.flatten(0, 1)[None].detach(), (hidden, wanted))
        return self.run(self.block, flat, wanted | {"attention_mask": hidden.new_empty(0, hidden.shape[1])}).view_as(
            hidden
        )
