"""A device's ceilings for a roofline: the highest rates that were measured on it. None comes from a data sheet."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import prod

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict

from hipfind.kernels.tensor import Tensor
from hipfind.perfdb.browse.words import TF32
from hipfind.perfdb.db.tables import OWN_LIBRARY, devices, problems, results
from hipfind.perfdb.results.history import EFFORTS
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.pooling.problem import PoolingProblem
from hipfind.solvers.problem import Problem, ProblemError

_COPY = "bnorm -n 32 -c 128 -H 128 -W 128 -m 1 --forw 2"
"""Inference only scales and shifts, so this copies 256 MiB."""
_PRODUCT = "-n 16 -c 4096 -H 32 -W 32 -k 4096 -y 1 -x 1 -F 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
"""A 1x1 convolution with channels last is a plain matrix product, here of 16384x4096 by 4096x4096."""
_CONV_COMMANDS = {"fp32": "conv", "fp16": "convfp16", "bf16": "convbfp16"}
_LARGEST = 1000
"""Launch time holds small problems far below the memory's rate, so only this many of each operation are looked at."""


class Ceiling(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    rate: float
    """Per second."""
    network_config: str
    """The stored result that reached it."""
    probed: bool
    """Whether the problem made to reach this ceiling has been measured. If not, the real one may be far higher."""


class Ceilings(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    flops: Ceiling | None
    """Of the results in the problem's type. Those with TF32 count only for a problem that allows it."""
    bytes: Ceiling | None
    """Of all results."""
    probes: list[str]
    """The problems made to reach the ceilings that have not been measured yet. Submit them as a job."""


def ceilings(connection: sa.Connection, device_key: str, problem: Problem, time_us: float) -> Ceilings:
    """The problem's own time counts too, even if it is outdated or its find unfinished, so it never passes them."""
    name, dtype = problem.network_config, problem.dtype.value
    query = (
        sa.select(problems.c.network_config, *results.c["operation", "dtype", "flops", "time_us"])
        .select_from(results.join(problems).join(devices))
        .where(devices.c.key == device_key, results.c.library == OWN_LIBRARY, results.c.time_us > 0)
        .where(results.c.effort.in_(EFFORTS))
    )
    stored = connection.execute(query.order_by(results.c.flops.desc())).all()
    flop_rates, byte_rates = [(problem.flops / time_us, name)], [(traffic_bytes(problem) / time_us, name)]
    seen: Counter[str] = Counter()
    for other, operation, its_dtype, flops, its_us in stored:
        if its_dtype == dtype and (TF32 in name or TF32 not in other):
            flop_rates.append((flops / its_us, other))
        seen[operation] += 1
        if seen[operation] <= _LARGEST:
            byte_rates.append((_stored_traffic_bytes(other) / its_us, other))

    copy = _probe(_COPY)
    product = _probe(f"{_CONV_COMMANDS[dtype]} {_PRODUCT}", TF32 in name) if dtype in _CONV_COMMANDS else None
    measured = {row.network_config for row in stored}
    return Ceilings(
        flops=_highest(flop_rates, product in measured),
        bytes=_highest(byte_rates, copy in measured),
        probes=[probe for probe in (copy, product) if probe and probe not in measured],
    )


def traffic_bytes(problem: Problem) -> int:
    """Each tensor read or written once. Elements that share an address count once, and those never read not at all."""
    total = 0.0
    for name, (tensor, access) in problem.operands.items():
        share = (
            _share_under_windows(problem, tensor)
            if access == "in" and name not in ("residual", "activated", "norm_input")
            else 1.0
        )
        total += min(share * tensor.elements * tensor.dtype.size, tensor.span_bytes)
    return round(total)


def _share_under_windows(problem: Problem, tensor: Tensor) -> float:
    """Windows that are smaller than their stride skip part of the image. Counting it would overstate the bandwidth."""
    if isinstance(problem, ConvProblem):
        image, output = (problem.y, problem.x) if problem.transposed else (problem.x, problem.bare.y)
        window = problem.w.lengths[2:]
    elif isinstance(problem, PoolingProblem):
        image, output, window = problem.x, problem.y, problem.largest_window
    else:
        return 1.0
    axes = zip(image.lengths[2:], output.lengths[2:], window, strict=True)
    return prod(min(places * taps / size, 1.0) for size, places, taps in axes) if tensor is image else 1.0


def _highest(rates_per_us: list[tuple[float, str]], probed: bool) -> Ceiling | None:
    rate, network_config = max(rates_per_us, default=(0.0, ""))
    return Ceiling(rate=rate * 1e6, network_config=network_config, probed=probed) if rate else None


@lru_cache
def _probe(line: str, tf32: bool = False) -> str:
    problem = parse_problem(line)
    return (replace(problem, math="tf32") if tf32 and isinstance(problem, ConvProblem) else problem).network_config


@lru_cache(maxsize=2**15)
def _stored_traffic_bytes(network_config: str) -> int:
    with suppress(ProblemError):
        return traffic_bytes(parse_problem(network_config))
    return 0
