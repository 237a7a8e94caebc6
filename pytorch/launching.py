"""Launching a kernel on PyTorch's tensors, with as little host time as can be. The caller has checked their forms."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from operator import itemgetter, mod, or_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hipfind.client.loading import load
from hipfind.client.saved import FetchCode
from hipfind.kernels import invoker as plain
from hipfind.kernels.backends.base import Runtime
from hipfind.kernels.constant_weights import PREPARED, split
from hipfind.kernels.launch import NativeInvoker

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
Scalars = Mapping[str, float] | None
_address_of = torch.Tensor.data_ptr


class Kernel(NamedTuple):
    """One problem's launches, with their code."""

    solver: str
    plan: plain.InvokerPlan
    fetch_code: FetchCode


@cache
def allocator(device: torch.device) -> Allocate:
    """Takes lengths, strides and a type. Inductor's own function is the quickest, but uses the current GPU."""
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda lengths, strides, dtype: torch.empty_strided(lengths, strides, dtype=dtype, device=device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


class TorchLauncher:
    """Threads can share it."""

    def __init__(self, plan: plain.InvokerPlan, fetch_code: FetchCode, runtime: Runtime, device: torch.device) -> None:
        self.plan, self._load = plan, partial(load, plan, fetch_code, runtime)
        self.is_repeatable = True
        """Whether its launches depend on nothing but the addresses and scalars."""
        self._run = self._load().run
        self._pick = itemgetter(*plan.tensors)
        self._alignments = [slot.alignment_bytes for slot in plan.tensors.values()]
        self._low_bits = max(self._alignments) - 1
        self.workspace_bytes = plan.workspace_bytes and plan.workspace_bytes + plain.WORKSPACE_ALIGNMENT
        self._allocate = allocator(device)
        self._stream = partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else int
        self._lock = threading.Lock()

    def __call__(self, tensors: Mapping[str, Tensor], scalars: Scalars) -> bool:
        """False, with nothing launched, if a tensor is misaligned or there is no memory for the workspace."""
        return self.launch(list(map(_address_of, self._pick(tensors))), scalars)

    def native(self, addresses: list[int]) -> NativeInvoker:
        return self._load().native(addresses)

    def launch(self, addresses: list[int], scalars: Scalars) -> bool:
        if reduce(or_, addresses) & self._low_bits and any(map(mod, addresses, self._alignments)):
            return False
        workspace = 0
        if self.workspace_bytes:
            try:
                block = self._allocate((self.workspace_bytes,), (1,), torch.uint8)
            except torch.OutOfMemoryError:
                return False
            workspace = _address_of(block)
            workspace += -workspace % plain.WORKSPACE_ALIGNMENT
        with self._lock:
            self._run(addresses, workspace, scalars, self._stream())
        return True


class ConstantWeightsLauncher(TorchLauncher):
    """Does the launches that depend only on `w` once for each such tensor."""

    def __init__(self, plan: plain.InvokerPlan, fetch_code: FetchCode, runtime: Runtime, device: torch.device) -> None:
        super().__init__(plan, fetch_code, runtime, device)
        self._runtime, self._device = runtime, device
        self._parts = [(part, TorchLauncher(part, fetch_code, runtime, device)) for part in split(plan) or ()]
        self.is_repeatable = not self._parts
        self._prepared = WeakIdKeyDictionary()

    def __call__(self, tensors: Mapping[str, Tensor], scalars: Scalars) -> bool:
        if self._parts and (prepared := self._prepared.get(tensors["w"]) or self._prepare(tensors)):
            return self._launch_part(1, tensors, prepared, scalars)
        return super().__call__(tensors, scalars)

    def _prepare(self, tensors: Mapping[str, Tensor]) -> int | None:
        if is_capturing(self._device) or self._parts[0][0].tensors.keys() != {"w", PREPARED}:
            return None
        # Not PyTorch's memory: while it warms up a graph, it lets no tensor of its pool outlive the call.
        address = self._runtime.allocate(self._parts[0][0].tensors[PREPARED].lengths[0])
        if not self._launch_part(0, tensors, address, None):
            self._runtime.free(address)
            return None
        self._runtime.synchronize()  # a later call may be on another stream
        weakref.finalize(tensors["w"], self._runtime.free, address).atexit = False
        self._prepared[tensors["w"]] = address
        return address

    def _launch_part(self, index: int, tensors: Mapping[str, Tensor], prepared: int, scalars: Scalars) -> bool:
        plan, launcher = self._parts[index]
        addresses = [prepared if name == PREPARED else _address_of(tensors[name]) for name in plan.tensors]
        return launcher.launch(addresses, scalars)
