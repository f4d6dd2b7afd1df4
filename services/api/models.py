"""Backbones, loaded only when asked for. Requests that arrive while one is busy share its next forward pass."""

import asyncio
import base64
import binascii
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...store.errors import InputError, ModelError
from ...store.reader import Store
from ...store.shards import States
from .metrics import Metrics
from .problems import BusyError, DisabledError, LimitError
from .settings import MAX_ENCODE, MAX_MODELS, MAX_PIXELS, MAX_WAITING_INPUTS, Settings

if TYPE_CHECKING:
    from ...extractor import Encoder

_WAITING_BYTES = 2**29


def photo(encoded: str) -> bytes:
    """From base64, with or without a `data:` prefix. Only the header is read, to refuse a huge picture at once."""
    from ...extractor.pictures import open_picture

    try:
        data = base64.b64decode("".join(encoded.rpartition("base64,")[2].split()), validate=True)
    except binascii.Error, ValueError:
        raise InputError("An image must be a file's bytes in base64. The service fetches no URL or path.") from None
    width, height = open_picture(data).size
    if width * height > MAX_PIXELS:
        raise LimitError(f"The image has {width * height:,} pixels; the limit is {MAX_PIXELS:,}.")
    return data


@dataclass
class _Request:
    group: str
    contents: list[Any]
    layers: list[int]
    result: asyncio.Future[dict[str, States]]


class _Model:
    def __init__(self, store: Store, settings: Settings, metrics: Metrics) -> None:
        def load() -> Encoder:
            from ...extractor import Encoder

            deepest = store.layers[-1] if settings.model_layers is None else settings.model_layers
            return Encoder(store.recipe, range(min(deepest, store.recipe.depth) + 1), stages=settings.stages)

        self.loading = asyncio.create_task(asyncio.to_thread(load))
        self._metrics = metrics
        self._waiting: list[_Request] = []
        self._serving: asyncio.Task[None] | None = None
        self.broken = False

    async def encode(self, group: str, contents: list[Any], layers: list[int]) -> dict[str, States]:
        queued = [content for request in self._waiting for content in request.contents] + contents
        if len(queued) > MAX_WAITING_INPUTS or sum(map(len, queued)) > _WAITING_BYTES:
            raise BusyError("Too many inputs are waiting for the model. Try again shortly.")
        self._waiting.append(request := _Request(group, contents, layers, asyncio.get_running_loop().create_future()))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await request.result

    async def _serve(self) -> None:
        await asyncio.wait([self.loading])
        while self._waiting:
            batch: list[_Request] = []
            rest: list[_Request] = []
            size = 0
            for request in self._waiting:
                fits = request.group == self._waiting[0].group and size + len(request.contents) <= MAX_ENCODE
                (batch if fits else rest).append(request)
                size += fits * len(request.contents)
            self._waiting = rest
            await self._run(batch)

    async def _run(self, batch: list[_Request]) -> None:
        contents = [content for request in batch for content in request.contents]
        layers = sorted({layer for request in batch for layer in request.layers})
        try:
            encode = getattr(self.loading.result(), batch[0].group)
            states = await asyncio.to_thread(encode, contents, layers)
        except Exception as error:
            if isinstance(error, InputError) and len(batch) > 1:  # one request's bad input must not fail the others
                for request in batch:
                    await self._run([request])
                return
            self.broken |= not isinstance(error, InputError)
            known = isinstance(error, InputError) or self.loading.exception() is not None
            for request in [request for request in batch if not request.result.done()]:
                request.result.set_exception(
                    error if known else ModelError(f"The model failed, and will reload: {error}")
                )
            return
        self._metrics.batches.observe(len(contents))
        start = 0
        for request in batch:
            own, rows = [layers.index(layer) for layer in request.layers], slice(start, start + len(request.contents))
            if not request.result.done():
                request.result.set_result({pooling: values[own, rows] for pooling, values in states.items()})
            start = rows.stop

    def close(self) -> None:
        if self.loading.done() and not self.loading.cancelled() and not self.loading.exception():
            self.loading.result().close()


class Models:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._models: dict[str, _Model] = {}

    def require(self) -> None:
        if not self._settings.load_model:
            raise DisabledError(
                "New texts and photos need the model: restart the service as `layertap serve URL --load-model`. "
                "Stored ids and vectors can be searched without it."
            )

    def of(self, store: Store) -> _Model:
        """Stores of one recipe share a model. One that failed is loaded again."""
        self.require()
        for digest in [digest for digest, model in self._models.items() if model.broken]:
            self._models.pop(digest).close()
        if (digest := store.recipe.digest) not in self._models:
            if len(self._models) >= MAX_MODELS:
                raise DisabledError(f"{MAX_MODELS} models are loaded already: serve this store from another service.")
            self._models[digest] = _Model(store, self._settings, self._metrics)
        return self._models[digest]

    def close(self) -> None:
        for model in self._models.values():
            model.close()
