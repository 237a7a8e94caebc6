"""Making a bundle for a workload: measuring what is missing, and putting the file in place."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hipfind.engine.engine import Engine
from hipfind.engine.errors import ErrorDetails
from hipfind.engine.models import FindTerms
from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.files import keep_mode
from hipfind.perfdb.db.peeking import is_bundle
from hipfind.perfdb.results.counting import count
from hipfind.perfdb.results.families import Families
from hipfind.perfdb.results.rows import device_key
from hipfind.perfdb.transfer.bundling import BundleReport, write_bundle
from hipfind.solvers.families import Family, NoVariantError, at_other_batch
from hipfind.solvers.find import torch_version
from hipfind.solvers.problem import Problem

_log = logging.getLogger(__name__)


def make_bundle(
    engine: Engine,
    problems: Sequence[Problem],
    path: Path,
    more_code: Mapping[str, bytes],
    families: Collection[str] = (),
) -> BundleReport:
    """It replaces an earlier bundle, and no other file. `more_code` goes in beside the winners' own.

    The problems' families go in too, and those that `families` names.
    """
    if path.exists() and not is_bundle(path.absolute()):
        raise HipfindError(f"{path} exists and is not a bundle, so it was left as it is: name another file")
    devices = [known.device for known in engine.store.devices() if known.device]
    if engine.measurer:
        unanswered = {problem.network_config for problem in problems}
        for device in devices:
            for history in engine.store.histories(problems, device_key(device)):
                counted = count(history, device, compiler=None)
                if counted.servable or counted.fallbacks:
                    unanswered.discard(history.problem.network_config)
        begun = engine.finds.begin_batch(sorted(unanswered), FindTerms(baseline=torch_version() is not None))
        for result in map(engine.finds.finish_entry, begun):
            if isinstance(result, ErrorDetails):
                _log.warning("%s", result.detail)
        _find_families(engine, problems)
    families = sorted({*families, *_stored_families(engine, problems, devices)})
    try:
        with tempfile.TemporaryDirectory(prefix=".hipfind-", dir=path.parent) as folder:
            report = write_bundle(engine.store, problems, devices, Path(folder, "bundle"), more_code, families)
            if not (report.problems or report.families):
                raise HipfindError(f"{engine.database.name} has no winner for any of the problems: tune them first")
            if engine.database.path:
                keep_mode(engine.database.path, Path(folder, "bundle"))
            Path(folder, "bundle").replace(path)
    except OSError as error:
        raise HipfindError(f"cannot write {path}: {error.strerror}") from None
    return report


def _find_families(engine: Engine, problems: Sequence[Problem]) -> None:
    """Of the problems that have results on the engine's own device. The others' results came from other machines."""
    assert engine.measurer
    measured = set(engine.store.network_configs(device_key(engine.measurer.device)))
    wanted = [problem for problem in problems if problem.network_config in measured and Family.of(problem)]
    wanted = _with_other_batches(wanted)
    for problem in wanted:
        engine.families.prefetch(problem)
    for problem in wanted:
        try:
            engine.families.find(problem)
        except NoVariantError as error:
            _log.warning("the bundle lacks the family of %s: %s", problem.network_config, error)


def _with_other_batches(problems: Sequence[Problem]) -> list[Problem]:
    return [*problems, *filter(None, map(at_other_batch, problems))]


def _stored_families(engine: Engine, problems: Sequence[Problem], devices: Sequence[Device]) -> set[str]:
    keys = {family.key for problem in _with_other_batches(problems) if (family := Family.of(problem))}
    return keys & {entry.family for device in devices for entry in Families(engine.database).all(device)}
