"""Start, follow and cancel analyses."""

from asyncio import to_thread
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Request, Response

from ..jobs import Job, Jobs
from .analyses import JobRequest
from .problems import BusyError
from .replies import json_reply
from .service import StoreName, service_of
from .settings import MAX_QUEUED_JOBS

router = APIRouter(tags=["jobs"], prefix="/v1/stores/{store}/jobs")


def _require_right(request: Request) -> None:
    if not request.scope.get("may_write", True):
        raise HTTPException(403, "The read token cannot start or cancel jobs.")


async def _jobs(request: Request, store: str) -> Jobs:
    service = service_of(request)
    return service.supervisor.jobs((await service.registry.view(store)).store)


@router.post("", response_model=Job, status_code=202)
async def start_job(
    request: Request, store: StoreName, asked: Annotated[JobRequest, Body(discriminator="analysis")]
) -> Response:
    """Queue an analysis. Its options are the command's. When it is done, `report` names its report."""
    _require_right(request)
    service, jobs = service_of(request), await _jobs(request, store)
    options = asked.model_dump(exclude={"analysis"}, exclude_none=True)
    if "train" in options:
        options["train"] = (await service.latest(options["train"])).url
    if "stores" in options:
        options["stores"] = [(await service.latest(name)).url for name in options["stores"]]
    if (job := await to_thread(jobs.add, asked.analysis, options, MAX_QUEUED_JOBS)) is None:
        raise BusyError(f"{MAX_QUEUED_JOBS} jobs are waiting or running for this store already.")
    service.supervisor.wake()
    return json_reply(job, 202)


@router.get("", response_model=dict[str, list[Job]])
async def list_jobs(request: Request, store: StoreName) -> Response:
    """The store's newest 200 jobs, newest first."""
    return json_reply({"jobs": await to_thread((await _jobs(request, store)).recent)})


@router.get("/{id}", response_model=Job)
async def get_job(request: Request, store: StoreName, id: str) -> Response:
    """A job's state and progress."""
    return json_reply(await to_thread((await _jobs(request, store)).get, id))


@router.delete("/{id}", response_model=Job)
async def cancel_job(request: Request, store: StoreName, id: str) -> Response:
    """Cancel a job that has not ended. Layers that it finished are kept for the next run."""
    _require_right(request)
    return json_reply(await to_thread((await _jobs(request, store)).cancel, id))
