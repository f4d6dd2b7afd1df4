"""The stores being served, kept fresh. A name is only ever looked up in a listing, never joined to a path."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

from ...probes.retrieval import catalogue
from ...probes.retrieval.heads import HeadInfo
from ...store.artefacts import Artefacts
from ...store.errors import LayertapError, NotFoundError, StorageError
from ...store.lease import KEY as LEASE
from ...store.manifest import MANIFEST
from ...store.objects import ABSENT, Objects, connect
from ...store.reader import Store, open_store

FRESH_SECONDS = 0.5
STALE_SECONDS = 1.5
REPLY_SECONDS = 2.0
"""Storage that takes longer to answer one small request counts as unreachable."""
_TICK_SECONDS = 0.02

# Apart from the requests' threads, so that a busy service does not take its storage for dead.
_checks = ThreadPoolExecutor(16, "refresh")


async def _within[T](seconds: float, reply: asyncio.Future[T]) -> T:
    """Counts ticks, not time: while this process is short of CPU they come late, and the storage is not to blame."""
    for _ in range(round(seconds / _TICK_SECONDS)):
        if (await asyncio.wait([reply], timeout=_TICK_SECONDS))[0]:
            return reply.result()
    raise TimeoutError


class Fresh[T]:
    """A value from storage, reloaded by one caller at a time, in the background while it is recent enough."""

    def __init__(self, objects: Objects, probe: str, load: Callable[[T | None, str], T]) -> None:
        """`load` is given the last value and the current tag of the object `probe`."""
        self._objects, self._probe, self._load = objects, probe, load
        self.value: T | None = None
        self._error: LayertapError | None = None
        self._as_of = -float("inf")
        self._reloading: asyncio.Task[None] | None = None
        self._ping: asyncio.Future[str] | None = None

    async def get(self, max_age: float = STALE_SECONDS) -> T:
        """As it was at most `max_age` seconds before the call. Once the storage is down, that is said at once."""
        asked, down = time.monotonic(), isinstance(self._error, StorageError)
        if asked - self._as_of > FRESH_SECONDS:
            self._start()
        while self._as_of < asked - (STALE_SECONDS + REPLY_SECONDS if down else max_age):
            await asyncio.shield(self._start())
        if self._error:
            raise self._error.with_traceback(None)
        assert self.value is not None
        return self.value

    def _start(self) -> asyncio.Task[None]:
        if self._reloading is None or self._reloading.done():
            self._reloading = asyncio.create_task(self._reload())
        return self._reloading

    async def _reload(self) -> None:
        began, loop = time.monotonic(), asyncio.get_running_loop()
        if self._ping is None or self._ping.done():  # a hung request is waited for again, not piled on
            self._ping = loop.run_in_executor(_checks, self._objects.tag, self._probe)
            self._ping.add_done_callback(asyncio.Future.exception)
        try:
            # The first request also imports and sets up the storage's client.
            patience = REPLY_SECONDS if self._as_of > 0 else 3 * REPLY_SECONDS
            tag = await _within(patience, self._ping)
            self.value, self._error = await loop.run_in_executor(_checks, self._load, self.value, tag), None
        except TimeoutError:
            self._error = StorageError(f"{self._objects.url} does not answer.")
        except LayertapError as error:
            self._error = error
        self._as_of = time.monotonic() if isinstance(self._error, StorageError) else began


class View:
    """A snapshot of a store and of its list of heads."""

    def __init__(self, store: Store, heads_tag: str) -> None:
        self.store, self.heads_tag = store, heads_tag
        self._resolved: LRUCache[tuple[object, ...], HeadInfo] = LRUCache(1024)

    async def head(self, name: str | None, layer: int | None, pooling: str | None) -> HeadInfo:
        if (info := self._resolved.get(key := (name, layer, pooling))) is None:
            info = await asyncio.to_thread(catalogue.resolve_head, self.store, name, layer=layer, pooling=pooling)
            self._resolved[key] = info
        return info


def _watch(objects: Objects) -> Fresh[View]:
    def load(view: View | None, heads_tag: str) -> View:
        store = view.store.refresh() if view else open_store(objects)
        return view if view and view.store is store and view.heads_tag == heads_tag else View(store, heads_tag)

    return Fresh(objects, Artefacts.key(catalogue.KIND, catalogue.INDEX), load)


class Registry:
    def __init__(self, url: str) -> None:
        self.root = connect(url)
        self.listing: Fresh[dict[str, Fresh[View]]] = Fresh(self.root, LEASE, self._list)

    async def view(self, name: str, max_age: float = STALE_SECONDS) -> View:
        if (watched := (self.listing.value or {}).get(name)) is None:
            watched = (await self.listing.get(0)).get(name)
        if watched is None:
            raise NotFoundError(f"There is no store {name!r} here: see /v1/stores.")
        return await watched.get(max_age)

    async def views(self, max_age: float = STALE_SECONDS) -> dict[str, View]:
        """Those that open: a store whose first commit is still to come is left out."""
        views = {}
        for name, watched in (await self.listing.get(max_age)).items():
            with suppress(NotFoundError):
                views[name] = await watched.get(max_age)
        return views

    def opened(self) -> list[Store]:
        return [watched.value.store for watched in (self.listing.value or {}).values() if watched.value]

    def _list(self, known: dict[str, Fresh[View]] | None, lease_tag: str) -> dict[str, Fresh[View]]:
        known, root = known or {}, self.root
        if lease_tag != ABSENT or root.tag(MANIFEST) != ABSENT:
            name = root.url.rsplit("/", 1)[-1].removesuffix(".zarr")
            return {name: known.get(name) or _watch(root)}
        stores = {}
        for child in root.names():
            name, objects = child.removesuffix(".zarr"), root.child(child)
            if name in known or objects.tag(MANIFEST) != ABSENT:
                stores[name] = known.get(name) or _watch(objects)
        return stores
