"""Browsing results: as a list, as CSV, and one in full."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Query
from fastapi.responses import StreamingResponse
from pydantic import Field

from hipfind.engine.models import AnswerModel, RequestModel
from hipfind.perfdb.browse import listing
from hipfind.perfdb.browse.listing import FACETS, Order, Result, Selection, Sort
from hipfind.service.dashboard.details import ResultDetails, result_details
from hipfind.service.http.routing import Service, api_router
from hipfind.solvers.parse import MAX_TEXT_CHARS, parse_problems
from hipfind.solvers.problem import ProblemError

router = api_router("results")

_NO_NUL = r"^[^\x00]*$"
_MOST_WORDS = 8
_FORMULA_STARTS = ("=", "+", "-", "@")
Name = Annotated[str, Field(max_length=200, pattern=_NO_NUL)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS, pattern=_NO_NUL)]
Library = Literal["hipfind", "miopen"]


class Filters(RequestModel):
    q: Text = ""
    """A problem in any spelling, or else up to 8 words that the network config must all contain."""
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
    sort: Sort = "updated"
    """`rate` is FLOP/s. Results without a value come last in either order."""
    order: Order = "desc"

    def selection(self) -> tuple[Selection, str | None]:
        """With the reason why `q` is no problem, if it is none."""
        facets = {name: value for name in FACETS if (value := getattr(self, name))}
        # The dashboard writes lengths with the multiplication sign.
        words = self.q.replace("\N{MULTIPLICATION SIGN}", "x").split()
        try:
            return Selection(facets, network_configs=[it.network_config for it in parse_problems(self.q)]), None
        except ProblemError as error:
            return Selection(facets, words[:_MOST_WORDS]), str(error) if words else None


class PageQuery(Filters):
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=2**31)] = 0


class ResultPage(AnswerModel):
    total: int
    results: list[Result]
    choices: dict[str, dict[str, int]]
    """For each filter, how many results each of its values has under the other filters, leaving `q` aside."""
    problems: list[str]
    """The network configs that `q` names, stored or not."""
    parse_error: str | None
    """Why `q` was taken as words."""


@router.get("/results")
def list_results(query: Annotated[PageQuery, Query()], service: Service) -> ResultPage:
    """The winner for each problem, device and library."""
    selection, parse_error = query.selection()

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
            results=found,
            choices=choices,
            problems=list(selection.network_configs),
            parse_error=parse_error,
        )


@router.get("/results.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def download_results(query: Annotated[Filters, Query()], service: Service) -> StreamingResponse:
    """All the results that pass the filters. Text that a spreadsheet would take for a formula gets a leading `'`."""
    selection, _ = query.selection()
    columns = list(Result.model_fields)

    def chunks() -> Iterator[str]:
        yield ",".join(columns) + "\r\n"
        with service.database.read() as connection:
            for rows in listing.everything(connection, selection, query.sort, query.order):
                text = io.StringIO()
                csv.writer(text).writerows([_cell(name, getattr(row, name)) for name in columns] for row in rows)
                yield text.getvalue()

    disposition = {"Content-Disposition": 'attachment; filename="hipfind-results.csv"'}
    return StreamingResponse(chunks(), media_type="text/csv", headers=disposition)


@router.get("/result")
def get_result(
    problem: Text, service: Service, device: Name | None = None, library: Library | None = None
) -> ResultDetails:
    """All that is stored on one problem, given in any spelling. It never measures, and counts as no hit or miss."""
    return result_details(service, problem, device, library)


def _cell(name: str, value: object) -> object:
    if name == "updated_at" and isinstance(value, float):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
