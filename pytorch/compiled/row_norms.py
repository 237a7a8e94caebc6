"""Finding layer norms and RMS norms in a graph: PyTorch's operators, and the formulas that models write out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true, sym_eq

from hipfind.torch.compiled import chains
from hipfind.torch.compiled.chains import Chain
from hipfind.torch.compiled.nodes import (
    CAST,
    arguments,
    is_elementwise,
    name_of,
    only_user,
    origin,
    readers,
    result,
    value,
)
from hipfind.torch.compiled.offers import bytes_of
from hipfind.torch.compiled.rivalry import is_short_row
from hipfind.torch.compiled.storing import final_readers, needs_memory, source_of

OPERATORS = ("native_layer_norm", "_fused_rms_norm")
LEAST_SHORT_ROWS_BYTES = 2**23
"""Of x. Below this, one more launch costs more than a slow norm."""
_FP32 = torch.finfo(torch.float32)


@dataclass
class RowNorm:
    """`factor * scale * normalised x + bias`, and then its chain's residual and activation."""

    chain: Chain
    x: Node
    axes: list[int]
    centres: bool
    epsilon: float
    clamped: bool = False
    factor: float = 1.0
    scale: Node | None = None
    bias: Node | None = None

    @property
    def lengths(self) -> list[int]:
        return [int(value(self.x).shape[axis]) for axis in self.axes]


def find_row_norms(graph: Graph, ends: Collection[Node], taken: set[Node]) -> list[RowNorm]:
    """Those that Inductor would run as a kernel of their own. `ends` has the results of our other layers.

    It fuses element-wise neighbours into a norm, such as the sum before a transformer's. Apart, they would cost a pass.
    Only with short rows is that pass the lesser cost.
    """
    written, norms = set(ends), []
    for node in graph.nodes:
        claimed = set(taken)
        found = _operator(node, claimed) if name_of(node) in OPERATORS else _formula(node, claimed)
        is_in_memory = found and (needs_memory(source := source_of(found.x)) or source in written)
        if found and (_has_short_rows(found) or (is_in_memory and not _has_fusable_reader(found.chain, taken))):
            norms.append(found)
            written.add(found.chain.last)
            taken |= claimed
    return norms


def forward_of(backward: Node) -> Any:
    """The node whose statistics a backward node is given."""
    inverse = origin(arguments(backward)["rstd"])
    return inverse.args[0] if inverse.args else None


def _has_short_rows(norm: RowNorm) -> bool:
    is_along_memory = any(statically_known_true(value(norm.x).stride(axis) == 1) for axis in norm.axes)
    is_large = bytes_of(norm.x) >= LEAST_SHORT_ROWS_BYTES
    return is_along_memory and is_large and is_short_row(math.prod(norm.lengths))


def _has_fusable_reader(chain: Chain, taken: Collection[Node]) -> bool:
    """An element-wise one, or a copy that reorders the whole result, as the windows of a Swin transformer need."""

    def is_fusable(reader: Node) -> bool:
        if name_of(reader) == "clone":
            return bool(statically_known_true(value(reader).numel() == value(chain.last).numel()))
        return is_elementwise(reader.target) or name_of(reader) in ("index", "roll")

    return any(is_fusable(reader) for reader in final_readers(chain.last) if reader not in taken)


def _operator(norm: Node, taken: set[Node]) -> RowNorm | None:
    call, y = arguments(norm), result(norm, 0)
    x, rank = origin(call["input"]), value(call["input"]).dim()
    axes = list(range(rank - len(call["normalized_shape"]), rank))
    if y is None or not chains.has_constant_scalars(norm) or not _has_fixed_lengths(x, axes):
        return None
    chain, epsilon = chains.norm_chain(norm, y, taken), _FP32.eps if call["eps"] is None else float(call["eps"])
    centres = name_of(norm) == "native_layer_norm"
    found = RowNorm(chain, x, axes, centres, epsilon, scale=call["weight"], bias=call.get("bias"))
    is_inference = all(user is y or not user.users for user in norm.users)
    if is_inference and chain.last is y:  # a model may apply its weights itself, and autocast adds casts
        return _with_tail(replace(found, x=_unwidened(x)), taken)
    return found


