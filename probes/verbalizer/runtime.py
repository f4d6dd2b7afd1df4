"""Where a verbalization gets its searcher and its model. The service lends its own; a command loads what it needs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ...store.reader import Store
from ...store.shards import States
from ..nearest.searcher import Searcher

if TYPE_CHECKING:
    from ...extractor import Backbone, Encoder


class Runtime(Protocol):
    searcher: Searcher

    def encode(self, store: Store, side: str, content: Any, layer: int, pooling: str) -> States:
        """(1, dim) for a text or an image file's bytes."""

    def with_model[T](self, store: Store, work: Callable[[Backbone], T]) -> T:
        """`work` on the store's whole model, which nobody else uses meanwhile."""


class Local:
    """Never holds an encoder and a whole model at once, unless it is given the latter. Close it after use."""

    def __init__(self, backbone: Backbone | None, groups: set[str]) -> None:
        self.searcher, self._backbone, self._groups = Searcher(), backbone, groups
        self._encoder: Encoder | None = None

    def encode(self, store: Store, side: str, content: Any, layer: int, pooling: str) -> States:
        from ...extractor import Encoder
        from ...extractor.prefixed import Prefixed

        if self._backbone and side == "texts":
            return self.with_model(store, lambda backbone: Prefixed(backbone).encode([content], layer, pooling))
        self._encoder = self._encoder or Encoder(store.recipe, [layer], groups=self._groups)
        return getattr(self._encoder, side)([content])[pooling][0]

    def with_model[T](self, store: Store, work: Callable[[Backbone], T]) -> T:
        from ...extractor import Backbone

        self.close()
        self._backbone = self._backbone or Backbone.of(store.recipe)
        store.recipe.require(self._backbone.recipe)
        with self._backbone.lock:
            return work(self._backbone)

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()
        self._encoder = None
