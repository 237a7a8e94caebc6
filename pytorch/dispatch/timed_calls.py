"""Turning the job's own timed calls of PyTorch into the baseline of a problem or of a family's variant."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from hipfind.torch.dispatch.launching import Kernel
from hipfind.torch.dispatch.route import SAMPLES, Route, Size
from hipfind.torch.dispatch.timing import Sample
from hipfind.torch.operations.binding import Sizes
from hipfind.torch.tuning.messages import OwnBaseline, StoredBaseline, VariantBaseline


class TimedCall(NamedTuple):
    sample: Sample
    route: Route
    sizes: Sizes
    target: Size | Kernel
    """What PyTorch is being compared with."""

    def record(self) -> OwnBaseline | VariantBaseline | None:
        """The sample must be ready. If it completes a baseline, this returns the message for the tuner."""
        sample, route, sizes, target = self
        if isinstance(target, Size):
            target.samples_us.append(sample.device_us)
            if len(target.samples_us) == SAMPLES:  # the least, since the first may have loaded PyTorch's kernel
                bare_us = target.baseline and target.baseline.bare_time_us
                target.baseline = StoredBaseline(min(target.samples_us), bare_us, route.terms.library)
                route.is_changed = True
                return OwnBaseline(route.number, sizes, target.baseline.time_us)
        elif target.pytorch_us is None:
            target.samples_us.append(max(sample.device_us, sample.host_us) / target.scale(sizes))
            if len(target.samples_us) == SAMPLES:
                target.pytorch_us = median(target.samples_us)
                route.weigh_variants()
                return VariantBaseline(route.number, target.id, target.pytorch_us)
        return None
