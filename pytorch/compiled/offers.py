"""An offer: a call of one of our operations that could stand for a layer of the traced graph, with its steps.

An offer's nodes are added to the graph with no users, so one that is not taken goes as dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.torch.compiled import chains, ops
from hipfind.torch.compiled.editing import Builder, operation_of
from hipfind.torch.compiled.layouts import axis_order, example, hint, laid_out, vendor_takes_channels_last
from hipfind.torch.compiled.nodes import arguments, name_of, value
from hipfind.torch.operations.binding import Binding, Call, Part
from hipfind.torch.operations.flags import Flags
from hipfind.torch.operations.forms import Form
from hipfind.torch.settings import TorchSettings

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
    has_extras: bool = False
    """Whether it has steps that its layer gives up before it is left to the vendor, such as load steps."""
    sums_for: Node | None = None
    """The backward node of a norm whose sums it gives. It gives those up before its other steps."""
    x_slice: Tensor | None = None
    y_slice: Tensor | None = None
    """Meta tensors, if x or y is a slice of a buffer that a concatenation shares."""

    @property
    def is_linear(self) -> bool:
        return self.call.target is ops.linear

    @property
    def is_sliced(self) -> bool:
        return self.x_slice is not None or self.y_slice is not None

    @property
    def residual(self) -> Node | None:
        """Of a convolution: the one tensor of its steps that is laid out as y."""
        terms = arguments(self.call)["terms"] if self.call.target in ops.CONVS else []
        return next((term for term in terms if term.target is laid_out), None)

    @property
    def sliced_residual(self) -> Node | None:
        """The residual, if it shares y's buffer and has its gaps."""
        return self.residual if self.y_slice is not None and Form.of(self.y_slice).order is None else None

    @property
    def is_symbolic(self) -> bool:
        return bool(has_free_symbols([value(node) for node in self.call.all_input_nodes]))

    @property
    def binding(self) -> Binding:
        return ops.BINDINGS[operation_of(self.call)[0]]

    @property
    def device(self) -> torch.device:
        return value(self.call.all_input_nodes[0]).device

    def example_call(self) -> tuple[Any, list[Any]]:
        """The operation that will run, and its arguments at the traced sizes, with meta tensors."""
        operation, given = operation_of(self.call)
        x, *rest = example_arguments(given, {self.sliced_residual: self.y_slice})
        listed = [x if self.x_slice is None else self.x_slice, *rest]
        return (operation, listed) if self.y_slice is None else (ops.INTO[operation], [self.y_slice, *listed])

    def part(self) -> Part:
        """Its problem, at the sizes that the graph was traced with. It may raise NoProblemError."""
        return part_of(*self.example_call(), self.device)


class Taken(NamedTuple):
    calls: Collection[Node]
    untuned: Collection[Node]
    """Those of them that have no kernel yet. The vendor runs these meanwhile, and so may copy their tensors."""


@dataclass(frozen=True)
class OfferContext:
    """What the offers of one graph depend on, besides their layers."""

    settings: TorchSettings
    serves: Callable[[str], bool]
    """Takes the type of a device."""
    decompositions: Mapping[Any, Any]
    is_frozen: bool = False
    has_only_short_steps: bool = False
    """As for a package with open sizes, which can run no others through PyTorch."""
    channels_last: Collection[Node] = ()
    """The layers among these nodes work channels last, and the others in the layout that they were traced with."""
    plain: Collection[Node] = ()
    """The layers that have lost with their extra steps, and so go without them, and the norms' backward nodes
    whose sums a layer has given up."""
    given_up: Collection[Node] = ()
    """The convolutions that the vendor runs, and whose store steps are free to be the next layer's load steps."""

    def allows_tf32(self, x: Tensor) -> bool:
        return x.dtype == torch.float32 and Flags.now().allows_tf32(self.settings, x.is_cuda)

    def takes(self, layer: Node, data: Node | None = None) -> bool:
        """Not with an empty tensor, or with a size or an option that depends on the data."""
        x = value(data or arguments(layer)["input"])
        for given in map(value, layer.all_input_nodes):
            if given is None or (isinstance(given, torch.SymInt) and hint(given) is None):
                return False
            if isinstance(given, Tensor) and (given.device != x.device or not all(map(hint, given.shape))):
                return False
        return x.dtype in _TYPES and self.serves(x.device.type) and chains.has_constant_scalars(layer)

    def is_channels_last(self, layer: Node, *deciding: Node) -> bool:
        if layer in self.channels_last and value(deciding[0]).dim() > 2:
            return True
        is_suggested = any(Form.of(example(value(node))).suggests_channels_last for node in deciding)
        return is_suggested and ("convolution" not in name_of(layer) or vendor_takes_channels_last(layer))


def with_their_needs(offers: Iterable[Offer], winning: Collection[Node]) -> set[Node]:
    """The calls of the offers that win, and whose needed offers all win too."""
    return {offer.call for offer in offers if all(each.call in winning for each in (offer, *offer.needs))}


def is_frozen(graph: Graph) -> bool:
    """Whether Inductor will make constants of its weights."""
    return bool(config.freezing) and not has_backward_pass(graph.nodes)


def has_backward_pass(nodes: Iterable[Node]) -> bool:
    return any(name_of(node).endswith("backward") or "tangents" in node.name for node in nodes)


def bytes_of(node: Node) -> int:
    return int((hint(value(node).numel()) or 0) * value(node).element_size())


def example_arguments(given: Sequence[Any], instead: Mapping[Any, Any] | None = None) -> list[Any]:
    """`instead` has the values of those nodes that will not have their traced ones."""

    def example_of(node: Node) -> Any:
        traced = (instead or {}).get(node, value(node))
        return example(traced) if isinstance(traced, Tensor) else hint(traced)

    return list(map_arg(given, example_of))


def call_of(operation: Any, given: Sequence[Any], device: torch.device) -> Call:
    binding = ops.BINDINGS[operation]
    with unset_fake_temporarily():
        return binding.read(given, binding.forms(given), device.type != "cpu", False)


def part_of(operation: Any, given: Sequence[Any], device: torch.device) -> Part:
    return call_of(operation, given, device).parts[0]


def arranged(build: Builder, node: Node | None, channels_last: bool) -> Node | None:
    return node and build(laid_out, node, axis_order(value(node).dim(), channels_last))
