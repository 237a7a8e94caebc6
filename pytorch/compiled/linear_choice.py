"""Which of a graph's Linear layers are taken: the promising ones, and others once they are known to win."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from hipfind.torch.compiled import rivalry
from hipfind.torch.compiled.nodes import value
from hipfind.torch.compiled.offers import Offer, bytes_of
from hipfind.torch.dispatch import native, tally
from hipfind.torch.dispatch.calls import route_of
from hipfind.torch.dispatch.route import Route
from hipfind.torch.dispatch.router import Router
from hipfind.torch.operations.binding import Sizes
from hipfind.torch.operations.flags import Flags
from hipfind.torch.operations.forms import NoProblemError
from hipfind.torch.session import Session

LEAST_PROMISING_BYTES = 2**22
"""Of a layer's result. From this size on, the device's time hides what our operation costs the host."""
MOST_PRODUCTS_PER_ELEMENT = 160
"""Multiply-adds for each element of x, y and the residual. With fewer, a 16-bit layer waits for memory on an H100 or an
MI300X, so the vendor's product has no lead, and one pass less is a gain even where it saves no kernel."""


def is_promising(offer: Offer) -> bool:
    """Whether it is taken untuned, as a convolution is. PyTorch's operators then make about Inductor's passes."""
    is_large = not offer.is_symbolic and bytes_of(offer.call) >= LEAST_PROMISING_BYTES
    return is_large and (offer.saves_a_kernel or _waits_for_memory(offer)) and not native.why_missing


def _waits_for_memory(offer: Offer) -> bool:
    w = value(offer.call.args[1])
    outputs, inputs = w.shape
    return bool(w.element_size() == 2 and inputs * outputs <= MOST_PRODUCTS_PER_ELEMENT * (inputs + 2 * outputs))


def winning_linears(session: Session, offers: list[Offer], wait: bool) -> set[Node]:
    """The calls of the offers that win. With `wait`, all are measured first.

    With symbolic sizes nothing is known of the next call, which might pay for our operation and then run PyTorch's.
    """
    problems: dict[Router, dict[Offer, tuple[Route, Sizes]]] = defaultdict(dict)
    winning = set()
    with unset_fake_temporarily():
        for offer in (offer for offer in offers if not offer.is_symbolic):
            with suppress(NoProblemError):
                router, part = session.router(offer.device), offer.part()
                problems[router][offer] = route_of(router, offer.binding, part, Flags.now()), part.sizes
        for router, of_offers in problems.items():
            router.look_up(list(of_offers.values()))
            # A job times PyTorch on its own calls, and has none of these yet. So the tuner gives a winner its baseline.
            router.expect([(it, sizes) for it, sizes in of_offers.values() if wait or sizes in it.settled], wait=True)
            with tally.changed:
                winning |= {offer.call for offer, problem in of_offers.items() if _wins(offer, *problem)}
    return winning


def _wins(offer: Offer, route: Route, sizes: Sizes) -> bool:
    """A layer without a winner is left pending, and not tuned beside a job whose graph could not use the result."""
    if rivalry.linear_wins(route, sizes, offer.saves_a_kernel):
        return True
    size = route.size(sizes)
    if size.winner:
        size.declined = "hipfind has no clear lead over the vendor's library with Inductor's steps"
    else:
        size.is_expected = size.was_untuned_in_a_compile = True
    return False
