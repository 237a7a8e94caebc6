"""Following the patterns from a convolution or a Linear layer: forward for its store steps, back for its load steps.

Steps keep the order of the graph. To regroup them would change values: `(sum + bias) * inf` is infinite where
`sum * inf + bias * inf` is NaN. Only a batchnorm is regrouped, into the scale and the bias that PyTorch's own kernel
for the cpu also makes of it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch.fx import Node

from hipfind.solvers.steps import Activate, Bias, InferenceBatchnorm, MaxPool, Pad, Residual, Scale, Statistics
from hipfind.solvers.steps.reshaping import CombiningStep
from hipfind.solvers.steps.step import ElementWiseStep, ListName
from hipfind.torch.compiled.nodes import arguments, is_identity, name_of, only_user, origin, readers, result, value
from hipfind.torch.compiled.offers import bytes_of
from hipfind.torch.compiled.patterns import Link, Site, links_at

LEAST_STATISTICS_BYTES = 2**23
"""Statistics from the layer save one read of y, and cost a small launch or two. From this size on, that should pay."""
_SHORT_ORDER = (Scale, Bias, Residual, Activate)


@dataclass
class FusedLayer:
    """A layer with its steps."""

    layer: Node
    x: Node
    """What the first load step reads."""
    last: Node
    """Its value is y."""
    loads: list[Link] = field(default_factory=list)
    stores: list[Link] = field(default_factory=list)
    has_only_short_steps: bool = False
    """Whether it may have no more than a scale, a bias, a residual and an activation, in that order."""

    @property
    def statistics(self) -> Link | None:
        return self.link(Statistics)

    def link(self, kind: type) -> Link | None:
        """The store step of that kind."""
        return next((link for link in self.stores if isinstance(link.step, kind)), None)

    def next_store(self, site: Site, taken: Collection[Node]) -> Link | None:
        links = (link for link in links_at(site) if link.end not in taken and not isinstance(link.step, Statistics))
        return next((link for link in links if self.allows([*self.stores, link], "stores")), None)

    def allows(self, links: list[Link], which: ListName) -> bool:
        """As a problem's lists must be."""
        kinds = [type(link.step) for link in links]
        if len(set(kinds)) < len(kinds) or any(which not in kind.lists for kind in kinds):
            return False
        if not all(issubclass(kind, ElementWiseStep) for kind in kinds[:-1]):
            return False
        if Residual in kinds and issubclass(kinds[-1], CombiningStep):
            return False
        if {Pad, MaxPool} & set(kinds) and arguments(self.layer).get("transposed", True):  # or a Linear layer
            return False
        if InferenceBatchnorm in kinds:
            at = kinds.index(InferenceBatchnorm)
            if Scale in kinds or (Bias in kinds and kinds.index(Bias) != at - 1):
                return False
            kinds = [*(kind for kind in kinds[:at] if kind is not Bias), Scale, Bias, *kinds[at + 1 :]]  # folded
        is_short = which == "stores" and kinds == [kind for kind in _SHORT_ORDER if kind in kinds]
        return is_short or not self.has_only_short_steps


def with_own_bias(layer: Node, x: Node, bias: Node | None, has_only_short_steps: bool) -> FusedLayer:
    stores = [Link(Bias(), layer, {"bias": bias})] if bias else []
    return FusedLayer(layer, x, layer, stores=stores, has_only_short_steps=has_only_short_steps)


def add_conv_stores(fusion: FusedLayer, taken: set[Node]) -> None:
    """`taken` has the nodes of other layers' steps, and gets those of these."""
    while user := only_user(fusion.last, taken):
        if is_identity(user):
            fusion.last = user
        elif link := fusion.next_store(Site(user, fusion.last), taken):
            fusion.stores.append(link)
            fusion.last = link.end
        else:
            break
        taken |= {user, fusion.last}


def add_statistics(fusion: FusedLayer) -> None:
    """Those of y, for the first of its readers that needs some."""
    links = (link for reader in readers(fusion.last) for link in links_at(Site(reader, fusion.last)))
    wanted = [link for link in links if isinstance(link.step, Statistics) and _pays(link.step, fusion.last)][:1]
    if fusion.allows(fusion.stores + wanted, "stores"):
        fusion.stores += wanted


def _pays(step: Statistics, y: Node) -> bool:
    """A mean pays sooner, since it is a launch either way. A small norm is one launch in all, which this would part."""
    return bytes_of(y) >= (LEAST_STATISTICS_BYTES if step.variance else LEAST_STATISTICS_BYTES // 4)


def add_loads(
    fusion: FusedLayer, ends: Collection[Node], known_norms: Collection[Node], is_stored: Callable[[Node], bool]
) -> None:
    """The steps back to a tensor that is in memory anyway. From any other, Inductor computes them at no cost.

    They stop at the `ends` of other layers. A store step is applied once to each element, in registers, and a load step
    once for each tile and tap that reads it, so the earlier layer has the first choice.
    """
    x, reader, links = origin(fusion.x), fusion.layer, list[Link]()
    while x not in ends and only_user(x, ()) is reader:
        reader = x.args[0] if x.target is operator.getitem else x
        sites = [Site(reader, data) for data in reader.all_input_nodes[:2] if _is_image(data, like=x)]
        found = ((site, link) for site in sites for link in _loads_at(site, known_norms) if link.end is x)
        site, link = next((it for it in found if fusion.allows([it[1], *links], "loads")), (None, None))
        if not (site and link):
            break
        x, links = origin(site.data), [link, *links]
    if links and is_stored(x):
        fusion.x, fusion.loads = x, links


def _loads_at(site: Site, known_norms: Collection[Node]) -> list[Link]:
    """Once its statistics are known, the group norm of one image is a batchnorm. Its tensors follow from those."""
    if name_of(norm := site.node) != "native_group_norm":
        return links_at(site)
    batch, y = value(site.data).shape[0], result(norm, 0)
    is_one_image = norm in known_norms and site.data is norm.args[0] and isinstance(batch, int) and batch == 1
    return [Link(InferenceBatchnorm(), y)] if y and is_one_image else []


def _is_image(node: Node, like: Node) -> bool:
    tensor, other = value(node), value(like)
    return bool(getattr(tensor, "ndim", None) == other.ndim and tensor.dtype == other.dtype)
