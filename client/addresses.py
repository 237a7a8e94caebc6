"""The checks of a call that depend on where its tensors start: alignment, and outputs that overlap another tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import permutations
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipfind.client.errors import TensorError
from hipfind.kernels.invoker import TensorSlot
from hipfind.kernels.tensor import Tensor

_MOST_WORK = 10_000
"""Candidate solutions that NumPy may try in deciding whether two strided tensors share an element."""


class AddressChecks:
    def __init__(self, slots: Mapping[str, TensorSlot]) -> None:
        self._slots = slots
        self._alignment_bytes = math.lcm(*(slot.alignment_bytes for slot in slots.values()))
        self._spans = [Tensor(slot.lengths, slot.strides, slot.dtype).span_bytes for slot in slots.values()]

    def check(self, addresses: Sequence[int]) -> None:
        """Most calls have tensors that lie apart and are aligned as the strictest must be, which is quick to see."""
        if not math.gcd(*addresses) % self._alignment_bytes:
            end = 1
            for start, span in sorted(zip(addresses, self._spans)):  # noqa: B905
                if start < end:
                    break
                end = start + span
            else:
                return
        self._check_each(dict(zip(self._slots, addresses, strict=True)))

    def _check_each(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if not address:
                raise TensorError(f"{name} has no memory")
            if address % (needed := self._slots[name].alignment_bytes):
                raise TensorError(
                    f"{name} must be aligned to {needed} bytes, but it starts at {address:#x}:"
                    f" copy it, or find with alignment_bytes={address & -address}"
                )
        arrays = {name: _array_at(address, self._slots[name]) for name, address in addresses.items()}
        for name, other in permutations(arrays, 2):
            # Slices of one tensor, such as two ranges of its channels, interleave without sharing an element.
            if self._slots[name].access != "in" and np.may_share_memory(arrays[name], arrays[other], _MOST_WORK):  # type: ignore[arg-type]
                raise TensorError(f"{name} is an output, so no other argument may share its memory, but {other} does")


def _array_at(address: int, slot: TensorSlot) -> NDArray[Any]:
    """For address arithmetic only: the memory may be a GPU's."""
    size = slot.dtype.size
    strides = tuple(stride * size for stride in slot.strides)
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": slot.lengths,
        "strides": strides,
        "typestr": f"V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
