"""Which of a graph's offers may beat Inductor, by what has been measured."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from hipfind.torch.compiled import rivalry
from hipfind.torch.compiled.layouts import laid_out
from hipfind.torch.compiled.linear_choice import is_promising, winning_linears
from hipfind.torch.compiled.offers import Offer, Taken, with_their_needs
from hipfind.torch.compiled.storing import final_readers
from hipfind.torch.dispatch.calls import route_of
from hipfind.torch.dispatch.route import Route
from hipfind.torch.dispatch.router import Router
from hipfind.torch.operations.binding import Sizes
from hipfind.torch.operations.flags import Flags
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.session import Session


def worth_taking(session: Session, offers: list[Offer]) -> Taken:
    """Starts the finds of all the graph's problems. Where sizes are symbolic, each call decides for itself instead."""
    unproven = [offer for offer in offers if offer.is_linear and session.settings.baseline and not is_promising(offer)]
    linears = winning_linears(session, unproven, wait=_waits_for_finds(session))
    lost = {offer for offer in unproven if offer.call not in linears}
    offers = [offer for offer in offers if offer not in unproven and lost.isdisjoint(offer.needs)]
    taken = set(linears)
    untuned: set[Node] = set()
    feeding = {offer.call for offer in offers if _feeds_a_layer(offer)}
    problems: dict[Router, dict[Node, tuple[Route, Sizes]]] = defaultdict(dict)
    with unset_fake_temporarily():
        for offer in offers:
            if offer.is_symbolic:
                taken.add(offer.call)
            if not offer.is_symbolic or session.settings.mode == "hybrid":
                with suppress(NoProblemError):
                    router, part = session.router(offer.device), offer.part()
                    problems[router][offer.call] = route_of(router, offer.binding, part, Flags.now()), part.sizes
        for router, of_calls in problems.items():
            router.expect(list(of_calls.values()), wait=_waits_for_finds(session))
            taken |= {call for call, problem in of_calls.items() if _may_win(router, *problem, call in feeding)}
            untuned |= {call for call, (route, sizes) in of_calls.items() if not route.candidate(sizes)}
    return Taken(with_their_needs(offers, taken) | linears, untuned)


def _waits_for_finds(session: Session) -> bool:
    """A captured graph keeps the kernels that ran at its capture, so those are worth waiting for."""
    return bool(session.settings.mode == "hybrid" or config.triton.cudagraphs)


def _feeds_a_layer(offer: Offer) -> bool:
    """Whether another offer reads its result."""
    return any(reader.target is laid_out for end in offer.replacements for reader in final_readers(end))


def _may_win(router: Router, route: Route, sizes: Sizes, feeds_a_layer: bool) -> bool:
    if route.refusal:
        return False
    if route.candidate(sizes) is None:
        route.size(sizes).was_untuned_in_a_compile = True
        if route.failure:
            rivalry.next_generation(router.settings)  # this graph must not outlast the failure
        must_fail = router.settings.strict and route.part.operation != "linear"  # which the vendor is free to keep
        return must_fail or (router.may_find and not route.failure)
    loss_us = rivalry.loss_us(route, sizes, feeds_a_layer)
    if route.choose(sizes) and loss_us:
        route.size(sizes).declined = "Inductor is faster, since it fuses the element-wise steps elsewhere"
    return not loss_us
