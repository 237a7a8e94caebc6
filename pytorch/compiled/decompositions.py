"""Inductor takes norms, activations and poolings apart before any pass sees them. Here that is put off."""

from __future__ import annotations

from typing import Any

from torch._inductor.decomposition import select_decomp_table

from hipfind.torch.compiled.group_norm_layout import CORRECTIONS

_ACTIVATIONS = ("hardtanh", "leaky_relu", "silu", "gelu", "hardswish", "sigmoid", "relu", "threshold")
_HELD_BACK = {
    *_ACTIVATIONS,
    *(f"{name}_backward" for name in (*_ACTIVATIONS, "native_batch_norm", "native_group_norm")),
    *(f"_native_batch_norm_legit{kind}" for kind in ("", "_functional", "_no_training")),
    "native_group_norm",
    *(f"max_pool{axes}d_with_indices{way}" for axes in (2, 3) for way in ("", "_backward")),
    *(f"{name}{way}" for name in ("native_layer_norm", "_fused_rms_norm") for way in ("", "_backward")),
}


class Decompositions(dict[Any, Any]):
    """Inductor's table, without the operators that are held back."""

    def __init__(self) -> None:
        self.everything = select_decomp_table()
        self.held_back = {op for op in self.everything if op.name().split("::")[-1].split(".")[0] in _HELD_BACK}
        super().__init__({op: each for op, each in self.everything.items() if op not in self.held_back} | CORRECTIONS)

    def __reduce__(self) -> tuple[Any, ...]:
        """The table is part of Inductor's cache key, and its functions cannot be pickled."""
        return Decompositions, ()
