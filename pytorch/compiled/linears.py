"""Finding the Linear layers whose activation or residual the vendor's library would leave to a second kernel.

A traced Linear layer is a product of two matrices, with views before and after it that join and part the leading axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from hipfind.torch.compiled import chains
from hipfind.torch.compiled.chains import Chain
from hipfind.torch.compiled.layouts import example, hint
from hipfind.torch.compiled.nodes import arguments, is_alike, is_identity, name_of, only_user, other_operand, value
from hipfind.torch.compiled.storing import final_readers, needs_memory, source_of
from hipfind.torch.operations.forms import Form

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


@dataclass
class LinearLayer:
    """`x @ transposed_w`, and then its chain's bias, residual and activation."""

    chain: Chain
    x: Node
    transposed_w: Node
    shape: list[Any] | None = None
    """What the chain views the product as, if it does."""

    @property
    def saves_a_kernel(self) -> bool:
        """Whether the steps would have a kernel to themselves, and not join that of a norm, say, which reads them."""
        is_only_a_sum = not self.chain.bias and self.chain.activation.name == "none" and self.shape is None
        # The vendor's library takes a matrix to add in the place of a bias.
        return not is_only_a_sum and all(map(needs_memory, final_readers(self.chain.last)))


def find_linears(graph: Graph, taken: set[Node]) -> list[LinearLayer]:
    """`taken` has the nodes of other chains, and gets those of these."""
    layers = []
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and (layer := _product(node)):
            claimed = set(taken)
            _take_steps(layer, claimed)
            if _is_worth_fusing(layer):
                layers.append(layer)
                taken |= claimed
    return layers


def _product(node: Node) -> LinearLayer | None:
    """None where PyTorch has an error, or where we would have to copy a matrix that the vendor reads in place."""
    call = arguments(node)
    *own_bias, x, transposed_w = node.args
    if call.get("alpha", 1) != 1 or call.get("beta", 1) != 1 or not all(map(_is_known, node.args)):
        return None
    w = value(transposed_w)
    has_dense_weights = not has_free_symbols(w.shape) and Form.of(example(w)).order is not None
    if not (has_dense_weights and _is_contiguous(x) and value(x).dtype == w.dtype):
        return None
    if own_bias and not _is_bias(own_bias[0], node):
        return None
    return LinearLayer(Chain(node, node, bias=own_bias[0] if own_bias else None), x, transposed_w)


def _take_steps(layer: LinearLayer, taken: set[Node]) -> None:
    """In the kernel's order, as for a convolution. A view that no step follows is left out."""
    chain, last, shape = layer.chain, layer.chain.last, None
    while (user := only_user(last, taken)) and _is_contiguous(user):
        if user.target in _RESHAPES:
            last, shape = user, list(user.args[1])
            continue
        term = other_operand(user, last) if name_of(user) == "add" and not chain.residual else None
        if not chain.bias and _is_bias(term, chain.first) and _keeps_features(last, chain.first):
            chain.bias = term
        elif is_alike(term, last) and _is_stored_anyway(term):
            chain.residual = term
        elif not is_identity(user):
            chains.take_activation(chain, user)
            layer.shape = shape if chain.last is user else layer.shape
            return
        chain.last, layer.shape, last = user, shape, user
        taken.add(user)


def _is_worth_fusing(layer: LinearLayer) -> bool:
    """The vendor adds a bias itself, and an activation costs nothing in a kernel that has to run anyway."""
    return bool(layer.chain.residual or (layer.chain.activation.name != "none" and layer.saves_a_kernel))


def _is_known(node: Any) -> bool:
    """Whether it is a tensor with elements, whose sizes do not depend on the data."""
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, Tensor) and all(map(hint, tensor.shape)) and None not in map(hint, tensor.stride())


def _is_contiguous(node: Node) -> bool:
    return _is_known(node) and bool(example(value(node)).is_contiguous())


def _is_bias(term: Any, product: Node) -> bool:
    if not _is_contiguous(term) or value(term).dim() != 1:
        return False
    bias, y = value(term), value(product)
    return (bias.dtype, bias.device) == (y.dtype, y.device) and _keeps_features(term, product)


def _keeps_features(node: Node, product: Node) -> bool:
    return bool(value(node).dim() and statically_known_true(value(node).shape[-1] == value(product).shape[-1]))


def _is_stored_anyway(residual: Node) -> bool:
    """Inductor would compute one that nothing else reads inside the kernel that adds it, and never write it."""
    source = source_of(residual)
    is_stored = needs_memory(source) or len(set(final_readers(source))) > 1
    return is_stored and _is_contiguous(residual)
