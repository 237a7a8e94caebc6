"""The table of patterns: for each fused step, the nodes of a traced graph that spell it.

A new step needs a function and a row here. `fusions.py` tries the rows before and after each layer, and the step's own
class says in which of the two lists it may stand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, get_args

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from hipfind.kernels.dtypes import DType
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.steps import (
    Activate,
    Bias,
    Factor,
    FusedStep,
    Gate,
    Glu,
    InferenceBatchnorm,
    MaxPool,
    Pad,
    Residual,
    Scale,
    Statistics,
)
from hipfind.solvers.steps.reshaping import GateActivation
from hipfind.torch.compiled.chains import (
    ACTIVATION_OPERATORS,
    BATCH_NORMS,
    activation_of,
    has_constant_scalars,
    is_training,
)
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.nodes import (
    arguments,
    base_of,
    has_lengths,
    is_alike,
    is_per_image_and_channel,
    name_of,
    only_user,
    origin,
    other_operand,
    result,
    value,
)
from hipfind.torch.compiled.pooling import pooled_result, pooling_options
from hipfind.torch.operations.forms import type_name

_FP32 = torch.finfo(torch.float32)
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Site(NamedTuple):
    """An operator, and the tensor that a step would take from it."""

    node: Node
    data: Node
    channel_axis: int | None = 1
    """None where a view has mixed the channels with other axes."""


class Link(NamedTuple):
    """A step that has been found. If it reads tensors, its type option is still open, since it follows from theirs."""

    step: FusedStep
    end: Node
    """Its value is the step's result. For statistics it is the node that needs them."""
    tensors: Mapping[str, Any] = _NOTHING
    """Traced nodes, by the step's own names. A vector may still have axes of length 1."""
    numbers: Mapping[str, float] = _NOTHING


class StepPattern(NamedTuple):
    operators: Collection[str]
    match: Callable[[Site], Link | None]


def _batchnorm(site: Site) -> Link | None:
    """One that uses its running statistics, and of which no backward pass needs more than y."""
    norm, call, y = site.node, arguments(site.node), result(site.node, 0)
    if is_training(norm) or origin(call["input"]) is not origin(site.data) or site.channel_axis != 1:
        return None
    if y is None or not has_constant_scalars(norm) or any(user is not y and user.users for user in norm.users):
        return None
    return _norm_link(y, [call[name] for name in ("weight", "bias", "running_mean", "running_var")], call["eps"])


def _written_out_batchnorm(site: Site) -> Link | None:
    """Detectors have `x * scale + (bias - mean * scale)`, where `scale` is `weight * rsqrt(variance + epsilon)`."""

    def operands(node: Any, name: str) -> tuple[Any, ...]:
        return tuple(node.args) if name_of(node) == name and not node.kwargs else (None, None)

    scale, add = other_operand(site.node, site.data), only_user(site.node, ())
    shift = other_operand(add, site.node) if add and name_of(add) == "add" else None
    (weight, inverse), (bias, product) = operands(scale, "mul"), operands(shift, "sub")
    (mean, same_scale), (variance, epsilon) = operands(product, "mul"), operands(operands(inverse, "rsqrt")[0], "add")
    vectors = [weight, bias, mean, variance]
    if add and same_scale is scale and type(epsilon) is float and all(_is_per_channel(it, site) for it in vectors):
        return _norm_link(add, vectors, epsilon) if all(base_of(it).op != "call_function" for it in vectors) else None
    return None


def _norm_link(y: Node, vectors: list[Any], epsilon: float) -> Link:
    step = InferenceBatchnorm()
    return Link(step, y, dict(zip(step.terms, vectors, strict=True)), {"epsilon": float(epsilon)})


def _scale(site: Site) -> Link | None:
    term = other_operand(site.node, site.data)
    return Link(Scale(), site.node, {"scale": term}) if _is_per_channel(term, site) else None


def _bias(site: Site) -> Link | None:
    term = other_operand(site.node, site.data)
    return Link(Bias(), site.node, {"bias": term}) if _is_per_channel(term, site) else None


def _gate(site: Site) -> Link | None:
    term = other_operand(site.node, site.data)
    return Link(Gate(), site.node, {"gate": term}) if is_per_image_and_channel(term, value(site.data)) else None


def _factor(site: Site) -> Link | None:
    number, divides = other_operand(site.node, site.data), name_of(site.node) == "div"
    if site.node.kwargs or type(number) not in (int, float) or not _FP32.tiny < abs(number) < 1 / _FP32.tiny:
        return None
    if divides and site.node.args[1] is not number:
        return None
    return Link(Factor(), site.node, numbers={"factor": 1 / number if divides else float(number)})


def _residual(site: Site) -> Link | None:
    term = other_operand(site.node, site.data)
    return Link(Residual(), site.node, {"residual": term}) if is_alike(term, site.data) else None


