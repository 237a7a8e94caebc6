"""Deciding whether a run was right.

Outputs are compared with the reference at a selection, which is all of a small output. A pass on the device then looks
at every element for suspects: a NaN, an element that was not written, or a large difference from the agreed result,
which is the first that passed. The reference is asked about those elements too, so no result is called wrong merely
because it differs from another.
"""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from hipfind.kernels.errors import OutOfMemoryError
from hipfind.solvers.common.reference import HardData, Reference
from hipfind.solvers.find.data_set import DataSet, hard_views, plain_views, select
from hipfind.solvers.find.device_kernels import Audit, rounding
from hipfind.solvers.find.device_tensors import DeviceTensors
from hipfind.solvers.find.messages import Agreement, Digests, Verdict

_HARD_SHARE = 0.25
"""Of the plain data's budget for the reference, what each set of hard data gets."""
_MOST_SUSPECTS = 4


class Verifier:
    """Judges the runs of one problem."""

    def __init__(
        self, tensors: DeviceTensors, reference: Reference, scalars: Mapping[str, float], seed: int, share: float = 1.0
    ) -> None:
        """The reference gets that `share` of its usual budget."""
        self.tensors, self._share = tensors, share
        random = np.random.default_rng(seed % 2**64)
        views = plain_views(tensors, reference, seed)
        selections = {
            name: select(reference, name, each.lengths, random, share) for name, each in tensors.outputs.items()
        }
        self.plain = DataSet(tensors, reference, views, scalars, selections)
        self._hard = [
            (data, self._hard_set(data, number, reference, random))
            for number, data in enumerate(reference.hard_data(random))
        ]
        self._trouble_spots: dict[tuple[str, int], None] = {}
        self._token = ""
        self._agreed: dict[str, int] = {}
        with suppress(OutOfMemoryError):  # the rest of the check needs no copy
            for name in tensors.outputs:
                self._agreed[name] = tensors.allocate_copy(name)

    def _hard_set(self, data: HardData, number: int, reference: Reference, random: np.random.Generator) -> DataSet:
        reference, tensors = data.reference or reference, self.tensors
        selections = {
            name: data.selections.get(name)
            or select(reference, name, tensor.lengths, random, self._share * _HARD_SHARE)
            for name, tensor in tensors.outputs.items()
        }
        scalars = data.scalars_for(self.plain.scalars, random)
        return DataSet(tensors, reference, hard_views(tensors, self.plain.views, data, number), scalars, selections)

    def hard_for(self, scalars: Collection[str]) -> list[tuple[str, DataSet]]:
        """The sets of hard data, with their names, for an invoker that takes those scalars."""
        return [(data.name, made) for data, made in self._hard if data.needs in (None, *scalars)]

    @property
    def agreement(self) -> Agreement:
        is_sampled = any(map(self.plain.is_sampled, self.tensors.outputs))
        return Agreement(self._token, tuple(self._trouble_spots), is_sampled)

    def recall(self, trouble_spots: Iterable[tuple[str, int]]) -> None:
        self._trouble_spots.update(dict.fromkeys(trouble_spots))

    def judge(self) -> Verdict:
        """Judges a run on the plain data. If there is no agreed result yet and it passes, it becomes that."""
        audits = self.tensors.audit(self._agreed, keep=not self._token)
        if wrong := damage(audits):
            return Verdict(wrong, damaged=True)
        wrong, max_error = self._against_reference(self.plain, audits)
        overturned = False
        for name, offset in () if wrong else (*self._trouble_spots, *self._differing(audits)):
            probe = self.plain.element(name, offset)
            wrong = wrong or probe.mismatch(self.tensors.read(name, probe.selection))
            if self._token and not self._is_agreed_right(name, offset):
                self._trouble_spots[name, offset] = None
                overturned = True
        if overturned:
            self._token = ""
            if not wrong:
                self.tensors.audit(self._agreed, keep=True)
        if not wrong and not self._token:
            self._token = uuid.uuid4().hex
        digests = {name: audits[name].digest for name in self.tensors.outputs}
        return Verdict(wrong, max_error, digests, overturned=overturned, agreement=self.agreement)

    def judge_hard(self, data: DataSet) -> Verdict:
        audits = self.tensors.audit()
        if wrong := damage(audits):
            return Verdict(wrong, damaged=True)
        return Verdict(self._against_reference(data, audits)[0])

    def watch_launch(self, digests: Digests | None) -> None:
        """Queues a look at what a timed launch wrote, for `judge_launches`."""
        self.tensors.queue_output_audit(self._agreed if digests is None and self._token else {})

    def judge_launches(self, digests: Digests | None) -> str | None:
        """What was wrong with the launches that were watched. Their outputs are gone, so it goes by the audits."""
        for audits in self.tensors.output_audits():
            for name, audit in audits.items():
                if wrong := damage({name: audit}) or self._launch_fault(name, audit):
                    return wrong
                if digests is not None and audit.digest != digests[name]:
                    return f"it claims to be deterministic, but {name} has other bits than on its first launch"
        return None

    def _launch_fault(self, name: str, audit: Audit) -> str | None:
        if name in self.plain.followers:  # what it follows is gone, and may differ from the agreed result
            return f"{name} has a NaN, or was not written" if audit.unwritten.elements else None
        if audit.unwritten.elements and rounding(self.tensors.outputs[name].dtype):
            probe = self.plain.element(name, audit.unwritten.last_offset)
            if wrong := probe.mismatch(np.full_like(probe.values, np.nan)):
                return wrong
        for size, offset in audit.differences[:1]:
            # Two right results may err to opposite sides.
            if size > self.plain.probes[name].tolerance and size > 2 * self.plain.element(name, offset).allowed.item():
                return f"{name} is off by {size:.3g} at offset {offset}, against the result that passed"
        return None

    def _against_reference(self, data: DataSet, audits: Mapping[str, Audit]) -> tuple[str | None, float]:
        """What is wrong in the selections or with an element that looks unwritten, and the largest error."""
        max_error = 0.0
        data.follow_outputs()
        for name, probe in data.probes.items():
            got = self.tensors.read(name, probe.selection)
            max_error, wrong = max(max_error, probe.error(got)), probe.mismatch(got)
            if not wrong and audits[name].unwritten.elements and data.is_sampled(name):
                suspect = data.element(name, audits[name].unwritten.last_offset)
                wrong = suspect.mismatch(self.tensors.read(name, suspect.selection))
            if wrong:
                return wrong, max_error
        return None, max_error

    def _differing(self, audits: Mapping[str, Audit]) -> Iterator[tuple[str, int]]:
        for name, probe in self.plain.probes.items():
            differences = audits[name].differences[:_MOST_SUSPECTS] if self.plain.is_sampled(name) else []
            yield from ((name, offset) for size, offset in differences if size > probe.tolerance)

    def _is_agreed_right(self, name: str, offset: int) -> bool:
        if name not in self._agreed or name in self.plain.followers:
            return True
        probe = self.plain.element(name, offset)
        return not probe.mismatch(self.tensors.read(name, probe.selection, self._agreed[name]))


def damage(audits: Mapping[str, Audit]) -> str | None:
    """Where a run wrote although it must not, or None."""
    for name, audit in audits.items():
        if audit.stray.elements:
            return "it wrote outside {}: {} elements, the last at offset {}".format(name, *audit.stray)
        if audit.changed.elements:
            return "it changed the input {}: {} elements, the last at offset {}".format(name, *audit.changed)
    return None
