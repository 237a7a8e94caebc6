"""From any of the three spellings (an MIOpenDriver line, a network config, a JSON object) to problems.

An MIOpen find-db key is read too, as the untransposed convolution that has that key.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from hipfind.solvers.conv.fused_driver import note_on
from hipfind.solvers.conv.miopen_key import FIND_KEY, FindKey
from hipfind.solvers.operations import problem_class, read_driver_line
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.spelling.driver_line import DriverLine
from hipfind.solvers.spelling.values import MAX_ELEMENTS, shown

Spelling = str | Mapping[str, Any]

MAX_TEXT_CHARS = 16_384
NETWORK_CONFIG = re.compile(r"([a-z]+)-[a-z_]+(?:-\S*)?")


def parse_problems(spelling: Spelling) -> list[Problem]:
    """One problem for each direction that the spelling names. JSON may come as text. Raises only ProblemError."""
    try:
        problems = _from_text(spelling) if isinstance(spelling, str) else [_from_json(spelling)]
    except ProblemError:
        raise
    except ValueError as error:  # a Tensor's refusal
        raise ProblemError(str(error)) from None
    for problem in problems:
        for name, (tensor, _) in problem.operands.items():
            if tensor.elements > MAX_ELEMENTS:
                raise ProblemError(f"{name} has {tensor.elements} elements, and the limit is 2^48")
    return problems


def parse_problem(spelling: Spelling) -> Problem:
    """The one problem that the spelling names."""
    problems = parse_problems(spelling)
    if len(problems) > 1:
        directions = ", ".join(problem.direction for problem in problems)
        raise ProblemError(
            f"the line names {len(problems)} problems ({directions}): choose one with -F 1 (forward), -F 2 (backward)"
            " or, for a convolution's weights, -F 4, or pass one of the network configs that parse gives for the line"
        )
    return problems[0]


def notes_on(spelling: Spelling) -> list[str]:
    """What a user should know about how a spelling was read. It must be one that `parse_problems` accepts."""
    if not isinstance(spelling, str) or " -" not in spelling or spelling.lstrip("\ufeff \t\r\n").startswith("{"):
        return []
    notes = (note_on(line) for line in DriverLine.read_all(spelling.lstrip("\ufeff")))
    return list(dict.fromkeys(filter(None, notes)))


def _from_text(text: str) -> list[Problem]:
    if len(text) > MAX_TEXT_CHARS:
        raise ProblemError(f"the problem has {len(text)} characters, and the limit is {MAX_TEXT_CHARS}")
    text = text.lstrip("\ufeff").strip()
    if not text:
        raise ProblemError("the problem is empty: give an MIOpenDriver line, a network config or a JSON object")
    if text.startswith("{"):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ProblemError(f"the problem is not valid JSON: {error}") from None
        return [_from_json(value)]
    if match := NETWORK_CONFIG.fullmatch(text):
        return [problem_class(match[1]).from_network_config(text)]
    if FIND_KEY.fullmatch(text):
        return [FindKey.read(text).problem()]
    return [problem for line in DriverLine.read_all(text) for problem in read_driver_line(line)]


def _from_json(value: object) -> Problem:
    if not isinstance(value, Mapping):
        raise ProblemError(f"a problem is an MIOpenDriver line, a network config or a JSON object, not {shown(value)}")
    return problem_class(value.get("operation")).from_json(value)
