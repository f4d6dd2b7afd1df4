"""Whole models, for the lens, the verbalizer and interventions: loaded at first use, and used by one at a time."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...store.reader import Store
from .problems import BusyError, DisabledError
from .settings import MAX_MODELS, MAX_WAITING_FOR_BACKBONE, Settings

if TYPE_CHECKING:
    from ...extractor import Backbone


class Backbones:
    def __init__(self, settings: Settings) -> None:
        self._enabled = settings.load_model
        self._loaded: dict[str, Backbone] = {}
        self._loading, self._places = threading.Lock(), threading.Semaphore(MAX_WAITING_FOR_BACKBONE)

    def require(self) -> None:
        if not self._enabled:
            raise DisabledError("This runs the model: restart the service as `layertap serve URL --load-model`.")

    def run[T](self, store: Store, work: Callable[[Backbone], T]) -> T:
        """`work` on the store's model, when its turn comes. It blocks, so call it on a thread."""
        self.require()
        if not self._places.acquire(blocking=False):
            raise BusyError("Too many requests are waiting for the model. Try again shortly.")
        try:
            with (backbone := self._of(store)).lock:
                return work(backbone)
        finally:
            self._places.release()

    def _of(self, store: Store) -> Backbone:
        from ...extractor import Backbone

        with self._loading:
            if (digest := store.recipe.digest) not in self._loaded:
                if len(self._loaded) >= MAX_MODELS:
                    raise DisabledError(f"{MAX_MODELS} models are loaded already: use another service for this store.")
                self._loaded[digest] = Backbone.of(store.recipe)
            return self._loaded[digest]
