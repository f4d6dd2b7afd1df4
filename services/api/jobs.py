"""Start, follow and cancel analyses."""

from asyncio import to_thread
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, HTTPException, Request, Response

from ...probes.classifiers.saved import list_probes, resolve_probe
from ...store.errors import InputError
from ...store.reader import Store
from ...store.recipe import content_hash
from ..jobs import Job, Jobs
from .analyses import Intervene, JobRequest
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


def _keep_labels(jobs: Jobs, label: str, labels: str | dict[str, Any]) -> str:
    """As a file in the store: a job's record is rewritten every second."""
    try:
        if isinstance(labels, str):
            data = labels.encode()
        else:
            data = msgspec.json.encode([{"id": id_, label: value} for id_, value in labels.items()])
    except UnicodeEncodeError:
        raise InputError("labels: a \\u escape gives only half of a character.") from None
    return jobs.artefacts.save("labels", f"labels-{content_hash(data)[:16]}.txt", data)


def _probed(store: Store, asked: Intervene) -> dict[str, str]:
    """Fixed now, so that a probe fitted while the job waits cannot turn it to the images' files."""
    found = resolve_probe(store, list_probes(store), asked.label, asked.probe or "linear", None, asked.on)
    if found.on == "images":
        raise InputError("The service reads no files outside its stores: for images, run `layertap intervene`.")
    return {"label": found.label, "on": found.on}


@router.post("", response_model=Job, status_code=202)
async def start_job(
    request: Request, store: StoreName, asked: Annotated[JobRequest, Body(discriminator="analysis")]
) -> Response:
    """Queue an analysis. Its options are the command's. When it is done, `report` names its report."""
    _require_right(request)
    service, jobs = service_of(request), await _jobs(request, store)
    options = asked.model_dump(exclude={"analysis"}, exclude_none=True)
    for name in options.keys() & {"train", "control"}:
        options[name] = (await service.latest(options[name])).url
    if "labels" in options:
        options["labels"] = await to_thread(_keep_labels, jobs, options["label"], options["labels"])
    if isinstance(asked, Intervene):
        service.backbones.require()
        options |= await to_thread(_probed, await service.latest(store), asked)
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
