"""A parsed problem as the API and the command line show it. It imports little, so that `hipfind parse` starts fast."""

from __future__ import annotations

from typing import Any

from hipfind.solvers.problem import Problem


def spellings(problem: Problem) -> dict[str, Any]:
    return {
        "network_config": problem.network_config,
        "problem": problem.to_json(),
        "driver_command": problem.driver_command(),
        "miopen_key": problem.miopen_key(),
    }
