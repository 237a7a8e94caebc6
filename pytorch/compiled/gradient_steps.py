"""The store steps of a convolution's data gradient: a sum of gradients, an activation's mask and a batchnorm's sums.

They are counted in passes over a tensor like dx. At the end of a residual block, the sum, the mask and the norm's
backward pass take 10 with the write of dx, and 7 as steps. After a norm with a ReLU and no residual they take 6, and 5
if the sums work the mask out from the norm's input. A mask that read the ReLU's output would save nothing there.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.solvers.steps import Mask, NormSums, Residual
from hipfind.torch.compiled import chains, fusions
from hipfind.torch.compiled.fusions import FusedLayer
from hipfind.torch.compiled.nodes import (
    arguments,
    is_alike,
    is_elementwise,
    name_of,
    only_user,
    origin,
    other_operand,
    readers,
    result,
    value,
)
from hipfind.torch.compiled.offers import bytes_of
from hipfind.torch.compiled.patterns import Link
from hipfind.torch.compiled.pooling import POOLING_BACKWARDS
from hipfind.torch.compiled.storing import needs_memory, source_of

_LAYER_BACKWARDS = {"convolution_backward", *chains.NORM_BACKWARDS, *POOLING_BACKWARDS}
_MASKED = {"threshold_backward": "relu", "hardtanh_backward": "hardtanh", "leaky_relu_backward": "leaky_relu"}
"""By the operator of its gradient, that of an activation."""


def gradient_fusion(
    backward: Node, taken: set[Node], norms: Iterable[chains.Chain], plain: Collection[Node]
) -> FusedLayer | None:
    """`taken` has the nodes of other layers' steps, and gets those of these.

    `plain` has the backward nodes of the norms that must do their own summing, and of the layers that take no steps.
    """
    if not (dx := result(backward, 0)):
        return None
    call, with_gradient = arguments(backward), {chain.gradient: chain for chain in norms if chain.gradient}
    fusion, total = FusedLayer(dx, call["grad_output"], dx), _sum_of_gradients(dx, taken)
    if total and _is_strided(backward) and _can_take_the_sum(origin(total.tensors["residual"]), plain):
        return fusion
    user = only_user(total.end if total else dx, taken)
    # A norm that takes in its activation's gradient needs no pass for that.
    mask = _mask(user, total.end if total else dx, call["input"]) if user and user not in with_gradient else None
    if total and (mask or user in with_gradient or _is_a_kernel_of_its_own(total.end)):
        fusion.stores.append(total)
    if mask:
        fusion.stores.append(mask)
    fusion.last = fusion.stores[-1].end if fusion.stores else dx
    if bytes_of(dx) >= fusions.LEAST_STATISTICS_BYTES and not has_free_symbols(value(dx).shape):
        links = (_norm_sums(reader, fusion.last, with_gradient.get(reader)) for reader in readers(fusion.last))
        fusion.stores += [link for link in links if link and link.end not in plain][:1]
    taken.update(link.end for link in fusion.stores)
    return fusion


def _sum_of_gradients(dx: Node, taken: Collection[Node]) -> Link | None:
    """That of dx and a tensor which is in memory anyway."""
    total = only_user(dx, taken)
    if not total or name_of(total) != "add" or not is_alike(other := other_operand(total, dx), dx):
        return None
    source = source_of(other)
    is_stored = needs_memory(source) or source.target is operator.getitem or len(list(readers(source))) > 1
    return Link(Residual(), total, {"residual": other}) if is_stored else None


def _is_strided(backward: Node) -> bool:
    """Then its kernel writes dx in phases, and would read its steps' tensors in pieces."""
    call = arguments(backward)
    return not call["transposed"] and any(stride != 1 for stride in call["stride"])


def _can_take_the_sum(other: Node, plain: Collection[Node]) -> bool:
    """Whether the other term is the dx of a layer with no stride, as beside a residual block's strided shortcut."""
    layer = other.args[0] if other.target is operator.getitem and other.args[1] == 0 else other
    is_free = name_of(layer) == "convolution_backward" and layer not in plain and only_user(other, ()) is not None
    return is_free and not _is_strided(layer)


def _is_a_kernel_of_its_own(total: Node) -> bool:
    """Otherwise Inductor adds the gradients in the kernel that reads their sum."""
    if any(is_elementwise(it.target) and name_of(it) != "add" for it in readers(total)):
        return False
    return not any(name_of(it).endswith("backward") and name_of(it) not in _LAYER_BACKWARDS for it in readers(total))


def _mask(gradient: Node, dy: Node, x: Node) -> Link | None:
    """Only for the activation that made the convolution's own input x, which is saved for dw anyway."""
    if name_of(gradient) not in _MASKED or origin(gradient.args[0]) is not dy or not is_alike(gradient, dy):
        return None
    kind = chains.activation_with(_MASKED[name_of(gradient)], arguments(gradient))
    if not kind or not is_alike(x, dy):
        return None
    given, output = origin(gradient.args[1]), origin(x)
    # After a negative slope, the output's sign no longer tells the input's.
    is_its_input = chains.activation_of(output) == kind and origin(output.args[0]) is given and kind.slope >= 0
    if not (given is output or is_its_input):
        return None
    step = Mask(kind.name)  # type: ignore[arg-type]
    return Link(step, gradient, {"activated": x}, dict.fromkeys(step.scalars, kind.slope))


def _norm_sums(reader: Node, dy: Node, chain: chains.Chain | None) -> Link | None:
    """`reader` is a batchnorm's backward node, or else the gradient of the activation in that norm's `chain`."""
    norm = chain.backward if chain else reader
    if not norm or name_of(norm) != "native_batch_norm_backward" or origin(reader.args[0]) is not dy:
        return None
    call = arguments(norm)
    if not (call["train"] and all(chains.saved_statistics(norm)) and is_alike(call["input"], dy)):
        return None
    tensors = {"norm_input": origin(call["input"]), "saved_mean": call["save_mean"]}
    if not chain:
        return Link(NormSums(), norm, tensors)
    bias = arguments(chain.first)["bias"]
    if chain.activation.name != "relu" or not (call["weight"] and bias):
        return None
    tensors |= {"saved_inv_variance": call["save_invstd"], "norm_scale": call["weight"], "norm_bias": bias}
    return Link(NormSums(relu=True), norm, tensors)
