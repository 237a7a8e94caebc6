"""Find: from a problem, a device and a budget to trials, and from trials to a ranking. It knows no SQL or HTTP."""

from hipfind.solvers.find.candidates import (
    Candidate,
    RefusedError,
    Rejection,
    applicable,
    current,
    invoker_for,
    is_current,
    plan_for,
    refusal,
    shortlist,
)
from hipfind.solvers.find.course import TUNE_TRIALS
from hipfind.solvers.find.finder import Finder
from hipfind.solvers.find.options import Effort, FindOptions, Hint
from hipfind.solvers.find.ranking import rank, rejections, unsettled
from hipfind.solvers.find.runner import ClosedError

__all__ = [
    "TUNE_TRIALS",
    "Candidate",
    "ClosedError",
    "Effort",
    "FindOptions",
    "Finder",
    "Hint",
    "RefusedError",
    "Rejection",
    "applicable",
    "current",
    "invoker_for",
    "is_current",
    "plan_for",
    "rank",
    "refusal",
    "rejections",
    "shortlist",
    "unsettled",
]
