"""Kernel Tuner's strategies on a recording, through its simulation mode. Those that can start from the default do."""

from __future__ import annotations

import contextlib
import io
import json
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from kernel_tuner import tune_kernel
from recording import Recording

STRATEGIES = (
    "bayes_opt",
    "genetic_algorithm",
    "diff_evo",
    "dual_annealing",
    "simulated_annealing",
    "pso",
    "firefly_algorithm",
    "basinhopping",
    "greedy_ils",
    "greedy_mls",
    "ordered_greedy_mls",
    "mls",
)


def tuned(strategy: str, recording: Recording, trials: int, seed: int) -> list[int]:
    """Pruned configs are outside its space too, and a repeated config costs it no trial."""
    random.seed(seed)
    np.random.seed(seed)
    varying = {name: values for name, values in recording.space.items() if len(values) > 1}
    places = {tuple(recording.config(at)[name] for name in varying): at for at in range(len(recording.points))}
    entries = {
        ",".join(map(str, point)): dict(zip(varying, point, strict=True), time=recording.times_us[at] or 1e9)
        for point, at in places.items()
    }
    head = {"device_name": "recorded", "kernel_name": "recorded", "tune_params_keys": list(varying)}
    default = [recording.config(recording.shortlist[0])[name] for name in varying]

    def is_recorded(config: dict[str, int]) -> bool:
        return tuple(config[name] for name in varying) in places

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cache = Path(folder) / "cache.json"
        cache.write_text(json.dumps(head | {"tune_params": varying, "cache": entries}))
        results, _ = tune_kernel(
            "recorded",
            "__global__ void recorded() {}",
            1,
            [],
            varying,
            restrictions=is_recorded,
            strategy=strategy,
            strategy_options={"max_fevals": trials} | ({} if strategy == "bayes_opt" else {"x0": default}),
            cache=str(cache),
            simulation_mode=True,
            quiet=True,
            seed=seed,
        )
    points = (tuple(result[name] for name in varying) for result in results)
    return list(dict.fromkeys(places[point] for point in points if point in places))
