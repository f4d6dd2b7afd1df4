"""What the routes share. It is all caches: every fact is in the stores."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import Path, Request

from ...probes.nearest.searcher import Searcher
from ...store.errors import NotFoundError, NotReadyError
from ...store.reader import Store
from ..supervisor import Supervisor
from .backbones import Backbones
from .metrics import Metrics
from .models import Models
from .registry import Registry, View
from .rowcache import RowCache
from .settings import Settings

StoreName = Annotated[str, Path(description="The last part of the store's URL, less .zarr.", examples=["scenes"])]


class Service:
    def __init__(self, url: str, settings: Settings) -> None:
        self.settings, self.metrics, self.registry = settings, Metrics(), Registry(url)
        self.rows = RowCache(int(settings.lookup_cache_gb * 1e9), self.metrics)
        self.backbones = Backbones(settings)
        lend = partial(self.backbones.run, work=lambda backbone: backbone)  # a job locks it one pass at a time
        self.supervisor = Supervisor(self.registry.opened, settings.job_workers, lend if settings.load_model else None)
        self.searcher = Searcher(int(settings.search_cache_gb * 1e9), wants_index=self.supervisor.want_index)
        self.models = Models(settings, self.metrics)

    async def latest(self, name: str) -> Store:
        return (await self.registry.view(name, 0)).store

    async def recent[T](self, name: str, answer: Callable[[View], Awaitable[T]]) -> T:
        """Answer from a snapshot that may be a moment old, but say "not there" only of the newest."""
        view = await self.registry.view(name)
        try:
            return await answer(view)
        except NotFoundError, NotReadyError:
            if (newest := await self.registry.view(name, 0)) is view:
                raise
        return await answer(newest)


def service_of(request: Request) -> Service:
    return request.app.state.service
