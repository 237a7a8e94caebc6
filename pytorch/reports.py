"""What ran for each layer that this process has met, and the table that shows it."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hipfind.kernels.errors import HipfindError

if TYPE_CHECKING:
    from hipfind.torch.dispatch.route import Route
    from hipfind.torch.operations.binding import Part, Sizes

PYTORCH = "pytorch"
_HEADINGS = ("share", "calls", "us", "PyTorch us", "layer", "ran")
_REFUSED = "a tensor was misaligned for the kernel, or the kernel could not be launched"
_NEVER_TAKEN = "hipfind does not take attention, element-wise operations or, in eager mode, Linear layers."
_MOST_WORKLOAD_SIZES = 16


@dataclass
class ReportRow:
    """One problem that keeps coming back, or else all the other sizes of its family together."""

    title: str
    calls: int
    ran: str = PYTORCH
    """A solver's id, or `pytorch`."""
    reason: str = ""
    """Why PyTorch ran, or how the solver was chosen."""
    time_us: float | None = None
    """Of hipfind's best kernel, whether it ran or not."""
    baseline_us: float | None = None
    sizes: int = 1
    """About how many sizes it stands for. The times are then those of the measured size nearest to the latest."""
    _spell: Callable[[], str | None] = field(default=lambda: None, repr=False, compare=False)

    @cached_property
    def network_config(self) -> str:
        """For a call that is no problem of hipfind's, such as one on an empty batch, its title."""
        return self._spell() or self.title

    @property
    def is_problem(self) -> bool:
        return self.network_config != self.title

    @property
    def total_us(self) -> float:
        """The calls times the measured time of what ran. 0 where there is none."""
        return self.calls * ((self.baseline_us if self.ran == PYTORCH else self.time_us) or 0.0)


