"""A route: one family of problems in this job. It knows how often each size is called, and what runs it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from statistics import median
from typing import Any

from hipfind.torch.dispatch import native
from hipfind.torch.dispatch.launching import Kernel
from hipfind.torch.dispatch.native import PYTHON, PYTORCH
from hipfind.torch.operations.binding import Part, Sizes
from hipfind.torch.tuning.messages import IN_A_JOB, REACH, StoredBaseline, Terms, Want, size_class

TICK_S = 0.2
SAMPLES = 3
"""Of PyTorch's time, for one comparison."""
_STEADY_TICKS, _STEADY_SHARE = 3, 1 / 16
"""A size is steady once it has been called in so many ticks, with that share of the route's calls since its first."""
_FEW_SIZES, _MOST_SIZES = 8, 128
_EXPECTED_CALLS = 1000
"""Whoever compiles a graph means to run it often."""


class Patience(Enum):
    """What a call waits for, if the route has no kernel for its sizes."""

    NOTHING = auto()
    A_LOOKUP = auto()
    """Only for what is stored. Without that, the call fails."""
    A_VARIANT = auto()
    A_WINNER = auto()
    A_WINNER_IN_A_CAPTURE = auto()


@dataclass(slots=True)
class Size:
    """One problem of the route."""

    first_s: float
    route_calls_before: int
    calls: int = 0
    our_calls: int = 0
    ticks: int = 0
    last_tick: int = -1
    is_expected: bool = False
    """Whether a compiled graph has it."""
    was_untuned_in_a_compile: bool = False
    declined: str = ""
    """Why a compiled graph has left it to Inductor."""
    winner: Kernel | None = None
    baseline: StoredBaseline | None = None
    note: str = ""
    is_complete: bool = False
    """Whether another find would add nothing."""
    samples_us: list[float] = field(default_factory=list)
    samples_begun: int = 0


@dataclass(slots=True)
class _SizeClass:
    """Of the calls at sizes that are not steady."""

    example: Sizes
    calls: int = 0


