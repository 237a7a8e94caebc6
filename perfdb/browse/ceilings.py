"""A device's ceilings for a roofline: the highest rates that were measured on it. None comes from a data sheet."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict

from hipfind.perfdb.db.tables import OWN_LIBRARY, devices, problems, results
from hipfind.perfdb.results.history import EFFORTS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem, ProblemError

_COPY = "bnorm -n 32 -c 128 -H 128 -W 128 -m 1 --forw 2"
"""Inference only scales and shifts, so this copies 256 MiB."""
_PRODUCT = "-n 16 -c 4096 -H 32 -W 32 -k 4096 -y 1 -x 1 -F 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC"
"""A 1x1 convolution with channels last is a plain matrix product, here of 16384x4096 by 4096x4096."""
_CONV_COMMANDS = {"fp32": "conv", "fp16": "convfp16", "bf16": "convbfp16"}
_STREAMING = ("batchnorm", "reduce")
"""They touch every byte. A strided convolution or pooling skips some, and would seem to pass the memory's rate."""
_LARGEST = 200
"""Launch time holds smaller problems far below the memory's rate, so only this many are looked at."""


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
    """Of convolutions in the problem's type."""
    bytes: Ceiling | None
    """Of batchnorm and reductions."""
    probes: list[str]
    """The problems made to reach the ceilings that have not been measured yet. Submit them as a job."""


def ceilings(connection: sa.Connection, device_key: str, dtype: str) -> Ceilings:
    stored = (
        sa.select(problems.c.network_config, results.c.flops, results.c.time_us)
        .select_from(results.join(problems).join(devices))
        .where(devices.c.key == device_key, results.c.library == OWN_LIBRARY, results.c.time_us > 0)
        .where(results.c.effort.in_(EFFORTS))
    )
    copy, product = _probe(_COPY), _probe(f"{_CONV_COMMANDS[dtype]} {_PRODUCT}") if dtype in _CONV_COMMANDS else None
    probes = [probe for probe in (copy, product) if probe]
    probed = set(connection.scalars(stored.where(problems.c.network_config.in_(probes))))

    convolutions = stored.where(results.c.operation == "conv", results.c.dtype == dtype)
    fastest = connection.execute(convolutions.order_by((results.c.flops / results.c.time_us).desc()).limit(1))
    streaming = stored.where(results.c.operation.in_(_STREAMING)).order_by(results.c.flops.desc()).limit(_LARGEST)
    flop_rates = [(row.flops / row.time_us, row.network_config) for row in fastest]
    byte_rates = [
        (_stored_traffic_bytes(row.network_config) / row.time_us, row.network_config)
        for row in connection.execute(streaming)
    ]
    return Ceilings(
        flops=_highest(flop_rates, product in probed),
        bytes=_highest(byte_rates, copy in probed),
        probes=[probe for probe in probes if probe not in probed],
    )


def traffic_bytes(problem: Problem) -> int:
    """Each tensor read or written once. Elements that share an address count once."""
    return sum(min(tensor.elements * tensor.dtype.size, tensor.span_bytes) for tensor, _ in problem.operands.values())


def _highest(rates_per_us: list[tuple[float, str]], probed: bool) -> Ceiling | None:
    rate, network_config = max(rates_per_us, default=(0.0, ""))
    return Ceiling(rate=rate * 1e6, network_config=network_config, probed=probed) if rate else None


@lru_cache
def _probe(line: str) -> str:
    return parse_problem(line).network_config


@lru_cache(maxsize=4096)
def _stored_traffic_bytes(network_config: str) -> int:
    with suppress(ProblemError):
        return traffic_bytes(parse_problem(network_config))
    return 0
