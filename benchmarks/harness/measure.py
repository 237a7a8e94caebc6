"""Everything that needs PyTorch: the one timing method, the ceilings, the peers, and the winners through the client."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from harness.lanes import Setup
from hipfind.client import Client
from hipfind.kernels.backends import open_device
from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.baseline import Peer
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.find.baseline_child import random_tensors
from hipfind.solvers.find.gpu_lock import exclusive
from hipfind.solvers.operations import operation_of
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import Problem

FLUSH_BYTES = 512 * 2**20
"""Twice the largest last-level cache of a supported GPU."""
SLOW_US = 20_000
"""A run this long varies little, so it is repeated only three times."""
TOLERANCES = {DType.FP64: 1e-9, DType.FP32: 1e-3, DType.FP16: 4e-3, DType.BF16: 2e-2}
"""Of the error's norm over the result's. PyTorch's own result is rounded to the type too."""


def _torch_type(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.numpy.name)
    return result


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The relative error by norm, or by the worst element where a few are far off. Integers must be equal."""
    theirs = theirs.reshape(ours.shape)
    if not ours.is_floating_point():
        return float((ours.long() != theirs.long()).any())
    wide = torch.promote_types(ours.dtype, torch.float32)
    ours, theirs = ours.to(wide), theirs.to(wide)
    difference = torch.where(ours == theirs, 0, ours - theirs)
    errors = [
        torch.linalg.vector_norm(difference, order) / torch.linalg.vector_norm(theirs, order).clamp_min(1e-30) * weight
        for order, weight in ((2, 1.0), (float("inf"), 0.25))
    ]
    return float(torch.stack(errors).nan_to_num(nan=1.0, posinf=1.0).max())


def _library_fused(problem: Problem, inputs: Mapping[str, Tensor]) -> Callable[[], object] | None:
    """PyTorch offers the vendor's fused convolution only with a bias and ReLU."""
    if not isinstance(problem, ConvProblem) or problem.activation != "relu" or problem.scale or problem.transposed:
        return None
    name = f"{'miopen' if torch.version.hip else 'cudnn'}_convolution_{'add_' * problem.residual}relu"
    residual = (inputs["residual"], 1.0) if problem.residual else ()
    options = (problem.strides, problem.pads, problem.dilations, problem.groups)
    return partial(getattr(torch, name), inputs["x"], inputs["w"], *residual, inputs.get("bias"), *options)


