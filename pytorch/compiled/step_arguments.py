"""The arguments that carry a fusion's steps to its operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from hipfind.kernels.dtypes import DType
from hipfind.solvers.steps import Bias, InferenceBatchnorm, Scale
from hipfind.torch.compiled.editing import Builder
from hipfind.torch.compiled.fusions import FusedLayer
from hipfind.torch.compiled.nodes import value
from hipfind.torch.compiled.patterns import Link
from hipfind.torch.operations.forms import type_name
from hipfind.torch.operations.steps import CallSteps

aten = torch.ops.aten
Affines = Mapping[Node, tuple[Node, Node]]
"""For the result of a norm whose statistics a layer gives, its scale and its bias for each channel."""


def step_arguments(
    build: Builder, fusion: FusedLayer, as_y: Callable[[Node], Any], folds_norms: bool, affines: Affines
) -> tuple[list[Node], list[float], str]:
    """The tensors, the numbers and the text. `as_y` gives a traced tensor the form of y.

    A kernel can fold a batchnorm itself. `folds_norms` is for weights that are constants, where that is done only once.
    """
    lists = []
    for links in (fusion.loads, fusion.stores):
        folded = _with_folded_norm(build, links, folds_norms, affines)
        lists.append([_settled(build, link, fusion, as_y) for link in folded])
    links = [*lists[0], *lists[1]]
    steps = CallSteps(*(tuple(link.step for link in each) for each in lists))
    numbers = [link.numbers[name] for link in links for name in link.step.scalars]
    return [tensor for link in links for tensor in link.tensors.values()], numbers, steps.text


def _settled(build: Builder, link: Link, fusion: FusedLayer, as_y: Callable[[Node], Any]) -> Link:
    """Vectors keep their type where a kernel takes it, since a cast would be a launch."""
    step, terms = link.step, {name: term for name, term in link.step.terms.items() if term.access == "in"}
    dtype = value(fusion.layer).dtype
    if not hasattr(step, "dtype") or any(value(link.tensors[name]).dtype != dtype for name in terms):
        dtype = torch.float32
    if terms and hasattr(step, "dtype"):
        step = replace(step, dtype=DType(type_name(dtype)))  # type: ignore[call-arg]

    def tensor(node: Node, per: str) -> Any:
        if per == "image":
            return build(aten.squeeze.dims, node, list(range(2, value(node).dim())))
        return as_y(node) if per == "element" else build.cast(_vector(build, node), dtype)

    return link._replace(step=step, tensors={name: tensor(link.tensors[name], it.per) for name, it in terms.items()})


def _vector(build: Builder, node: Node) -> Node:
    return node if value(node).dim() == 1 else build(aten.reshape.default, node, [-1])


def _with_folded_norm(build: Builder, links: list[Link], folds: bool, affines: Affines) -> list[Link]:
    """A scale and a bias in the place of a batchnorm, and of a bias before it."""
    at = next((at for at, link in enumerate(links) if isinstance(link.step, InferenceBatchnorm)), None)
    if at is None:
        return links
    norm = links[at]
    if not folds and norm.tensors and all(norm.tensors.values()):
        return links
    earlier = links[at - 1].tensors.get("bias") if at else None
    scale, bias = folded_norm(build, norm, earlier) if norm.tensors else affines[norm.end]
    folded = [Link(Scale(), norm.end, {"scale": scale}), Link(Bias(), norm.end, {"bias": bias})]
    return [*links[: at - bool(earlier)], *folded, *links[at + 1 :]]


def folded_norm(build: Builder, norm: Link, earlier: Node | None) -> tuple[Node, Node]:
    """Its scale and its bias in fp32, with an `earlier` bias in the latter. A norm may lack its weight or its bias."""
    given = (*norm.tensors.values(), earlier)
    weight, shift, mean, variance, bias = (it and build.cast(_vector(build, it), torch.float32) for it in given)
    scale = build(aten.rsqrt.default, build(aten.add.Tensor, variance, norm.numbers["epsilon"]))
    scale = build(aten.mul.Tensor, scale, weight) if weight else scale
    offset = build(aten.sub.Tensor, bias, mean) if bias else build(aten.neg.default, mean)
    scaled = build(aten.mul.Tensor, offset, scale)
    return scale, build(aten.add.Tensor, scaled, shift) if shift else scaled
