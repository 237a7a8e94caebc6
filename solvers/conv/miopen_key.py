"""MIOpen's find-db and perf-db keys for convolutions.

A key describes a first tensor A and a second tensor B: x and y in the forward direction, y and x in the other two. It
leaves out whether the problem is transposed, and in all but the newest releases the tensors' strides, so several
problems can share one.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.conv.geometry import Direction, output_length
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import joined, make_tensor, shown

LETTERS: dict[Direction, str] = {"forward": "F", "backward_data": "B", "backward_weights": "W"}
DIRECTION_OF = {letter: direction for direction, letter in LETTERS.items()}
AS_3D = {"NCHW": "NCDHW", "NHWC": "NDHWC"}
"""MIOpen's older files give 3D problems these 2D names."""
_TF32 = "_cxTF32"
_TYPE_NAME = re.compile("FP16|FP32|FP64|BF16|FP8|BF8|INT8|INT32|INT64")

_N = "[0-9]{1,15}"
_TYPES = "[A-Z][A-Z0-9]{1,23}"
_SUFFIX = "[A-Za-z0-9_.+-]{1,400}"
FIND_KEY = re.compile(
    rf"({_N})-({_N}(?:-{_N}){{1,2}})-({_N}(?:x{_N}){{1,2}})-({_N})-({_N}(?:-{_N}){{1,2}})-({_N})"
    + rf"-({_N}(?:x{_N}){{1,2}})" * 3
    + rf"-({_N})-([NCDHWc]{{4,6}}(?:(?:-[NCDHWc]{{4,6}}){{2}})?)-({_TYPES})-([FBW])"
    + rf"(?:_g({_N}))?((?:_c[iwo]{_TYPES}){{0,3}})(_{_SUFFIX})?"
)
PERF_KEY = re.compile(rf"[23](?:x{_N}){{20}}x[NCDHWc]{{4,6}}x{_TYPES}x[FBW](?P<suffix>[x_]{_SUFFIX})?")
_STRIDES = rf"_s([iow])_({_N}(?:-{_N}){{3,4}})"
_KNOWN_SUFFIX = re.compile(rf"({_TF32})?(?:{_STRIDES}){{0,3}}")


