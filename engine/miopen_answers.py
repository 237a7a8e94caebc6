"""Finds in the library `miopen`: from imported records, or else predicted from them. Nothing is ever measured."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from hipfind.engine.devices import Devices
from hipfind.engine.models import Answer, CandidateEntry, FindTerms, Rejected
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.lookup import ImportedResult, keys_to_try, look_up
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files
from hipfind.perfdb.miopen.names import MiopenError, device_name
from hipfind.perfdb.miopen.tables import LIBRARY
from hipfind.perfdb.predict.miopen_ranking import RankingLearner, data_state
from hipfind.perfdb.predict.models import Models, Subject
from hipfind.perfdb.predict.siblings import siblings, teachers
from hipfind.perfdb.predict.trees import HOW_TO_INSTALL, has_lightgbm
from hipfind.perfdb.results.demand import Demand
from hipfind.solvers.conv.miopen_key import FIND_KEY, FindKey
from hipfind.solvers.parse import Spelling, parse_problem
from hipfind.solvers.problem import Problem, ProblemError

_NAIVE = {"F": "ConvDirectNaiveConvFwd", "B": "ConvDirectNaiveConvBwd", "W": "ConvDirectNaiveConvWrw"}
_ENOUGH_RECORDS = 50
"""With fewer of its own, a device borrows the model of a sibling that has more."""

Parts = dict[str, Any]
"""Some of an Answer's fields."""


class MiopenAnswers:
    def __init__(self, database: Database, devices: Devices, demand: Demand, background: bool) -> None:
        self._can_predict = has_lightgbm()
        self.models = Models(database, RankingLearner(), background and self._can_predict)
        self._database, self._devices, self._demand = database, devices, demand

    def close(self) -> None:
        self.models.close()

    def device(self, text: str | None, files: Sequence[ImportedFile]) -> str:
        """The short name of the device that a request means: by default the service's own, or the only one imported."""
        text = (text or "auto").strip().lower()
        imported = sorted({file.device for file in files})
        with suppress(MiopenError):
            return device_name(text)
        with suppress(HipfindError):
            return device_name(self._devices.resolve(text).name)
        if len(fitting := [name for name in imported if text in ("auto", name.partition(":")[0])]) == 1:
            return fitting[0]
        known = f"databases were imported for {', '.join(imported)}" if imported else "none was imported yet"
        raise MiopenError(f"MIOpen's databases need an AMD device such as gfx942:304 to be named ({known})")

    def __call__(self, spelling: Spelling, terms: FindTerms) -> Answer:
        if terms.mode == "normal":
            raise MiopenError("hipfind cannot measure MIOpen's solvers: use mode hybrid or fast")
        if terms.deterministic:
            raise MiopenError("MIOpen's databases do not tell which solvers are deterministic")
        problem, keys = _read(spelling)
        with self._database.read() as connection:
            files = imported_files(connection)
            device = self.device(terms.device, files)
            others = siblings(device, {file.device for file in files})
            results = _results(connection, files, device, keys)
            stored = any(result.timing.item.time_us for result in results)
            parts = _stored(results, terms) if stored else _borrowed(connection, files, others, keys, terms)
        own = [file for file in files if file.device == device]
        if not stored and (parts is None or own):
            if self._can_predict:
                parts = self._predicted(files, device, others, keys[0], terms) or parts
            elif parts is None and (own or others):
                parts = _default(keys[0]) | {
                    "note": f"no record for this problem, and a prediction needs {HOW_TO_INSTALL}"
                }
        if parts is None and terms.mode != "fast":
            raise MiopenError(f"no MIOpen find-db was imported for {device} or a device like it: use `hipfind import`")
        parts = parts or _default(keys[0])
        network_config = problem.network_config if problem else problem_row(str(keys[0]), keys[0])["network_config"]
        if problem and own:
            self._demand.count(problem, (network_config, device, LIBRARY), hit=stored)
        return Answer(
            network_config=network_config, device=device, library=LIBRARY, winner=parts["candidates"][0], **parts
        )

    def _predicted(
        self, files: list[ImportedFile], device: str, others: list[str], key: FindKey, terms: FindTerms
    ) -> Parts | None:
        states = {name: data_state(file for file in files if file.device == name) for name in (device, *others)}
        for teacher in teachers(device, {name: state.size for name, state in states.items()}, _ENOUGH_RECORDS):
            ranker = self.models.get(Subject(teacher, key.letter), states[teacher])
            solvers, rejected, unfamiliar = ranker.rank(key, terms.workspace_limit_bytes)
            if solvers:
                note = f"no record for this problem: ranked by a model of {ranker.records} records of {teacher}"
                note += f", a sibling that is borrowed for {device}" if teacher != device else ""
                note += f"; none has {' or '.join(unfamiliar)}, so the ranking is weak" if unfamiliar else ""
                return _unmeasured("predicted", note, solvers, rejected)
        return None


