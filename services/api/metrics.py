"""Prometheus metrics, and a log line for each request."""

import json
import sys
import time

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_METHODS = {"GET", "HEAD", "POST", "DELETE"}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("layertap_requests", "Requests.", ["method", "route", "status"], registry=registry)
        self.seconds = Histogram(
            "layertap_request_seconds", "Time to reply.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.rows = Counter("layertap_lookup_rows", "Rows read, by where from.", ["source"], registry=registry)
        self.batches = Histogram(
            "layertap_encode_batch", "Inputs per forward.", buckets=(1, 4, 16, 64), registry=registry
        )


class Observer:
    def __init__(self, app: ASGIApp, metrics: Metrics, log: bool) -> None:
        self.app, self.metrics, self.log = app, metrics, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        began, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            # Labels come from fixed sets, so that requests cannot make the metrics grow.
            seconds, route = time.perf_counter() - began, getattr(scope.get("route"), "path", "other")
            self.metrics.requests.labels(
                scope["method"] if scope["method"] in _METHODS else "other", route, status
            ).inc()
            self.metrics.seconds.labels(route).observe(seconds)
            if self.log:
                line = {
                    "time": round(time.time(), 3),
                    "client": (scope["client"] or [None])[0],
                    "method": scope["method"],
                }
                line |= {"path": scope["path"][:500], "status": status, "ms": round(seconds * 1000, 1)}
                sys.stderr.write(json.dumps(line) + "\n")
