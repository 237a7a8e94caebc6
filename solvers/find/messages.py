"""What the finder and its runner child both know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.invoker import Invoker

VERIFY_THREADS = 256
VERIFY_PROGRAM = Program(SOURCE_ROOT / "find/verify.hip", BuildParams(THREADS=VERIFY_THREADS))


@dataclass(frozen=True)
class Built:
    """A compiled proposal."""

    invoker: Invoker
    codes: Mapping[str, bytes]
    compile_s: float


@dataclass(frozen=True)
class Verdict:
    wrong: str | None
    """What is wrong with the result, or None."""
    max_error: float | None = None
    damaged: bool = False
    """Whether it wrote where it must not, so that nothing else in the process can be trusted."""
    overturned: bool = False
    """Whether an earlier result that passed has now been shown to be wrong."""
