"""A request that is waiting on storage when it goes silent gets its 503 as soon as later requests do."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...store.errors import LayertapError, StorageError
from .problems import problem
from .registry import FRESH_SECONDS, Registry

_PREFIX = "/v1/stores/"


class OutageWatch:
    def __init__(self, app: ASGIApp, registry: Registry) -> None:
        self.app, self.registry = app, registry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(_PREFIX):
            return await self.app(scope, receive, send)
        outage: StorageError | None = None

        async def watch() -> None:
            nonlocal outage
            outage = await self._outage(scope["path"].removeprefix(_PREFIX).partition("/")[0])
            deadline.reschedule(0)

        async def replying(message: Message) -> None:
            watcher.cancel()
            await send(message)

        watcher = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as deadline:
                await self.app(scope, receive, replying)
        except TimeoutError:
            if outage is None:
                raise
            await problem(503, str(outage), "StorageError")(scope, receive, send)
        finally:
            watcher.cancel()

    async def _outage(self, store: str) -> StorageError:
        while True:
            await asyncio.sleep(FRESH_SECONDS)
            with suppress(LayertapError):  # any other error is the route's to report
                try:
                    await self.registry.view(store)
                except StorageError as error:
                    return error
