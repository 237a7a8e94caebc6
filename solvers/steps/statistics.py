"""The step that also gives the statistics of the output. Its device code is in kernels/src/steps/statistics.h."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Literal

from hipfind.kernels.build import BuildValue
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import Access
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.values import shown
from hipfind.solvers.steps.step import FP32_ROUNDING, FusedStep, Given, Lengths, Term

if TYPE_CHECKING:
    import torch

    from hipfind.solvers.common.reference import Expected, Inputs, Selection


@dataclass(frozen=True)
class SummingStep(FusedStep):
    """It leaves the output as it is stored, and writes one or two tensors that sum over it."""

    @property
    def by_image(self) -> bool:
        """Whether each image has sums of its own."""
        return False

    @property
    @abstractmethod
    def build_params(self) -> Mapping[str, BuildValue]:
        """Those of a program that includes steps/statistics.h."""

    def names(self, access: Access) -> list[str]:
        """Of the tensors that it reads, or of those that it writes."""
        return [name for name, term in self.terms.items() if term.access == access]

    def axes(self, rank: int) -> tuple[int, ...]:
        """Those that a sum covers."""
        return (0, *range(2, rank))[self.by_image :]

    def count(self, lengths: Lengths) -> int:
        """The elements behind each sum."""
        return prod(lengths[axis] for axis in self.axes(len(lengths)))

    @abstractmethod
    def expected(self, name: str, selection: Selection, inputs: Inputs, output: str, lengths: Lengths) -> Expected:
        """One of its tensors in float64, from what the run wrote to `output`."""

    def pytorch(self, value: torch.Tensor, given: Given) -> torch.Tensor:
        return value

    @abstractmethod
    def pytorch_outputs(self, value: torch.Tensor, given: Given) -> dict[str, torch.Tensor]:
        """The tensors that it writes."""


@dataclass(frozen=True)
class Statistics(SummingStep):
    """Writes the `mean` and the biased `variance` of the output as it is stored. The sums are in fp32.

    They are those of each channel over the whole batch or, `per` image, of each channel of each image.
    """

    name, lists = "statistics", ("stores",)
    per: Literal["channel", "image"] = "channel"
    variance: bool = True
    dtype: DType = DType.FP32
    """A mean alone may have the type of the data, in which the next layer reads it."""

    def lengths_after(self, lengths: Lengths) -> Lengths:
        if self.per not in ("channel", "image"):
            raise ProblemError(f"statistics are per channel or per image, not per {shown(self.per)}")
        if self.variance and self.dtype != DType.FP32:
            raise ProblemError(f"statistics with a variance are in fp32, not in {self.dtype}")
        return lengths

    @property
    def terms(self) -> Mapping[str, Term]:
        return dict.fromkeys(("mean", "variance")[: 1 + self.variance], Term(self.per, self.dtype, "out"))

    @property
    def by_image(self) -> bool:
        return self.per == "image"

    @property
    def build_params(self) -> Mapping[str, BuildValue]:
        return {"WITH_VARIANCE": self.variance, "PER_IMAGE": self.by_image, "STATISTIC": self.dtype}

    def expected(self, name: str, selection: Selection, inputs: Inputs, output: str, lengths: Lengths) -> Expected:
        import numpy as np

        from hipfind.solvers.common.reference import Expected
        from hipfind.solvers.common.summing import slabs, summing_error

        axes, count = self.axes(len(lengths)), self.count(lengths)
        whole = (*(selection[:1] * 2)[len(selection) :], *selection, *selection[:1] * (len(lengths) - 2))
        pieces = [inputs.take(output, part) for part in slabs(whole, lengths, axes)]
        mean = sum(piece.sum(axes, keepdims=True) for piece in pieces) / count
        variance = np.asarray(sum(np.square(piece - mean).sum(axes) for piece in pieces) / count)
        mean = np.reshape(mean, variance.shape)
        share, spread = summing_error(DType.FP32, count), np.sqrt(variance)
        if name == "mean":  # a running mean makes a NaN of an infinity, as PyTorch's var_mean does
            others = [np.where(np.isinf(mean), np.nan, mean)] if self.variance else []
            return Expected(mean, share * (abs(mean) + spread), others)
        # The means of the parts are rounded. A sum of the squares themselves would be off by a share of mean^2.
        mean_error = 32 * FP32_ROUNDING * abs(mean)
        return Expected(variance, share * variance + mean_error * (spread + mean_error))

    def pytorch_outputs(self, value: torch.Tensor, given: Given) -> dict[str, torch.Tensor]:
        import torch

        if not self.variance:
            return {"mean": value.mean(self.axes(value.dim()))}
        variance, mean = torch.var_mean(value, self.axes(value.dim()), correction=0)
        return {"mean": mean, "variance": variance}
