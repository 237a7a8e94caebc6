"""The problems to run, from a suite file or any list of driver lines."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.problem import Problem
from hipfind.solvers.spelling.workload import read_workload

EPILOGUES: dict[str, dict[str, Any]] = {
    "relu": {"bias": True, "activation": "relu"},
    "silu": {"scale": True, "bias": True, "residual": True, "activation": "silu"},
}
_FAMILY = re.compile(r"^\s*#\s*family:\s*(\S+).*$", re.MULTILINE)
_BATCH = re.compile(r"( -n | --input |reduce\w* -D )(\d+)")
_OUTPUT_LAYOUT = re.compile(r"\s(?:--out_layout|-O)\s+(ND?HWC)\b")
_OTHER_LAYOUT = re.compile(r"\s(?:--in_layout|--fil_layout|-I|-f)\s")


@dataclass(frozen=True)
class Case:
    family: str
    problem: Problem
    calls: int


def read_cases(file: Path, all_nhwc: bool) -> list[Case]:
    """A line `# family: NAME` names the problems below it. Those above the first are named after the file."""
    lines = file.read_text(encoding="utf-8-sig").splitlines()
    text = "\n".join(map(_all_nhwc, lines) if all_nhwc else lines)
    parts, cases = [file.stem, *_FAMILY.split(text)], []
    for family, part in zip(parts[::2], parts[1::2], strict=True):
        workload = read_workload(part)
        cases += [Case(family, entry.problem, entry.calls) for entry in workload.entries]
        for skipped in workload.skipped:
            if skipped.kind == "unreadable":
                print(f"{file}: skipped {skipped.text!r}: {skipped.reason}", file=sys.stderr)
    return cases


def with_epilogues(cases: list[Case]) -> list[Case]:
    """Each forward convolution again with each epilogue, in a family of its own."""
    forward = [(case, case.problem) for case in cases if case.problem.direction == "forward"]
    return [
        Case(f"{case.family}+{name}", replace(problem, **fields), case.calls)
        for name, fields in EPILOGUES.items()
        for case, problem in forward
        if isinstance(problem, ConvProblem) and not problem.is_fused
    ]


def batched_lines(file: Path) -> list[str]:
    """The driver lines that `with_larger_batch` can change."""
    return [line for line in file.read_text().splitlines() if _BATCH.search(line)]


def with_larger_batch(line: str, more: int) -> str:
    return _BATCH.sub(lambda match: f"{match[1]}{int(match[2]) + more}", line, count=1)


def _all_nhwc(line: str) -> str:
    if "conv" not in line or _OTHER_LAYOUT.search(line):
        return line
    return _OUTPUT_LAYOUT.sub(r" --in_layout \1 --fil_layout \1 --out_layout \1", line)