def _activation(site: Site) -> Link | None:
    if (found := activation_of(site.node)) is None:
        return None
    step = Activate(found.name)  # type: ignore[arg-type]
    return Link(step, site.node, numbers=dict.fromkeys(step.scalars, found.slope))


def _glu(site: Site) -> Link | None:
    return Link(Glu("sigmoid"), site.node) if _is_along_channels(site) else None


def _gated_halves(site: Site) -> Link | None:
    """`first, second = y.chunk(2)`, and then one of them times the activation of the other."""
    first, second = result(site.node, 0), result(site.node, 1)
    if not (first and second and len(site.node.users) == 2 and is_alike(first, second) and _is_along_channels(site)):
        return None
    if not statically_known_true(2 * value(first).numel() == value(site.data).numel()):
        return None
    for side, gate, plain in (("first", first, second), ("second", second, first)):
        activated, product = only_user(gate, ()), only_user(plain, ())
        if not (activated and product and name_of(product) == "mul" and only_user(activated, ()) is product):
            continue
        if (found := activation_of(activated)) and found.name in get_args(GateActivation):
            return Link(Glu(found.name, side), product)  # type: ignore[arg-type]
    return None


def _max_pool(site: Site) -> Link | None:
    if not (y := pooled_result(site.node)):
        return None
    options = pooling_options(site.node)
    step = MaxPool(tuple(options.window), tuple(options.strides), tuple(options.pads), options.ceil_mode)
    if options.ceil_mode and has_free_symbols(value(y).shape):  # its lengths would need conditions on those of x
        return None
    try:
        step.lengths_after(tuple(example(value(site.data)).shape))
    except ProblemError:
        return None
    return Link(step, y)


def _pad(site: Site) -> Link | None:
    if not (sides := zero_padding(site.node)) or sides[0] == sides[1]:
        return None
    return Link(Pad(*map(tuple, sides)), site.node)


def zero_padding(pad: Node) -> tuple[list[int], list[int]] | None:
    """The zeros before and after each axis of the image. None for any other padding."""
    call, axes = arguments(pad), value(pad).dim() - 2
    amounts = [*call["pad"], *[0] * (2 * axes - len(call["pad"]))]  # in pairs, from the last axis on
    if call["value"] != 0 or not all(isinstance(it, int) and it >= 0 for it in amounts) or any(amounts[2 * axes :]):
        return None
    return amounts[0 : 2 * axes : 2][::-1], amounts[1 : 2 * axes : 2][::-1]


def _channel_means(site: Site) -> Link | None:
    call, rank = arguments(site.node), value(site.data).dim()
    is_over_the_image = sorted(axis % rank for axis in call.get("dim") or ()) == list(range(2, rank))
    if not is_over_the_image or call["dtype"]:
        return None
    return Link(Statistics("image", variance=False, dtype=DType(type_name(value(site.data).dtype))), site.node)


def _norm_statistics(site: Site) -> Link | None:
    norm, x = site.node, value(site.data)
    if not is_training(norm) or origin(norm.args[0]) is not origin(site.data) or not has_constant_scalars(norm):
        return None
    if name_of(norm) == "native_group_norm":
        return Link(Statistics("image"), norm) if isinstance(x.shape[1], int) else None
    has_count = not has_free_symbols(x.shape) and math.prod(x.shape) > x.shape[1]  # for the unbiased variance
    return Link(Statistics("channel"), norm) if has_count else None


PATTERNS = (
    StepPattern(BATCH_NORMS, _batchnorm),
    StepPattern({"mul"}, _written_out_batchnorm),
    StepPattern({"mul"}, _scale),
    StepPattern({"mul"}, _gate),
    StepPattern({"mul", "div"}, _factor),
    StepPattern({"add"}, _bias),
    StepPattern({"add"}, _residual),
    StepPattern(ACTIVATION_OPERATORS, _activation),
    StepPattern({"glu"}, _glu),
    StepPattern({"split", "split_with_sizes"}, _gated_halves),
    StepPattern({"max_pool2d_with_indices", "max_pool3d_with_indices"}, _max_pool),
    StepPattern({"constant_pad_nd"}, _pad),
    StepPattern({"mean"}, _channel_means),
    StepPattern({*BATCH_NORMS, "native_group_norm"}, _norm_statistics),
)
"""Of several rows that match, the first one that the layer can take counts."""


def links_at(site: Site) -> list[Link]:
    name = name_of(site.node)
    return [link for pattern in PATTERNS if name in pattern.operators and (link := pattern.match(site))]


def _is_along_channels(site: Site) -> bool:
    return bool(arguments(site.node)["dim"] % value(site.data).dim() == site.channel_axis)


def _is_per_channel(term: Any, site: Site) -> bool:
    x = value(site.data)
    wanted = tuple(length if axis == site.channel_axis else 1 for axis, length in enumerate(x.shape))
    return site.channel_axis is not None and has_lengths(term, x, wanted)