class Report:
    """The rows as they are now, by share of time. `str` gives the table."""

    def __init__(self) -> None:
        self.rows: list[ReportRow] = []
        self.saved_s = 0.0
        """The calls on hipfind's kernels, each times its measured lead over PyTorch."""
        self.tuning_s = 0.0
        """What the job has lost to tuning, in waits, in pauses and in timing PyTorch."""
        self._problems: list[tuple[Part, Sizes, int]] = []
        self._left_alone: list[ReportRow] = []
        self._notes: list[str] = []
        if "hipfind.torch.dispatch.tally" in sys.modules:
            self._read()

    @property
    def workload(self) -> str:
        """JSON Lines, as `hipfind tune` and `hipfind bundle` read them. A family has its most frequent sizes."""
        calls: Counter[str | None] = Counter()
        for part, sizes, count in self._problems:
            calls[_network_config(part, sizes)] += count
        lines = ({"problem": name, "calls": max(count, 1)} for name, count in calls.items() if name)
        return "".join(json.dumps(line) + "\n" for line in lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the workload."""
        Path(path).write_text(self.workload, encoding="utf-8")

    def table(self, most_rows: int | None = None) -> str:
        if not self.rows:
            return f"{_speaker()}: no convolution, norm, pooling or large reduction has run"
        rows = [row for row in self.rows if not any(row is each for each in self._left_alone)]
        total_us = sum(row.total_us for row in rows)
        cells = [_HEADINGS, *(_cells(row, total_us) for row in rows[:most_rows])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([*map(str.rjust, it[:-2], widths), it[-2].ljust(widths[-2]), it[-1]]) for it in cells]
        if left_out := len(rows) + 1 - len(cells):
            lines.append(f"and {left_out} more")
        lines += [f"Left to PyTorch: {row.title}, {row.calls} calls, since {row.reason}." for row in self._left_alone]
        return "\n".join([self._summary(rows), *lines, _NEVER_TAKEN, *self._notes])

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__

    def _read(self) -> None:
        from hipfind.torch.dispatch import native, standing_aside, tally

        tally.collect()
        rows: dict[Hashable, ReportRow] = {}
        with tally.changed:
            for _, route in tally.routes.values():
                for key, row in _rows_of(route):
                    earlier = rows.get(key)  # under other settings
                    if earlier is None or row.calls or not earlier.calls:
                        rows[key] = replace(row, calls=row.calls + (earlier.calls if earlier else 0))
                by_calls = sorted(route.sizes, key=lambda sizes: -route.sizes[sizes].calls)
                is_wanted = route.calls or route.part.operation == "linear"  # which is called only once it is tuned
                for sizes in {*by_calls[:_MOST_WORKLOAD_SIZES], *route.steady, *route.settled} if is_wanted else ():
                    self._problems.append((route.part, sizes, route.sizes[sizes].calls))
            self._left_alone = [ReportRow(name, calls, reason=why) for (name, why), calls in tally.left_alone.items()]
            self.saved_s = sum(router.saved_s for router in tally.routers)
            self.tuning_s = sum(router.tuning_s for router in tally.routers)
        self.rows = sorted([*rows.values(), *self._left_alone], key=lambda row: (-row.total_us, -row.calls))
        if standing_aside.is_aside() or standing_aside.total_s:
            self._notes.append("Some calls are not counted: hipfind stood aside while it built its dispatcher.")
        if native.why_missing:
            self._notes.append(f"Every call went through Python, which can slow a job: {native.why_missing}")

    def _summary(self, rows: list[ReportRow]) -> str:
        ours = sum(row.ran != PYTORCH for row in rows)
        text = f"{_speaker()} ran {ours} of {len(rows)} problems. It saved {self.saved_s:.2f} s"
        text += f", and tuning took {self.tuning_s:.2f} s of the job's time."
        if any(row.reason == _UNTUNED for row in rows):
            text += " The next run goes on tuning, or `hipfind tune --pending` finishes it."
        return text


_UNTUNED = "not tuned yet"


def _speaker() -> str:
    """With the rank, in a job of several processes."""
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    is_joined = distributed and distributed.is_available() and distributed.is_initialized()
    rank = distributed.get_rank() if distributed and is_joined else os.environ.get("RANK")
    return "hipfind" if rank is None else f"hipfind (rank {rank})"


def _rows_of(route: Route) -> Iterator[tuple[Hashable, ReportRow]]:
    """Each with a key that is the same under other settings."""
    own = [it for it, size in route.sizes.items() if it in route.steady or it in route.settled or size.is_expected]
    others = [sizes for sizes, size in route.sizes.items() if sizes not in own and size.calls]
    count = route.size_count - len(own)
    for sizes in own + (others if count == 1 else []):
        yield (route.part.family, sizes), _row(route, sizes, route.sizes[sizes].calls, 1)
    if count > 1 and others:
        calls = route.calls - sum(route.sizes[sizes].calls for sizes in own)
        yield route.part.family, _row(route, others[-1], calls, count)


def _row(route: Route, sizes: Sizes, calls: int, count: int) -> ReportRow:
    size, best, kernel = route.sizes[sizes], route.candidate(sizes), route.choose(sizes)
    row = ReportRow(route.part.title(sizes if count == 1 else None), calls, sizes=count)
    row._spell = partial(_network_config, route.part, sizes)
    row.baseline_us = size.baseline and size.baseline.time_us
    if best and (best.sizes == sizes or count > 1):
        row.time_us, row.baseline_us = best.time_us, row.baseline_us or best.pytorch_us
    if kernel and not (route.refused_calls and not route.our_calls):
        row.ran, row.reason = kernel.solver, "measured" if size.winner else "verified for its family"
        row.reason += f"; no baseline: {size.note}" if size.note else ""
        row.reason += f"; PyTorch ran {route.refused_calls} calls in which {_REFUSED}" if route.refused_calls else ""
    elif kernel:
        row.reason = _REFUSED
    elif best and (row.baseline_us or best.pytorch_us):
        row.reason = "PyTorch is faster"
    else:
        row.reason = route.refusal or (route.failure and f"it could not be measured: {route.failure}") or _UNTUNED
    if size.declined and not calls:
        row.ran, row.reason = PYTORCH, size.declined
    return row


def _network_config(part: Part, sizes: Sizes) -> str | None:
    """It loads the solvers, which a job otherwise leaves to its tuner."""
    from hipfind.solvers.families import Family
    from hipfind.solvers.parse import parse_problem

    try:
        problem = parse_problem(part.to_json())
        family = None if sizes == part.sizes else Family.of(problem)
        return (family.at(sizes) if family else problem).network_config
    except HipfindError:
        return None


def _cells(row: ReportRow, total_us: float) -> tuple[str, ...]:
    share = f"{row.total_us / total_us:.1%}" if row.total_us else "-"
    times = ("-" if time_us is None else f"{time_us:.1f}" for time_us in (row.time_us, row.baseline_us))
    title = row.title + (f", {row.sizes} sizes" if row.sizes > 1 else "")
    return share, str(row.calls), *times, title, f"{row.ran} ({row.reason})"
