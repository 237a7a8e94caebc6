"""Ranking MIOpen's solvers for a convolution that has no record.

There is one model for each device and direction. In it each solver has two sets of trees: one for how it stands
against the fastest solvers of a record, and one for whether a record holds it at all.
"""

from __future__ import annotations

import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from hipfind.perfdb.database import Database
from hipfind.perfdb.miopen.items import is_naive
from hipfind.perfdb.miopen.merging import ImportedFile, Shelf, imported_files, merged
from hipfind.perfdb.predict.miopen_features import features, key_numbers, traits
from hipfind.perfdb.predict.models import DataState, StoppedError, Subject
from hipfind.perfdb.predict.trees import Trees, fit_trees
from hipfind.solvers.conv.miopen_key import DIRECTION_OF, FindKey

_STANDING = {"rounds": 300, "objective": "huber", "alpha": 0.3, "learning_rate": 0.12, "num_leaves": 31}
_PRESENCE = {"rounds": 30, "objective": "binary", "learning_rate": 0.3, "num_leaves": 24, "lambda_l2": 1.0}
_PRESENCE_ROWS = 8000
"""Of the records that hold a solver, and again of those that do not."""
_LIKELY = 0.05
"""A solver that is less likely than this to apply goes after all others, however fast it would be."""
_TELLING_COUNT = 4.0
"""A solver that chance alone would have put in this many records with a trait, and that is in none, cannot take it."""
_POINTWISE_ONLY = re.compile(r"(?<!1)1x1(?!1)")
_TAKES_3D = re.compile("3D|^Gemm|Naive")


class Ranking(NamedTuple):
    solvers: list[str]
    """Best first."""
    rejected: dict[str, str]
    unfamiliar: list[str]
    """The problem's traits that no record has."""


class Ranker:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.records: int = stored["records"]
        self._traits: dict[str, int] = stored["traits"]
        self._solvers: dict[str, dict[str, Any]] = stored["solvers"]
        self._trees = {
            name: (Trees(solver.pop("standing")), Trees(solver.pop("presence")))
            for name, solver in self._solvers.items()
        }

    def rank(self, key: FindKey, workspace_limit_bytes: int | None = None) -> Ranking:
        its_traits, row = traits(key), features([key_numbers(key)])
        places, rejected = {}, {}
        for name, (standing, presence) in self._trees.items():
            if reason := self._objection(name, key, its_traits, workspace_limit_bytes):
                rejected[name] = reason
            else:
                places[name] = (presence.predict(row)[0] < _LIKELY and not is_naive(name), standing.predict(row)[0])
        unfamiliar = [trait for trait in its_traits if trait not in self._traits]
        return Ranking(sorted(places, key=places.__getitem__), rejected, unfamiliar)

    def _objection(self, name: str, key: FindKey, its_traits: list[str], limit_bytes: int | None) -> str | None:
        solver = self._solvers[name]
        if limit_bytes is not None and solver["workspace_bytes"] > limit_bytes:
            return f"its workspace is not known here, and has been up to {solver['workspace_bytes']} bytes"
        unseen = [trait for trait in its_traits if trait not in solver["traits"]]
        if not unseen or is_naive(name):
            return None
        for trait in unseen:
            if self._traits.get(trait, 0) * solver["records"] / self.records >= _TELLING_COUNT:
                return f"none of the {self._traits[trait]} records with {trait} holds it"
        if _POINTWISE_ONLY.search(name) and max(key.filter) > 1:
            return "it is for 1x1 filters"
        if its_traits[0] in unseen and ("3D" in name if len(key.filter) == 2 else not _TAKES_3D.search(name)):
            return f"it is not for {len(key.filter)}D convolutions"
        return None


class RankingLearner:
    """A subject's topic is the direction's letter in MIOpen's keys."""

    name = "miopen-ranking-1"

    def subjects(self, connection: sa.Connection) -> dict[Subject, DataState]:
        by_device = defaultdict(list)
        for file in imported_files(connection):
            by_device[file.device].append(file)
        states = {device: data_state(files) for device, files in by_device.items()}
        return {Subject(device, it): state for device, state in states.items() if state.size for it in DIRECTION_OF}

    def train(self, database: Database, subject: Subject, stopping: threading.Event) -> dict[str, Any]:
        examples = _Examples()
        with database.read() as connection:
            shelf = Shelf(connection, imported_files(connection, subject.device_key))
            for key, timings in shelf.timings(letter=subject.topic):
                _stop_if(stopping)
                examples.add(FindKey.read(key), [timing.item for timing in merged(timings) if timing.item.time_us])
        return examples.fit(stopping)

    def load(self, stored: Any) -> Ranker:
        return Ranker(stored)


def data_state(files: Iterable[ImportedFile]) -> DataState:
    """A file counts once its import has ended."""
    finds = [file for file in files if file.kind == "find" and file.records]
    size = sum(file.records for file in finds)
    return DataState(size, f"{size} {max((file.imported_at for file in finds), default=0)}")


class _Examples:
    def __init__(self) -> None:
        self._numbers: list[tuple[int, ...]] = []
        self._traits: Counter[str] = Counter()
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._standings: dict[str, list[float]] = defaultdict(list)
        self._solver_traits: dict[str, set[str]] = defaultdict(set)
        self._workspace_bytes: Counter[str] = Counter()

    def add(self, key: FindKey, items: Sequence[Any]) -> None:
        """`items` are a record's timed ones, fastest first."""
        if not items:
            return
        its_traits = traits(key)
        self._traits.update(its_traits)
        # Against the middle of the best two, a winner's margin is learnt as well as a loser's, while what slows every
        # solver alike (the problem's size, a busy machine) drops out.
        times = [float(item.time_ms) for item in items]
        reference = (times[0] * times[min(1, len(times) - 1)]) ** 0.5
        for item, time_ms in zip(items, times, strict=True):
            self._rows[item.solver].append(len(self._numbers))
            self._standings[item.solver].append(time_ms / reference)
            self._solver_traits[item.solver].update(its_traits)
            self._workspace_bytes[item.solver] = max(self._workspace_bytes[item.solver], item.workspace_bytes)
        self._numbers.append(key_numbers(key))

    def fit(self, stopping: threading.Event) -> dict[str, Any]:
        table = features(self._numbers) if self._numbers else np.empty((0, 0), np.float32)

        def fit_solver(name: str) -> dict[str, Any]:
            _stop_if(stopping)
            rows = np.array(self._rows[name])
            return {
                "records": len(rows),
                "traits": sorted(self._solver_traits[name]),
                "workspace_bytes": self._workspace_bytes[name],
                "standing": fit_trees(table[rows], np.log(self._standings[name]), **_STANDING),
                "presence": _fit_presence(table, rows),
            }

        names = [name for name, _ in Counter({name: len(rows) for name, rows in self._rows.items()}).most_common(100)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            solvers = dict(zip(names, pool.map(fit_solver, names), strict=True))
        return {"records": len(table), "traits": self._traits, "solvers": solvers}


def _fit_presence(table: NDArray[np.float32], rows: NDArray[np.int64]) -> str:
    rng = np.random.default_rng(0)
    holding, lacking = (rng.permutation(it)[:_PRESENCE_ROWS] for it in (rows, np.delete(np.arange(len(table)), rows)))
    labels = np.repeat([1.0, 0.0], [len(holding), len(lacking)])
    return fit_trees(table[np.concatenate([holding, lacking])], labels, **_PRESENCE)


def _stop_if(stopping: threading.Event) -> None:
    if stopping.is_set():
        raise StoppedError
