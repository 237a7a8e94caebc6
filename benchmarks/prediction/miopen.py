"""Holds a fifth of an MIOpen find-db out by layer shape, imports the rest, and scores the ranking of its solvers."""

from __future__ import annotations

import argparse
import bz2
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from folds import FOLDS, fold_of_key

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.importing import import_file
from hipfind.perfdb.miopen.items import read_find_items
from hipfind.perfdb.predict.miopen_ranking import RankingLearner
from hipfind.perfdb.predict.models import Subject
from hipfind.solvers.conv.miopen_key import DIRECTION_OF, FindKey


class Score(NamedTuple):
    slowdown: float
    first_is_held: bool
    """Whether the record holds the very first solver of the ranking."""
    is_2d: bool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="find-dbs, plain or .bz2, under MIOpen's names")
    parser.add_argument("--folds", type=int, nargs="+", choices=range(FOLDS), default=range(FOLDS))
    arguments = parser.parse_args()
    for path in arguments.files:
        with (bz2.open if path.suffix == ".bz2" else open)(path, "rt") as file:
            lines = [(FindKey.read(line.partition("=")[0]), line) for line in file if line.strip()]
        print(f"{path.name}\n          records  mean slowdown   top-1  99th percentile  first is in the record")
        scores: list[Score] = []
        for fold in arguments.folds:
            its_scores = list(score_fold(path.name, lines, fold))
            report(f"fifth {fold}", its_scores)
            scores += its_scores
        report("all", scores)
        report("2D only", [score for score in scores if score.is_2d])


def score_fold(name: str, lines: list[tuple[FindKey, str]], fold: int) -> Iterator[Score]:
    """A record that holds none of the ranked solvers scores as its slowest."""
    learner = RankingLearner()
    with tempfile.TemporaryDirectory() as folder, Database(f"{folder}/perf.db") as database:
        learnt = Path(folder, "learnt")
        learnt.write_text("".join(line for key, line in lines if fold_of_key(key) != fold))
        (device,) = import_file(database, learnt, name).devices
        started = time.process_time()
        models = {letter: learner.train(database, Subject(device, letter), lambda: None) for letter in DIRECTION_OF}
        print(f"(trained in {time.process_time() - started:.0f} s of CPU time)")
    for letter, model in models.items():
        held_out = [(key, line) for key, line in lines if key.letter == letter and fold_of_key(key) == fold]
        rankings = learner.load(model).rank_all([key for key, _ in held_out]) if held_out else []
        for (key, line), (ranked, _, _) in zip(held_out, rankings, strict=True):
            items = read_find_items(line.partition("=")[2])[0]
            if not (times_us := {item.solver: item.time_us for item in items if item.time_us}):
                continue
            chosen_us = next((times_us[solver] for solver in ranked if solver in times_us), max(times_us.values()))
            slowdown = chosen_us / min(times_us.values()) - 1
            yield Score(slowdown, bool(ranked) and ranked[0] in times_us, len(key.filter) == 2)


def report(label: str, scores: list[Score]) -> None:
    if scores:
        slowdowns, held, _ = np.array(scores).T
        figures = f"{slowdowns.mean():13.2%}  {np.mean(slowdowns == 0):6.1%}  {np.quantile(slowdowns, 0.99):15.0%}"
        print(f"{label:8}  {len(scores):7}  {figures}  {held.mean():22.1%}", flush=True)


if __name__ == "__main__":
    main()
