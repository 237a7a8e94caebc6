"""What ran for each problem that this process has met, and the table that shows it."""

from __future__ import annotations

import ctypes
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

PYTORCH = "pytorch"
_HEADINGS = ("share", "calls", "ran", "us", "PyTorch us", "problem")
_REFUSED = "a tensor was misaligned for the kernel, or its workspace did not fit in memory"


@dataclass
class ReportRow:
    network_config: str
    """For a call that is no problem of hipfind's, such as one on an empty batch, a description of it."""
    is_problem: bool = True
    calls: int = 0
    ran: str = PYTORCH
    """A solver's id, or `pytorch`."""
    reason: str = ""
    """Why PyTorch ran, or how the solver was chosen."""
    time_us: float | None = None
    """Of hipfind's winner, whether it ran or not."""
    baseline_us: float | None = None
    refused_calls: int = 0
    """Calls that PyTorch took over from the solver."""
    replayed_calls: ctypes.c_int64 = field(default_factory=ctypes.c_int64, repr=False, compare=False)
    """The replayer counts here. A report adds them to `calls`."""

    def leave(self, reason: str) -> None:
        self.ran, self.reason = PYTORCH, reason

    @property
    def total_us(self) -> float:
        """The calls times the measured time of what ran. 0 where there is none."""
        return self.calls * ((self.baseline_us if self.ran == PYTORCH else self.time_us) or 0.0)


ROWS: dict[str, ReportRow] = {}
NOTES: list[str] = []
"""What concerns all rows."""


def row_for(network_config: str, is_problem: bool = True) -> ReportRow:
    return ROWS.setdefault(network_config, ReportRow(network_config, is_problem))


class Report:
    """The rows as they are now, by share of time. `str` gives the table."""

    def __init__(self) -> None:
        rows = [_snapshot(row) for row in list(ROWS.values())]
        self.rows = sorted(rows, key=lambda row: (-row.total_us, -row.calls))

    @property
    def workload(self) -> str:
        """JSON Lines, as `hipfind tune` and `hipfind bundle` read them."""
        lines = ({"problem": row.network_config, "calls": max(row.calls, 1)} for row in self.rows if row.is_problem)
        return "".join(json.dumps(line) + "\n" for line in lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the workload."""
        Path(path).write_text(self.workload, encoding="utf-8")

    def table(self, most_rows: int | None = None) -> str:
        if not self.rows:
            return "hipfind: no convolution, norm, pooling or large reduction has run"
        total_us = sum(row.total_us for row in self.rows)
        cells = [_HEADINGS, *(_cells(row, total_us) for row in self.rows[:most_rows])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in cells]
        if left_out := len(self.rows) + 1 - len(cells):
            lines.append(f"and {left_out} more")
        return "\n".join([self._summary(), *lines, *NOTES])

    def _summary(self) -> str:
        ours = sum(row.ran != PYTORCH for row in self.rows)
        text = f"hipfind ran {ours} of {len(self.rows)} problems"
        compared = [row for row in self.rows if row.total_us and row.baseline_us]
        if not compared:
            return text
        gain = sum(row.calls * (row.baseline_us or 0) for row in compared) / sum(row.total_us for row in compared)
        return f"{text}. The {len(compared)} with a baseline were measured {gain:.2f}x as fast as in PyTorch"

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__


def _snapshot(row: ReportRow) -> ReportRow:
    row = replace(row, calls=row.calls + row.replayed_calls.value, replayed_calls=ctypes.c_int64())
    if not row.refused_calls:
        return row
    if row.refused_calls >= row.calls:
        return replace(row, ran=PYTORCH, reason=_REFUSED)
    return replace(row, reason=f"{row.reason}; PyTorch ran {row.refused_calls} calls in which {_REFUSED}")


def _cells(row: ReportRow, total_us: float) -> tuple[str, ...]:
    share = f"{row.total_us / total_us:.1%}" if row.total_us else "-"
    times = ("-" if time_us is None else f"{time_us:.1f}" for time_us in (row.time_us, row.baseline_us))
    return share, str(row.calls), row.ran, *times, f"{row.network_config} ({row.reason})"
