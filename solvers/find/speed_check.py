"""The selftest's short look at speed: plain finds on a few layers of real models, each beside the baseline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from hipfind.kernels.device import Device
from hipfind.solvers.find.baseline import Baseline
from hipfind.solvers.find.finder import Finder
from hipfind.solvers.find.options import FindOptions, Hint
from hipfind.solvers.find.proposals import refusal, shortlist
from hipfind.solvers.find.ranking import rank
from hipfind.solvers.find.trial import Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem

_NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
_3X3 = "-y 3 -x 3 -p 1 -q 1"
_LAYERS = {
    "3x3 convolution, fp16 NHWC": f"convfp16 -n 64 -c 128 -H 28 -W 28 -k 128 {_3X3} {_NHWC} -F 1",
    "its weight gradient": f"convfp16 -n 64 -c 128 -H 28 -W 28 -k 128 {_3X3} {_NHWC} -F 4",
    "3x3 convolution, bf16 NCHW": f"convbfp16 -n 2 -c 320 -H 64 -W 64 -k 320 {_3X3} -F 1",
    "3x3 convolution, fp32 NCHW": f"conv -n 32 -c 128 -H 28 -W 28 -k 128 {_3X3} -F 1",
    "depthwise 3x3, fp16 NHWC": f"convfp16 -n 64 -c 144 -H 56 -W 56 -k 144 {_3X3} {_NHWC} -g 144 -F 1",
    "batchnorm training, fp16 NHWC": "bnormfp16 -n 64 -c 512 -H 28 -W 28 -m 1 --forw 1 -s 1 -r 1 --layout NHWC",
    "max pooling, fp16 NHWC": f"poolfp16 --input 64x64x112x112,NHWC {_3X3} -v 2 -u 2 -m max -F 1",
    "row sums, fp16": "reducefp16 -D 65536,1024 -R 1 -O 0",
}


@dataclass(frozen=True)
class Layer:
    title: str
    problem: Problem
    solvers: frozenset[str]
    configs: tuple[Hint, ...] = ()
    """If there are any, they are measured in place of the solvers' shortlists."""


@dataclass(frozen=True)
class SpeedResult:
    layer: Layer
    trials: list[Trial]
    baseline: Baseline

    def to_json(self) -> dict[str, Any]:
        winner = next(iter(rank(self.trials, FindOptions())), None)
        ours_us, theirs_us = winner.time_us if winner else None, self.baseline.time_us
        return {
            "layer": self.layer.title,
            "network_config": self.layer.problem.network_config,
            "solver": winner and winner.solver,
            "time_us": ours_us,
            "baseline": {name: value for name, value in asdict(self.baseline).items() if name != "lasting"},
            "speedup": theirs_us / ours_us if ours_us and theirs_us else None,
            "trials": [
                {"solver": each.solver, "config": dict(each.config), "outcome": each.outcome, "time_us": each.time_us}
                for each in self.trials
            ],
        }


def layers(device: Device, checked: Iterable[tuple[Problem, Trial]]) -> list[Layer]:
    """The layers that the solvers with a passed check take.

    On the cpu, and for an operation whose solvers take none of them, the largest checked problem stands in.
    """
    passed = [(problem, trial) for problem, trial in checked if trial.ok]
    options = FindOptions(solvers=frozenset(trial.solver for _, trial in passed))
    chosen = []
    for title, spelling in _LAYERS.items() if device.is_gpu else ():
        problem = parse_problem(spelling)
        if not refusal(problem, device) and (offers := shortlist(problem, device, options)[0]):
            chosen.append(Layer(title, problem, frozenset(each.solver.id for each in offers)))
    for problem, _ in sorted(passed, key=lambda each: -each[0].moved_bytes):
        if all(layer.problem.operation != problem.operation for layer in chosen):
            configs = tuple(Hint(trial.solver, trial.config) for other, trial in passed if other == problem)
            chosen.append(
                Layer(f"a {problem.operation} example", problem, frozenset(each.solver for each in configs), configs)
            )
    return chosen


def measure(finder: Finder, chosen: Iterable[Layer]) -> Iterator[SpeedResult]:
    for layer in chosen:
        options = FindOptions(solvers=layer.solvers, baseline=True)
        trials = finder.find(layer.problem, options, starts=layer.configs, starts_only=True)
        latest = {trial.key: trial for trial in trials}
        yield SpeedResult(layer, list(latest.values()), finder.baseline(layer.problem))
