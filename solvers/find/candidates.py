"""Former names, until their last users have moved to `proposals`."""

from hipfind.solvers.find.proposals import Proposal as Candidate
from hipfind.solvers.find.proposals import propose as candidate

__all__ = ["Candidate", "candidate"]
