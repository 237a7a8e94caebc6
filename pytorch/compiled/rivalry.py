"""Whether a layer is better left to Inductor, and how a graph that took the wrong layers comes to be compiled again.

By default a compile waits for no find. It takes every layer that is not known to lose, and Inductor caches that graph.
A job that then learns of losses changes the *generation*, which is part of the cache's key, so the next process
compiles with what is known.

Most Linear layers are the other way round, since the vendor's matrix products are at their best: unless one is large
and saves a kernel, it is taken only once it is known to win.
"""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Iterable
from contextlib import suppress
from math import prod

from hipfind.kernels.cache import CodeCache
from hipfind.perfdb.db.peeking import summary_of_results
from hipfind.torch.dispatch import native
from hipfind.torch.dispatch.route import Route
from hipfind.torch.operations.binding import Part, Sizes
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning.messages import StoredBaseline

_LAUNCH_US = 1.5
"""What one more small kernel adds to a graph's time."""
_NORM_SHARE_OF_BANDWIDTH = 0.8
"""What Inductor's reductions are assumed to reach."""
_SHORT_ROWS_SHARE_OF_BANDWIDTH = 0.4
"""And its norms over short rows. On an H200, those over 96 elements reached 20 to 45%, and ours 75%."""
_POOLING_SHARE_OF_BANDWIDTH = 0.7
"""And its poolings."""
_INDEXED_POOLING_SHARE_OF_BANDWIDTH = 0.3
"""And a max pooling with its backward pass. On an H100, ResNet's reached 45% forward and 12% backward."""
_BRIEF_US = 6.0
"""A pooling that is over sooner stays ours: Inductor's could gain little, and would part a sequence in two."""
_TOLERATED_LOSS = 0.02
"""Of the time of all the compiled layers. Less is not worth another compile."""
_LEAST_LINEAR_LEAD = 0.05
"""Inductor's time is partly an estimate, so a Linear layer must be faster by this share of it."""
_HOST_CALL_US = 20.0
"""What a layer is assumed to cost the host. A kernel that is over sooner gains nothing, unless it saves a launch."""


def is_short_row(elements: int) -> bool:
    """Whether Inductor's norm is slow on such rows, each of which it pads to a power of two."""
    return elements < 128 and elements.bit_count() > 1


def inductor_us(route: Route, sizes: Sizes) -> float | None:
    """An estimate from PyTorch's measured time and the memory's bandwidth. None until PyTorch has been timed."""
    size, part = route.sizes.get(sizes), route.part
    if not (size and size.baseline):
        return None
    tensor_us = _output_us(route, sizes)
    residual = bool(part.fields.get("residual"))
    if part.operation == "pooling":
        x = part.tensors["x"]
        moved_us = tensor_us * (1 + x.elements / part.tensors["y"].elements)
        share = _INDEXED_POOLING_SHARE_OF_BANDWIDTH if "indices" in part.operands else _POOLING_SHARE_OF_BANDWIDTH
        return min(size.baseline.time_us, max(moved_us / share + _LAUNCH_US, _BRIEF_US))
    if "axes" in part.fields and part.direction == "forward":  # one launch, which reads contiguous rows only once
        x = part.tensors["x"]
        is_along_memory = any(x.strides[axis] == 1 for axis in part.fields["axes"])
        is_short = is_along_memory and is_short_row(prod(x.lengths[axis] for axis in part.fields["axes"]))
        share = _SHORT_ROWS_SHARE_OF_BANDWIDTH if is_short else _NORM_SHARE_OF_BANDWIDTH
        return min(size.baseline.time_us, (3 - is_along_memory + residual) * tensor_us / share + _LAUNCH_US)
    if "w" not in part.tensors:  # it reads its inputs once to sum them, and again to write the result
        tensors = 5 if part.direction == "backward" else 3 + residual
        return min(size.baseline.time_us, tensors * tensor_us / _NORM_SHARE_OF_BANDWIDTH + 3 * _LAUNCH_US)
    return _product_us(route, sizes, size.baseline)


def _product_us(route: Route, sizes: Sizes, baseline: StoredBaseline) -> float:
    """Inductor calls the vendor's convolution or matrix product, with one pass before it and one after it."""
    part, y_us = route.part, _output_us(route, sizes)
    x_us = y_us * part.tensors["x"].elements / part.tensors["y"].elements
    stores = {step.name: step for step in part.stores}
    residual, pooling = "residual" in stores, stores.get("max_pool")
    summed_tensors = ("statistics" in stores) + 2 * ("norm_sums" in stores)
    sums_us = y_us * (2 if "glu" in stores else prod(getattr(pooling, "strides", ())))
    store_passes = len(stores) - ({"scale", "bias"} <= stores.keys())
    eager_us = len(part.loads) * (2 * x_us + _LAUNCH_US) + store_passes * (2 * sums_us + _LAUNCH_US) + residual * y_us
    total_us = baseline.bare_time_us or max(baseline.time_us - eager_us, baseline.time_us / 3)
    total_us += 2 * x_us + _LAUNCH_US if part.loads else 0.0
    # Steps that only scale and shift cost it nothing, since it adds them to whatever reads the result.
    if pooling:
        total_us += (sums_us + y_us) / _POOLING_SHARE_OF_BANDWIDTH + _LAUNCH_US
    elif stores.keys() & {"residual", "glu", "activation", "mask"}:
        total_us += sums_us + (1 + residual + ("mask" in stores)) * y_us + _LAUNCH_US
    return total_us + summed_tensors * y_us / _NORM_SHARE_OF_BANDWIDTH + bool(summed_tensors) * 2 * _LAUNCH_US


