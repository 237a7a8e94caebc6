"""The invoker: a launch plan as plain JSON. It holds values only, and outlives the problem and the solver."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from hipfind.kernels.device import BackendName
from hipfind.kernels.dtypes import DType

Access = Literal["in", "out", "inout"]
WORKSPACE_ALIGNMENT = 256


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class TensorArg(_Value):
    """The address of one of the caller's tensors."""

    tensor: str
    offset_bytes: NonNegativeInt = 0


class WorkspaceArg(_Value):
    """An address in the workspace, which holds anything at all when a call starts."""

    workspace_offset: NonNegativeInt


class ConstantArg(_Value):
    """A number, or several, which the kernel takes as one struct of that type's fields."""

    dtype: DType
    value: int | float | tuple[int, ...]


class ScalarArg(_Value):
    """A number that the caller may give with each call, such as epsilon."""

    dtype: DType
    scalar: str


Arg = TensorArg | WorkspaceArg | ConstantArg | ScalarArg


class WorkspacePart(_Value):
    workspace_offset: NonNegativeInt
    size_bytes: PositiveInt


class TensorMap(_Value):
    """How a kernel copies boxes of a 16-bit tensor (see platform/tma.h). The contiguous axis is first."""

    lengths: tuple[PositiveInt, ...]
    strides: tuple[NonNegativeInt, ...]
    """In bytes."""
    box: tuple[PositiveInt, ...]
    """How many elements one copy takes along each axis."""
    steps: tuple[PositiveInt, ...]
    """How far apart they lie."""


class Launch(_Value):
    code: str
    kernel: str
    grid: tuple[PositiveInt, PositiveInt, PositiveInt]
    block: tuple[PositiveInt, PositiveInt, PositiveInt]
    lds_bytes: NonNegativeInt
    """Dynamic LDS."""
    args: tuple[Arg, ...]
    prepares: WorkspacePart | None = None
    """Set on a launch that depends on the weights alone: the part of the workspace that it fills, and that no other
    launch writes. A caller whose weights do not change may run it once (see hipfind.h)."""
    tensor_maps: tuple[TensorMap, ...] = ()
    """One for each of the first arguments, which the kernel then gets as a map of that address."""


class TensorSlot(_Value):
    """What a tensor that the caller passes must be like."""

    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    access: Access
    alignment_bytes: PositiveInt


class InvokerPlan(_Value):
    format: Literal[1, 2] = 1
    """2 where a launch has tensor maps, so that a client which does not know them refuses the invoker."""
    backend: BackendName
    arch: str
    tensors: dict[str, TensorSlot]
    scalars: dict[str, float]
    """The run-time numbers, with their defaults."""
    workspace_bytes: NonNegativeInt
    launches: tuple[Launch, ...]

    @property
    def prepared_from(self) -> list[str]:
        """The tensors that the preparing launches read."""
        args = (arg for launch in self.launches if launch.prepares for arg in launch.args)
        return list(dict.fromkeys(arg.tensor for arg in args if isinstance(arg, TensorArg)))

    @property
    def code_ids(self) -> list[str]:
        return list(dict.fromkeys(launch.code for launch in self.launches))
