"""Finding the Linear layers whose activation or residual the vendor's library would leave to a second kernel.

A traced Linear layer is a product of two matrices, with views before and after it that join and part the leading axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from hipfind.solvers.steps import Activate, Glu, Residual
from hipfind.torch.compiled.fusions import FusedLayer, with_own_bias
from hipfind.torch.compiled.layouts import example, hint, inverse_of
from hipfind.torch.compiled.nodes import arguments, is_identity, name_of, only_user, value
from hipfind.torch.compiled.offers import OfferContext
from hipfind.torch.compiled.patterns import Site
from hipfind.torch.compiled.storing import final_readers, needs_memory, source_of
from hipfind.torch.operations.forms import Form

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


@dataclass
class LinearLayer:
    """`fusion.x @ transposed_w`, and then its store steps."""

    fusion: FusedLayer
    transposed_w: Node
    shape: list[Any] | None = None
    """What its steps view the product as, if they do."""
    order: list[int] | None = None
    """How they then permute it, as to put an image's channels second."""
    saves_a_kernel: bool = False
    """Whether the steps would have a kernel to themselves, and not join that of a norm, say, which reads them."""


def find_linears(graph: Graph, context: OfferContext, taken: set[Node]) -> list[LinearLayer]:
    """`taken` has the nodes of other layers' steps, and gets those of these."""
    layers = []
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and (layer := _product(node, context)):
            claimed = _take_steps(layer, context, taken)
            layer.saves_a_kernel = _saves_a_kernel(layer, context)  # now, while no offer is among the readers
            if _is_worth_fusing(layer):
                layers.append(layer)
                taken |= claimed
    return layers


def _product(node: Node, context: OfferContext) -> LinearLayer | None:
    """None where PyTorch has an error, or where we would have to copy a matrix that the vendor reads in place."""
    call = arguments(node)
    *own_bias, x, transposed_w = node.args
    if call.get("alpha", 1) != 1 or call.get("beta", 1) != 1 or not all(map(_is_known, node.args)):
        return None
    w = value(transposed_w)
    has_dense_weights = not has_free_symbols(w.shape) and Form.of(example(w)).order is not None
    if not (has_dense_weights and _is_contiguous(x) and value(x).dtype == w.dtype and context.takes(node, x)):
        return None
    if own_bias and not _is_bias(own_bias[0], node):
        return None
    return LinearLayer(with_own_bias(node, x, next(iter(own_bias), None), context.has_only_short_steps), transposed_w)


def _take_steps(layer: LinearLayer, context: OfferContext, taken: set[Node]) -> set[Node]:
    """Returns their nodes. A view that no step follows is left out."""
    fusion, claimed = layer.fusion, set()
    last, shape, order, channel_axis = fusion.last, None, None, cast(int | None, 1)
    while user := only_user(last, taken):
        if user.target in _RESHAPES and order is None and not fusion.link(Glu):
            last, shape = user, list(user.args[1])
            channel_axis = value(user).dim() - 1 if _keeps_features(user, fusion.layer) else None
            continue
        if user.target is aten.permute.default and order is None and not fusion.link(Glu):
            last, order = user, [axis % value(user).dim() for axis in user.args[1]]
            channel_axis = None if channel_axis is None else order.index(channel_axis)
            continue
        link = None if is_identity(user) else fusion.next_store(Site(user, last, channel_axis), taken)
        end, residual = (link.end, link.tensors.get("residual")) if link else (user, None)
        if not (link or is_identity(user)) or not _is_contiguous(end, order):
            break
        if residual and not _is_stored_anyway(residual, order, context):
            break
        if link and isinstance(link.step, Glu) and shape:
            shape = [*shape[:-1], value(fusion.layer).shape[1] // 2]
        fusion.stores += [link] if link else []
        fusion.last, layer.shape, layer.order, last = end, shape, order, end
        claimed |= {user, end}
    return claimed


def _saves_a_kernel(layer: LinearLayer, context: OfferContext) -> bool:
    if [link.step for link in layer.fusion.stores] == [Residual()] and layer.shape is None:
        return False  # the vendor's library takes a matrix to add in the place of a bias
    direct = final_readers(layer.fusion.last)  # a sum among them is a later layer's residual
    readers = [each for it in direct for each in (it.users if _is_needless_copy(it, context) else [it])]
    return any(map(needs_memory, readers)) and all(needs_memory(it) or name_of(it) == "add" for it in readers)


def _is_needless_copy(node: Node, context: OfferContext) -> bool:
    """Whether it makes a channels-last image contiguous only for convolutions, which will read the original."""
    is_of_an_image = name_of(node) == "clone" and Form.of(example(value(node.args[0]))).is_channels_last
    return is_of_an_image and all(name_of(it) == "convolution" and it in context.channels_last for it in node.users)


def _is_worth_fusing(layer: LinearLayer) -> bool:
    """The vendor adds a bias itself, and an activation costs nothing in a kernel that has to run anyway."""
    fusion = layer.fusion
    return bool(fusion.link(Residual) or ((fusion.link(Activate) or fusion.link(Glu)) and layer.saves_a_kernel))


def _is_known(node: Any) -> bool:
    """Whether it is a tensor with elements, whose sizes do not depend on the data."""
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, Tensor) and all(map(hint, tensor.shape)) and None not in map(hint, tensor.stride())


def _is_contiguous(node: Node, order: list[int] | None = None) -> bool:
    """Once a permutation into that order is undone."""
    if not _is_known(node):
        return False
    form = Form.of(example(value(node)))
    axes = inverse_of(order or range(form.rank))
    lengths, strides = (tuple(each[axis] for axis in axes) for each in (form.lengths, form.strides))
    return Form(lengths, strides, form.dtype).is_contiguous


def _is_bias(term: Any, product: Node) -> bool:
    if not _is_contiguous(term) or value(term).dim() != 1:
        return False
    bias, y = value(term), value(product)
    return (bias.dtype, bias.device) == (y.dtype, y.device) and _keeps_features(term, product)


def _keeps_features(node: Node, product: Node) -> bool:
    return bool(value(node).dim() and statically_known_true(value(node).shape[-1] == value(product).shape[-1]))


def _is_stored_anyway(residual: Node, order: list[int] | None, context: OfferContext) -> bool:
    """Inductor would compute one that nothing else reads inside the kernel that adds it, and never write it."""
    source = source_of(residual)
    is_stored = needs_memory(source) or len(set(final_readers(source))) > 1
    # An image whose pixels are the rows lies right once its convolution works channels last.
    is_image = name_of(source) == "convolution" and source in context.channels_last and source is not residual
    return is_stored and (_is_contiguous(residual, order) or (is_image and _has_channels_last(residual, source)))


def _has_channels_last(rows: Node, image: Node) -> bool:
    return _is_known(rows) and example(value(rows)).stride(-1) == example(value(image)).stride(1)
