"""Assemble the service, and run it."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import prometheus_client
import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles

from ...store.errors import InputError, LayertapError, NotFoundError
from ...store.objects import Folder
from . import browse, classifiers, jobs, lens, problems, raw, vectors, verbalizer
from .guard import Guard, is_loopback
from .metrics import Observer
from .outages import OutageWatch
from .replies import json_reply
from .service import Service, service_of
from .settings import Settings

_WEB = Path(__file__).parents[1] / "web"
_THREADS = 16
SHUTDOWN_SECONDS = 20

operations = APIRouter(tags=["operations"])


@operations.get("/healthz", response_model=dict[str, str], openapi_extra={"security": []})
async def health() -> Response:
    """The process is alive."""
    return json_reply({"status": "ok"})


@operations.get("/readyz", response_model=dict[str, str], openapi_extra={"security": []})
async def readiness(request: Request) -> Response:
    """The storage answers, and with `--load-model` the first store's model has loaded."""
    try:
        await service_of(request).registry.listing.get()
    except LayertapError:
        return problems.problem(503, "The storage cannot be reached.", "StorageError")
    if not request.app.state.starting.done():
        return problems.problem(503, "The stores or the model are still loading.", "StartingError")
    return json_reply({"status": "ready"})


@operations.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    text = prometheus_client.generate_latest(service_of(request).metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@operations.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(_WEB / "index.html")


@operations.get("/docs", include_in_schema=False)
async def documentation() -> Response:
    return FileResponse(_WEB / "docs.html")


async def _warm_up(service: Service) -> None:
    try:
        stores = [view.store for view in (await service.registry.views()).values()]
        service.supervisor.wake()
        if service.settings.load_model and (first := next((s for s in stores if s.recipe.weights), None)):
            await asyncio.shield(service.models.of(first).loading)
    except LayertapError as error:
        print(f"Warning: {error}", file=sys.stderr)


def create_app(url: str, settings: Settings | None = None) -> FastAPI:
    """The service for one store, or for a folder or prefix that holds several."""
    service = Service(url, settings := settings or Settings())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "request"))
        service.supervisor.start()
        app.state.starting = asyncio.create_task(_warm_up(service))
        yield
        service.supervisor.stop()
        service.models.close()

    app = FastAPI(
        title="layertap",
        version=version("layertap"),
        description="Layer 0 is the embeddings, L the output of block L, and the last layer follows the final norm.",
        lifespan=lifespan,
        responses=problems.RESPONSES,
        docs_url=None,  # FastAPI's own page runs scripts from another host
        redoc_url=None,
    )
    app.state.service = service
    for routes in (raw, jobs, classifiers, lens, verbalizer, vectors, browse):
        app.include_router(routes.router)
    app.include_router(operations)
    app.mount("/static", StaticFiles(directory=_WEB))
    problems.install(app)
    app.add_middleware(OutageWatch, registry=service.registry)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Observer, metrics=service.metrics, log=settings.log_requests)
    describe = app.openapi

    def with_token() -> dict[str, Any]:
        document = describe()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}] if settings.token or settings.read_token else []}

    app.openapi = with_token  # type: ignore[method-assign]
    return app


def serve(
    url: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    settings: Settings | None = None,
    *,
    on_start: Callable[[str], None] = print,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in flight. `on_start` is given the address."""
    settings = settings or Settings()
    if not (is_loopback(host) or settings.token or settings.read_token):
        raise InputError(f"Listening on {host} would let anyone in: set LAYERTAP_TOKEN (or LAYERTAP_READ_TOKEN) first.")
    if (settings.stages or settings.model_layers is not None) and not settings.load_model:
        raise InputError("--stages and --model-layers go with --load-model.")
    app = create_app(url, settings)
    if isinstance(root := app.state.service.registry.root, Folder) and not Path(root.url).is_dir():
        raise NotFoundError(f"There is no store or folder at {root.url}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host} port {port}: {error}") from None
    on_start(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    config = uvicorn.Config(
        app, access_log=False, log_level="warning", ws="none", proxy_headers=False, server_header=False,
        timeout_keep_alive=75, timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )  # fmt: skip
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
