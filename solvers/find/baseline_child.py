"""The runner child that verifies and times PyTorch's own operations. A vendor's library can hang or crash in here."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from hipfind.kernels.backends import open_device
from hipfind.kernels.device import Device
from hipfind.kernels.dtypes import DType
from hipfind.kernels.errors import DeviceError, OutOfMemoryError
from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.common.reference import Selection, Values
from hipfind.solvers.find.data_set import select
from hipfind.solvers.find.device_tensors import sweep_bytes, sweeps
from hipfind.solvers.find.sampling import PILOT_SAMPLES, more_samples, summary
from hipfind.solvers.find.serving import serve
from hipfind.solvers.operations import operation_of, reference_for
from hipfind.solvers.problem import Problem

_TOLERANCES = {DType.FP64: 1e-9, DType.FP32: 2e-3, DType.FP16: 1e-2, DType.BF16: 4e-2}
"""Of the error's norm over the result's. They are loose, since PyTorch rounds between the steps of a fused problem."""
_REFERENCE_SHARE = 0.1


class BaselineHandler:
    """Its methods are the child's requests."""

    def open(self, selector: str) -> tuple[Device, str]:
        self._runtime = open_device(selector)
        device = self._runtime.device
        self._place = torch.device("cpu")
        if device.is_gpu:
            if not torch.cuda.is_available():
                raise DeviceError(f"PyTorch {torch.__version__} cannot use {device.name}")
            self._place = torch.device("cuda", int(selector.partition(":")[2] or 0))
            torch.cuda.set_device(self._place)
        torch.set_grad_enabled(False)
        return device, self._runtime.identity

    def library(self) -> str:
        """The vendor's library that PyTorch calls, with its version."""
        if self._place.type == "cpu" or not (number := torch.backends.cudnn.version()):
            return ""
        name, major, minor = ("MIOpen", 10**6, 10**3) if torch.version.hip else ("cuDNN", 10**4, 10**2)
        return f"{name} {number // major}.{number % major // minor}.{number % minor}"

    def measure(self, problem: Problem, deterministic: bool) -> dict[str, Any]:
        """Fields of a `Baseline`."""
        torch.backends.cudnn.deterministic = deterministic  # MIOpen reads this flag too
        try:
            return self._measure(problem)
        except torch.OutOfMemoryError:
            raise OutOfMemoryError("PyTorch ran out of memory") from None
        except (RuntimeError, ValueError, TypeError) as error:
            return {"reason": f"PyTorch does not compute it: {str(error).strip().partition(chr(10))[0]}"}
        finally:
            if self._place.type == "cuda":
                torch.cuda.empty_cache()

    def _measure(self, problem: Problem) -> dict[str, Any]:
        tensors = random_tensors(problem, self._place)
        peer = operation_of(problem).baseline(problem, tensors)
        given = {name: each.clone() for name, each in tensors.items() if problem.operands[name].access != "out"}
        error = _error(problem, peer, given)
        if not error <= max(_TOLERANCES.get(tensor.dtype, 0.0) for tensor, _ in problem.operands.values()):
            return {"reason": f"PyTorch's result is wrong: it is off by {error:.3g} of its size", "max_error": None}
        times = self._times(peer) | {"max_error": error}
        if problem.is_fused:
            bare = operation_of(problem).baseline(problem.bare, random_tensors(problem.bare, self._place))
            bare.run(**bare.inputs)
            times["bare_time_us"] = self._times(bare)["time_us"]
        return times

    def _times(self, peer: Peer) -> dict[str, Any]:
        zeros = torch.zeros(sweep_bytes(self._runtime.device) * sweeps(self._runtime.device) // 4, device=self._place)
        sample = partial(self._runtime.time_us, lambda: _drop(peer.run(**peer.inputs)), lambda: _drop(zeros.sum()))
        samples_us = sample(PILOT_SAMPLES)
        return summary(samples_us + sample(more_samples(min(samples_us), PILOT_SAMPLES)))


def random_tensors(problem: Problem, place: torch.device) -> dict[str, torch.Tensor]:
    """Every operand, with its real strides, as an operation's `peer` expects them."""
    torch.manual_seed(0)
    tensors = {}
    for name, (tensor, _) in problem.operands.items():
        memory = torch.empty(tensor.span, dtype=getattr(torch, tensor.dtype.numpy.name), device=place)
        if memory.is_floating_point():
            memory.uniform_(-1, 1)
        else:
            memory.view(torch.uint8).zero_()
        tensors[name] = memory.as_strided(tensor.lengths, tensor.strides)
    return tensors


class _TorchInputs:
    def __init__(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float]) -> None:
        self._tensors, self.scalars = tensors, scalars

    def take(self, name: str, selection: Selection) -> Values:
        return _selected(self._tensors[name], selection)


def _selected(tensor: torch.Tensor, selection: Selection) -> Values:
    if not (tensor.is_floating_point() or tensor.is_signed()):
        tensor = tensor.long()  # PyTorch cannot index its wider unsigned types
    values: Values = tensor[tuple(torch.tensor(each) for each in np.ix_(*selection))].double().cpu().numpy()
    return values


def _error(problem: Problem, peer: Peer, given: Mapping[str, torch.Tensor]) -> float:
    """Runs the peer once, and compares its floating-point outputs with the reference."""
    reference, random, errors = reference_for(problem), np.random.default_rng(0), [0.0]
    operands = problem.operands
    results = {name: each.reshape(operands[name].tensor.lengths) for name, each in peer.run(**peer.inputs).items()}
    inputs = _TorchInputs({**results, **given}, problem.scalars)
    for name, result in results.items():
        if result.is_floating_point():
            selection = select(reference, name, operands[name].tensor.lengths, random, _REFERENCE_SHARE)
            got = _selected(result, selection).ravel()
            right = np.ravel(reference.expected(name, selection, inputs).values)
            fits = np.abs(right) < torch.finfo(result.dtype).max
            errors.append(float(np.linalg.norm((got - right)[fits]) / (np.linalg.norm(right[fits]) or 1.0)))
    return float(np.max(errors))


def _drop(_: object) -> None:
    pass


if __name__ == "__main__":
    serve(BaselineHandler)
