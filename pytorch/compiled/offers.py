"""For each chain and each backward node, the custom operation that could stand for it. Nothing reads one yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hipfind.client.chains import CONV_OPTIONS, Chain, arguments, is_training, name_of, origin, result, value
from hipfind.client.problems import allows_tf32, per_axis, suggests_channels_last
from hipfind.torch.compiled import ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.layouts import axis_order, hint, laid_out

aten = torch.ops.aten
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_CAST = torch.ops.prims.convert_element_type.default


@dataclass
class Offer:
    call: Node
    replacements: dict[Node | None, Node]
    """The nodes of the traced graph, and those that have their values if the offer is taken."""
    pass_bytes: int = 0
    """What Inductor would move in a pass of its own, for the steps that are fused into a convolution."""
    otherwise: dict[Node | None, Node] = field(default_factory=dict)
    """The replacements if it is not taken."""
    needs: list[Offer] = field(default_factory=list)
    """It is worth taking only together with these."""


class Offers:
    def __init__(
        self, graph: Graph, serves: Callable[[str], bool], decompositions: Mapping[Any, Any], freezing: bool
    ) -> None:
        self._graph, self._serves, self._decompositions, self._freezing = graph, serves, decompositions, freezing
        convolutions = [node for node in graph.nodes if name_of(node) == "convolution" and self._takes(node.args[0])]
        # The matrix cores want channels last. For a lone convolution, changing there and back costs more than it gains.
        self._channels_last = len(convolutions) > 1 and all(_uses_matrix_cores(each.args[0]) for each in convolutions)

    def all(self, chains: list[Chain]) -> Iterator[Offer]:
        fused = {chain.backward: chain for chain in chains}
        backwards: dict[Node | None, list[Offer]] = {}
        for node in list(self._graph.nodes):
            if name_of(node) == "convolution_backward" and self._takes(node.args[1]):
                yield from self._conv_backward(node)
            elif name_of(node) in ("native_batch_norm_backward", "native_group_norm_backward"):
                backwards[node] = list(self._norm_backward(node, fused.get(node)))
                yield from backwards[node]
        for chain in chains:
            if not self._takes(chain.first.args[0]):
                continue
            if name_of(chain.first) == "convolution":
                yield self._conv(chain)
            elif is_training(chain.first) and (not chain.backward or backwards.get(chain.backward)):
                yield from self._norm(chain, backwards.get(chain.backward, []))

    def _takes(self, node: Node) -> bool:
        tensor = value(node)
        return tensor.dtype in _TYPES and self._serves(tensor.device.type) and all(map(hint, tensor.shape))

    def _layout(self, *nodes: Node) -> bool:
        tensors = [value(node) for node in nodes]
        if self._channels_last and tensors[0].dim() > 2:
            return True
        shapes = ([list(map(hint, sizes)) for sizes in (each.shape, each.stride())] for each in tensors)
        return any(suggests_channels_last(torch.empty_strided(*shape, device="meta")) for shape in shapes)

    def _conv(self, chain: Chain) -> Offer:
        call, build = arguments(chain.first), Builder(chain.last, like=chain.first)
        last = self._layout(call["input"], call["weight"])
        scale, bias = None, call["bias"]
        for kind, node in chain.affine:
            names = ("weight", "bias", "running_mean", "running_var")
            terms = [arguments(node)[name] for name in names] if kind == "norm" else [node]
            step = partial(_fold_norm, _epsilon(node)) if kind == "norm" else _fold_mul if kind == "mul" else _fold_add
            scale, bias = build.inline(step, scale, bias, *terms, decompositions=self._decompositions)
        x, w, residual = (_arranged(build, each, last) for each in (call["input"], call["weight"], chain.residual))
        steps = (chain.activation, chain.slope, last, self._freezing)
        y = build(ops.conv, x, w, scale, bias, residual, *_conv_options(call), *steps)
        # A scale and a bias alone cost Inductor nothing: it adds them to whatever reads the result.
        passes = 3 if residual else 2 if chain.activation != "none" else 0
        return Offer(y, {chain.last: y}, passes * (hint(value(y).numel()) or 0) * value(y).element_size())

    def _conv_backward(self, node: Node) -> Iterator[Offer]:
        """The node becomes one for each gradient, since each is a problem of its own."""
        call, build = arguments(node), Builder(node)
        last = self._layout(call["input"], call["weight"])
        tensors = [_arranged(build, call[name], last) for name in ("grad_output", "input", "weight")]
        for index, operation in enumerate((ops.conv_backward_data, ops.conv_backward_weights)):
            if call["output_mask"][index] and (old := result(node, index)):
                wanted = [index == 0, index == 1, False]
                theirs = build.item(build(node.target, *tensors, *node.args[3:-1], wanted), index)
                ours = build(operation, *tensors, *_conv_options(call), last)
                yield Offer(ours, {old: ours}, otherwise={old: theirs})
        if call["output_mask"][2] and (old := result(node, 2)):
            axes = [0, *range(2, value(tensors[0]).dim())]
            old.replace_all_uses_with(build(aten.sum.dim_IntList, call["grad_output"], axes))

    def _norm(self, chain: Chain, backwards: list[Offer]) -> Iterator[Offer]:
        norm, call, build = chain.first, arguments(chain.first), Builder(chain.last, like=chain.first)
        x, end = origin(call["input"]), chain.last
        if x.target is _CAST:  # as under autocast, where Inductor would fuse the casts into its own norm
            x, casts = x.args[0], list(end.users)
            is_undone = all(cast.target is _CAST and value(cast).dtype == value(x).dtype for cast in casts)
            if not (is_undone and len(casts) == 1 and self._takes(x) and not chain.residual and not chain.backward):
                return
            end = casts[0]
        if not _has_norm_shape(value(x), call):
            return
        last, groups, epsilon = self._layout(x), call.get("group", 0), _epsilon(norm)
        scale, bias = _vectors(build, x, call["weight"], call["bias"])
        options = (groups, epsilon, chain.activation, chain.slope, last)
        ours = build(ops.norm, _arranged(build, x, last), scale, bias, _arranged(build, chain.residual, last), *options)
        y, *statistics = (build.item(ours, index) for index in range(3))
        if name_of(norm).endswith("functional"):
            update = partial(_running_statistics, call["momentum"], epsilon)
            running = (call["running_mean"], call["running_var"])
            statistics += build.inline(update, x, *statistics, *running, decompositions=self._decompositions)
        elif call.get("running_mean") is not None:
            return
        olds = {
            result(norm, index): build.cast(new, value(norm)[index].dtype) for index, new in enumerate(statistics, 1)
        }
        yield Offer(ours, {end: y} | olds, needs=backwards)

    def _norm_backward(self, node: Node, chain: Chain | None) -> Iterator[Offer]:
        call, build = arguments(node), Builder(node)
        x, groups = origin(call["input"]), call.get("group", 0)
        is_wanted = call.get("train", True) and call["output_mask"][0] and x.target is not _CAST
        if not (is_wanted and self._takes(x) and _has_norm_shape(value(x), call)):
            return
        forward = arguments(chain.first) if chain else {"bias": None}
        scale, bias = _vectors(build, x, call["weight"], forward["bias"])
        names = ("mean", "rstd") if groups else ("save_mean", "save_invstd")
        statistics = [build.cast(call[name], torch.float32) for name in names]
        last, dy = self._layout(x), chain.gradient.args[0] if chain and chain.gradient else origin(call["grad_out"])
        steps = (_epsilon(chain.first), chain.activation, chain.slope) if chain else (call.get("eps", 0.0), "none", 0.0)
        tensors = (_arranged(build, dy, last), _arranged(build, x, last), scale, bias if chain else None, *statistics)
        ours = build(ops.norm_backward, *tensors, groups, *steps, last)
        olds = [(index, result(node, index)) for index in range(3) if call["output_mask"][index]]
        yield Offer(ours, {old: build.cast(build.item(ours, index), value(old).dtype) for index, old in olds if old})


def _uses_matrix_cores(x: Node) -> bool:
    return bool(value(x).element_size() == 2 or allows_tf32(value(x).dtype, value(x).is_cuda))


def _arranged(build: Builder, node: Node | None, channels_last: bool) -> Node | None:
    return node and build(laid_out, node, axis_order(value(node).dim(), channels_last))


def _conv_options(call: Mapping[str, Any]) -> list[Any]:
    x = value(call["input"])
    options = [per_axis(it, x.dim() - 2) if isinstance(it, list | tuple) else it for it in map(call.get, CONV_OPTIONS)]
    return [*options, allows_tf32(x.dtype, x.is_cuda)]


def _epsilon(norm: Node) -> float:
    return float(arguments(norm)["eps"])


def _has_norm_shape(x: Tensor, call: Mapping[str, Any]) -> bool:
    return bool((3 if "group" in call else 2) <= x.dim() <= 5)


def _vectors(build: Builder, x: Node, scale: Node | None, bias: Node | None) -> list[Node]:
    """A norm without weights has a scale of 1 and a bias of 0."""
    given = scale or bias
    form = {"dtype": value(given).dtype if given else torch.float32, "device": value(x).device}
    channels = value(x).shape[1]
    lengths = [channels if isinstance(channels, int) else build(aten.sym_size.int, x, 1)]
    return [node or build(aten.full.default, lengths, fill, **form) for node, fill in ((scale, 1), (bias, 0))]


def _fold_mul(scale: Tensor | None, bias: Tensor | None, term: Tensor) -> tuple[Tensor, Tensor | None]:
    term = term.flatten().float()
    return term if scale is None else scale * term, None if bias is None else bias * term


def _fold_add(scale: Tensor | None, bias: Tensor | None, term: Tensor) -> tuple[Tensor | None, Tensor]:
    term = term.flatten().float()
    return scale, term if bias is None else bias + term


def _fold_norm(
    epsilon: float, scale: Tensor | None, bias: Tensor | None, *norm: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    weight, shift, mean, variance = (None if each is None else each.float() for each in norm)
    assert mean is not None
    factor = torch.rsqrt(torch.add(variance, epsilon))
    scale, bias = _fold_mul(*_fold_add(scale, bias, -mean), factor if weight is None else factor * weight)
    return (scale, bias) if shift is None else _fold_add(scale, bias, shift)


def _running_statistics(
    momentum: float, epsilon: float, x: Tensor, mean: Tensor, inverse: Tensor, *running: Tensor
) -> list[Tensor]:
    count = x.numel() // x.shape[1]
    variance = (1 / (inverse * inverse) - epsilon).clamp_min(0) * count / (count - 1)
    return [old.float() * (1 - momentum) + new * momentum for old, new in zip(running, (mean, variance), strict=True)]
