"""The store steps of backward data, which begin the backward pass of the activation and the norm before the layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

from hipfind.kernels.dtypes import DType
from hipfind.solvers.common.activation import activation_scalars
from hipfind.solvers.common.baseline import activation_gradient
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import shown
from hipfind.solvers.steps.statistics import SummingStep
from hipfind.solvers.steps.step import FP32_ROUNDING, ElementWiseStep, Given, Lengths, Term

if TYPE_CHECKING:
    import torch

    from hipfind.solvers.common.reference import Expected, Inputs, Selection, Uniform

MaskActivation = Literal["relu", "relu6", "leaky_relu"]
"""Those whose derivative follows from their output."""


@dataclass(frozen=True)
class Mask(ElementWiseStep):
    """Multiplies by the derivative of an activation, whose output in the forward pass was `activated`.

    Where a ReLU or a ReLU6 was off, the result is 0 even for an infinity or a NaN.
    """

    name, lists, code = "mask", ("stores",), 8
    activation: MaskActivation = "relu"

    def __post_init__(self) -> None:
        if self.activation not in (known := get_args(MaskActivation)):
            raise ProblemError(f"the activation of a mask is one of {', '.join(known)}, not {shown(self.activation)}")

    @property
    def terms(self) -> Mapping[str, Term]:
        return {"activated": Term("element")}

    @property
    def scalars(self) -> Mapping[str, float]:
        return activation_scalars(self.activation)

    def distributions(self, wide: bool) -> Mapping[str, Uniform]:
        """Whole numbers meet the kinks exactly."""
        from hipfind.solvers.common.reference import Uniform

        return {"activated": Uniform(-8, 8, whole=True, nan_share=0.05, infinity_share=0.05)} if wide else {}

    def expected(self, before: Expected, given: Given, dtype: DType) -> Expected:
        import numpy as np

        y = given["activated"]
        if self.activation == "leaky_relu":
            factor = np.where(y > 0, 1.0, given["slope"])
            values = before.values * factor
            tolerance = abs(factor) * before.tolerance + 2 * FP32_ROUNDING * abs(values)
            return replace(before, values=values, tolerance=tolerance)
        is_off = (y <= 0) | ((y >= 6) & (self.activation == "relu6"))
        values, tolerance = (np.where(is_off, 0.0, each) for each in (before.values, before.tolerance))
        return replace(before, values=values, tolerance=tolerance)

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return activation_gradient(self.activation, value, given["activated"], given.get("slope", 0.0))


@dataclass(frozen=True)
class NormSums(SummingStep):
    """Writes what a batchnorm's backward pass needs of the output g: each channel's `sum` of g and `centred_sum` of
    g * (`norm_input` - `saved_mean`), in fp32.

    With `relu`, the sums leave out the elements at which the norm's own result is at most 0. The output keeps those.
    """

    name, lists = "norm_sums", ("stores",)
    relu: bool = False

    @property
    def terms(self) -> Mapping[str, Term]:
        """In the order of the kernels' arguments."""
        vectors = ("saved_mean", *("saved_inv_variance", "norm_scale", "norm_bias") * self.relu)
        read = {"norm_input": Term("element")} | dict.fromkeys(vectors, Term("channel", DType.FP32))
        return read | dict.fromkeys(("sum", "centred_sum"), Term("channel", DType.FP32, "out"))

    @property
    def build_params(self) -> dict[str, bool]:
        return {"WITH_VARIANCE": False, "PER_IMAGE": False, "NORM_SUMS": True, "SUMS_AFTER_RELU": self.relu}

    def distributions(self, wide: bool) -> Mapping[str, Uniform]:
        """Far from zero, a mean that is subtracted only after summing loses digits."""
        from hipfind.solvers.common.reference import Uniform

        return dict.fromkeys(("norm_input", "saved_mean"), Uniform(500, 508)) if wide else {}

    def expected(self, name: str, selection: Selection, inputs: Inputs, output: str, lengths: Lengths) -> Expected:
        import numpy as np

        from hipfind.solvers.common.reference import Expected
        from hipfind.solvers.common.summing import slabs, summing_error

        def vector(own: str) -> np.ndarray:
            return inputs.take(own, selection).reshape(-1, *[1] * (len(lengths) - 2))

        axes, (total, squares, doubt) = self.axes(len(lengths)), np.zeros((3, len(selection[0])))
        for part in slabs(selection * len(lengths), lengths, axes):
            centred = inputs.take("norm_input", part) - vector("saved_mean")
            gradient, factor = inputs.take(output, part), centred if name == "centred_sum" else 1.0
            if self.relu:  # a result within its rounding error of 0 may fall on either side
                scaled, bias = centred * vector("saved_inv_variance") * vector("norm_scale"), vector("norm_bias")
                is_near = abs(scaled + bias) < 4 * FP32_ROUNDING * (abs(scaled) + abs(bias))
                doubt += np.where(is_near, abs(gradient * factor), 0.0).sum(axes)
                gradient = np.where(scaled + bias <= 0, 0.0, gradient)
            total += (gradient * factor).sum(axes)
            squares += np.square(gradient * factor).sum(axes)
        return Expected(total, summing_error(DType.FP32, self.count(lengths)) * (abs(total) + np.sqrt(squares)) + doubt)

    def pytorch_terms(self, value: torch.Tensor, given: Given) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient at the norm's result, and the norm's input less its mean. Both have at least 32 bits."""
        import torch

        centred = given["norm_input"] - given["saved_mean"]
        gradient = value.to(centred.dtype)
        if self.relu:
            normalised = centred * (given["saved_inv_variance"] * given["norm_scale"]) + given["norm_bias"]
            gradient = torch.where(normalised <= 0, 0.0, gradient)
        return gradient, centred

    def pytorch_outputs(self, value: torch.Tensor, given: Given) -> dict[str, torch.Tensor]:
        (gradient, centred), axes = self.pytorch_terms(value, given), self.axes(value.dim())
        return {"sum": gradient.sum(axes), "centred_sum": (gradient * centred).sum(axes)}
