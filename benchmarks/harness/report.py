"""The printed tables. A row is one problem's entry in the JSON results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

Row = Mapping[str, Any]

PROBLEM_HEADER = "  #  family          hipfind_us   peer_us  speed-up  /floor  find_s  find/tuned  winner"
_FAMILY_HEADER = "family          problems  speed-up   least  /floor  find_s  find/tuned  hipfind_ms   peer_ms  summed"


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def _cell(value: float | None, width: int, digits: int = 2) -> str:
    return "-".rjust(width) if value is None else f"{value:{width}.{digits}f}"


def derived(row: Row) -> dict[str, float | None]:
    """The figures that follow from a row's measurements. A winner that does not match PyTorch has no speed-up."""
    winner = row.get("tune") or row.get("find") or {}
    time_us = winner.get("time_us") if winner.get("matches") else None
    peer_us = min(row["peers_us"].values(), default=None)
    return {
        "time_us": time_us,
        "peer_us": peer_us,
        "speed_up": _ratio(peer_us, time_us),
        "over_floor": _ratio(time_us, row.get("floor_us")),
        "find_s": row.get("find", {}).get("wall_s"),
        "find_over_tuned": _ratio(row.get("find", {}).get("time_us"), time_us) if "tune" in row else None,
    }


def problem_lines(number: int, row: Row) -> str:
    winner = row.get("tune") or row.get("find") or {}
    config = ",".join(f"{name}={value}" for name, value in winner.get("config", {}).items())
    columns = (("time_us", 10, 1), ("peer_us", 10, 1), ("speed_up", 10), ("over_floor", 8), ("find_s", 8, 1))
    cells = "".join(_cell(row[name], *form) for name, *form in (*columns, ("find_over_tuned", 12)))
    lines = [f"{number:3}  {row['family']:16}{cells}  {winner.get('solver', '-')} {config}", f"     {row['problem']}"]
    if peer_error := row.get("peer_error"):
        lines.append(f"     PyTorch's own result differs from float64 by {peer_error:.2g}")
    return "\n".join(lines + [f"     FAILED: {error}" for error in row["errors"]])


def _values(rows: Iterable[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row[name] is not None]


def _family_line(name: str, rows: Sequence[Row]) -> str:
    def summary(column: str, summarise: Any = geometric_mean) -> float | None:
        return summarise(values) if (values := _values(rows, column)) else None

    summed = [row for row in rows if row["speed_up"]] or [row for row in rows if row["time_us"]]
    ours, theirs = (sum((row[key] or 0) * row["calls"] for row in summed) / 1000 for key in ("time_us", "peer_us"))
    cells = (
        f"{len(_values(rows, 'time_us'))}/{len(rows)}".rjust(8),
        _cell(summary("speed_up"), 10),
        _cell(summary("speed_up", min), 8),
        _cell(summary("over_floor"), 8),
        _cell(summary("find_s", median), 8, 1),
        _cell(summary("find_over_tuned"), 12),
        _cell(ours or None, 12, 3),
        _cell(theirs or None, 10, 3),
        _cell(_ratio(theirs, ours), 8),
    )
    return f"{name:16}{''.join(cells)}"


def family_table(rows: Sequence[Row]) -> str:
    families = dict.fromkeys(row["family"] for row in rows)
    lines = [_family_line(family, [row for row in rows if row["family"] == family]) for family in families]
    legend = (
        "Ratios are geometric means and find_s is a median. Sums count each problem's calls; summed is their ratio."
    )
    return "\n".join([_FAMILY_HEADER, *lines, _family_line("all", rows), legend, *_epilogue_cost(rows)])


def _epilogue_cost(rows: Sequence[Row]) -> list[str]:
    times_us = {row["problem"]: row["time_us"] for row in rows if row["time_us"]}
    fused = [row for row in rows if row["time_us"] and row["bare"] != row["problem"] and row["bare"] in times_us]
    ratios = [row["time_us"] / (times_us[row["bare"]] + row["epilogue_us"]) for row in fused]
    summary = "A fused problem takes {:.3f} times its bare one plus the added bytes' time, and at most {:.2f} times."
    return [summary.format(geometric_mean(ratios), max(ratios))] if ratios else []
