"""The operator `hipfind::sequence`, which makes many calls for one crossing from Python.

Its `calls` are JSON, so that they come back with a graph from Inductor's cache. A *slot* holds one of its inputs or,
counting on from those, one of its calls' results.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipfind.torch.dispatch import hooks, native
from hipfind.torch.operations.binding import Binding

MOST_RESULTS = 8
"""Of a sequence that writes to some of its inputs. Inductor lets no such operator return a list."""


class Kind(IntEnum):
    """Of an argument, as in sequence.hpp."""

    NONE = 0
    BOOL = 1
    INTEGER = 2
    REAL = 3
    TEXT = 4
    INTEGERS = 5
    SLOT = 6
    SLOTS = 7
    REALS = 8


class OperatorCall(NamedTuple):
    operator: str
    """Such as `aten::slice.Tensor`."""
    arguments: Sequence[tuple[Kind, Any]]
    """All of them, in order. A tensor is given as a list of one slot."""
    last_uses: Sequence[int]
    """The slots that nothing reads after this call. Their memory is free for the next."""


def as_text(calls: Sequence[OperatorCall], outputs: Sequence[int]) -> str:
    return json.dumps([calls, outputs], separators=(",", ":"))


@lru_cache(maxsize=1024)
def _read(text: str) -> tuple[list[OperatorCall], list[int]]:
    calls, outputs = json.loads(text)
    return [OperatorCall(*call) for call in calls], outputs


def _in_python(inputs: Sequence[Tensor], text: str) -> list[Any]:
    """For tracing, for a first call, and where there is no dispatcher."""
    calls, outputs = _read(text)
    slots: list[Any] = list(inputs)

    def argument(kind: Kind, given: Any) -> Any:
        return slots[given[0]] if kind == Kind.SLOT else [slots[at] for at in given] if kind == Kind.SLOTS else given

    for call in calls:
        namespace, _, name = call.operator.partition("::")
        name, _, overload = name.partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        results = operator(*(argument(*each) for each in call.arguments))
        slots += results if isinstance(results, tuple) else [] if results is None else [results]
        del results
        for slot in call.last_uses:
            slots[slot] = None
    return [slots[slot] for slot in outputs]


def _writing_in_python(written: Sequence[Tensor], inputs: Sequence[Tensor], text: str) -> tuple[Any, ...]:
    results = _in_python([*written, *inputs], text)
    return *results, *[None] * (MOST_RESULTS - len(results))


def _flat(text: str) -> bytes:
    """As the C++ `Sequence` reads it."""

    def argument(kind: Kind, given: Any) -> tuple[Any, ...]:
        return (kind,) if kind == Kind.NONE else (kind, list(given.encode()) if kind == Kind.TEXT else given)

    def call(operator: str, arguments: Sequence[Any], last_uses: Sequence[int]) -> tuple[Any, ...]:
        name, _, overload = operator.partition(".")
        return list(name.encode()), list(overload.encode()), [argument(*each) for each in arguments], last_uses

    calls, outputs = _read(text)
    return native.flat([[call(*each) for each in calls], outputs])


def _first_call(_: Binding, in_python: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if native.library:
        native.library.keep_sequence(arguments[-1].encode(), _flat(arguments[-1]))
    return in_python(*arguments)


_library = torch.library.Library("hipfind", "FRAGMENT")
_library.define("sequence(Tensor[] inputs, str calls) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
_library.impl("sequence", _in_python, "CompositeExplicitAutograd")
torch.library.register_fake("hipfind::sequence", _in_python, lib=_library)
sequence = torch.ops.hipfind.sequence.default
_library.define(
    f"sequence.writing(Tensor(a!)[] written, Tensor[] inputs, str calls) -> ({', '.join(['Tensor'] * MOST_RESULTS)})",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("sequence.writing", _writing_in_python, "CompositeExplicitAutograd")
torch.library.register_fake("hipfind::sequence.writing", _writing_in_python, lib=_library)
writing_sequence = torch.ops.hipfind.sequence.writing
"""Its first slots hold the tensors that it writes to. The results that it does not need are None."""
_BINDINGS = [Binding(each.name(), describe=lambda *_: None) for each in (sequence, writing_sequence)]
hooks.install(_BINDINGS, ("CPU", "CUDA"), _first_call)
