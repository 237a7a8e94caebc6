"""The saved invoker: a zip archive of its launches, its code objects and a note of where it is from."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from pydantic import BaseModel, ConfigDict, Field

from hipfind.kernels import invoker as plain
from hipfind.kernels.errors import HipfindError

_PLAN_FILE = "invoker.json"
_PROVENANCE_FILE = "provenance.json"

FetchCode = Callable[[str], bytes]
"""Gives a code object by its id."""


@cache
def _this_release() -> str | None:
    try:
        return version("hipfind")
    except PackageNotFoundError:  # run from a source tree
        return None


class Provenance(BaseModel):
    """Where an invoker is from. What is not known is None."""

    model_config = ConfigDict(frozen=True)

    network_config: str | None = None
    solver: str | None = None
    release: str | None = Field(default_factory=_this_release)


def pack(plan: plain.InvokerPlan, fetch_code: FetchCode, provenance: Provenance) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_PLAN_FILE, plan.model_dump_json(indent=1))
        archive.writestr(_PROVENANCE_FILE, provenance.model_dump_json(indent=1))
        for code_id in plan.code_ids:
            archive.writestr(code_id, fetch_code(code_id))
    return packed.getvalue()


def unpack(packed: bytes, name: object) -> tuple[plain.InvokerPlan, FetchCode, Provenance]:
    """`name` is what an error calls the bytes."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            files = {file: archive.read(file) for file in archive.namelist()}
        plan = plain.InvokerPlan.model_validate_json(files[_PLAN_FILE])
        codes = {code_id: files[code_id] for code_id in plan.code_ids}
        note = files.get(_PROVENANCE_FILE)
        provenance = Provenance.model_validate_json(note) if note else Provenance(release=None)
    except Exception as error:  # zipfile and its decompressors raise a dozen kinds, OSError among them
        raise HipfindError(f"{name} is damaged, or is not an invoker that this version reads: {error}") from error
    return plan, codes.__getitem__, provenance
