"""Random Linear layers."""

from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.conv.problem import DIRECTIONS, SUPPORTED_TYPES
from hipfind.solvers.linear.problem import LinearProblem


def _tensor(rng, lengths, dtype):
    """Mostly row-major, and otherwise with its axes in any order, or with gaps."""
    order, strides, inner = list(range(len(lengths))), [0] * len(lengths), 1
    has_gaps = rng.random() < 0.25
    for axis in reversed(rng.sample(order, len(order)) if rng.random() < 0.25 else order):
        strides[axis], inner = inner, inner * lengths[axis] + (rng.choice([0, 3, 8]) if has_gaps else 0)
    return Tensor(tuple(lengths), tuple(strides), dtype)


def random_linear(rng):
    leading = [rng.choice([1, 2, 3, 7]) for _ in range(rng.choice([0, 1, 2, 2, 3, 4]))]
    inputs, outputs = (rng.choice([1, 5, 16, 24, 40]) for _ in range(2))
    dtype, direction = rng.choice(SUPPORTED_TYPES), rng.choice(["forward", *DIRECTIONS])
    x, w, y = (_tensor(rng, each, dtype) for each in ([*leading, inputs], [outputs, inputs], [*leading, outputs]))
    steps = {name: rng.random() < 0.5 for name in ("scale", "bias", "residual")}
    steps["activation"] = rng.choice(ACTIVATIONS)
    return LinearProblem(direction, x, w, y, **(steps if direction == "forward" else {}))
