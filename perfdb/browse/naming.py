"""The problems that a search names outright: by a spelling, or by the key that MIOpen would give them."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache

import sqlalchemy as sa

from hipfind.perfdb.db.tables import OWN_LIBRARY, problems, results
from hipfind.solvers.operations import miopen_key
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.problem import ProblemError

_SPELLING = re.compile(r"\{|(?<!\w)--?[A-Za-z]|^\S+-\S+$")
"""JSON, a flag, or one word with a hyphen. A base command alone would be read as MIOpenDriver's default problem."""
_KEY = re.compile(r"(?![\dx]+$)(?=(?:\D*\d){8})[\w.+-]{20,}")
"""Every operation's key is one long word, with more digits than a solver's name and more than a shape in it."""


def named_problems(connection: sa.Connection, text: str) -> tuple[list[str], str | None]:
    """Their network configs, or else why text that looks like a spelling is none."""
    text = text.lstrip("\ufeff").strip()
    keyed = _measured_with_key(connection, text) if _KEY.fullmatch(text) else []
    if not _SPELLING.search(text):
        return keyed, None
    try:
        spelt = [problem.network_config for problem in parse_problems(text)]
    except ProblemError as error:
        return keyed, None if keyed else str(error)
    if keyed:  # the problem that a key is read as need not be the one that the user saw it on
        stored = sa.select(problems.c.network_config).join(results).where(problems.c.network_config.in_(spelt))
        spelt = list(connection.scalars(stored))
    return list(dict.fromkeys(spelt + keyed)), None


def _measured_with_key(connection: sa.Connection, key: str) -> list[str]:
    """A key loses information, and only a convolution's can be read back, so every problem is asked for its own."""
    measured = sa.select(problems.c.network_config).join(results).where(results.c.library == OWN_LIBRARY)
    return sorted(name for name in set(connection.scalars(measured)) if _key_of(name) == key)


@lru_cache(maxsize=2**17)
def _key_of(network_config: str) -> str | None:
    with suppress(ProblemError):
        return miopen_key(parse_problem(network_config))
    return None
