"""Scores predictions of hipfind's own configs against the tuned ones, with each fifth of a perf db held out in turn.

predict  asks a service that knows the other four fifths, and writes the predicted configs to a file
measure  times, on the device, those that the perf db had not measured, and puts the times in that file
score    prints the share of the tuned speed that the predictions reach
"""

from __future__ import annotations

import argparse
import json
import lzma
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from folds import FOLDS, fold_of_problem

from hipfind.solvers.find import Finder, FindOptions, RefusedError, plan_for
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for

if TYPE_CHECKING:
    from hipfind.engine.engine import Engine

Line = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    predicting, measuring, scoring = map(steps.add_parser, ("predict", "measure", "score"))
    predicting.add_argument("results", type=Path, help="a perf db, or what `hipfind db export` wrote, plain or .xz")
    predicting.add_argument("--device", help="by default, the one with the most trials")
    measuring.add_argument("--device", default="auto")
    measuring.add_argument("--seconds", type=float, default=3600, help="stops after this long; a second run goes on")
    for step in (predicting, measuring, scoring):
        step.add_argument("file", type=Path, help="the predictions")
    arguments = parser.parse_args()
    if arguments.step == "predict":
        save(arguments.file, predict(read_results(arguments.results), arguments.device))
    elif arguments.step == "measure":
        measure(arguments.file, arguments.device, arguments.seconds)
    score(load(arguments.file))


def read_results(path: Path) -> list[Line]:
    from hipfind.perfdb.db.database import Database
    from hipfind.perfdb.transfer.exchange import export_results

    if ".jsonl" in path.suffixes:
        return load(path)
    with Database(str(path)) as database:
        return list(map(json.loads, export_results(database)))


def predict(results: list[Line], device: str | None) -> Iterator[Line]:
    """Only tuned problems are scored: a plain find's winner is no measure of the tuned speed."""
    from hipfind.engine.engine import Engine
    from hipfind.engine.settings import NO_DEVICE, Settings
    from hipfind.perfdb.transfer.exchange import import_results

    devices = [
        line["device"] for line in results if line["type"] == "trial" and line["device"].startswith(device or "")
    ]
    key = max(set(devices), key=devices.count)
    results = [line for line in results if line.get("device", key) == key]
    tuned = sorted({line["network_config"] for line in results if line.get("effort", "find") != "find"})
    trials = defaultdict(list)
    for line in results:
        if line["type"] == "trial":
            trials[line["network_config"]].append(line)
    folds = {name: fold_of_problem(parse_problem(name)) for name in trials}
    for fold in range(FOLDS):
        with tempfile.TemporaryDirectory() as folder:
            learnt = Path(folder, "learnt.jsonl")
            save(learnt, (line for line in results if folds.get(line.get("network_config", "")) != fold))
            with Engine(Settings(db=f"{folder}/perf.db", device=NO_DEVICE, background=False)) as context:
                import_results(context.database, learnt, learnt.name)
                context.cache.check()
                for name in tuned:
                    if folds.get(name) == fold and any(trial["time_us"] for trial in trials[name]):
                        yield predict_one(context, key, name, trials[name])


def predict_one(context: Engine, device_key: str, network_config: str, trials: list[Line]) -> Line:
    problem, device = parse_problem(network_config), context.devices.resolve(device_key)
    answer = context.predictions.answer(problem, device, FindOptions(), ())
    predicted = {"solver": answer.winner.solver, "config": answer.winner.config}
    timed = [trial for trial in trials if trial["time_us"]]
    best = min(timed, key=lambda trial: trial["time_us"])
    known_us = next((trial["time_us"] for trial in timed if predicted.items() <= trial.items()), None)
    return {
        "network_config": network_config,
        "device": device_key,
        "source": answer.source,
        "tuned": {name: best[name] for name in ("solver", "config", "source_hash", "time_us")},
        "predicted": predicted,
        "share": known_us and best["time_us"] / known_us,
    }


def measure(path: Path, selector: str, seconds: float) -> None:
    """The tuned config is timed again too, if the device or its kernel is no longer the same. A failure scores 1%."""
    give_up, lines = time.monotonic() + seconds, load(path)
    with Finder(selector) as finder:
        work = []
        for line in (line for line in lines if line["share"] is None):
            problem, tuned = parse_problem(line["network_config"]), line["tuned"]
            solver = solver_for(problem, tuned["solver"])
            same = solver and (tuned["source_hash"], line["device"]) == (
                solver.source_hash(finder.device),
                finder.device.id,
            )
            choices = [(solver_for(problem, it["solver"]), it["config"]) for it in (line["predicted"], tuned)]
            if all(solver and solver.accepts(problem, finder.device, config) for solver, config in choices):
                work.append((line, problem, choices[: 1 if same else 2]))
        for _, problem, choices in work:
            for solver, config in choices:
                finder.compile_ahead(plan_for(problem, finder.device, solver.id, config))
        for line, problem, choices in work:
            if time.monotonic() > give_up:
                break
            try:
                predicted, *again = (finder.check(problem, solver, config) for solver, config in choices)
            except RefusedError as error:
                print(f"{line['network_config']}: {error}")
                continue
            tuned_us = (again and again[0].time_us) or line["tuned"]["time_us"]
            line["predicted"] |= {"outcome": predicted.outcome, "time_us": predicted.time_us}
            line["share"] = tuned_us / predicted.time_us if predicted.time_us else 0.01
            save(path, lines)


def score(lines: list[Line]) -> None:
    groups: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        groups[line["network_config"].partition("-")[0]].append(line)
    print("operation  problems  unmeasured  share of the tuned speed  worst")
    for name, group in (*sorted(groups.items()), ("all", lines)):
        shares = [line["share"] for line in group if line["share"]]
        figures = f"{geometric_mean(shares):24.1%}  {min(shares):5.0%}" if shares else ""
        print(f"{name:9}  {len(group):8}  {len(group) - len(shares):10}  {figures}")
    if any(line["share"] is None for line in lines):
        print("These figures leave out the unmeasured predictions, which flatters them: run the measure step.")


def load(path: Path) -> list[Line]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        return [json.loads(line) for line in file if line.strip()]


def save(path: Path, lines: Iterable[Line]) -> None:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
