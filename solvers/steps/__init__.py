"""Load steps and store steps: the work that a fused problem adds to an operation. Nothing here knows an operation."""

from hipfind.solvers.steps.element_wise import Activate, Bias, Factor, Gate, InferenceBatchnorm, Residual, Scale
from hipfind.solvers.steps.gradients import Mask, NormSums
from hipfind.solvers.steps.reshaping import Glu, MaxPool, Pad
from hipfind.solvers.steps.statistics import Statistics
from hipfind.solvers.steps.step import FusedStep, StepKinds, StepList

ELEMENT_WISE_STORES: StepKinds = frozenset(
    ("stores", kind) for kind in (Scale, Bias, InferenceBatchnorm, Factor, Residual, Activate)
)
"""What `Epilogue` computes in a kernel that includes steps/epilogue.h."""
ELEMENT_WISE_LOADS: StepKinds = frozenset(("loads", kind) for kind in (Scale, Bias, InferenceBatchnorm, Gate, Activate))
"""What `Prologue` computes in a kernel that includes steps/prologue.h."""
PADDING: StepKinds = frozenset({("loads", Pad)})
STATISTICS: StepKinds = frozenset({("stores", Statistics)})
GATED_ACTIVATION: StepKinds = frozenset({("stores", Glu)})
POOLING: StepKinds = frozenset({("stores", MaxPool)})
GRADIENT_STEPS: StepKinds = frozenset(("stores", kind) for kind in (Mask, NormSums))
"""Those that only backward data takes."""
ALL_STEPS = (
    ELEMENT_WISE_STORES | ELEMENT_WISE_LOADS | PADDING | STATISTICS | GATED_ACTIVATION | POOLING | GRADIENT_STEPS
)

__all__ = [
    "ALL_STEPS",
    "ELEMENT_WISE_LOADS",
    "ELEMENT_WISE_STORES",
    "GATED_ACTIVATION",
    "GRADIENT_STEPS",
    "PADDING",
    "POOLING",
    "STATISTICS",
    "Activate",
    "Bias",
    "Factor",
    "FusedStep",
    "Gate",
    "Glu",
    "InferenceBatchnorm",
    "Mask",
    "MaxPool",
    "NormSums",
    "Pad",
    "Residual",
    "Scale",
    "Statistics",
    "StepKinds",
    "StepList",
]
