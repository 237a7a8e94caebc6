"""Ranking MIOpen's solvers for a convolution that has no record.

There is one model for each device and direction. In it each solver has trees for how it stands
against the other solvers of a record, and others for whether a record holds it at all.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import ArrayLike, NDArray

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.items import FindItem, is_naive
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files, merged
from hipfind.perfdb.predict.contest import Standing, fit_contests
from hipfind.perfdb.predict.miopen_features import features, key_numbers, traits
from hipfind.perfdb.predict.models import DataState, Subject
from hipfind.perfdb.predict.pace import Checkpoint
from hipfind.perfdb.predict.trees import Trees, fit_trees
from hipfind.solvers.conv.miopen_key import DIRECTION_OF, FindKey

_MOST_SOLVERS = 100
_TWINS = {"F": "B", "B": "F"}
_FEW_RECORDS = 8000
"""A direction with fewer learns from its twin's too: forward and backward data run much the same kernels."""
_PRESENCE = {"objective": "binary", "learning_rate": 0.3, "num_leaves": 24, "lambda_l2": 1.0}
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
            name: (Standing(solver.pop("standing")), Trees(solver.pop("presence")))
            for name, solver in self._solvers.items()
        }

    def rank(self, key: FindKey, workspace_limit_bytes: int | None = None) -> Ranking:
        return self.rank_all([key], workspace_limit_bytes)[0]

    def rank_all(self, keys: Sequence[FindKey], workspace_limit_bytes: int | None = None) -> list[Ranking]:
        table, all_traits = features([key_numbers(key) for key in keys]), list(map(traits, keys))
        places: list[dict[str, tuple[bool, float]]] = [{} for _ in keys]
        rejected: list[dict[str, str]] = [{} for _ in keys]
        for name, (standing, presence) in self._trees.items():
            rows = []
            for row, (key, its_traits) in enumerate(zip(keys, all_traits, strict=True)):
                if reason := self._objection(name, key, its_traits, workspace_limit_bytes):
                    rejected[row][name] = reason
                else:
                    rows.append(row)
            if rows:
                own = table[rows]
                for row, chance, score in zip(rows, presence.predict(own), standing.scores(own), strict=True):
                    places[row][name] = bool(chance < _LIKELY) and not is_naive(name), score
        return [
            Ranking(sorted(place, key=place.__getitem__), reasons, [it for it in its_traits if it not in self._traits])
            for place, reasons, its_traits in zip(places, rejected, all_traits, strict=True)
        ]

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

    name = "miopen-ranking-3"

    def subjects(self, connection: sa.Connection) -> dict[Subject, DataState]:
        by_device = defaultdict(list)
        for file in imported_files(connection):
            by_device[file.device].append(file)
        states = {device: data_state(files) for device, files in by_device.items()}
        return {Subject(device, it): state for device, state in states.items() if state.size for it in DIRECTION_OF}

    def train(self, database: Database, subject: Subject, checkpoint: Checkpoint) -> dict[str, Any]:
        examples = Examples(subject.topic)
        with database.read() as connection:
            imported = ImportedRecords(connection, imported_files(connection, subject.device_key))
            for letter in filter(None, (subject.topic, _TWINS.get(subject.topic))):
                if len(examples) >= _FEW_RECORDS:
                    break
                for key, timings in imported.timings(letter=letter):
                    checkpoint()
                    examples.add(FindKey.read(key), [each.item for each in merged(timings) if each.item.time_us])
        return examples.fit(checkpoint)

    def load(self, stored: Any) -> Ranker:
        return Ranker(stored)


def data_state(files: Iterable[ImportedFile]) -> DataState:
    """A file counts once its import has ended."""
    finds = [file for file in files if file.kind == "find" and file.finished]
    size = sum(file.records for file in finds)
    return DataState(size, f"{size} {max((file.imported_at for file in finds), default=0)}")


class Examples:
    """The records that one direction's model learns from."""

    def __init__(self, letter: str) -> None:
        self._letter = letter
        self._numbers: list[tuple[int, ...]] = []
        self._entries: list[tuple[int, int, float]] = []
        self._kernels: dict[str, int] = {}
        self._own_rows: list[int] = []
        self._traits: Counter[str] = Counter()
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._solver_traits: dict[str, set[str]] = defaultdict(set)
        self._workspace_bytes: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, key: FindKey, items: Sequence[FindItem]) -> None:
        """`items` are a record's timed ones, fastest first. One of another direction teaches speed only."""
        if not items:
            return
        row = len(self._numbers)
        self._numbers.append(key_numbers(key))
        self._entries += [(row, self._kernel(item.solver), float(item.time_ms)) for item in items]
        if key.letter == self._letter:
            its_traits = traits(key)
            self._own_rows.append(row)
            self._traits.update(its_traits)
            for item in items:
                self._rows[item.solver].append(row)
                self._solver_traits[item.solver].update(its_traits)
                self._workspace_bytes[item.solver] = max(self._workspace_bytes[item.solver], item.workspace_bytes)

    def fit(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if not self._own_rows:
            return {"records": 0, "traits": {}, "solvers": {}}
        table = features(self._numbers)
        rows, kernels, times = map(np.array, zip(*self._entries, strict=True))
        kept = np.isin(kernels, np.argsort(-np.bincount(kernels), kind="stable")[:_MOST_SOLVERS])
        standings = fit_contests(table, rows[kept], kernels[kept], times[kept], checkpoint)
        solvers = {}
        for name in sorted(self._rows, key=lambda name: -len(self._rows[name]))[:_MOST_SOLVERS]:
            checkpoint()
            if standing := standings.get(self._kernel(name)):
                holding = self._rows[name]
                solvers[name] = {
                    "records": len(holding),
                    "traits": sorted(self._solver_traits[name]),
                    "workspace_bytes": self._workspace_bytes[name],
                    "standing": standing,
                    "presence": _fit_presence(table, holding, np.setdiff1d(self._own_rows, holding)),
                }
        return {"records": len(self._own_rows), "traits": self._traits, "solvers": solvers}

    def _kernel(self, solver: str) -> int:
        """A number that a forward solver shares with its backward twin."""
        return self._kernels.setdefault(_twin_name(solver), len(self._kernels))


@lru_cache(maxsize=1024)
def _twin_name(solver: str) -> str:
    return re.sub("Fwd|Bwd", "", solver).replace("1x1_0_", "1x1_stride")


def _fit_presence(table: NDArray[np.float32], holding: ArrayLike, lacking: ArrayLike) -> str:
    rng = np.random.default_rng(0)
    samples = [rng.permutation(rows)[:_PRESENCE_ROWS] for rows in (holding, lacking)]
    labels = np.repeat([1.0, 0.0], list(map(len, samples)))
    return fit_trees(table[np.concatenate(samples)], labels, 30, _PRESENCE)
