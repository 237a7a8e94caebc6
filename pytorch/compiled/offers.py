"""For each chain and each backward node, the custom operation that could stand for it.

An offer's nodes are added to the graph with no users, so one that is not taken goes as dead code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.torch.compiled import chains, linears, ops, row_norms
from hipfind.torch.compiled.chains import CAST, Activation, Chain, arguments, name_of, origin, result, value
from hipfind.torch.compiled.editing import Builder, operation_of
from hipfind.torch.compiled.layouts import axis_order, example, hint, laid_out, vendor_takes_channels_last
from hipfind.torch.compiled.linears import LinearLayer
from hipfind.torch.compiled.row_norms import RowNorm
from hipfind.torch.operations.binding import Binding, Part
from hipfind.torch.operations.flags import Flags, matmul_wants_tf32
from hipfind.torch.operations.forms import Form
from hipfind.torch.operations.linear import LinearOptions
from hipfind.torch.operations.row_norms import MOST_AXES, RowNormOptions
from hipfind.torch.settings import TorchSettings

aten = torch.ops.aten
_TYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(eq=False)
class Offer:
    call: Node
    layer: Node
    """The convolution, matrix product, norm or backward node of the traced graph."""
    replacements: dict[Node, Node]
    """The nodes of the traced graph, and those that have their values if the offer is taken."""
    images: list[Node] = field(default_factory=list)
    """For a convolution, the traced tensors that it reads or writes, other than the weights and their gradient."""
    needs: list[Offer] = field(default_factory=list)
    """It is worth taking only together with these."""
    saves_a_kernel: bool = True
    """False for a Linear layer whose steps Inductor would add to a kernel that runs anyway."""

    @property
    def is_linear(self) -> bool:
        return self.call.target is ops.linear

    @property
    def is_symbolic(self) -> bool:
        return bool(has_free_symbols([value(node) for node in self.call.all_input_nodes]))

    @property
    def binding(self) -> Binding:
        return ops.BINDINGS[operation_of(self.call)[0]]

    @property
    def device(self) -> torch.device:
        return value(self.call.all_input_nodes[0]).device

    def part(self) -> Part:
        """Its problem, at the sizes that the graph was traced with. It may raise NoProblemError."""
        with unset_fake_temporarily():
            given = map_arg(operation_of(self.call)[1], _example)
            return self.binding.read(given, self.binding.forms(given), self.device.type != "cpu", False).parts[0]


class Offers:
    def __init__(
        self,
        graph: Graph,
        settings: TorchSettings,
        serves: Callable[[str], bool],
        decompositions: Mapping[Any, Any],
        freezing: bool,
    ) -> None:
        self._settings = settings
        self._serves, self._decompositions, self._freezing = serves, decompositions, freezing
        taken: set[Node] = set()
        self._chains = chains.find_chains(graph, taken)
        self._row_norms = {each.chain.first: each for each in row_norms.find_row_norms(graph, self._chains, taken)}
        self._linears = {each.chain.first: each for each in linears.find_linears(graph, taken)}
        self.traced: list[Node] = list(graph.nodes)
        """The graph's nodes before any offer was made."""
        self._channels_last: Collection[Node] = ()

    @property
    def convolutions(self) -> list[Node]:
        """The forward ones that get an offer."""
        return [node for node in self.traced if name_of(node) == "convolution" and self._takes(node)]

    def allows_tf32(self, x: Tensor) -> bool:
        return x.dtype == torch.float32 and Flags.now().allows_tf32(self._settings, x.is_cuda)

    def make(self, channels_last: Collection[Node]) -> list[Offer]:
        """The layers among these nodes work channels last, and the others in the layout that they were traced with."""
        self._channels_last = channels_last
        by_first = {chain.first: chain for chain in self._chains}
        by_backward = {chain.backward: chain for chain in self._chains}
        offers: dict[Node | None, list[Offer]] = {}
        for node in reversed(self.traced):  # a norm's offer depends on that of its backward node
            name, chain = name_of(node), by_first.get(node)
            if name == "convolution_backward" and self._takes(node):
                offers[node] = list(self._conv_backward(node))
            elif name in chains.NORM_BACKWARDS and self._takes(node):
                offers[node] = list(self._norm_backward(node, by_backward.get(node)))
            elif name in chains.ROW_NORM_BACKWARDS and (norm := self._row_norms.get(row_norms.forward_of(node))):
                offers[node] = list(self._row_norm_backward(node, norm))
            elif norm := self._row_norms.get(node):
                offers[node] = list(self._row_norm(norm, offers.get(norm.chain.backward, [])))
            elif (linear := self._linears.get(node)) and self._takes(node, linear.x):
                offers[node] = list(self._linear(linear))
            elif chain and name == "convolution" and self._takes(node):
                offers[node] = list(self._conv(chain))
            elif chain and name != "convolution" and chains.is_training(node) and self._takes(node):
                offers[node] = list(self._norm(chain, offers.get(chain.backward, [])))
        return [offer for node in self.traced for offer in offers.get(node, [])]

    def _takes(self, layer: Node, data: Node | None = None) -> bool:
        """Not with an empty tensor, or with a size or an option that depends on the data."""
        x = value(data or arguments(layer)["input"])
        for given in map(value, layer.all_input_nodes):
            if given is None or (isinstance(given, torch.SymInt) and hint(given) is None):
                return False
            if isinstance(given, Tensor) and (given.device != x.device or not all(map(hint, given.shape))):
                return False
        return x.dtype in _TYPES and self._serves(x.device.type) and chains.has_constant_scalars(layer)

    def _is_channels_last(self, layer: Node, *deciding: Node) -> bool:
        if layer in self._channels_last and value(deciding[0]).dim() > 2:
            return True
        is_suggested = any(Form.of(example(value(node))).suggests_channels_last for node in deciding)
        return is_suggested and ("convolution" not in name_of(layer) or vendor_takes_channels_last(layer))

    def _conv(self, chain: Chain) -> Iterator[Offer]:
        conv, call, build = chain.first, arguments(chain.first), Builder(chain.last, like=chain.first)
        if call["bias"] and value(call["bias"]).dtype != value(conv).dtype:  # PyTorch has an error for that
            return
        channels_last = self._is_channels_last(conv, call["input"], call["weight"])
        inline = partial(build.inline, decompositions=self._decompositions)
        if chain.norm:
            norm = arguments(chain.norm)
            vectors = [norm[name] for name in ("weight", "bias", "running_mean", "running_var")]
            scale, bias = inline(partial(_fold_norm, norm["eps"]), chain.bias, *vectors)
        else:
            scale = chain.scale and inline(_as_vector, chain.scale)
            bias = call["bias"] or (chain.bias and inline(_as_vector, chain.bias))
        x, w, residual = (_arranged(build, it, channels_last) for it in (call["input"], call["weight"], chain.residual))
        options = (*self._conv_options(call), *chain.activation, channels_last, self._freezing, self._settings.name)
        y = build(ops.conv, x, w, scale, bias, residual, *options)
        yield Offer(y, conv, {chain.last: y}, [call["input"], conv])

    def _conv_options(self, call: Mapping[str, Any]) -> list[Any]:
        return [*(call[name] for name in chains.CONV_OPTIONS), self.allows_tf32(value(call["input"]))]

    def _conv_backward(self, node: Node) -> Iterator[Offer]:
        """Each gradient is a problem of its own."""
        call, build = arguments(node), Builder(node)
        channels_last = self._is_channels_last(node, call["input"], call["weight"])
        tensors = [_arranged(build, call[name], channels_last) for name in ("grad_output", "input", "weight")]
        for index, operation in enumerate((ops.conv_backward_data, ops.conv_backward_weights)):
            if call["output_mask"][index] and (old := result(node, index)):
                ours = build(operation, *tensors, *self._conv_options(call), channels_last, self._settings.name)
                yield Offer(ours, node, {old: ours}, [call["grad_output"], old if index == 0 else call["input"]])

    def _linear(self, layer: LinearLayer) -> Iterator[Offer]:
        chain, build = layer.chain, Builder(layer.chain.last, like=layer.chain.first)
        tf32 = value(layer.x).dtype == torch.float32 and matmul_wants_tf32(value(layer.x).is_cuda)
        if tf32 and self._settings.tf32 is False:  # the vendor would use it, and be timed without it
            return
        x, w = _arranged(build, layer.x, False), build(aten.permute.default, layer.transposed_w, [1, 0])
        residual = _arranged(build, chain.residual, False)
        if residual and layer.shape is not None:
            residual = build(aten.reshape.default, residual, [-1, int(value(w).shape[0])])
        options = LinearOptions(tf32, *chain.activation)
        y = build(ops.linear, x, w, chain.bias, residual, *options, self._settings.name)
        shaped = y if layer.shape is None else build(aten.reshape.default, y, layer.shape)
        yield Offer(y, chain.first, {chain.last: shaped}, saves_a_kernel=layer.saves_a_kernel)

    def _norm(self, chain: Chain, backwards: list[Offer]) -> Iterator[Offer]:
        norm, call, build = chain.first, arguments(chain.first), Builder(chain.last, like=chain.first)
        x, end = origin(call["input"]), chain.last
        if x.target is CAST:  # as under autocast, where Inductor would fuse the casts into its own norm
            if not (narrow := _in_16_bits(x, chain)):
                return
            x, end = narrow
        running = [call[name] for name in ("running_mean", "running_var") if call.get(name)]
        if not _has_norm_shape(value(x), call) or (chain.backward and not backwards) or len(running) == 1:
            return
        channels_last = self._is_channels_last(norm, x)
        data, residual = (_arranged(build, each, channels_last) for each in (x, chain.residual))
        tensors = (data, *_vectors(build, x, call["weight"], call["bias"]), residual)
        args = (
            *tensors,
            call.get("group", 0),
            float(call["eps"]),
            *chain.activation,
            channels_last,
            self._settings.name,
        )
        if running:
            ours, updated = self._tracking_norm(build, norm, running, args)
        else:
            ours, updated = build(ops.norm, *args), []
        replacements = {end: build.item(ours, 0)}
        for index, new in enumerate([build.item(ours, 1), build.item(ours, 2), *updated], 1):
            if old := result(norm, index):
                replacements[old] = build.cast(new, value(old).dtype)
        yield Offer(ours, norm, replacements, needs=backwards)

    def _tracking_norm(
        self, build: Builder, norm: Node, running: list[Node], args: tuple[Any, ...]
    ) -> tuple[Node, list[Node]]:
        """The call, and the new running statistics. The kernel makes those, since the saved inverse deviation has lost
        the digits of a variance that is far below epsilon."""
        momentum = float(arguments(norm)["momentum"])
        if "recompute" not in norm.meta and autograd_config.activation_memory_budget == 1:
            ours = build.without_mutation(ops.tracking_norm, *running, momentum, *args)
            return ours, [build.item(ours, 3), build.item(ours, 4)]
        # The backward pass may run this norm again. It must not need the running statistics, which change meanwhile.
        scratch = [_filled(build, args[0], fill, torch.float32) for fill in (0, 1)]
        ours = build.without_mutation(ops.tracking_norm, *scratch, 1.0, *args)
        average = partial(build.inline, partial(_moving_average, momentum), decompositions=self._decompositions)
        return ours, [average(old, build.item(ours, index)) for index, old in enumerate(running, 3)]

    def _norm_backward(self, node: Node, chain: Chain | None) -> Iterator[Offer]:
        call, build = arguments(node), Builder(node)
        x, saved = origin(call["input"]), chains.saved_statistics(node)
        if not (call.get("train", True) and call["output_mask"][0] and all(saved) and _has_norm_shape(value(x), call)):
            return
        dy, dx = origin(call["grad_out"]), result(node, 0)
        if x.target is CAST:
            if "group" not in call or not (narrow := _backward_in_16_bits(x, dy, dx)):
                return
            x, dy, dx = narrow
        if chain and chain.gradient:
            dy, forward, activation = chain.gradient.args[0], arguments(chain.first), chain.activation
            scale, bias = _vectors(build, x, call["weight"], forward["bias"])
        else:
            forward, activation = call, Activation()
            scale, bias = _vectors(build, x, call["weight"], None)[0], None
        channels_last = self._is_channels_last(node, x)
        data = [_arranged(build, each, channels_last) for each in (dy, x)]
        statistics = [build.cast(each, torch.float32) for each in saved]
        options = (
            call.get("group", 0),
            float(forward.get("eps", 0.0)),
            *activation,
            channels_last,
            self._settings.name,
        )
        ours = build(ops.norm_backward, *data, scale, bias, *statistics, *options)
        olds = [(0, dx), *((index, result(node, index)) for index in (1, 2) if call["output_mask"][index])]
        news = {old: build.cast(build.item(ours, index), value(old).dtype) for index, old in olds if old}
        yield Offer(ours, node, news)

    def _row_norm_layout(self, norm: RowNorm) -> bool | None:
        """Whether it works channels last. None where Inductor keeps it, since x would have to be copied first."""
        layer, x = norm.chain.first, value(norm.x)
        if not self._takes(layer, norm.x) or x.dim() > MOST_AXES:
            return None
        channels_last, form = norm.axes == [1] and self._is_channels_last(layer, norm.x), Form.of(example(x))
        is_arranged = layer in self._channels_last or (form.is_channels_last if channels_last else form.is_contiguous)
        return channels_last if is_arranged else None

    def _row_parameters(self, build: Builder, norm: RowNorm) -> list[Node | None]:
        """The scale and, if it centres, the bias. They are views where the model's own will do."""
        types = {value(each).dtype for each in (norm.scale, norm.bias) if each}
        factor = 1.0 if math.isclose(norm.factor, 1.0) else norm.factor
        dtype = types.pop() if len(types) == 1 and factor == 1 else torch.float32

        def parameter(given: Node | None, times: float, otherwise: float) -> Node:
            if given is None:
                return build(aten.full.default, norm.lengths, otherwise, dtype=dtype, device=value(norm.x).device)
            shaped = build(aten.reshape.default, build.cast(given, dtype), norm.lengths)
            return shaped if times == 1 else build(aten.mul.Tensor, shaped, times)

        return [parameter(norm.scale, factor, factor), parameter(norm.bias, 1, 0) if norm.centres else None]

    def _row_options(self, norm: RowNorm, activation: Activation, channels_last: bool) -> tuple[Any, ...]:
        options = RowNormOptions(norm.axes, norm.clamped, norm.epsilon, *activation, channels_last)
        return *options, self._settings.name

    def _row_norm(self, norm: RowNorm, backwards: list[Offer]) -> Iterator[Offer]:
        chain, channels_last = norm.chain, self._row_norm_layout(norm)
        if channels_last is None or (chain.backward and not backwards):
            return
        build = Builder(chain.last, like=chain.first)
        x, residual = (_arranged(build, each, channels_last) for each in (norm.x, chain.residual))
        options = self._row_options(norm, chain.activation, channels_last)
        ours = build(ops.row_norm, x, *self._row_parameters(build, norm), residual, *options)
        replacements = {chain.last: build.item(ours, 0)}
        for theirs, index in enumerate((1, 2) if norm.centres else (2,), 1):
            if old := result(chain.first, theirs):
                replacements[old] = build.cast(build.item(ours, index), value(old).dtype)
        yield Offer(ours, chain.first, replacements, needs=backwards)

    def _row_norm_backward(self, node: Node, norm: RowNorm) -> Iterator[Offer]:
        call, build, chain = arguments(node), Builder(node), norm.chain
        is_its_own = origin(call["input"]) is norm.x and origin(call["weight"]) is origin(norm.scale)
        if not (is_its_own and call["output_mask"][0] and self._takes(node)) or self._row_norm_layout(norm) is None:
            return
        dy, activation = call["grad_out"], Activation()
        if chain.backward is node and chain.gradient:
            dy, activation = chain.gradient.args[0], chain.activation
        data = [_arranged(build, origin(each), False) for each in (dy, norm.x)]
        saved = [call.get(name) and build.cast(call[name], torch.float32) for name in ("mean", "rstd")]
        options = self._row_options(norm, activation, False)
        ours = build(ops.row_norm_backward, *data, *self._row_parameters(build, norm), *saved, *options)
        olds = [(index, result(node, index)) for index, is_wanted in enumerate(call["output_mask"]) if is_wanted]
        yield Offer(ours, node, {old: build.cast(build.item(ours, at), value(old).dtype) for at, old in olds if old})


