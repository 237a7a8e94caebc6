"""Parsing problems, finding their best kernels, and fetching those kernels' code."""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Path, Request, Response
from pydantic import TypeAdapter

from hipfind.engine.finds import AwaitedFind, FindCall
from hipfind.engine.models import (
    Answer,
    AnswerModel,
    BatchAnswer,
    BatchRequest,
    FindRequest,
    ProblemSpelling,
    RequestModel,
)
from hipfind.engine.parsing import spellings
from hipfind.kernels.errors import HipfindError
from hipfind.service.http.errors import ApiError, error_details
from hipfind.service.http.finding import REQUEST_KEY, AsyncFinds
from hipfind.service.http.routing import EventStream, Service, api_router, event, may_write
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.parse import notes_on, parse_problems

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
    notes: list[str]
    """What to know about how it was read, such as that a bias is a separate step."""


@router.post("/parse")
def parse(body: ParseRequest) -> Parsed:
    """Every spelling of a problem, for each direction that the given one names."""
    problems = [ParsedProblem(**spellings(problem)) for problem in parse_problems(body.problem)]
    return Parsed(problems=problems, notes=notes_on(body.problem))


def _finds(request: Request) -> AsyncFinds:
    finds: AsyncFinds = request.app.state.finds
    return finds


async def _limit_batch(request: Request, service: Service) -> None:
    """It runs before the body is validated, which takes long for very many problems."""
    body = await request.body() and await request.json()
    problems = body.get("problems") if isinstance(body, dict) else None
    if isinstance(problems, list) and (refusal := service.settings.limits.batch_refusal(len(problems))):
        raise ApiError(413, refusal)


@router.post("/find", response_model=Answer)
async def find(body: FindRequest, request: Request) -> Response:
    """The fastest right kernel for a problem, with its invoker. A measurement goes on if the client disconnects."""
    finds = _finds(request)
    call = FindCall(body.problem, body.terms(), may_write(request), key=request.scope[REQUEST_KEY])
    return Response((await finds.finish(await finds.begin(call))).to_json(), media_type=_JSON)


@router.post("/find/batch", response_model=BatchAnswer, dependencies=[Depends(_limit_batch)])
async def find_batch(body: BatchRequest, request: Request) -> Response:
    """Many finds under the same terms."""
    results = await _finds(request).batch(body, may_write(request))
    return Response(b'{"results":[%s]}' % b",".join(results), media_type=_JSON)


@router.post("/find/watch", response_class=EventStream, responses=EventStream.DESCRIBED)
async def find_watch(body: FindRequest, request: Request) -> EventStream:
    """A find with progress, as server-sent events: a `trial` for each one measured, then `answer` or `error`."""
    begun = await _finds(request).begin(FindCall(body.problem, body.terms(), may_write(request)))

    async def events() -> AsyncIterator[bytes]:
        sent, running = 0, isinstance(begun, AwaitedFind)
        while running and isinstance(begun, AwaitedFind):
            running = not begun.measurement.done.done()
            for trial in begun.measurement.trials[sent:]:
                sent += 1
                yield event("trial", _TRIAL.dump_json(trial, exclude_none=True, exclude={"invoker", "codes"}))
            await asyncio.sleep(_PROGRESS_S if running else 0)
        try:
            yield event("answer", (await _finds(request).finish(begun)).to_json())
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
