"""Dividing problems into fifths by layer shape, so that no batch, type or direction of a held-out layer is learnt."""

from __future__ import annotations

import zlib

from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.problem import Problem

FOLDS = 5


def fold_of_key(key: FindKey) -> int:
    a, b = (key.a_channels, key.a_size), (key.b_channels, key.b_size)
    x, y = (a, b) if key.letter == "F" else (b, a)
    return _fold(x[0], y[0], x[1], key.filter)


def fold_of_problem(problem: Problem) -> int:
    """For operations other than convolution, the shape is that of the largest tensor, less its first axis."""
    if isinstance(problem, ConvProblem):
        return _fold(problem.x.lengths[1], problem.y.lengths[1], problem.x.lengths[2:], problem.w.lengths[2:])
    largest = max((operand.tensor for operand in problem.operands.values()), key=lambda tensor: tensor.elements)
    return _fold(*largest.lengths[1:])


def _fold(*shape: object) -> int:
    return zlib.crc32(repr(shape).encode()) % FOLDS