def bytes_of(node: Node) -> int:
    return int((hint(value(node).numel()) or 0) * value(node).element_size())


def _example(node: Node) -> Any:
    return example(value(node)) if isinstance(value(node), Tensor) else hint(value(node))


def _in_16_bits(cast: Node, chain: Chain) -> tuple[Node, Node] | None:
    """The input and the end of a chain that only works in fp32 on a 16-bit tensor, and is cast back."""
    if not (x := chains.unwidened(cast)) or chain.residual:
        return None
    if value(chain.last).dtype == value(x).dtype:  # that happened before its activation
        return x, chain.last
    end = None if chain.backward else chains.narrowed(chain.last, like=x)
    return end and (x, end)


def _backward_in_16_bits(x: Node, dy: Node, dx: Node | None) -> tuple[Node, Node, Node] | None:
    """The same three tensors, if in fp32 they are all only copies of 16-bit ones."""
    narrow_x, narrow_dy = chains.unwidened(x), chains.unwidened(dy)
    if not (narrow_x and narrow_dy and chains.is_alike(narrow_dy, narrow_x)):
        return None
    narrow_dx = chains.narrowed(dx, like=narrow_x)
    return narrow_dx and (narrow_x, narrow_dy, narrow_dx)


def _arranged(build: Builder, node: Node | None, channels_last: bool) -> Node | None:
    return node and build(laid_out, node, axis_order(value(node).dim(), channels_last))