class FindKey(NamedTuple):
    """A find-db key's fields as written. Shipped keys exist whose sizes contradict one another, so none is derived."""

    a_channels: int
    a_size: tuple[int, ...]
    filter: tuple[int, ...]
    b_channels: int
    b_size: tuple[int, ...]
    batch: int
    pads: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    bias: int
    layout: str
    """One name, or those of A, w and B joined by hyphens."""
    types: str
    """One name, or those of A, w and B run together."""
    letter: str
    groups: int = 1
    casts: str = ""
    suffix: str = ""
    """The rest: `_cxTF32`, the strides of tensors that have gaps, or something that a later MIOpen has added."""

    @classmethod
    def read(cls, text: str) -> FindKey:
        match = FIND_KEY.fullmatch(text)
        if match is None or not match[2].count("-") == match[3].count("x") == match[5].count("-"):
            raise ProblemError(f"{shown(text)} is not an MIOpen convolution key")
        # The pattern's groups are the fields, in order. One that is absent keeps its default.
        texts = zip(cls._fields, match.groups(), strict=True)
        return cls(**{name: _READERS[name](text) for name, text in texts if text is not None})

    def __str__(self) -> str:
        first = (self.a_channels, *self.a_size, joined(self.filter), self.b_channels, *self.b_size, self.batch)
        options = map(joined, (self.pads, self.strides, self.dilations))
        fields = (*first, *options, self.bias, self.layout, self.types, self.letter)
        groups = f"_g{self.groups}" if self.groups != 1 else ""
        return "-".join(map(str, fields)) + groups + self.casts + self.suffix

    @property
    def perf_key(self) -> str:
        """The perf-db key. It lacks B's size, so strided backward problems of several sizes share one."""

        def depth_last(values: tuple[int, ...], depth: int) -> tuple[int, ...]:
            return *values[-2:], values[0] if len(values) == 3 else depth

        numbers = (
            *(len(self.filter), self.a_channels, *depth_last(self.a_size, 1), *depth_last(self.filter, 1)),
            *(self.b_channels, self.batch, *depth_last(self.pads, 0), *depth_last(self.strides, 0)),
            *(*depth_last(self.dilations, 0), self.bias, self.groups),
        )
        suffix = re.sub(_STRIDES, "", self.suffix).replace(_TF32, "xTF32")
        return f"{joined(numbers)}x{self.layout.partition('-')[0]}x{self.types}x{self.letter}{suffix}"

    @property
    def all_pads(self) -> tuple[int, ...]:
        """The oldest 3D keys leave out the depth's. It is then taken as the least that gives the output's depth."""
        if (len(self.filter), len(self.pads), len(self.strides), len(self.dilations)) != (3, 2, 3, 3):
            return self.pads
        x, y = (self.a_size[0], self.b_size[0])[:: 1 if self.letter == "F" else -1]
        lacking = (y - 1) * self.strides[0] + 1 - output_length(x, self.filter[0], 0, 1, self.dilations[0])
        return max(-(-lacking // 2), 0), *self.pads

    def problem(self) -> ConvProblem:
        """The untransposed problem with this key. Raises ProblemError where the key's sizes disagree."""
        layouts = [AS_3D.get(name, name) if len(self.filter) == 3 else name for name in self.layout.split("-") * 3]
        names = _TYPE_NAME.findall(self.types)
        casts = dict(re.findall(r"_c([iwo])([A-Z0-9]+)", self.casts))
        if (
            "".join(names) != self.types
            or len(names) not in (1, 3)
            or not all(map(_TYPE_NAME.fullmatch, casts.values()))
        ):
            raise ProblemError(f"the key has an unknown type in {shown(self.types + self.casts)}")
        if "c" in self.layout:
            raise ProblemError("the key has a vectorised layout, and does not tell its vector length")
        if not _KNOWN_SUFFIX.fullmatch(self.suffix):
            raise ProblemError(f"the key ends in {shown(self.suffix)}, whose meaning hipfind does not know")
        if self.groups < 1:
            raise ProblemError("the key has a group count of 0")
        a_type, w_type, b_type = (DType(name.lower()) for name in (names * 3)[:3])
        strides = {which: _numbers(text) for which, text in re.findall(_STRIDES, self.suffix)}

        def tensor(name: str, which: str, lengths: tuple[int, ...], dtype: DType) -> Tensor:
            layout = None if which in strides else layouts["iwo".index(which)]
            return make_tensor(name, lengths, dtype, layout, strides.get(which))

        a = tensor("the first tensor", "i", (self.batch, self.a_channels, *self.a_size), a_type)
        b = tensor("the second tensor", "o", (self.batch, self.b_channels, *self.b_size), b_type)
        x, y, order = (a, b, "iwo") if self.letter == "F" else (b, a, "owi")
        w = tensor("w", "w", (y.lengths[1], x.lengths[1] // self.groups, *self.filter), w_type)
        x_cast, w_cast, y_cast = (DType(casts[which].lower()) if which in casts else None for which in order)
        return ConvProblem(
            *(DIRECTION_OF[self.letter], x, w, y, self.all_pads, self.strides, self.dilations, self.groups),
            x_cast=x_cast,
            w_cast=w_cast,
            y_cast=y_cast,
            math="tf32" if self.suffix.startswith(_TF32) else "exact",
            stated_layout=layouts[0],
        )


def keys_of(problem: ConvProblem) -> list[FindKey]:
    """The problem's key, then those of the other layouts that fit its tensors.

    There are none if it is fused, or if MIOpen lacks its types.
    """
    letter, step = LETTERS[problem.geometry.direction], _step(problem)
    a, w, b = (problem.x, problem.w, problem.y)[::step]
    types = [tensor.dtype.name for tensor in (a, w, b)]
    cast_types = (problem.x_cast, problem.w_cast, problem.y_cast)[::step]
    casts = {which: dtype.name for which, dtype in zip("iwo", cast_types, strict=True) if dtype}
    if problem.is_fused or not all(map(_TYPE_NAME.fullmatch, [*types, *casts.values()])):
        return []
    suffix = "c" if problem.vector_length > 1 else ""
    choices: list[tuple[str, ...]] = [(name,) * 3 for name in problem.shared_layouts] or [problem.layouts[::step]]
    layouts = ["-".join(name + suffix for name in names) for names in choices]
    return [
        FindKey(
            *(a.lengths[1], a.lengths[2:], w.lengths[2:], b.lengths[1], b.lengths[2:], a.lengths[0]),
            *(problem.pads, problem.strides, problem.dilations, 0),
            layout={"NCHW-NCHW-NCHW": "NCHW", "NCDHW-NCDHW-NCDHW": "NCDHW"}.get(layout, layout),
            types=types[0] if len(set(types)) == 1 else "".join(types),
            letter=letter,
            groups=problem.groups,
            casts="".join(f"_c{which}{name}" for which, name in casts.items()),
            suffix=_TF32 if problem.math == "tf32" else "",
        )
        for layout in layouts
    ]


def forms_of(problem: ConvProblem, key: FindKey) -> list[FindKey]:
    """One of the problem's keys as each release of MIOpen writes it, the most exact first."""
    a, w, b = (problem.x, problem.w, problem.y)[:: _step(problem)]
    gapped = {which: tensor for which, tensor in zip("iow", (a, b, w), strict=True) if tensor.span != tensor.elements}
    strides = "".join(f"_s{which}_{joined(tensor.strides, '-')}" for which, tensor in gapped.items())
    return list(dict.fromkeys([key._replace(suffix=key.suffix + strides), *older_forms(key)]))


def older_forms(key: FindKey) -> list[FindKey]:
    """The key itself, then with a layout that all tensors share written once, then as the oldest 3D keys have it."""
    names = set(key.layout.split("-"))
    if len(names) > 1:
        return [key]
    forms = [key, key._replace(layout=names.pop())]
    if forms[-1].layout == "NCDHW":
        labelled = key._replace(layout="NCHW")
        padless = labelled._replace(pads=key.pads[1:])
        forms += [labelled, padless] if padless.all_pads == key.pads else [labelled]
    return forms


def _step(problem: ConvProblem) -> int:
    """1 where a key's tensors are x, w and y in this order, and -1 where they are y, w and x."""
    return 1 if (problem.geometry.direction == "forward") != problem.transposed else -1


def write_key(problem: ConvProblem) -> str | None:
    return next((str(key) for key in keys_of(problem)), None)


@lru_cache(maxsize=4096)
def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.replace("-", "x").split("x")))


_READERS: dict[str, Callable[[str], Any]] = {
    name: _numbers if kind == tuple[int, ...] else kind for name, kind in get_type_hints(FindKey).items()
}
