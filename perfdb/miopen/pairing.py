"""Which perf-db goes with which find-db, among user databases whose machines were not named."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, product

from hipfind.perfdb.miopen.merging import ImportedFile

FilePair = tuple[ImportedFile, ImportedFile]
"""A find-db and a perf-db."""


def pair_files(perf_keys: Mapping[ImportedFile, set[str]]) -> list[FilePair]:
    """MIOpen writes both files as it meets problems, so a machine's two have the most problems in common."""
    pairs: list[FilePair] = []
    for version in {file.version for file in perf_keys if file.kind == "find"}:
        finds = [file for file in perf_keys if file.kind == "find" and file.version == version]
        perfs = [file for file in perf_keys if file.kind == "perf" and file.version in (version, "")]
        likeness = {(a, b): _likeness(perf_keys[a], perf_keys[b]) for a, b in product(finds, perfs)}
        taken: set[ImportedFile] = set()
        for _, tied in groupby(sorted(filter(likeness.get, likeness), key=lambda it: -likeness[it]), likeness.get):
            for group in connected([pair for pair in tied if taken.isdisjoint(pair)]):
                pairs += (chosen := _by_date(sorted(group, key=age)))
                taken.update(*chosen)
    return pairs


def connected(pairs: Iterable[FilePair]) -> list[set[ImportedFile]]:
    """The groups of files that the pairs join, directly or through others."""
    groups: list[set[ImportedFile]] = []
    for pair in pairs:
        joined = set(pair).union(*(group for group in groups if not group.isdisjoint(pair)))
        groups = [*(group for group in groups if group.isdisjoint(pair)), joined]
    return groups


def age(file: ImportedFile) -> tuple[float, int]:
    """Sorts the oldest first."""
    return file.imported_at if file.modified_at is None else file.modified_at, file.id


def _likeness(a: set[str], b: set[str]) -> float:
    return len(a & b) / max(len(a | b), 1)


def _by_date(files: Sequence[ImportedFile]) -> list[FilePair]:
    """For files, oldest first, that their problems do not tell apart. Without dates, each goes with all the others."""
    finds, perfs = ([file for file in files if file.kind == kind] for kind in ("find", "perf"))
    if any(file.modified_at is None for file in files):
        return list(product(finds, perfs if len(finds) > 1 else perfs[-1:]))
    if len(finds) == len(perfs):
        return list(zip(finds, perfs, strict=True))
    return [(find, min((abs(age(it)[0] - age(find)[0]), -it.id, it) for it in perfs)[-1]) for find in finds]