class Route:
    """The router's lock guards it."""

    def __init__(self, number: int, part: Part, terms: Terms, is_compiled: bool) -> None:
        """`part` is the first call's."""
        self.number, self.part, self.terms, self.is_compiled = number, part, terms, is_compiled
        self.patience = Patience.NOTHING
        self.us_per_byte = 0.0
        """Of the device's memory at its full bandwidth."""
        self.is_met = False
        """Whether the tuner has said what is stored."""
        self.refusal: str | None = None
        self.failure, self.retry_s = "", 0.0
        self.may_time_pytorch = terms.compares and not terms.deterministic
        self.sizes: dict[Sizes, Size] = {}
        self.steady: set[Sizes] = set()
        self.settled: set[Sizes] = set()
        """Those that have a winner."""
        self.stored: set[Sizes] = set()
        """Those that the perf db has, and that have not been fetched."""
        self.variants: list[Kernel] = []
        self.calls = self.our_calls = self.refused_calls = self.size_count = 0
        self.saved_us = 0.0
        self.first_calls_us: deque[float] = deque(maxlen=5)
        """The host's time for PyTorch's latest first calls of a size."""
        self.is_changed = True
        """Since the dispatcher got its table."""
        self._first_s = time.monotonic()
        self._classes: dict[int, _SizeClass] = {}
        self._ticks_with_new_sizes, self._last_new_tick = 0, -1
        self._variant_gain_us = 0.0

    # Counting.

    def size(self, sizes: Sizes) -> Size:
        if (size := self.sizes.get(sizes)) is None:
            if len(self.sizes) >= _MOST_SIZES + len(self.settled) + len(self.steady):
                passing = [each for each in self.sizes if each not in self.steady and each not in self.settled]
                for each in passing[: _MOST_SIZES // 2]:
                    del self.sizes[each]
            size = self.sizes[sizes] = Size(time.monotonic(), self.calls)
            self.size_count += 1
        return size

    def count(self, count: native.Count, tick: int) -> bool:
        """Returns whether PyTorch ran these sizes for the first time."""
        sizes, calls = count.sizes, count.calls
        size = self.size(sizes)
        is_first = not count.is_ours and size.calls == size.our_calls
        if is_first:
            self.first_calls_us.append(count.first_us)
            self.is_changed |= sizes in self.settled
        if not size.calls and tick != self._last_new_tick:
            self._ticks_with_new_sizes, self._last_new_tick = self._ticks_with_new_sizes + 1, tick
        self.calls, size.calls = self.calls + calls, size.calls + calls
        if count.is_ours:
            self.our_calls, size.our_calls = self.our_calls + calls, size.our_calls + calls
            self.saved_us += self._gain_us(sizes, size, calls)
        if tick != size.last_tick:
            size.ticks, size.last_tick = size.ticks + 1, tick
            if sizes not in self.steady and self._is_steady(size):
                self.keep_steady(sizes)
        if sizes not in self.steady and sizes not in self.settled:
            kind = self._classes.get(size_class(sizes)) or self._classes.setdefault(
                size_class(sizes), _SizeClass(sizes)
            )
            kind.calls += calls
            kind.example = kind.example if count.is_ours else sizes
        return is_first

    def keep_steady(self, sizes: Sizes) -> None:
        self.steady.add(sizes)
        self.is_changed = True

    def drop_unsteady(self) -> None:
        if gone := {sizes for sizes in self.steady if not self._is_steady(self.sizes[sizes])}:
            self.steady -= gone
            self.is_changed = True

    def _is_steady(self, size: Size) -> bool:
        has_share = size.calls >= _STEADY_SHARE * (self.calls - size.route_calls_before)
        return size.is_expected or (size.ticks >= _STEADY_TICKS and has_share)

    def _gain_us(self, sizes: Sizes, size: Size, calls: int) -> float:
        """Where PyTorch was not timed at these sizes, only their first call counts, since that costs it the most."""
        if size.baseline and (kernel := self.candidate(sizes)) and (time_us := kernel.time_at(sizes)):
            return calls * (size.baseline.time_us - time_us)
        return self._variant_gain_us if size.calls == calls and not size.winner else 0.0

    # What runs.

    def variant(self, sizes: Sizes) -> Kernel | None:
        """Of those that fit, the one that won nearest to these sizes."""
        by_distance = sorted(self.variants, key=lambda each: each.distance(sizes))
        return next((each for each in by_distance if each.fits(sizes)), None)

    def candidate(self, sizes: Sizes) -> Kernel | None:
        """Our best kernel, whether or not it beats PyTorch."""
        size = self.sizes.get(sizes)
        return None if self.refusal else (size and size.winner) or self.variant(sizes)

    def choose(self, sizes: Sizes) -> Kernel | None:
        """None for PyTorch."""
        kernel, size = self.candidate(sizes), self.sizes.get(sizes)
        if kernel is None or not self.terms.compares:
            return kernel
        if size and size.baseline and (time_us := kernel.time_at(sizes)):
            return kernel if time_us < size.baseline.time_us else None
        return kernel if (size and size.winner) or self._is_winning(kernel) else None

    def what_to_time(self, sizes: Sizes) -> Size | Kernel | None:
        """What needs a sample of PyTorch's time at these sizes: the problem itself, or the variant for them."""
        if not self.may_time_pytorch or self.refusal:
            return None
        if sizes in self.steady:
            size = self.sizes[sizes]
            baseline = size.baseline
            is_own = baseline and baseline.library == self.terms.library
            # The tuner's own baseline is the library at its best, so what beats that needs no other.
            is_beaten = baseline and not baseline.library.startswith(IN_A_JOB) and self.choose(sizes)
            return None if is_own or is_beaten or size.samples_begun >= SAMPLES else size
        variant = None if sizes in self.settled else self.variant(sizes)
        return variant if variant and self._is_on_trial(variant) else None

    def add_variant(self, variant: Kernel) -> None:
        self.variants = [*(each for each in self.variants if each.id != variant.id), variant]
        # The host's time alone can show that PyTorch is slower, as it mostly is at a size that is new to it.
        if variant.pytorch_us is None and variant.time_us and (host_us := self._first_call_us):
            variant.pytorch_us = host_us if host_us > variant.time_us else None
        self.weigh_variants()

    @property
    def _first_call_us(self) -> float | None:
        return median(self.first_calls_us) if len(self.first_calls_us) >= SAMPLES else None

    def weigh_variants(self) -> None:
        gains = [it.pytorch_us - it.time_us for it in self.variants if it.pytorch_us and it.time_us]
        self._variant_gain_us, self.is_changed = max(median(gains or [0.0]), 0.0), True

    def _is_on_trial(self, variant: Kernel) -> bool:
        """A job that has not needed PyTorch for this route is not made to pay for its first calls."""
        return self.may_time_pytorch and variant.pytorch_us is None and self.calls > self.our_calls

    def _is_winning(self, variant: Kernel) -> bool:
        if variant.pytorch_us is None or variant.time_us is None or not self.terms.compares:
            return not self._is_on_trial(variant)
        return variant.time_us < variant.pytorch_us

    def is_handing_over(self, sizes: Sizes) -> bool:
        """Whether PyTorch is to take over sizes that it has not run. Its first call must not be in a capture."""
        size = self.sizes.get(sizes)
        return bool(size and 0 < size.our_calls == size.calls and not self.choose(sizes))

    def is_tuned(self, sizes: Sizes) -> bool:
        size = self.sizes.get(sizes)
        return bool(size and size.is_complete and (size.baseline or size.note or not self.terms.compares))

    def table(self) -> bytes:
        """As the C++ `Route` reads it."""
        kernels: dict[Kernel, int] = {}

        def number(kernel: Kernel | None) -> int:
            return PYTORCH if kernel is None else kernels.setdefault(kernel, len(kernels))

        by_sizes = dict.fromkeys(self.stored, PYTHON)
        for sizes in (self.steady | self.settled) - self.stored:
            kernel = self.choose(sizes)
            may_wait = self.patience is Patience.A_WINNER or (self.patience is not Patience.NOTHING and not kernel)
            needs_python = self.what_to_time(sizes) or self.is_handing_over(sizes)
            by_sizes[sizes] = PYTHON if needs_python or (may_wait and not self.is_tuned(sizes)) else number(kernel)
        variants: list[tuple[Any, ...]] = []
        for each in () if self.patience is Patience.A_WINNER else self.variants:
            choice = PYTHON if self._is_on_trial(each) else number(each if self._is_winning(each) else None)
            variants.append((number(each), choice, float(prod(each.sizes))))
        otherwise = PYTORCH if self.patience is Patience.NOTHING else PYTHON
        if self.refusal:
            return native.flat([[], [], [], PYTORCH])
        exact = [(list(sizes), choice) for sizes, choice in by_sizes.items()]
        return native.flat([[each.for_table() for each in kernels], exact, variants, otherwise])

    # What to tune.

    def wants(self) -> Iterator[Want]:
        """All that is not tuned yet. Where sizes keep changing, only the steady ones are wanted by themselves."""
        if self.refusal or self.terms.deterministic:
            return
        now_s = time.monotonic()
        for sizes in self.sizes if self.size_count <= _FEW_SIZES else self.steady:
            size = self.sizes[sizes]
            if (size.calls or size.is_expected) and not self.is_tuned(sizes):
                want = self.want(sizes)
                is_timed = size.baseline or not self.may_time_pytorch or not size.calls
                is_ripe = bool(sizes in self.steady and is_timed and not size.is_complete)
                calls_per_s = max(size.calls, size.is_expected * _EXPECTED_CALLS) / max(now_s - size.first_s, 1.0)
                want = want._replace(calls_per_s=calls_per_s, is_ripe=is_ripe)
                # Only a product's static kernels are much faster, and a family's find costs a tenth as much.
                family_first = self.part.operation not in ("conv", "linear") and self.patience is not Patience.A_WINNER
                if is_ripe and family_first and not (self.candidate(sizes) or self.failure):
                    yield want._replace(is_family=True)
                    want = want._replace(is_ripe=False)
                yield want
        is_varied = self._ticks_with_new_sizes >= _STEADY_TICKS
        for kind in self._classes.values():
            variant = self.variant(kind.example)
            if not variant or variant.distance(kind.example) > REACH:
                is_ours = variant and self._is_winning(variant)
                time_us = variant.time_at(kind.example) if variant and is_ours else median(self.first_calls_us or [0])
                calls_per_s = kind.calls / max(now_s - self._first_s, 1.0)
                want = Want(self.number, kind.example, True, calls_per_s, time_us, is_ripe=is_varied)
                yield want._replace(first_call_us=self._first_call_us)

    def want(self, sizes: Sizes) -> Want:
        """For that very problem."""
        size, kernel = self.size(sizes), self.choose(sizes)
        time_us = kernel.time_at(sizes) if kernel else size.baseline and size.baseline.time_us
        return Want(self.number, sizes, False, time_us=time_us)
