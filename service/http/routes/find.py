"""Parsing problems, finding their best kernels, and fetching those kernels' code."""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Path, Request, Response
from pydantic import TypeAdapter

from hipfind.engine.finds import Ask, Pending
from hipfind.engine.memory import MAX_REQUEST_BYTES
from hipfind.engine.models import (
    Answer,
    AnswerModel,
    BatchAnswer,
    BatchRequest,
    FindRequest,
    FindTerms,
    ProblemSpelling,
    RequestModel,
)
from hipfind.engine.parsing import spellings
from hipfind.kernels.errors import HipfindError
from hipfind.service.http.errors import ApiError, error_details
from hipfind.service.http.routing import EventStream, Service, api_router, event, may_write
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.parse import parse_problems

router = api_router("find")

_JSON = "application/json"
_BYTES = "application/octet-stream"
_PROGRESS_S = 0.05
_TRIAL = TypeAdapter(Trial)


class ParseRequest(RequestModel):
    problem: ProblemSpelling


class ParsedProblem(AnswerModel):
    network_config: str
    problem: dict[str, Any]
    driver_command: str | None
    miopen_key: str | None


class Parsed(AnswerModel):
    problems: list[ParsedProblem]


@router.post("/parse")
def parse(body: ParseRequest) -> Parsed:
    """Every spelling of a problem, for each direction that the given one names."""
    return Parsed(problems=[ParsedProblem(**spellings(problem)) for problem in parse_problems(body.problem)])


@router.post("/find", response_model=Answer)
async def find(body: FindRequest, request: Request, service: Service) -> Response:
    """The fastest right kernel for a problem, with its invoker. A measurement goes on if the client disconnects."""
    sent = await request.body()
    ask = Ask(body.problem, body, may_write(request), key=sent if len(sent) <= MAX_REQUEST_BYTES else None)
    answer = service.finds.recall(ask.key) or await service.finds.finish(await service.finds.begin(ask))
    return Response(answer, media_type=_JSON)


@router.post("/find/batch", response_model=BatchAnswer)
async def find_batch(body: BatchRequest, request: Request, service: Service) -> Response:
    """Many finds under the same terms."""
    limit = service.settings.limits.max_batch_problems
    if len(body.problems) > limit:
        raise ApiError(
            413, f"the batch has {len(body.problems)} problems, and the limit is {limit} (max_batch_problems)"
        )
    terms = FindTerms(**body.model_dump(exclude={"problems"}))
    results = await service.finds.batch(body.problems, terms, may_write(request))
    return Response(b'{"results":[%s]}' % b",".join(results), media_type=_JSON)


@router.post("/find/watch", response_class=EventStream, responses=EventStream.DESCRIBED)
async def find_watch(body: FindRequest, request: Request, service: Service) -> EventStream:
    """A find with progress, as server-sent events: a `trial` for each one measured, then `answer` or `error`."""
    begun = await service.finds.begin(Ask(body.problem, body, may_write(request)))

    async def events() -> AsyncIterator[bytes]:
        sent, running = 0, isinstance(begun, Pending)
        while running and isinstance(begun, Pending):
            running = not begun.measurement.done.done()
            for trial in begun.measurement.trials[sent:]:
                sent += 1
                yield event("trial", _TRIAL.dump_json(trial, exclude_none=True, exclude={"invoker", "codes"}))
            await asyncio.sleep(_PROGRESS_S if running else 0)
        try:
            yield event("answer", await service.finds.finish(begun))
        except HipfindError as error:
            yield event("error", error_details(error).model_dump_json().encode())

    return EventStream(events())


@router.get("/code/{code_id}", response_class=Response, responses={200: {"content": {_BYTES: {}}}})
def code(code_id: Annotated[str, Path(max_length=64)], service: Service) -> Response:
    """The code object that an invoker names. `Repr-Digest` holds its SHA-256."""
    if not (code_id.isascii() and code_id.isalnum()):
        raise ApiError(404, "there is no such code object: a code id is 64 hexadecimal digits")
    data = service.code.get(code_id)
    digest = base64.b64encode(hashlib.sha256(data).digest()).decode()
    return Response(data, media_type=_BYTES, headers={"Repr-Digest": f"sha-256=:{digest}:"})
