"""Printing results. Users' text is never read as markup, and cannot drive the terminal."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

_UNBOUNDED_WIDTH = 10_000


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def plain(value: object) -> str:
    """One line of printable text."""
    return "".join(char if char.isprintable() else " " for char in str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with > marks a column of numbers. Long cells wrap on a terminal only."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        numbers = header.startswith(">")
        wraps = index == len(headers) - 1
        table.add_column(header.lstrip(">"), justify="right" if numbers else "left", no_wrap=not wraps, overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The headers are as for `print_table`. It never wraps, so that it can be pasted."""
    texts = [[re.sub(r"[\\|<\[*`]", r"\\\g<0>", plain(cell)) for cell in row] for row in rows]
    columns = []
    for header, *cells in zip(headers, *texts, strict=True):
        is_numbers, cells = header.startswith(">"), [header.lstrip(">"), *cells]
        width = max(map(len, cells))
        title, *padded = (cell.rjust(width) if is_numbers else cell.ljust(width) for cell in cells)
        columns.append([title, "-" * (width - 1) + (":" if is_numbers else "-"), *padded])
    for line in zip(*columns, strict=True):
        click.echo(f"| {' | '.join(line)} |")


def duration(time_us: float | None) -> str:
    if time_us is None:
        return ""
    scale, unit = (1e6, "s") if time_us >= 1e6 else (1e3, "ms") if time_us >= 1e3 else (1, "us")
    return f"{time_us / scale:.4g} {unit}"


def size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
