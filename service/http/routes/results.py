"""Browsing results: as a list, as CSV, one in full, and those of families."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Annotated, Literal, get_args

from fastapi import Query
from fastapi.responses import StreamingResponse
from pydantic import Field

from hipfind.engine.engine import Engine
from hipfind.engine.models import AnswerModel, RequestModel
from hipfind.perfdb.browse import listing, words
from hipfind.perfdb.browse.listing import FACETS, Order, ResultRow, Selection, Sort
from hipfind.perfdb.browse.naming import named_problems
from hipfind.service.dashboard.caveats import CaveatKind, NotedResult, caveats_of, noted, subjects_with
from hipfind.service.dashboard.details import ResultDetails, result_details
from hipfind.service.dashboard.families import FamilyPage, family_page
from hipfind.service.http.routing import Service, api_router
from hipfind.solvers.parse import MAX_TEXT_CHARS
from hipfind.solvers.steps.problem import Math

router = api_router("results")

_NO_NUL = r"^[^\x00]*$"
_FORMULA_STARTS = ("=", "+", "-", "@")
Name = Annotated[str, Field(max_length=200, pattern=_NO_NUL)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS, pattern=_NO_NUL)]
Library = Literal["hipfind", "miopen"]


class Filters(RequestModel):
    q: Text = ""
    """A problem in any spelling, an MIOpen key, or else words that a result's row in the dashboard must all show."""
    operation: Name | None = None
    direction: Name | None = None
    device: Name | None = None
    """An id from /v1/devices."""
    dtype: Name | None = None
    layout: Name | None = None
    solver: Name | None = None
    """The winner."""
    library: Library | None = None
    effort: Name | None = None
    fusion: words.Fusion | None = None
    """An element-wise step that the problem must have, `any` for at least one, or `none`."""
    math: Math | None = None
    caveat: CaveatKind | None = None
    sort: Sort = "updated"
    """`rate` is FLOP/s. Results without a value come last in either order."""
    order: Order = "desc"

    def selection(self, service: Engine) -> tuple[Selection, str | None]:
        """With the reason why `q` is no problem, if it looks like one."""
        facets = {name: value for name in FACETS if (value := getattr(self, name))}
        with service.database.read() as connection:
            named, parse_error = named_problems(connection, self.q)
        caveat, wanted = self.caveat, [] if named else words.split(self.q)
        for kind in get_args(CaveatKind):
            if kind in wanted and caveat in (None, kind):
                caveat, wanted = kind, [word for word in wanted if word != kind]
        subjects = subjects_with(service, caveat) if caveat else None
        return Selection(facets, wanted, named, self.fusion, self.math, subjects), parse_error


class PageQuery(Filters):
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=2**31)] = 0


class ResultPage(AnswerModel):
    total: int
    results: list[NotedResult]
    choices: dict[str, dict[str, int]]
    """How many results each value of a filter has under the others. `q`, `fusion`, `math` and `caveat` take no part."""
    problems: list[str]
    """The network configs that `q` names, stored or not."""
    parse_error: str | None
    """Why a `q` that looks like a problem was taken as words."""


@router.get("/results")
def list_results(query: Annotated[PageQuery, Query()], service: Service) -> ResultPage:
    """The winner for each problem, device and library."""
    selection, parse_error = query.selection(service)

    def count() -> int:
        with service.database.read() as connection:
            return listing.count(connection, selection)

    # A search for words scans the whole table for the count and again for the page, so the two run side by side.
    with ThreadPoolExecutor(1) as pool:
        total = pool.submit(count)
        with service.database.read() as connection:
            found = listing.page(connection, selection, query.sort, query.order, query.limit, query.offset)
            choices = listing.choices(connection, selection)
        return ResultPage(
            total=total.result(),
            results=noted(service, found),
            choices=choices,
            problems=list(selection.network_configs),
            parse_error=parse_error,
        )


@router.get("/results.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def download_results(query: Annotated[Filters, Query()], service: Service) -> StreamingResponse:
    """All the results that pass the filters. Text that a spreadsheet would take for a formula gets a leading `'`."""
    selection, _ = query.selection(service)
    columns = list(ResultRow.model_fields)

    def chunks() -> Iterator[str]:
        yield ",".join(NotedResult.model_fields) + "\r\n"
        with service.database.read() as connection:
            for rows in listing.everything(connection, selection, query.sort, query.order):
                text = io.StringIO()
                csv.writer(text).writerows(
                    [*(_cell(name, getattr(row, name)) for name in columns), *caveat]
                    for row, caveat in zip(rows, caveats_of(service, rows), strict=True)
                )
                yield text.getvalue()

    disposition = {"Content-Disposition": 'attachment; filename="hipfind-results.csv"'}
    return StreamingResponse(chunks(), media_type="text/csv", headers=disposition)


@router.get("/result")
def get_result(
    problem: Text,
    service: Service,
    device: Name | None = None,
    library: Library | None = None,
    version: Name | None = None,
) -> ResultDetails:
    """All that is stored on one problem, given in any spelling. It never measures, and counts as no hit or miss.

    `version`, as in /v1/diff, keeps only the times of one version of MIOpen, or of one compiler.
    """
    return result_details(service, problem, device, library, version or None)


class FamilyQuery(RequestModel):
    operation: Name | None = None
    device: Name | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=2**31)] = 0


@router.get("/families")
def list_families(query: Annotated[FamilyQuery, Query()], service: Service) -> FamilyPage:
    """The families that jobs and bundles have stored, each with its variants."""
    return family_page(service, query.operation or None, query.device or None, query.limit, query.offset)


def _cell(name: str, value: object) -> object:
    if name == "updated_at" and isinstance(value, float):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