def _read(spelling: Spelling) -> tuple[Problem | None, list[FindKey]]:
    """The problem, if it is valid, and its keys. A key is taken as it is, since some shipped ones are irregular."""
    if isinstance(spelling, str) and FIND_KEY.fullmatch(text := spelling.strip()):
        with suppress(ProblemError):
            return parse_problem(text), [FindKey.read(text)]
        return None, [FindKey.read(text)]
    problem = parse_problem(spelling)
    if not (keys := keys_to_try(problem)):
        raise MiopenError("MIOpen's find-dbs hold convolutions only, in its own types: use the library hipfind")
    return problem, keys


def _results(
    connection: sa.Connection, files: list[ImportedFile], device: str, keys: list[FindKey]
) -> list[ImportedResult]:
    return look_up(ImportedRecords(connection, (file for file in files if file.device == device)), keys)


def _objection(result: ImportedResult, terms: FindTerms) -> str | None:
    item, limit = result.timing.item, terms.workspace_limit_bytes
    if not item.time_us:
        return f"its recorded time of {item.time_ms} is no measurement"
    if limit is not None and item.workspace_bytes > limit:
        return f"it needs {item.workspace_bytes} bytes of workspace, and the limit is {limit}"
    return None


def _stored(results: list[ImportedResult], terms: FindTerms) -> Parts:
    rejected = {result.timing.item.solver: reason for result in results if (reason := _objection(result, terms))}
    candidates = [
        CandidateEntry(
            solver=item.solver,
            config=tuning and tuning.params,
            time_us=item.time_us,
            workspace_bytes=item.workspace_bytes,
            algorithm=item.algorithm,
            origin=f"{file.origin}/{file.name}",
            miopen_version=file.version or None,
            config_origin=tuning and f"{tuning.file.origin}/{tuning.file.name}",
        )
        for (item, file), tuning in results
        if item.solver not in rejected
    ]
    if not candidates:
        reasons = "; ".join(f"{solver}: {reason}" for solver, reason in rejected.items())
        raise MiopenError(f"no solver in MIOpen's record of this problem can be used ({reasons})")
    return {"source": "stored", "candidates": candidates, "rejected": _rejected(rejected)}


def _borrowed(
    connection: sa.Connection, files: list[ImportedFile], others: list[str], keys: list[FindKey], terms: FindTerms
) -> Parts | None:
    """The order in a sibling's record of this very problem."""
    for other in others:
        results = _results(connection, files, other, keys)
        if solvers := [result.timing.item.solver for result in results if not _objection(result, terms)]:
            return _unmeasured("predicted", f"borrowed from the sibling {other}, which has this problem", solvers, {})
    return None


def _default(key: FindKey) -> Parts:
    note = "no imported find-db fits this device and problem, so this is only MIOpen's last resort"
    return _unmeasured("default", note, [_NAIVE[key.letter]], {})


def _unmeasured(source: str, note: str, solvers: list[str], rejected: dict[str, str]) -> Parts:
    candidates = [CandidateEntry(solver=solver) for solver in solvers]
    return {"source": source, "note": note, "candidates": candidates, "rejected": _rejected(rejected)}


def _rejected(reasons: dict[str, str]) -> list[Rejected]:
    return [Rejected(solver=solver, reason=reason) for solver, reason in reasons.items()]
