"""Random norms and reductions, and running a solver on data of a test's own choosing."""

from math import prod

import numpy as np

from hipfind.client import Invoker
from hipfind.kernels.device import CPU_FORMS, Device, amd_target
from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.norm.description import accumulator_for
from hipfind.solvers.norm.problem import BATCH_DIRECTIONS, BatchnormProblem, GroupnormProblem
from hipfind.solvers.operations import problem_class
from hipfind.solvers.reduce.problem import FLOAT_TYPES, OPS, SELECTING_OPS, ReduceProblem
from support.solver_checks import finder

MI300X = Device(amd_target("gfx942"), 304, "MI300X", 192 * 2**30, 4 * 2**20, "", "")


def random_lengths(rng, rank, most=30_000):
    while True:
        lengths = [rng.choice((1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 19, 33, 40, 67, 264, 1031)) for _ in range(rank)]
        if prod(lengths) <= most:
            return lengths


def random_tensor(rng, lengths, dtype, order=None, gaps=False):
    """The axes lie in `order`, slowest first, or else in any order."""
    strides, inner = [0] * len(lengths), 1
    for axis in reversed(order or rng.sample(range(len(lengths)), len(lengths))):
        strides[axis] = inner + (rng.choice((0, 0, 1, 8)) if gaps else 0)
        inner = strides[axis] * lengths[axis]
    return Tensor(tuple(lengths), tuple(strides), dtype)


def random_reduce(rng, **fixed):
    """`fixed` can set the fields that a dynamic program is compiled for, and `dtype`."""
    rank = rng.randint(1, 6)
    lengths, axes = random_lengths(rng, rank), rng.sample(range(rank), rng.randint(1, rank))
    dtype, op = fixed.get("dtype") or rng.choice(FLOAT_TYPES), fixed.get("op") or rng.choice(OPS)
    order = list(range(rank)) if rng.random() < 0.6 else None
    x = random_tensor(rng, lengths, dtype, order, gaps=rng.random() < 0.3)
    if rng.random() < 0.05:
        x = Tensor(x.lengths, (0, *x.strides[1:]), dtype)
    kept = [1 if axis in axes else length for axis, length in enumerate(lengths)]
    y_type, compute = (dtype, DType.FP32) if fixed else rng.choices(FLOAT_TYPES, k=2)
    y = random_tensor(rng, kept, y_type, order, gaps=rng.random() < 0.2)
    indices = op in SELECTING_OPS and fixed.get("indices", rng.random() < 0.6)
    propagate_nan = fixed.get("propagate_nan", not fixed and rng.random() < 0.5)
    return ReduceProblem(x, y, op, compute, indices, propagate_nan, *rng.choice([(1.0, 0.0), (-0.5, 0.0), (2.0, 0.25)]))


def random_batchnorm(rng, **fixed):
    """`fixed` can set what a dynamic program is built for: `dtype`, `direction`, whether statistics are `given`."""
    rank = rng.randint(2, 5)
    lengths = random_lengths(rng, rank)
    dtype = fixed.get("dtype") or rng.choice(FLOAT_TYPES)
    direction = fixed.get("direction") or rng.choice(BATCH_DIRECTIONS)
    order = rng.choice([list(range(rank))] * 3 + [[0, *range(2, rank), 1]] * 2 + [None])
    x = y = dx = random_tensor(rng, lengths, dtype, order, gaps=rng.random() < 0.25)
    if rng.random() < 0.15:
        y, dx = (random_tensor(rng, lengths, dtype, gaps=True) for _ in range(2))
    given, coin = fixed.get("given", rng.random() < 0.7), rng.random() < 0.5
    saved, running = {
        "training": (coin, rng.random() < 0.7),
        "inference": (given and coin, given and not coin),
        "backward": (given, False),
    }[direction]
    mode = "spatial" if rng.random() < 0.75 else "per_activation"
    scale_type = accumulator_for(dtype) if fixed or rng.random() < 0.7 else dtype
    fusion = {} if fixed else {"residual": rng.random() < 0.4, "activation": rng.choice(["none"] * 6 + [*ACTIVATIONS])}
    if dtype == DType.FP64 or (direction == "backward" and not saved):
        fusion.pop("activation", None)
    running_type = scale_type if running else None
    dx = dx if direction == "backward" else None
    return BatchnormProblem(direction, x, y, mode, scale_type, saved, running, dx, running_type=running_type, **fusion)


def random_groupnorm(rng):
    rank, dtype = rng.randint(3, 5), rng.choice(FLOAT_TYPES[:3])
    groups, lengths = rng.choice((1, 2, 3, 8)), random_lengths(rng, rank, most=4000)
    lengths[1] = groups * rng.choice((1, 2, 3, 4, 8, 10))
    order = rng.choice([list(range(rank))] * 3 + [[0, *range(2, rank), 1]] * 3 + [None])
    x = y = dx = random_tensor(rng, lengths, dtype, order, gaps=rng.random() < 0.2)
    if rng.random() < 0.15:
        y, dx = (random_tensor(rng, lengths, dtype, gaps=True) for _ in range(2))
    options = (groups, rng.choice(ACTIVATIONS), rng.choice((DType.FP32, dtype)), rng.random() < 0.6)
    return (
        GroupnormProblem("backward", x, y, *options, dx)
        if rng.random() < 0.5
        else GroupnormProblem("forward", x, y, *options, shifted=x.elements % 3 == 0)
    )


def random_row_norm(operation, rng):
    """Mostly over the last axis or the channels, in whole vectors. Some rows are too long for a block's registers."""
    rank, dtype = rng.randint(1, 5), rng.choice(FLOAT_TYPES[:3])
    axes = rng.choice([[rank - 1], [min(1, rank - 1)], rng.sample(range(rank), rng.randint(1, rank))])
    lengths = random_lengths(rng, rank, most=3000)
    order = rng.choice([list(range(rank))] * 3 + [[0, *range(2, rank), 1][:rank]] * 2 + [None])
    lengths[order[-1] if order else 0] *= rng.choice((1, 8, 8))
    x = y = dx = random_tensor(rng, lengths, dtype, order, gaps=rng.random() < 0.2)
    if rng.random() < 0.15:
        y, dx = (random_tensor(rng, lengths, dtype, gaps=True) for _ in range(2))
    direction, activation = rng.choice(["forward", "backward"]), rng.choice(["none"] * 3 + [*ACTIVATIONS])
    options = (activation, rng.choice((DType.FP32, dtype)), rng.random() < 0.6, dx if direction == "backward" else None)
    return problem_class(operation)(direction, x, y, tuple(axes), *options, residual=rng.random() < 0.4)


def run(problem, solver, config=None, form=CPU_FORMS[0], **given):
    """Every operand after one call on the cpu device. `given` holds inputs and scalars; other inputs are ones."""
    device = finder(form).device
    plan = solver.plan(problem, device, config or solver.shortlist(problem, device)[0])
    tensors = {}
    for name, (tensor, access) in problem.operands.items():
        strides = [stride * tensor.dtype.size for stride in tensor.strides]
        memory = np.zeros(tensor.span + 8, tensor.dtype.numpy)
        tensors[name] = np.ndarray(tensor.lengths, memory.dtype, memory, strides=strides)
        tensors[name][...] = given.pop(name, -7 if access == "out" else 1)
    Invoker(plan.invoker(problem, device), finder(form).build(plan).__getitem__)(**tensors, **given)
    return tensors


def applicable(solvers, problem):
    return [solver for solver in solvers if solver.why_inapplicable(problem, finder().device) is None]