def _formula(node: Node, taken: set[Node]) -> RowNorm | None:
    """The norm in which this node is x times its inverse deviation, or x over its deviation."""
    if name_of(node) not in ("mul", "div") or node.kwargs or not all(map(_is_float_tensor, node.args)):
        return None
    orders = [node.args, node.args[::-1]] if name_of(node) == "mul" else [node.args]
    for numerator, other in orders:
        steps = list(_through_casts(other))
        if any(len(list(readers(step))) > 1 for step in steps):  # as when a backward pass needs it
            continue
        statistic, name = steps[-1], (name_of(node), name_of(steps[-1]))
        if name in (("mul", "rsqrt"), ("div", "sqrt")):
            found = _over_padded_variance(node, numerator, _uncast(statistic.args[0]))
        else:
            found = _over_length(node, numerator, statistic) if name == ("div", "clamp_min") else None
        if found and _has_fixed_lengths(found.x, found.axes) and _has_shape(node, value(found.x).shape):
            return _with_tail(found, taken)
    return None


def _over_padded_variance(node: Node, numerator: Node, padded: Node) -> RowNorm | None:
    """`padded` must be the numerator's mean square plus epsilon."""
    if name_of(padded) != "add" or padded.kwargs or len(padded.args) != 2 or not _is_number(epsilon := padded.args[1]):
        return None
    variance = _uncast(padded.args[0])
    if name_of(variance) not in ("mean", "var") or not (axes := _kept_axes(variance)):
        return None
    if name_of(variance) == "var":
        x = _unwidened(variance.args[0])
        centres = is_right = arguments(variance).get("correction") == 0 and _uncentred(numerator, axes) is x
    elif (squared := _squared(variance.args[0])) and (x := _uncentred(squared, axes)):
        centres = is_right = _uncentred(numerator, axes) is x
    else:
        x = _unwidened(numerator)
        centres, is_right = False, squared is x
    return RowNorm(Chain(node, node), x, axes, centres, float(epsilon)) if is_right else None


def _over_length(node: Node, numerator: Node, clamp: Node) -> RowNorm | None:
    """`F.normalize`: x over the larger of its Euclidean length and a least one."""
    length, least, x = _uncast(clamp.args[0]), clamp.args[1], _unwidened(numerator)
    if name_of(length) == "linalg_vector_norm" and arguments(length)["ord"] == 2:
        axes = _kept_axes(length) if _unwidened(length.args[0]) is x else None
    elif name_of(length) == "pow" and length.args[1] == 0.5 and name_of(total := length.args[0]) == "sum":
        axes = _kept_axes(total) if _squared(total.args[0]) is x else None
    else:
        return None
    if not axes or not _is_number(least) or least <= 0 or not _has_fixed_lengths(x, axes):
        return None
    count = math.prod(int(value(x).shape[axis]) for axis in axes)
    if not _FP32.tiny < (epsilon := least * least / count) < _FP32.max:
        return None
    return RowNorm(Chain(node, node), x, axes, False, epsilon, clamped=True, factor=count**-0.5)


def _with_tail(norm: RowNorm, taken: set[Node]) -> RowNorm | None:
    """Takes in casts, factors, a scale and then a bias, up to the last of them that gives the type of x."""
    dtype, longest = value(norm.x).dtype, None
    longer: RowNorm | None = norm
    while longer:
        longest = longer if value(longer.chain.last).dtype == dtype else longest
        user = only_user(longer.chain.last, taken)
        longer = _extended(longer, user) if user else None
    if longest:
        chains.take_residual(longest.chain, taken)
        chains.take_activation(longest.chain, only_user(longest.chain.last, taken))
    return longest


