"""Find: from a problem, a device and a budget to trials, and from trials to a ranking. It knows no SQL or HTTP."""

from hipfind.solvers.find.baseline import Baseline, torch_version
from hipfind.solvers.find.finder import Finder
from hipfind.solvers.find.options import Effort, FindOptions, Hint
from hipfind.solvers.find.proposals import (
    Proposal,
    RefusedError,
    Rejection,
    applicable,
    plan_for,
    refusal,
    shortlist,
)
from hipfind.solvers.find.ranking import rank, rejections, run_time_us, unsettled
from hipfind.solvers.find.runner import ClosedError
from hipfind.solvers.find.schedule import TUNE_TRIALS

__all__ = [
    "TUNE_TRIALS",
    "Baseline",
    "ClosedError",
    "Effort",
    "FindOptions",
    "Finder",
    "Hint",
    "Proposal",
    "RefusedError",
    "Rejection",
    "applicable",
    "plan_for",
    "rank",
    "refusal",
    "rejections",
    "run_time_us",
    "shortlist",
    "torch_version",
    "unsettled",
]
