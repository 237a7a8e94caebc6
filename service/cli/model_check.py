"""The selftest's PyTorch model: run on hipfind's kernels, and checked and timed beside PyTorch's own.

Each run has a child process, so a crash or a hang in PyTorch or in the driver costs one row of the report.
"""

from __future__ import annotations

import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hipfind.kernels.backends import rocm
from hipfind.kernels.children import Child, ChildEndedError, serve
from hipfind.kernels.errors import HipfindError
from hipfind.torch.reports import PYTORCH, ReportRow
from hipfind.torch.settings import require_pytorch

_LIMIT_S = 1200
_EXIT_WAIT_S = 10
_MOST_HALF_ERROR, _MOST_FLOAT_ERROR = 2e-2, 1e-4
"""Of a tensor's largest magnitude. Both sides round after every layer, and this is 20 roundings of fp16."""


class ModelRun(NamedTuple):
    title: str
    trains: bool
    compiled: bool


RUNS = (
    ModelRun("model inference, eager", trains=False, compiled=False),
    ModelRun("model training step, eager", trains=True, compiled=False),
    ModelRun("model inference, compiled", trains=False, compiled=True),
)


@dataclass(frozen=True)
class ModelResult:
    title: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str = ""
    time_us: float | None = None
    pytorch_time_us: float | None = None
    """Of eager PyTorch, in a compiled run too."""
    error: float | None = None
    ran: dict[str, str] = field(default_factory=dict)
    """For each problem of the model, a solver's id, or else why PyTorch ran it."""


class _ModelRequest(NamedTuple):
    run: ModelRun
    selector: str
    db: Path


def check_model(runs: Iterable[ModelRun], selector: str, cache_dir: Path | None) -> Iterator[ModelResult]:
    """`selector` names one device, so it is not `auto`. The runs share a perf db that is deleted afterwards."""
    environment = dict(os.environ) | rocm.child_environment() | {"HIPFIND_DEVICE": selector, "HIPFIND_RUN": ""}
    if cache_dir:
        environment["HIPFIND_CACHE_DIR"] = str(cache_dir)
    with tempfile.TemporaryDirectory(prefix="hipfind-selftest-", ignore_cleanup_errors=True) as folder:
        for run in runs:
            if find_spec("torch"):
                yield _in_a_child(_ModelRequest(run, selector, Path(folder, "perf.db")), environment)
            else:
                yield ModelResult(run.title, "skipped", "PyTorch is not installed")


def _in_a_child(request: _ModelRequest, environment: dict[str, str]) -> ModelResult:
    child = Child(__name__, environment)
    try:
        result: ModelResult = child.ask(request, _LIMIT_S)
    except TimeoutError:
        return ModelResult(request.run.title, "failed", f"it did not finish within {_LIMIT_S} s")
    except ChildEndedError as ended:
        return ModelResult(request.run.title, "failed", f"its process ended ({ended})")
    finally:
        child.close(_EXIT_WAIT_S)
    return result


def judge(error: float, most_error: float, rows: Iterable[ReportRow]) -> str:
    """Why a run fails, or nothing. PyTorch stands in for a kernel that cannot run, which would hide the fault."""
    if not error <= most_error:
        return f"it differs from PyTorch by {error:.1e} of the largest value, and the limit is {most_error:.0e}"
    rows = list(rows)
    if left := next((row for row in rows if row.ran == PYTORCH), None):
        return f"PyTorch ran {left.title}: {left.reason}"
    return "" if rows else "no layer ran on hipfind's kernels"


def _step_of(run: ModelRun, device: str) -> Callable[[], Any]:
    """It returns the output and, in training, the gradients. The activations are smooth, so errors stay small."""
    import torch
    from torch import nn

    batch, channels, side, dtype = (2, 8, 8, torch.float32) if device == "cpu" else (16, 64, 56, torch.float16)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels),
        nn.SiLU(),
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        nn.GroupNorm(4, channels),
    )
    model.to(device, dtype).train(run.trains)
    image, gradient = (torch.randn(batch, channels, side, side, device=device, dtype=dtype) for _ in range(2))
    forward = torch.compile(model, backend="hipfind") if run.compiled else model

    def step() -> Any:
        with torch.set_grad_enabled(run.trains):
            output = forward(image)
        return output, torch.autograd.grad(output, list(model.parameters()), gradient) if run.trains else ()

    return step


def _compared(request: _ModelRequest) -> ModelResult:
    import torch

    import hipfind.torch

    run, (backend, _, index) = request.run, request.selector.partition(":")
    if backend == "cpu":
        torch.set_num_threads(1)  # as our kernels have there
    else:
        if not torch.cuda.is_available() or bool(torch.version.hip) != (backend == "hip"):
            return ModelResult(run.title, "skipped", f"PyTorch {torch.__version__} cannot use this GPU")
        torch.cuda.set_device(int(index or 0))
    step = _step_of(run, "cpu" if backend == "cpu" else "cuda")
    logging.getLogger("hipfind.torch").setLevel(logging.ERROR)  # it would remark on the new perf db
    # With no baseline every layer runs on our kernels, even one for which a job would keep PyTorch's.
    with hipfind.torch.enable(db=request.db, mode="hybrid", baseline=False):
        compared = hipfind.torch.compare(step)
        rows = [row for row in hipfind.torch.report().rows if row.calls]
    hipfind.torch.disable()
    fault = judge(compared.error, _MOST_FLOAT_ERROR if backend == "cpu" else _MOST_HALF_ERROR, rows)
    return ModelResult(
        run.title,
        "failed" if fault else "passed",
        fault,
        compared.time_us,
        compared.pytorch_time_us,
        compared.error if compared.error < float("inf") else None,  # JSON has no infinity
        {row.network_config: row.reason if row.ran == PYTORCH else row.ran for row in rows},
    )


def answer(message: bytearray) -> ModelResult:
    """The child's side."""
    request: _ModelRequest = pickle.loads(message)
    try:
        require_pytorch()
    except HipfindError as error:
        return ModelResult(request.run.title, "skipped", str(error))
    try:
        return _compared(request)
    except Exception as error:
        return ModelResult(request.run.title, "failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    # Under its own name, since the parent could not unpickle a class of `__main__`.
    serve(import_module("hipfind.service.cli.model_check").answer)
