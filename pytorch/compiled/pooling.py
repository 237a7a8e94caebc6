"""The offers for poolings that Inductor would run as kernels of their own."""

from __future__ import annotations

from torch.fx import Node
from torch.utils._pytree import tree_leaves

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.nodes import arguments, is_elementwise, name_of, result, value
from hipfind.torch.compiled.offers import Offer, OfferContext, arranged
from hipfind.torch.compiled.storing import final_readers
from hipfind.torch.operations.forms import per_axis
from hipfind.torch.operations.pooling import PoolOptions

POOLINGS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3, "avg_pool2d": 2, "avg_pool3d": 3}
"""With their counts of image axes."""


def pooled_result(node: Node) -> Node | None:
    """None where the indices are read, as in training, or where only element-wise steps follow, which Inductor adds."""
    call, is_max = arguments(node), "max" in name_of(node)
    x, y = call["self"], result(node, 0) if is_max else node
    if y is None or node.all_input_nodes != [x] or value(x).dim() != POOLINGS[name_of(node)] + 2:
        return None
    has_read_indices = is_max and any(user is not y and user.users for user in node.users)
    is_unusual = set(tree_leaves(call.get("dilation", 1))) != {1} or call.get("divisor_override") is not None
    is_fusable = all(is_elementwise(reader.target) for reader in final_readers(y))
    return None if has_read_indices or is_unusual or is_fusable else y


def pooling_options(node: Node, channels_last: bool = False) -> PoolOptions:
    call, axes = arguments(node), POOLINGS[name_of(node)]
    lists = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    window, strides, pads = (list(per_axis(tree_leaves(each), axes)) for each in lists)
    switches = call["ceil_mode"], call.get("count_include_pad", False), channels_last
    return PoolOptions("max" in name_of(node), window, strides, pads, *switches)


def pooling_offer(context: OfferContext, node: Node, y: Node) -> Offer:
    x, build = node.args[0], Builder(node)
    options = pooling_options(node, context.is_channels_last(node, x))
    ours = build(ops.pool, arranged(build, x, options.channels_last), *options, context.settings.name)
    return Offer(ours, node, {y: ours})
