"""Putting an answer together, whatever its source."""

from __future__ import annotations

from collections.abc import Iterable

from hipfind.engine.models import Answer, CandidateEntry, Rejected, Source
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.problem import Problem

_REASON_CHARS = 300


def answer_of(
    source: Source, problem: Problem, device: str, candidates: list[CandidateEntry], rejected: Iterable[tuple[str, str]]
) -> Answer:
    """`rejected` pairs solvers with reasons. With no candidate, this raises an error that gives those reasons."""
    offered = {each.solver for each in candidates}
    reasons = [Rejected(solver=solver, reason=reason) for solver, reason in rejected if solver not in offered]
    if not candidates:
        listed = "; ".join(f"{each.solver}: {each.reason[:_REASON_CHARS]}" for each in reasons)
        retry = ". Mode normal measures again" if source == "stored" else ""
        raise HipfindError(f"no solver has a right result for this problem on {device} ({listed}){retry}")
    return Answer(
        source=source,
        network_config=problem.network_config,
        device=device,
        winner=candidates[0],
        candidates=candidates,
        rejected=reasons,
    )
