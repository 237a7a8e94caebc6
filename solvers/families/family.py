"""A family: the problems that differ only in their batch and image lengths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hipfind.kernels.tensor import AXIS_LETTERS, Tensor
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.linear.problem import LinearProblem, linear_lengths
from hipfind.solvers.norm.problem import RowNormProblem
from hipfind.solvers.pooling.problem import PoolingProblem, output_sizes
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.reduce.problem import ReduceProblem
from hipfind.solvers.spelling.values import joined, split_network_config

Sizes = tuple[int, ...]
"""All the lengths of a problem's x."""

_CHANNEL_AXIS = 1
_DATA_FIELDS = {"x": "x", "y": "y", "dy": "y", "dx": "dx"}
"""The tensors that grow with x: by their names in a network config, the problem's fields."""
_RULE_IN_KEY = re.compile(r"-(output_pads|pad_mode):\w+$")


def sizes_of(problem: Any) -> Sizes:
    return tuple(problem.x.lengths)


def at_other_batch(problem: Any) -> Problem | None:
    """The problem at batch 1 or, if it is there, at batch 2. Their two families cover every batch size."""
    x, y = problem.x.lengths, problem.y.lengths
    if isinstance(problem, ReduceProblem) and (len(x) < 3 or x[0] != y[0]):  # its first axis is no batch of images
        return None
    tensors = {name: tensor for name in ("x", "y", "dx") if (tensor := getattr(problem, name, None))}
    batch = 2 if x[0] == 1 else 1
    with suppress(ProblemError):
        changed = {name: replace(tensor, lengths=(batch, *tensor.lengths[1:])) for name, tensor in tensors.items()}
        other: Problem = replace(problem, **changed)
        return other if Family.of(other) and not other.unsupported() else None
    return None


class _Pattern(NamedTuple):
    """What one tensor is like in all problems of a family."""

    lengths: tuple[int | None, ...]
    """None for an open length."""
    order: tuple[int, ...]
    """The axes that are longer than 1, from the slowest to the fastest."""
    room: int | None = None
    """If it is a slice of the channels of a packed tensor, as in a concatenation, that tensor's channels."""

    def tensor(self, name: str, lengths: Sequence[int], like: Tensor) -> Tensor:
        pairs = list(zip(self.lengths, lengths, strict=False))
        if len(lengths) != len(self.lengths) or any(
            length < 2 if fixed is None else length != fixed for fixed, length in pairs
        ):
            raise ProblemError(f"{name} must be {self.text} with each * at least 2, not {joined(lengths)}")
        return _packed([fixed or length for fixed, length in pairs], self.order, like, self.room)

    @property
    def text(self) -> str:
        return "x".join(str(length or "*") for length in self.lengths)


@dataclass(frozen=True)
class Family:
    """In a reduction every axis is open, in a Linear layer all but the last, and in a row norm all but its `axes`.

    An axis of length 1 is fixed and an open one is at least 2, so that the order of the axes is never in doubt. An
    image axis that a window shrinks to 1 is fixed too.
    """

    key: str
    """The network config with * for each open length."""
    _example: Any = field(compare=False, repr=False)
    _patterns: dict[str, _Pattern] = field(compare=False, repr=False)
    _y_lengths: Callable[[Sequence[int]], Sequence[int]] = field(compare=False, repr=False)

    @classmethod
    def of(cls, problem: Any) -> Family | None:
        """None unless the tensors are packed, in any order of their axes.

        The x and the y of a convolution or a pooling may also be slices of the channels of such tensors.
        """
        slices = (problem.x, problem.y) if isinstance(problem, ConvProblem | PoolingProblem) else ()
        if not all(_is_packed(it) or (it in slices and _room(it)) for it, _ in problem.operands.values()):
            return None
        x, y = problem.x.lengths, problem.y.lengths
        if isinstance(problem, ReduceProblem):
            is_open = [length > 1 for length in x]
        elif isinstance(problem, LinearProblem):
            is_open = [length > 1 for length in x[:-1]]
        elif isinstance(problem, RowNormProblem):
            is_open = [length > 1 and axis not in problem.axes for axis, length in enumerate(x)]
        else:
            is_open = [axis != _CHANNEL_AXIS and min(x[axis], y[axis]) > 1 for axis in range(len(x))]
        patterns = {}
        for name in ("x", "y", "dx"):
            if tensor := getattr(problem, name, None):
                # The image that an adaptive pooling makes is the same at all sizes.
                growing = is_open[:1] if name == "y" and getattr(problem, "adaptive", False) else is_open
                open_axes = [axis for axis, grows in enumerate(growing) if grows]
                lengths = (None if at in open_axes and each > 1 else each for at, each in enumerate(tensor.lengths))
                patterns[name] = _Pattern(tuple(lengths), _order(tensor), _room(tensor))
        y_lengths, suffix = _output_rule(problem)
        return cls(_key(problem, patterns) + suffix, problem, patterns, y_lengths)

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self._patterns["x"].lengths) if length is None]

    def at(self, sizes: Sequence[int]) -> Problem:
        """Raises ProblemError if the family has no problem of these sizes. They may be traced integers."""
        x = self._patterns["x"].tensor("x", sizes, self._example.x)
        lengths = {"y": self._y_lengths(x.lengths), "dx": x.lengths}
        others = {
            name: pattern.tensor(name, lengths[name], getattr(self._example, name))
            for name, pattern in self._patterns.items()
            if name != "x"
        }
        problem: Problem = replace(self._example, x=x, **others)
        return problem

    def members(self, network_configs: Iterable[str]) -> list[Problem]:
        """Those of the problems that belong to the family. Only those that may are parsed."""
        spelt = re.escape(_RULE_IN_KEY.sub("", self.key)).replace(r"\*", "[0-9]+")
        pattern = re.compile(re.sub(r":(order[0-9.\\]*|\w+of[0-9]+):", ":[0-9x]+:", spelt))
        members = []
        for text in filter(pattern.fullmatch, network_configs):
            with suppress(ProblemError):
                problem = type(self._example).from_network_config(text)
                if self.at(sizes_of(problem)) == problem:
                    members.append(problem)
        return members


