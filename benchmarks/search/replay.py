"""Replays recorded GPU timings to the search, to random search and to Kernel Tuner's strategies. It needs no GPU.

Each figure is the best time found as a share of the best speed in the space, averaged over problems and seeds.
Kernel Tuner is compared if it is installed: pip install kernel-tuner.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from recording import TIMINGS, Recording, read
from replayed import searched

from hipfind.solvers.parse import parse_problem

BUDGETS = (20, 40, 80)
_NEIGHBOURS = 3

Strategy = Callable[[Recording, int, int], Sequence[int]]
"""From a recording, a number of trials and a seed to the places of the configs tried, in order."""


def at_random(recording: Recording, trials: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(len(recording.points)), trials)


def by_estimate(recording: Recording, trials: int, seed: int) -> list[int]:
    shuffled = at_random(recording, len(recording.points), seed)
    return sorted(shuffled, key=recording.estimates_us.__getitem__)[:trials]


def by_todays_estimate(recording: Recording, trials: int, seed: int) -> list[int]:
    return by_estimate(replace(recording, estimates_us=recording.todays_estimates_us), trials, seed)


def with_head_start(recordings: list[Recording], recording: Recording, trials: int, seed: int) -> list[int]:
    """The nearest other problems count as tuned, and each gives its best config, as the service's do."""

    def features(each: Recording) -> list[float]:
        return [value for _, value in sorted(parse_problem(each.network_config).features().items())]

    others = [each for each in recordings if each.solver == recording.solver and each is not recording]
    nearest = sorted(others, key=lambda each: math.dist(features(each), features(recording)))[:_NEIGHBOURS]
    return searched(recording, trials, seed, [each.config(each.times_us.index(each.best_us)) for each in nearest])


def share(recording: Recording, places: Sequence[int]) -> float:
    return recording.best_us / min((recording.times_us[place] or math.inf for place in places), default=math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path, default=TIMINGS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", help="only the strategies whose names hold this")
    arguments = parser.parse_args()
    recordings = [each for each in read(arguments.timings) if each.is_complete]
    strategies: dict[str, Strategy] = {
        "hipfind": searched,
        "hipfind, head start": partial(with_head_start, recordings),
        "random": at_random,
        "lowest estimates, as recorded": by_estimate,
        "lowest estimates, today's": by_todays_estimate,
    }
    if importlib.util.find_spec("kernel_tuner"):
        from kernel_tuner_peer import STRATEGIES, tuned

        strategies |= {f"kernel tuner {name}": partial(tuned, name) for name in STRATEGIES}
    sizes = sorted(len(each.points) for each in recordings)
    print(f"{len(recordings)} problems of {sizes[0]} to {sizes[-1]} configs on {recordings[0].device}, replayed")
    print(f"{'trials':36}" + "".join(f"{trials:8}" for trials in BUDGETS) + f"  worst problem at {BUDGETS[1]}")
    for name, strategy in strategies.items():
        if arguments.only and arguments.only not in name:
            continue
        means = [
            [
                fmean(share(each, strategy(each, trials, seed)[:trials]) for seed in range(arguments.seeds))
                for each in recordings
            ]
            for trials in BUDGETS
        ]
        print(f"{name:36}" + "".join(f"{fmean(row):8.1%}" for row in means) + f"{min(means[1]):8.1%}", flush=True)


if __name__ == "__main__":
    main()
