"""What the finder and its runner child both know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.invoker import InvokerPlan

VERIFY_THREADS, REPORT_SLOTS = 256, 32
VERIFY_PROGRAM = Program(SOURCE_ROOT / "find/verify.hip", BuildParams(THREADS=VERIFY_THREADS, SLOTS=REPORT_SLOTS))

Digests = Mapping[str, int]
"""A hash of each output's bits."""


@dataclass(frozen=True)
class Built:
    """A compiled config."""

    invoker: InvokerPlan
    codes: Mapping[str, bytes]
    compile_s: float


@dataclass(frozen=True)
class Entrant:
    """A config that has passed verification, and is to be timed."""

    built: Built
    digests: Digests | None
    """What every launch must give. None where the config does not claim to be deterministic."""
    prepared: bool = False
    """Whether the launches that prepare the weights run once beforehand, as for a caller with constant weights."""


@dataclass(frozen=True)
class Agreement:
    """What the runner has learnt by comparing results with each other. The finder keeps it, as the runner may die."""

    token: str = ""
    """Names the result that later ones are compared with. It changes whenever that is lost or replaced."""
    trouble_spots: tuple[tuple[str, int], ...] = ()
    """The output and offset of each element at which a result was wrong although its sample was right."""
    is_sampled: bool = False
    """Whether the reference covers only a part of some output."""


@dataclass(frozen=True)
class Verdict:
    wrong: str | None
    """What is wrong with the result, or None."""
    max_error: float | None = None
    digests: Digests | None = None
    damaged: bool = False
    """Whether it wrote where it must not, so that nothing else in the process can be trusted."""
    overturned: bool = False
    """Whether an earlier result that passed has now been shown to be wrong."""
    agreement: Agreement | None = None


@dataclass(frozen=True)
class Timing:
    """For each entrant, its samples, and what was wrong with one of its launches or None."""

    samples_us: list[list[float]]
    wrong: list[str | None]
    damage: str | None
    """Where one of them wrote although it must not."""
