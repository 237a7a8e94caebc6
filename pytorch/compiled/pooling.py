"""The offers for poolings that Inductor would run as kernels of their own."""

from __future__ import annotations

from math import prod
from typing import cast

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import arguments, is_alike, is_elementwise, name_of, only_user, origin, result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.compiled.storing import final_readers
from hipfind.torch.operations.forms import per_axis
from hipfind.torch.operations.pooling import MOST_INDEXED_TAPS, PoolOptions

POOLINGS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3, "avg_pool2d": 2, "avg_pool3d": 3}
"""With their counts of image axes."""
POOLING_BACKWARDS = {f"{name}_backward" for name in POOLINGS if "max" in name}


def pooled_result(node: Node) -> Node | None:
    """None where the indices are read, as in training, or where only element-wise steps follow, which Inductor adds."""
    if (y := _plain_result(node)) is None:
        return None
    has_read_indices = y is not node and any(user is not y and user.users for user in node.users)
    is_fusable = all(is_elementwise(reader.target) for reader in final_readers(y))
    return None if has_read_indices or is_fusable else y


def backward_of(node: Node) -> Node | None:
    """The backward node of a max pooling, if nothing else reads the indices, so that their kind is free to choose."""
    indices = result(node, 1) if "max" in name_of(node) and _plain_result(node) else None
    backward = indices and only_user(indices, ())
    if not backward or name_of(backward) != f"{name_of(node)}_backward":
        return None
    forward, call, x = arguments(node), arguments(backward), node.args[0]
    is_its_own = all(origin(call[name]) == origin(given) for name, given in forward.items())
    is_small = prod(pooling_options(node).window) <= MOST_INDEXED_TAPS
    has_plain_dy = is_alike(call["grad_output"], cast(Node, result(node, 0)))
    return backward if is_its_own and is_small and has_plain_dy and not has_free_symbols(value(x).shape[2:]) else None


def _plain_result(node: Node) -> Node | None:
    """y, if the pooling has a batch axis and options that we have."""
    call = arguments(node)
    x, y = call["self"], result(node, 0) if "max" in name_of(node) else node
    is_batched = node.all_input_nodes == [x] and value(x).dim() == POOLINGS[name_of(node)] + 2
    is_unusual = set(tree_leaves(call.get("dilation", 1))) != {1} or call.get("divisor_override") is not None
    return y if is_batched and not is_unusual else None


def pooling_options(node: Node, channels_last: bool = False) -> PoolOptions:
    call, axes = arguments(node), POOLINGS[name_of(node)]
    lists = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    window, strides, pads = (list(per_axis(tree_leaves(each), axes)) for each in lists)
    switches = call["ceil_mode"], call.get("count_include_pad", False), channels_last
    return PoolOptions("max" in name_of(node), window, strides, pads, *switches)


def pooling_offers(context: OfferContext, node: Node, y: Node) -> list[Offer]:
    """With a backward node there are two, and neither can go without the other."""
    x, build = node.args[0], Builder(node)
    options = pooling_options(node, context.is_channels_last(node, x))
    data, last = arranged(build, x, options.channels_last), (*options, context.settings.name)
    if not (backward := backward_of(node)):
        ours = build(ops.pool, data, *last)
        return [Offer(ours, node, {y: ours})]
    ours = build(ops.pool_with_indices, data, *last)
    forward, indices = Offer(ours, node, {y: build.item(ours, 0)}), build.item(ours, 1)
    build, image = Builder(backward), [int(length) for length in value(x).shape[2:]]
    dx = build(ops.pool_backward, arranged(build, backward.args[0], options.channels_last), indices, image, *last)
    forward.needs = [Offer(dx, backward, {backward: dx}, needs=[forward])]
    return [forward, *forward.needs]