def loss_us(route: Route, sizes: Sizes, feeds_a_layer: bool = False) -> float:
    """By how much a call of our operation is known to be slower than Inductor's code.

    If it feeds a layer of ours, Inductor has no kernel of its own to which it could add a scale or a bias for free.
    """
    size, theirs_us = route.sizes.get(sizes), inductor_us(route, sizes)
    if not (size and size.winner and size.baseline and theirs_us and route.terms.compares):
        return 0.0
    if route.choose(sizes) is None:  # PyTorch's own operators, which Inductor would run with less of the host's time
        return max(size.baseline.time_us - theirs_us, _LAUNCH_US)
    only_scales_and_shifts = {step.name for step in route.part.stores} <= {"scale", "bias", "batchnorm"}
    if feeds_a_layer and route.part.operation == "conv" and route.part.stores and only_scales_and_shifts:
        theirs_us += 2 * _output_us(route, sizes) + _LAUNCH_US
    return max((size.winner.time_us or 0.0) - theirs_us, _LAUNCH_US * _reads_y_again(route.part, size.winner.solver))


def _reads_y_again(part: Part, solver: str) -> bool:
    """Whether its sums or its pooling are a pass of their own, at which a norm, a mean or a pooling is better.

    A group norm's statistics still pay, since they let the next layer apply that norm as it loads.
    """
    step = part.stores[-1] if part.stores else None
    if not step or step.name not in ("statistics", "norm_sums", "max_pool") or part.loads:
        return False
    from hipfind.solvers.steps import Statistics  # eager mode never loads the solvers
    from hipfind.solvers.steps.then_epilogue import ID_SUFFIX

    return solver.endswith(ID_SUFFIX) and step != Statistics("image")


def linear_wins(route: Route, sizes: Sizes, saves_a_kernel: bool) -> bool:
    """Whether a Linear layer's measured winner beats Inductor, and the native dispatcher is there to launch it."""
    size, theirs_us = route.sizes.get(sizes), inductor_us(route, sizes)
    ours_us = size and size.winner and size.winner.time_us
    if not (ours_us and theirs_us and route.choose(sizes)) or native.why_missing:
        return False
    if not saves_a_kernel:  # the launch, and one read and one write of the result, are another kernel's
        theirs_us -= 2 * _output_us(route, sizes) + _LAUNCH_US
    return ours_us < (1 - _LEAST_LINEAR_LEAD) * theirs_us and (saves_a_kernel or ours_us > _HOST_CALL_US)


def _output_us(route: Route, sizes: Sizes) -> float:
    """The time to read or write the result once."""
    part = route.part
    output = part.tensors["x"] if part.direction == "backward_data" else part.tensors.get("y") or part.tensors["x"]
    return float(output.elements * output.dtype.itemsize * route.us_per_byte * prod(sizes) / prod(part.sizes))


def generation(settings: TorchSettings) -> str:
    """It also changes when a Linear layer is tuned, which may happen outside any job."""
    linears = None if settings.url else summary_of_results(settings.db, "linear")
    return f"{(CodeCache().get(_entry(settings)) or b'').decode()} {linears}"


def next_generation(settings: TorchSettings) -> None:
    with suppress(OSError):
        CodeCache().put(_entry(settings), uuid.uuid4().hex.encode())


def review(settings: TorchSettings, routes: Iterable[Route]) -> None:
    """Starts a new generation if the compiled layers that have run would be faster with Inductor.

    So it does if a layer that a graph passed over for lack of a kernel, as in another layout, has been given one.
    """
    total_us = lost_us = 0.0
    has_news = False
    for route in routes:
        has_fixed_sizes = route.size_count <= len(route.settled)
        for sizes in route.settled if route.is_compiled and has_fixed_sizes else ():
            size = route.sizes[sizes]
            total_us += size.calls * ((size.winner and size.winner.time_us) or 0.0)
            lost_us += size.calls * loss_us(route, sizes)
            has_news |= size.was_untuned_in_a_compile and not size.calls
    if has_news or lost_us > _TOLERATED_LOSS * total_us:
        next_generation(settings)


def _entry(settings: TorchSettings) -> str:
    return hashlib.sha256(f"generation of {settings.name}".encode()).hexdigest()