def _extended(norm: RowNorm, user: Node) -> RowNorm | None:
    last, name = norm.chain.last, name_of(user)
    longer = replace(norm, chain=Chain(norm.chain.first, user))
    if user.target is CAST:
        return longer if value(user).dtype in (value(norm.x).dtype, torch.float32) else None
    terms = [each for each in user.args if origin(each) is not origin(last)]
    if name not in ("mul", "add") or user.kwargs or len(user.args) != 2 or len(terms) != 1:
        return None
    if _is_number(term := terms[0]) and name == "add":
        return longer if term == 0 else None
    if norm.bias or not (_is_number(term) or _is_parameter(term, norm)):
        return None
    if name == "add":
        return replace(longer, bias=term) if norm.centres else None
    if _is_number(term):
        return replace(longer, factor=norm.factor * term)
    return None if norm.scale else replace(longer, scale=term)


def _is_parameter(term: Any, norm: RowNorm) -> bool:
    x = value(norm.x)
    if not _is_float_tensor(term) or value(term).device != x.device or value(term).dim() > x.dim():
        return False
    wanted = [length if axis in norm.axes else 1 for axis, length in enumerate(x.shape)]
    return x.dim() - value(term).dim() <= norm.axes[0] and _has_shape(term, wanted[x.dim() - value(term).dim() :])


def _has_shape(node: Node, lengths: Any) -> bool:
    shape = tuple(value(node).shape)
    return len(shape) == len(lengths) and bool(statically_known_true(sym_eq(shape, tuple(lengths))))


def _has_fixed_lengths(x: Node, axes: list[int]) -> bool:
    return bool(axes) and not has_free_symbols([value(x).shape[axis] for axis in axes])


def _is_number(term: Any) -> bool:
    return type(term) in (int, float) and math.isfinite(term)


def _is_float_tensor(term: Any) -> bool:
    types = (torch.float16, torch.bfloat16, torch.float32)
    return isinstance(term, Node) and isinstance(value(term), Tensor) and value(term).dtype in types


def _through_casts(node: Node) -> Iterator[Node]:
    """From a statistic as it is used, back to the node that computes it."""
    yield (node := origin(node))
    while (node.target is CAST or name_of(node) == "expand") and _is_float_tensor(node.args[0]):
        yield (node := origin(node.args[0]))


def _uncast(node: Node) -> Node:
    return list(_through_casts(node))[-1]


def _unwidened(node: Any) -> Any:
    node = origin(node)
    is_widened = getattr(node, "target", None) is CAST and value(node).dtype == torch.float32
    return origin(node.args[0]) if is_widened and _is_float_tensor(node.args[0]) else node


def _kept_axes(reduction: Node) -> list[int] | None:
    """The axes of a reduction that keeps them, with length 1."""
    call, rank = arguments(reduction), value(reduction.args[0]).dim()
    is_plain = call.get("keepdim") and call.get("dim") and call.get("dtype") in (None, torch.float32) and rank
    return sorted(axis % rank for axis in call["dim"]) if is_plain else None


def _squared(node: Node) -> Any:
    node = _unwidened(node)
    is_power = name_of(node) == "pow" and _is_number(node.args[1]) and node.args[1] == 2
    is_product = name_of(node) == "mul" and _unwidened(node.args[0]) is _unwidened(node.args[1])
    return _unwidened(node.args[0]) if is_power or is_product else None


def _uncentred(node: Node, axes: list[int]) -> Any:
    """x, if the node is x less its mean over those axes."""
    node = _unwidened(node)
    if name_of(node) != "sub" or node.kwargs or len(node.args) != 2 or not all(map(_is_float_tensor, node.args)):
        return None
    x, mean = _unwidened(node.args[0]), _uncast(node.args[1])
    return x if name_of(mean) == "mean" and _kept_axes(mean) == axes and _unwidened(mean.args[0]) is x else None
