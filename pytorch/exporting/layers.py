"""Which of an exported graph's layers hipfind takes, and the kernels that each takes along."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from hipfind.torch.compiled import ops, rivalry
from hipfind.torch.compiled.constants import constant_nodes
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.linear_choice import winning_linears
from hipfind.torch.compiled.nodes import arguments, value
from hipfind.torch.compiled.offers import Offer, call_of, part_of, with_their_needs
from hipfind.torch.dispatch import tally
from hipfind.torch.dispatch.calls import route_of
from hipfind.torch.dispatch.launching import Kernel
from hipfind.torch.dispatch.route import Patience, Route
from hipfind.torch.dispatch.router import Router
from hipfind.torch.operations.binding import Sizes
from hipfind.torch.operations.flags import Flags
from hipfind.torch.operations.forms import NoProblemError, blank
from hipfind.torch.session import Session
from hipfind.torch.tuning.messages import REACH, Want

_VENDOR_CALL_US = 12.0
"""What a call of the vendor's library is assumed to cost the host. A kernel that is over sooner cannot lose to it."""


@dataclass(frozen=True)
class _Case:
    """One problem of a layer."""

    route: Route
    sizes: Sizes

    @property
    def lacks_variant(self) -> bool:
        variant = self.route.variant(self.sizes)
        return not self.route.refusal and (variant is None or variant.distance(self.sizes) > REACH)


class ExportedLayer:
    """A call of one of hipfind's operations. Making one may raise NoProblemError."""

    def __init__(self, session: Session, x: Tensor, operation: Any, given: Sequence[Any]) -> None:
        """`x` is the traced tensor, and `given` has the operation's arguments at the example's sizes."""
        self._operation = operation
        self._given = dict(zip((each.name for each in operation._schema.arguments), given, strict=True))
        self.router = session.router(x.device)
        self.is_dynamic = not all(isinstance(length, int) for length in x.shape)
        self.call = call_of(operation, given, x.device)
        self.example = self._case()
        self.cases = [self.example]
        if not isinstance(x.shape[0], int):  # a batch of 1 has a family of its own
            with suppress(NoProblemError):
                self.cases.append(self._case(batch=1))

    @property
    def winner(self) -> Kernel | None:
        size = self.example.route.sizes.get(self.example.sizes)
        return size.winner if size else None

    @property
    def needs_copies(self) -> bool:
        """Whether its kernels take a copy of an operand or a filled tensor, which only PyTorch's hooks can make."""
        return any(each.copy_of is not None or each.constant is not None for each in self.call.new_tensors)

    @property
    def variants(self) -> list[Kernel]:
        """Those that some call may need."""
        if self.is_dynamic:
            return [variant for case in self.cases for variant in case.route.variants]
        variant = None if self.winner else self.example.route.variant(self.example.sizes)
        return [variant] if variant else []

    @property
    def is_worth_taking(self) -> bool:
        route, sizes = self.example.route, self.example.sizes
        if (kernel := route.candidate(sizes)) is None:
            return False
        is_brief = self.router.device.type != "cpu" and (kernel.time_at(sizes) or _VENDOR_CALL_US) < _VENDOR_CALL_US
        return is_brief or bool(route.choose(sizes) and not rivalry.loss_us(route, sizes))

    def _case(self, batch: int | None = None) -> _Case:
        def at_batch(tensor: Tensor) -> Any:
            lengths = (batch or tensor.shape[0], *tensor.shape[1:])
            return blank(lengths, tensor.dtype, given.get("channels_last", False)) if tensor.dim() > 1 else tensor

        given = dict(self._given)
        with unset_fake_temporarily():
            for name in ("x", "residual", "terms") if batch else ():
                given |= {name: tree_map_only(Tensor, at_batch, given[name])} if name in given else {}
        part = part_of(self._operation, list(given.values()), self.router.device)
        return _Case(route_of(self.router, ops.BINDINGS[self._operation], part, Flags.now()), part.sizes)


def tune_and_choose(session: Session, offers: list[Offer]) -> set[Node]:
    """Waits for the finds of the offers that a package can hold, and returns the calls of those that win."""
    constants = constant_nodes(offers[0].call.graph) if offers else set()
    offers = list(filter(_can_be_packaged, offers))
    unproven = [offer for offer in offers if offer.is_linear and session.settings.baseline]
    layers: dict[Node, ExportedLayer] = {}
    for offer in (offer for offer in offers if offer not in unproven):
        if (call := offer.call).target in ops.CONVS:
            call.update_arg(list(arguments(call)).index("constant_weights"), call.args[1] in constants)
        with suppress(NoProblemError):
            if not (layer := ExportedLayer(session, value(call.args[0]), *offer.example_call())).needs_copies:
                layers[call] = layer
    with unset_fake_temporarily():
        for router in {layer.router for layer in layers.values()}:
            tune(router, [layer for layer in layers.values() if layer.router is router])
    linears = winning_linears(session, unproven, wait=True)
    with tally.changed:
        winning = linears | {call for call, layer in layers.items() if layer.is_worth_taking}
    return with_their_needs(offers, winning)


def tune(router: Router, layers: list[ExportedLayer]) -> None:
    router.expect([(layer.example.route, layer.example.sizes) for layer in layers], wait=True)
    with tally.changed:
        cases = [case for layer in layers if layer.is_dynamic and layer.is_worth_taking for case in layer.cases]
        cases += [layer.example for layer in layers if not layer.example.route.candidate(layer.example.sizes)]
    router.look_up([(case.route, case.sizes) for case in cases])
    with tally.changed:
        findable = [case for case in cases if router.may_find or case.route.patience is Patience.A_VARIANT]
        wants = [Want(case.route.number, case.sizes, is_family=True) for case in findable if case.lacks_variant]
    if wants:
        router.hurry(list({want.key: want for want in wants}.values()))


def _can_be_packaged(offer: Offer) -> bool:
    """Any layer of an inference, if its sizes are fixed.

    With open sizes a call may find no kernel, so it must be one that package.hpp can run through PyTorch: a
    convolution, a Linear layer, or a group norm whose statistics nothing reads. Its channels must be fixed.
    """
    if offer.call.target not in (*ops.CONVS, ops.linear, ops.norm, ops.shifted_norm, ops.row_norm, ops.pool):
        return False
    call = arguments(offer.call)
    if offer.is_linear and not example(value(call["w"])).is_contiguous():
        return False
    if not offer.is_symbolic:
        return True
    is_group_norm = offer.call.target is ops.norm and call["groups"] and len(offer.replacements) == 1
    if not (offer.call.target in (ops.conv, ops.linear) or is_group_norm):
        return False
    x, w = value(call["x"]), call.get("w")
    fixed: list[Any] = [x.shape[1], *(value(w).shape if w else ())]
    has_fixed_options = all(isinstance(value(each), Tensor) for each in offer.call.all_input_nodes)
    return has_fixed_options and all(isinstance(length, int) for length in fixed)