class Bench:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._device = setup, torch.device(setup.device)
        self._on_gpu = self._device.type != "cpu"
        self._clients: dict[str, Client] = {}
        self._identity = open_device(setup.selector).identity
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            torch.cuda.synchronize()
            with self._turn():
                self._time_us(self._flush)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Sole use of the device, also against any other hipfind process on the machine."""
        with self._setup.turn(), exclusive(self._identity):
            yield

    def tidy(self) -> bool:
        """Gives memory back after a task, and says whether the device still works."""
        try:
            if self._on_gpu:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception:
            return False
        return True

    @cached_property
    def _ballast(self) -> Tensor:
        return torch.ones(FLUSH_BYTES // 4, device=self._device)

    def _flush(self) -> None:
        """Reading leaves the cache cold and clean. Writing would leave its write-backs to whatever is timed next."""
        self._ballast.sum()

    def _time_us(self, work: Callable[[], object]) -> float:
        """The median over replays of a captured graph, each from a cold L2. On the cpu, over plain calls."""
        if not self._on_gpu:
            work()
            return statistics.median(_wall_us(work) for _ in range(min(self._setup.repeats, 3)))
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            work()  # tuning, loading and allocating stay out of the graph
            stream.synchronize()
            graph.capture_begin()
            try:
                work()
            finally:
                graph.capture_end()
        slow = self._replays_us(graph, 1)[0] > SLOW_US
        return statistics.median(self._replays_us(graph, 3 if slow else self._setup.repeats))

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _replays_us(self, graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            self._flush()  # it also keeps the device busy while the host queues the replay
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1000 for start, end in events]

    def ceilings(self) -> dict[str, Any]:
        """What a large read or copy, whichever is faster, and a large matrix product of each type reach."""
        with self._turn():
            source = torch.rand(2**28 if self._on_gpu else 2**22, device=self._device)
            copy_us = self._time_us(partial(torch.neg, source, out=torch.empty_like(source)))
            pass_us = min(self._time_us(source.sum), copy_us / 2)
            flops_per_us = {}
            for dtype in TOLERANCES:
                side = (8192 if dtype.size == 2 else 4096) if self._on_gpu else 128
                left, right = torch.randn(2, side, side, device=self._device, dtype=_torch_type(dtype))
                flops_per_us[dtype.value] = 2 * side**3 / self._time_us(partial(torch.mm, left, right))
            flops_per_us["tf32"] = flops_per_us["fp16"] / 2
        return {
            "card": torch.cuda.get_device_name() if self._on_gpu else "cpu",
            "torch": str(torch.__version__),
            "bytes_per_us": source.nbytes / pass_us,
            "flops_per_us": flops_per_us,
        }

    def _prepare(self, problem: Problem) -> tuple[dict[str, Tensor], Peer]:
        tensors = random_tensors(problem, self._device)
        return tensors, operation_of(problem).baseline(problem, tensors)

    def winners(self, key: str, url: str, invokers: Mapping[str, Any], time_eager: bool) -> dict[str, Any]:
        """Checks each invoker against eager PyTorch and times it, and eager PyTorch too if asked."""
        problem = parse_problem(key)
        client = self._clients.get(url) or self._clients.setdefault(url, Client(url))
        calls = {label: client.invoker(invoker) for label, invoker in invokers.items()}
        outputs = {name: access for name, (_, access) in problem.operands.items() if access != "in"}
        tolerance = max(TOLERANCES.get(tensor.dtype, 0) for tensor, _ in problem.operands.values())
        tolerance = TOLERANCES[DType.FP16] if getattr(problem, "math", "") == "tf32" else tolerance
        results: dict[str, Any] = {}
        with self._turn():
            tensors, peer = self._prepare(problem)
            before = {name: tensors[name].clone() for name, access in outputs.items() if access == "inout"}
            returned = peer.run(**peer.inputs)
            expected = {name: peer.as_hipfind.get(name, torch.clone)(returned[name]) for name in outputs}
            for label, call in calls.items():
                for name in outputs:
                    poison = float("nan") if tensors[name].is_floating_point() else 127
                    tensors[name].copy_(before[name] if name in before else torch.tensor(poison))
                call(**tensors)
                error = max(_error(tensors[name], expected[name]) for name in outputs)
                if error > tolerance and isinstance(problem, ConvProblem):
                    # The vendor's Winograd for large filters can itself be this far off, so float64 settles it.
                    exact = peer.run(**{name: tensor.double() for name, tensor in peer.inputs.items()})
                    results["peer_error"] = max(_error(expected[name], exact[name]) for name in outputs)
                    error = max(_error(tensors[name], exact[name]) for name in outputs)
                time_us = self._time_us(partial(call, **tensors))
                results[label] = {"time_us": time_us, "error": error, "matches": error <= tolerance}
            if time_eager:
                results["eager"] = self._time_us(partial(peer.run, **peer.inputs))
                if self._on_gpu and (fused := _library_fused(problem, peer.inputs)):
                    with suppress(RuntimeError):  # the library has no kernel for it
                        results["library_fused"] = self._time_us(fused)
        return results

    def eager_searched(self, key: str) -> float:
        """PyTorch keeps the plan that it first chose for a shape, so this needs a process that ran nothing else."""
        torch.backends.cudnn.benchmark = True
        with self._turn():
            _, peer = self._prepare(parse_problem(key))
            return self._time_us(partial(peer.run, **peer.inputs))

    def compiled(self, key: str) -> float:
        """Tracing and code generation leave the device to others. Autotuning, on the first call, needs a turn."""
        with self._turn():
            _, peer = self._prepare(problem := parse_problem(key))
            self.tidy()
        torch.compiler.reset()
        # Autotuning holds the device for seconds on a fused norm, and for minutes on a convolution.
        options = {} if problem.is_fused else torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
        times = []

        def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
            generated = torch._inductor.compile(graph, examples, options)

            def timed(*args: Any) -> Any:
                with self._turn():
                    times.append(self._time_us(lambda: generated(*args)))
                    result = generated(*args)
                    self.tidy()
                return result

            return timed

        torch.compile(peer.run, backend=backend, fullgraph=True, dynamic=False)(**peer.inputs)
        return times[0]


def _wall_us(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6
