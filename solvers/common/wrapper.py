"""The base of solvers that let another solver work on another problem, such as one on copies in the workspace."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hipfind.kernels.device import Device
from hipfind.kernels.invoker import Arg, TensorArg, WorkspaceArg
from hipfind.solvers.plan import Step, workspace_arg
from hipfind.solvers.solver import Config, P, Solver, Space


class Wrapper(Solver[P]):
    """Its configs are those of `solver` on the inner problem."""

    def __init__(self, id: str, solver: Solver[P], file: Path | None, listed: int) -> None:
        """A plain find measures the first `listed` configs of the solver's short list."""
        self.id, self.version, self.dynamic = id, solver.version, solver.dynamic
        self.operation = solver.operation  # type: ignore[misc]
        self.takes_fused, self.last_resort = solver.takes_fused, solver.last_resort
        self.steps, self.only_fused = solver.steps, solver.only_fused
        self.files = (*solver.files, file) if file else solver.files
        self._solver, self._listed = solver, listed

    @abstractmethod
    def _inner(self, problem: P) -> P: ...

    def computes(self, problem: P) -> bool:
        return not problem.is_fused or self._solver.computes(self._inner(problem))

    def reject(self, problem: P, device: Device) -> str | None:
        return self._solver.why_inapplicable(self._inner(problem), device)

    def stands_by(self, version: int, problem: P, device: Device) -> bool:
        return version == self.version or self._solver.stands_by(version, problem, device)

    def space(self, problem: P, device: Device) -> Space:
        return self._solver.space(self._inner(problem), device)

    def prune(self, problem: P, device: Device, config: Config) -> str | None:
        return self._solver.prune(self._inner(problem), device, config)

    def accepts(self, problem: P, device: Device, config: Config) -> bool:
        return not self.why_inapplicable(problem, device) and self._solver.accepts(self._inner(problem), device, config)

    def can_run(self, problem: P, device: Device, config: Config) -> bool:
        return not self.why_inapplicable(problem, device) and self._solver.can_run(self._inner(problem), device, config)

    def shortlist(self, problem: P, device: Device) -> list[Config]:
        return self._solver.shortlist(self._inner(problem), device)[: self._listed]

    def favourites(self, problem: P, device: Device) -> list[Config]:
        return self._solver.favourites(self._inner(problem), device)[: self._listed]


def redirected(steps: Sequence[Step], places: Mapping[str, WorkspaceArg]) -> list[Step]:
    """The steps with those tensors replaced by their places in the workspace."""

    def moved(arg: Arg) -> Arg:
        if isinstance(arg, TensorArg) and arg.tensor in places:
            return workspace_arg(places[arg.tensor].workspace_offset + arg.offset_bytes)
        return arg

    return [replace(step, args=[moved(arg) for arg in step.args]) for step in steps]
