"""What a job and its tuner tell each other. Both name a route by its number, and a problem of it by its sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from hipfind.torch.settings import TorchSettings

Sizes = tuple[int, ...]
REACH = 4
"""A variant is the winner for sizes with up to this many times more, or fewer, elements than where it won."""
IN_A_JOB = "as a job ran it"
"""How the `library` of a baseline starts if a job timed it on its own calls."""
BACKEND_VARIABLE = "HIPFIND_TUNER_BACKEND"
"""It tells a tuner, before any message, which back end the job's PyTorch was built for."""


def size_class(sizes: Sizes) -> int:
    """Sizes of one class differ in their elements by less than REACH."""
    return prod(sizes).bit_length() // 2


class Terms(NamedTuple):
    """What, besides the problem, decides which kernel should run."""

    compares: bool
    """Whether PyTorch may run the problem."""
    deterministic: bool
    constant_weights: bool
    library: str
    """PyTorch's settings that steer the vendor's library, as the `library` of a baseline."""


class Want(NamedTuple):
    """Tuning that would help."""

    route: int
    sizes: Sizes
    is_family: bool
    """Whether it is for all sizes near these."""
    calls_per_s: float = 0.0
    time_us: float | None = None
    """What one call costs now."""
    is_ripe: bool = True
    """Whether the job has shown that it goes on making such calls."""
    needs_baseline: bool = False
    first_call_us: float | None = None
    """For a family, what PyTorch's call of a new size costs the host."""

    @property
    def key(self) -> tuple[int, Sizes | int]:
        return self.route, size_class(self.sizes) if self.is_family else self.sizes


# From the job.


class BuildDispatcher(NamedTuple):
    bundle: str | None


class Start(NamedTuple):
    settings: TorchSettings
    selector: str
    import_path: Sequence[str]
    environment: Mapping[str, str]
    """As it is now. The job may have changed it since the tuner started."""


class Meet(NamedTuple):
    """A new route. The tuner answers with Met."""

    route: int
    problem: Mapping[str, Any]
    operands: Mapping[str, Mapping[str, Any]]
    """The tensors that the job would pass, for the tuner to check."""
    terms: Terms


class LookUp(NamedTuple):
    route: int
    sizes: Sizes


class JobState(NamedTuple):
    """It replaces the one before."""

    wants: Sequence[Want]
    elapsed_s: float
    saved_s: float
    free_bytes: int
    is_idle: bool
    """Whether the job is not using the device, as while it compiles."""
    is_aside: bool = False
    """Whether hipfind does not see the job's calls just now, and so cannot pause it."""


class Hurry(NamedTuple):
    """The job waits for these. The tuner answers with Done."""

    ticket: int
    wants: Sequence[Want]


class OwnBaseline(NamedTuple):
    route: int
    sizes: Sizes
    time_us: float


class VariantBaseline(NamedTuple):
    """What PyTorch takes at the sizes where a variant won."""

    route: int
    variant: str
    pytorch_us: float


class Paused(NamedTuple):
    queued_s: float
    """How long the device took to finish the job's queued work."""


class Finish(NamedTuple):
    pass


# From the tuner.


class Verified(NamedTuple):
    """A verified invoker with its code."""

    id: str
    solver: str
    invoker_json: str
    codes: Mapping[str, bytes]
    sizes: Sizes
    time_us: float | None
    pytorch_us: float | None = None


class StoredBaseline(NamedTuple):
    time_us: float
    bare_time_us: float | None
    library: str


class Result(NamedTuple):
    """What the perf db has for one problem."""

    route: int
    sizes: Sizes
    winner: Verified | None
    baseline: StoredBaseline | None = None
    note: str = ""
    """Why there is no baseline."""
    is_complete: bool = False


class Met(NamedTuple):
    route: int
    refusal: str | None = None
    """Why no problem of the route can ever have a kernel."""
    stored_sizes: Sequence[Sizes] = ()
    us_per_byte: float = 0.0


class Variants(NamedTuple):
    route: int
    variants: Sequence[Verified]
    took_s: float | None = None
    """For one that was found just now."""


class Failed(NamedTuple):
    want: Want
    reason: str
    retry_in_s: float
    """Infinite where nothing went wrong, and the problem is just not one to tune here."""


class Done(NamedTuple):
    ticket: int


class Trouble(NamedTuple):
    text: str


class SliceWanted(NamedTuple):
    pass


class SliceOver(NamedTuple):
    pass


class Dispatcher(NamedTuple):
    code: bytes | None
    cause: str = ""
    """Why there is none."""
