"""An operation as one object: its problem, reference, solvers and examples, and MIOpen's spellings if it has any."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hipfind.solvers.problem import Problem
from hipfind.solvers.spelling.driver_line import DriverLine

if TYPE_CHECKING:
    from torch import Tensor

    from hipfind.solvers.common.baseline import Peer
    from hipfind.solvers.common.reference import Reference
    from hipfind.solvers.solver import Solver

P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class MiopenSpellings(Generic[P]):
    base_starts: tuple[str, ...]
    """How the operation's MIOpenDriver base commands start, such as `bnorm` for `bnormfp16`."""
    read_line: Callable[[DriverLine], list[P]]
    """Gives one problem for each direction that the line names."""
    write_line: Callable[[P], str | None]
    """Gives None where no line can express the problem."""
    write_key: Callable[[P], str | None] | None = None


@dataclass(frozen=True)
class Operation(Generic[P]):
    """Its other parts are modules beside that of its problem. They load on first use, so that parsing starts fast.

    Several operations may share those modules, and `EXAMPLES` then goes by operation.
    """

    problem: type[P]
    miopen: MiopenSpellings[P] | None = None

    @property
    def name(self) -> str:
        return self.problem.operation

    @property
    def solvers(self) -> Sequence[Solver[P]]:
        """The built-in ones."""
        return tuple(each for each in self._module("solvers").SOLVERS if each.operation == self.name)

    def with_fused_form(self, plug_in: Solver[P]) -> list[Solver[P]]:
        """A plug-in and the operation's wrapper, which lets it serve the steps that it does not compute."""
        wrapper = getattr(self._module("solvers"), "FUSING_WRAPPER", None)
        return [plug_in, wrapper(plug_in)] if wrapper else [plug_in]

    @property
    def examples(self) -> Sequence[str]:
        """Small, awkward problem spellings which between them reach every built-in solver."""
        examples = self._module("examples").EXAMPLES
        return tuple(examples[self.name] if isinstance(examples, Mapping) else examples)

    def reference(self, problem: P) -> Reference:
        reference: Reference = self._module("reference").REFERENCE(problem)
        return reference

    def baseline(self, problem: P, tensors: Mapping[str, Tensor]) -> Peer:
        """PyTorch's way of computing the problem on those tensors. It imports PyTorch."""
        peer: Peer = self._module("baseline").peer(problem, tensors)
        return peer

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.problem.__module__.rpartition('.')[0]}.{name}")


AnyOperation = Operation[Any]
