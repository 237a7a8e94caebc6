"""A parsed problem as the API and the command line show it. It imports little, so that `hipfind parse` starts fast."""

from __future__ import annotations

from typing import Any

from hipfind.solvers.operations import driver_command, miopen_key
from hipfind.solvers.problem import Problem


def spellings(problem: Problem) -> dict[str, Any]:
    return {
        "network_config": problem.network_config,
        "problem": problem.to_json(),
        "driver_command": driver_command(problem),
        "miopen_key": miopen_key(problem),
    }
