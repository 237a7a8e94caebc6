"""Random load steps and store steps for a convolution or a Linear layer, from a seeded generator."""

from dataclasses import replace

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers import steps
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.steps.spelling import steps_json


def conv(x, w, dtype="fp16", layout="NHWC", **fields):
    """A convolution whose tensors are packed in one layout."""
    tensors = {name: {"lengths": each, "dtype": dtype, "layout": layout} for name, each in (("x", x), ("w", w))}
    return parse_problem({"operation": "conv", **tensors, **fields})


def with_steps(problem, loads=(), stores=()):
    """The forward direction of a bare problem, with those steps. Its y keeps its strides if it keeps its lengths."""
    given = problem.to_json() | {"direction": "forward", "loads": steps_json(loads), "stores": steps_json(stores)}
    inferred = parse_problem({name: value for name, value in given.items() if name != "y"})
    return replace(inferred, y=problem.y) if inferred.y.lengths == problem.y.lengths else inferred


def as_slice(tensor, before, after):
    """The same lengths, as some channels of a larger tensor."""
    whole = (tensor.lengths[0], before + tensor.lengths[1] + after, *tensor.lengths[2:])
    return Tensor(tensor.lengths, Tensor.packed(whole, tensor.dtype, tensor.layout).strides, tensor.dtype)


def _element_wise(rng, dtype, more):
    def vector_type():
        return rng.choice((DType.FP32, dtype))

    bias, scale, norm = (kind(vector_type()) for kind in (steps.Bias, steps.Scale, steps.InferenceBatchnorm))
    runs = rng.choice(([], [[bias]], [[bias], [scale]], [[norm]], [[bias, norm]]))
    runs = [*runs, *([step] for step in (steps.Activate(rng.choice(ACTIVATIONS[1:])), *more) if rng.random() < 0.5)]
    return [step for run in rng.sample(runs, len(runs)) for step in run]


def _pad(rng, axes):
    return steps.Pad(*(tuple(rng.randint(0, 2) for _ in range(axes)) for _ in range(2)))


def _last_store(rng, axes):
    window = tuple(rng.randint(1, 3) for _ in range(axes))
    pool = (window, tuple(rng.randint(1, 2) for _ in window), tuple(rng.randint(0, taps // 2) for taps in window))
    return rng.choice(
        (
            steps.Statistics(rng.choice(("channel", "image")), rng.random() < 0.7),
            steps.Glu(rng.choice(("gelu", "gelu_tanh", "silu", "sigmoid", "relu")), rng.choice(("first", "second"))),
            steps.MaxPool(*pool, ceil_mode=rng.random() < 0.5),
        )
    )


def with_gradient_steps(rng, problem):
    """The problem's backward data, with a mask or a norm's sums or both."""
    mask, sums = steps.Mask(rng.choice(("relu", "relu6", "leaky_relu"))), steps.NormSums(rng.random() < 0.5)
    stores = [steps.Residual()] * rng.randint(0, 1) + rng.choice(([mask], [sums], [mask, sums]))
    return replace(problem.bare, direction="backward_data", stores=tuple(stores))


def with_random_steps(rng, problem, kinds=steps.ALL_STEPS):
    """The problem's forward direction, with at least one step. All are of those kinds."""
    for _ in range(1000):
        axes = problem.x.rank - 2
        loads = _element_wise(rng, problem.dtype, [steps.Gate()]) * (rng.random() < 0.5)
        stores = _element_wise(rng, problem.dtype, [steps.Factor(), steps.Residual()])
        loads += [_pad(rng, axes)] * (rng.random() < 0.4)
        stores += [_last_store(rng, axes)] * (rng.random() < 0.7)
        lists = {"loads": loads, "stores": stores}
        lists = {name: [step for step in each if (name, type(step)) in kinds] for name, each in lists.items()}
        try:
            if (fused := with_steps(problem, **lists)).is_fused:
                return fused
        except ProblemError:
            continue
    raise AssertionError(f"{problem.network_config} took none of 1000 lists of steps")