def _has_norm_shape(x: Tensor, call: Mapping[str, Any]) -> bool:
    return bool((3 if "group" in call else 2) <= x.dim() <= 5)


def _vectors(build: Builder, x: Node, scale: Node | None, bias: Node | None) -> list[Node]:
    """A norm without weights has a scale of 1 and a bias of 0."""
    given = scale or bias
    dtype = value(given).dtype if given else torch.float32
    return [scale or _filled(build, x, 1, dtype), bias or _filled(build, x, 0, dtype)]


def _filled(build: Builder, x: Node, fill: int, dtype: torch.dtype) -> Node:
    """A vector with an element for each channel of x."""
    channels = value(x).shape[1]
    length = channels if isinstance(channels, int) else build(aten.sym_size.int, x, 1)
    return build(aten.full.default, [length], fill, dtype=dtype, device=value(x).device)


def _as_vector(term: Tensor) -> Tensor:
    return term.flatten().float()


def _fold_norm(
    epsilon: float,
    conv_bias: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
) -> tuple[Tensor, Tensor]:
    """The scale and the bias of a convolution that includes this batchnorm."""
    scale = torch.rsqrt(_as_vector(variance) + epsilon)
    if weight is not None:
        scale = scale * _as_vector(weight)
    offset = -_as_vector(mean) if conv_bias is None else _as_vector(conv_bias) - _as_vector(mean)
    return scale, offset * scale if shift is None else offset * scale + _as_vector(shift)


def _moving_average(momentum: float, old: Tensor, new: Tensor) -> Tensor:
    return old.float() * (1 - momentum) + new.view(old.shape) * momentum
