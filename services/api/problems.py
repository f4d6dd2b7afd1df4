"""Errors as HTTP replies: `{"detail", "kind"}`."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ...store import errors


class LimitError(errors.LayertapError):
    """The request is past one of the stated limits."""


class BusyError(errors.LayertapError):
    """A queue is full."""


class DisabledError(errors.LayertapError):
    """The service was started without what this needs."""


class Problem(BaseModel):
    detail: str
    kind: str


_STATUS: dict[type[Exception], int] = {
    errors.InputError: 422,
    errors.NotFoundError: 404,
    errors.NotReadyError: 409,
    errors.MismatchError: 409,
    errors.ModelError: 409,
    errors.PlanError: 409,
    errors.ReadOnlyError: 409,
    errors.DamagedError: 502,
    errors.StorageError: 503,
    LimitError: 413,
    BusyError: 429,
    DisabledError: 409,
}
_MEANINGS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    403: "The read token cannot do this, or another site's page asked.",
    404: "No such store, collection, id, layer, head, report or job.",
    409: "The row failed or is unfinished, the store is read-only, or the model is not loaded.",
    413: "The request is past a limit.",
    422: "A value cannot be used.",
    429: "A queue is full; try again later.",
    502: "An object in the store is missing or damaged.",
    503: "The store cannot be reached.",
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": meaning} for status, meaning in _MEANINGS.items()
}


def problem(status: int, detail: str, kind: str, headers: Any = None) -> Response:
    headers = {"Retry-After": "2"} if status in (429, 503) else headers
    return Response(json.dumps({"detail": detail, "kind": kind}), status, headers, "application/json")


def install(app: FastAPI) -> None:
    @app.exception_handler(errors.LayertapError)
    async def known(_: Request, error: errors.LayertapError) -> Response:
        status = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 409)
        return problem(status, str(error), type(error).__name__)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):  # as from `curl -d` alone
            return problem(422, "Send the body as JSON, with `Content-Type: application/json`.", "InputError")
        faults = [f"{'.'.join(map(str, fault['loc'][1:])) or 'body'}: {fault['msg']}" for fault in error.errors()[:5]]
        return problem(422, "; ".join(faults), "InputError")

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, "HTTPError", error.headers)
