"""The saved invoker: a zip archive of its launches, its code objects, their digest and a note of where it is from."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from pydantic import BaseModel, ConfigDict, Field

from hipfind.kernels import invoker as plain
from hipfind.kernels.errors import HipfindError

_PLAN_FILE = "invoker.json"
_PROVENANCE_FILE = "provenance.json"
_DIGEST_FILE = "sha256"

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
    files = {_PLAN_FILE: plan.model_dump_json(indent=1).encode()} | {each: fetch_code(each) for each in plan.code_ids}
    files |= {_DIGEST_FILE: _digest(files.values()), _PROVENANCE_FILE: provenance.model_dump_json(indent=1).encode()}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in files.items():
            archive.writestr(file, content)
    return packed.getvalue()


def unpack(packed: bytes, name: object) -> tuple[plain.InvokerPlan, FetchCode, Provenance]:
    """`name` is what an error calls the bytes."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            files = {file: archive.read(file) for file in archive.namelist()}
        plan = plain.InvokerPlan.model_validate_json(files[_PLAN_FILE])
        codes = {code_id: files[code_id] for code_id in plan.code_ids}
        digest = _digest([files[_PLAN_FILE], *codes.values()])
        if files.get(_DIGEST_FILE, digest) != digest:  # the first releases saved none, and have only the zip's CRCs
            raise ValueError("its launches and code do not match their digest")
        note = files.get(_PROVENANCE_FILE)
        provenance = Provenance.model_validate_json(note) if note else Provenance(release=None)
    except Exception as error:  # zipfile and its decompressors raise a dozen kinds, OSError among them
        raise HipfindError(f"{name} is damaged, or is not an invoker that this version reads: {error}") from error
    return plan, codes.__getitem__, provenance


def _digest(contents: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in contents)).hexdigest().encode()