def _output_rule(problem: Any) -> tuple[Callable[[Sequence[int]], Sequence[int]], str]:
    """How the lengths of y follow from those of x, and what the key must add to say so."""
    if isinstance(problem, ConvProblem):
        extra = (0, 0, *problem.output_pads)

        def convolved(x: Sequence[int]) -> list[int]:
            return [length + pad for length, pad in zip(problem.least_y_lengths(tuple(x)), extra, strict=True)]

        return convolved, f"-output_pads:{joined(extra[2:])}" if any(extra) else ""
    if isinstance(problem, LinearProblem):
        return lambda x: linear_lengths(x, problem.w.lengths, stores=problem.stores), ""
    if isinstance(problem, PoolingProblem) and problem.adaptive:
        return lambda x: [*x[:2], *problem.y.lengths[2:]], ""
    if isinstance(problem, PoolingProblem):
        mode = problem.pad_mode

        def pooled(x: Sequence[int]) -> list[int]:
            return [*x[:2], *output_sizes(x[2:], problem.window, problem.pads, problem.strides, mode)]

        return pooled, "" if mode == "default" else f"-pad_mode:{mode}"
    if isinstance(problem, ReduceProblem):
        return lambda x: [1 if kept == 1 else length for length, kept in zip(x, problem.y.lengths, strict=True)], ""
    return tuple, ""


def _key(problem: Any, patterns: dict[str, _Pattern]) -> str:
    direction, fields = split_network_config(problem.network_config)
    words = [problem.operation, direction]
    for name, text in fields:
        if name in _DATA_FIELDS:
            pattern, tensor = patterns[_DATA_FIELDS[name]], getattr(problem, _DATA_FIELDS[name])
            layout = _layout_name(pattern, tensor, has_letters=not isinstance(problem, ReduceProblem | LinearProblem))
            words.append(":".join(filter(None, (name, pattern.text, layout, tensor.dtype))))
        else:
            words.append(f"{name}:{text}")
    return "-".join(words)


def _layout_name(pattern: _Pattern, tensor: Tensor, has_letters: bool) -> str:
    """As in a network config, but with the order of the axes where that would give strides."""
    if has_letters and tensor.rank in AXIS_LETTERS:
        return f"{tensor.layout}of{pattern.room}" if pattern.room else tensor.layout
    return "" if tensor.is_packed() else f"order{joined(pattern.order, '.')}"


def _order(tensor: Tensor) -> tuple[int, ...]:
    long_axes = (axis for axis, length in enumerate(tensor.lengths) if length > 1)
    return tuple(sorted(long_axes, key=lambda axis: -tensor.strides[axis]))


def _packed(lengths: Sequence[int], order: Sequence[int], like: Tensor, room: int | None = None) -> Tensor:
    strides, inner = [0] * len(lengths), 1
    for axis in reversed(order):
        strides[axis], inner = inner, inner * (room if room and axis == _CHANNEL_AXIS else lengths[axis])
    return Tensor(tuple(lengths), tuple(strides), like.dtype)


def _room(tensor: Tensor) -> int | None:
    """The channels of the packed tensor of which it is a slice. None if it has no gaps, or other ones."""
    order = _order(tensor)
    if _CHANNEL_AXIS not in order[1:] or not tensor.strides[_CHANNEL_AXIS]:
        return None
    room = tensor.strides[order[order.index(_CHANNEL_AXIS) - 1]] // tensor.strides[_CHANNEL_AXIS]
    return (
        room
        if room > tensor.lengths[_CHANNEL_AXIS] and tensor == _packed(tensor.lengths, order, tensor, room)
        else None
    )


def _is_packed(tensor: Tensor) -> bool:
    return tensor == _packed(tensor.lengths, _order(tensor), tensor)
