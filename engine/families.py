"""Finding, storing and serving the variants of families, for the engine's own device."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

from hipfind.engine.errors import NotFoundError
from hipfind.engine.measuring import Measurer
from hipfind.engine.queue import stopping
from hipfind.kernels.errors import CompileError, CompilerStoppedError, HipfindError
from hipfind.perfdb.db.claims import open_claims
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.results.families import Families, variants_in
from hipfind.perfdb.results.store import Store
from hipfind.solvers.families import Family, NoVariantError, Variant, sizes_of
from hipfind.solvers.families.choices import contenders
from hipfind.solvers.families.finding import find_variant, ranked_proposals
from hipfind.solvers.families.variant import REACH, Age, winner
from hipfind.solvers.find.messages import VERIFY_PROGRAM
from hipfind.solvers.problem import Problem

__all__ = ["FamilyFinds", "NoVariantError", "Variant"]

_CLAIM_POLL_S = 0.02

_log = logging.getLogger(__name__)


class FamilyFinds:
    """Threads can share it."""

    def __init__(self, store: Store, measurer: Measurer | None) -> None:
        self._store, self._measurer = store, measurer
        self._entries = Families(store.database)
        self._unsaved: dict[str, dict[str, Variant]] = {}
        """By family and id, those that the perf db could not take."""
        self._unsaved_codes: dict[str, bytes] = {}

    def stored(self, family: Family) -> list[Variant]:
        """Those that may run. Where no find could replace them, those of another source or compiler are among them."""
        if self._measurer is None:
            return []
        device = self._measurer.device
        can_replace = device.compiler != "none" and not self._store.database.read_only
        oldest = Age.CURRENT if can_replace else Age.OTHER_SOURCE
        variants = {each.id: each for each in self._read(family) if each.age(device) <= oldest}
        return list((variants | self._unsaved.get(family.key, {})).values())

    def codes(self, variant: Variant) -> dict[str, bytes]:
        """The very bytes that were verified. Raises NotFoundError."""
        codes = {}
        for code_id in variant.code_ids:
            if (code := self._unsaved_codes.get(code_id) or self._store.code(code_id)) is None:
                raise NotFoundError(f"{self._store.database.name} lacks the code object {code_id}")
            codes[code_id] = code
        return codes

    def prefetch(self, problem: Problem, *, fixed: bool = False) -> None:
        """Starts the compiles that `find` will need, and does not wait for them."""
        with suppress(HipfindError):  # the find will meet the same error, and report it
            family, measurer = _family_of(problem), self._compiling()
            proposals = contenders(ranked_proposals(family, problem, measurer.device, fixed))
            measurer.finder.compiler.submit(VERIFY_PROGRAM)
            for each in proposals:
                measurer.finder.compile_ahead(each.plan)

    def find(self, problem: Problem, *, fixed: bool = False) -> Variant:
        """The winner near the problem's size, measured unless it is stored. Raises NoVariantError.

        With `fixed` it is chosen without timing, so that its bits depend only on the problem and the device.
        """
        family, sizes = _family_of(problem), sizes_of(problem)
        try:
            with self._claimed(family):
                known = self.stored(family)
                if variant := winner(filter(self._has_code, known), sizes, fixed):
                    return variant
                verified = {each.invoker_json for each in known}
                measurer = self._compiling()
                merged = variants_in(self._entries.merged(measurer.device, family.key))
                hint = min(merged, key=lambda each: each.distance(sizes), default=None)
                hint = hint if hint and not hint.fixed and hint.distance(sizes) <= REACH else None
                variant, codes = find_variant(measurer.finder, family, problem, fixed, verified, hint)
                self._put(family, variant, codes)
                return variant
        except NoVariantError:
            raise
        except HipfindError as error:
            is_lasting = isinstance(error, CompileError) and not isinstance(error, CompilerStoppedError)
            raise NoVariantError(str(error), passing=not is_lasting) from error

    def save(self, family: Family, variant: Variant) -> None:
        """Stores a changed copy of a variant, such as one with PyTorch's time, in its place."""
        self._put(family, variant, self.codes(variant))

    def _has_code(self, variant: Variant) -> bool:
        with suppress(NotFoundError):
            return bool(self.codes(variant))
        return False

    def _compiling(self) -> Measurer:
        if self._measurer is None:
            raise NoVariantError("there is no device to measure on")
        if self._measurer.device.compiler == "none":
            raise NoVariantError(f"this machine has no compiler for {self._measurer.device.name}")
        return self._measurer

    def _read(self, family: Family) -> list[Variant]:
        assert self._measurer
        return variants_in(self._entries.of(self._measurer.device, family.key))

    def _put(self, family: Family, variant: Variant, codes: Mapping[str, bytes]) -> None:
        assert self._measurer
        device = self._measurer.device
        if not self._store.database.read_only:
            try:
                self._entries.put(device, family.key, variant.id, variant.to_json(), codes)
                self._unsaved.get(family.key, {}).pop(variant.id, None)
                stale = (Age.OTHER_SOURCE, Age.OTHER_VERSION)
                if replaced := [each.id for each in self._read(family) if each.age(device) in stale]:
                    self._entries.remove(device, family.key, replaced)
                return
            except StoreError as error:
                _log.warning("cannot store %s: %s", family.key, error)
        self._unsaved_codes.update(codes)
        self._unsaved.setdefault(family.key, {})[variant.id] = variant

    @contextmanager
    def _claimed(self, family: Family) -> Iterator[None]:
        """Waits while another process or thread is finding the same family."""
        with closing(open_claims(self._store.database)) as claims:
            if self._measurer and not self._store.database.read_only:
                while not claims.take(f"{self._measurer.device.id} family {family.key}"):
                    if self._measurer.queue.is_closed:
                        raise stopping()
                    time.sleep(_CLAIM_POLL_S)
            yield


def _family_of(problem: Problem) -> Family:
    if (family := Family.of(problem)) is None:
        raise NoVariantError("its tensors have gaps or overlaps, so it belongs to no family")
    return family
