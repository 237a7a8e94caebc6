"""Files in and out, coverage, and comparing results."""

from __future__ import annotations

import errno
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import anyio
from fastapi import Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field

from hipfind.engine import coverage
from hipfind.engine.models import AnswerModel, RequestModel
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db.location import StoreError
from hipfind.perfdb.miopen.exporting import export_files
from hipfind.perfdb.miopen.importing import FileFacts
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files
from hipfind.perfdb.miopen.names import Backend
from hipfind.perfdb.miopen.removing import delete_file
from hipfind.perfdb.transfer import diff, exchange
from hipfind.perfdb.transfer.files import import_path
from hipfind.perfdb.transfer.reading import ImportReport
from hipfind.service.http.errors import ApiError
from hipfind.service.http.routing import Service, api_router
from hipfind.solvers.spelling.compressed import TooLargeError
from hipfind.solvers.spelling.workload import read_workload

router = api_router("databases")

Library = Literal["hipfind", "miopen"]
Word = Annotated[str, Query(min_length=1, max_length=300, pattern=r"^[^\x00-\x1f]*$")]
MaybeWord = Annotated[str | None, Query(max_length=300, pattern=r"^[^\x00-\x1f]*$")]
REPORT_NAME = "report.json"
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_CHUNK_BYTES = 2**18


class CoverageRequest(RequestModel):
    workload: str
    """Any text that holds problems."""
    device: Annotated[str, Field(max_length=200)] | None = None
    library: Library = "hipfind"


class FileList(AnswerModel):
    files: list[ImportedFile]


class SideName(AnswerModel):
    library: str
    device: str
    version: str | None


class SideList(AnswerModel):
    sides: list[SideName]


@router.post("/import", openapi_extra={"requestBody": {"content": {"application/octet-stream": _BYTES}}})
async def import_upload(
    request: Request,
    service: Service,
    name: Word,
    origin: MaybeWord = None,
    device: MaybeWord = None,
    miopen_version: MaybeWord = None,
    overrule: bool = True,
    modified_at: Annotated[float | None, Query(ge=0, le=2**40)] = None,
    upload: MaybeWord = None,
) -> ImportReport:
    """Imports the body: one of MIOpen's databases or hipfind's JSON Lines, plain or compressed (bzip2, gzip, xz).

    `name` is the file's name, which tells MIOpen's device and version unless those are given. With `overrule=false`
    they count only where the name tells none. A find-db's times get the parameters of a perf-db only if both have one
    `origin`, which names their machine, or one `upload`, a word that is made up anew for each set of files. Under an
    origin, a file replaces its earlier state, and `modified_at`, its date in Unix seconds, tells which is the later.
    """
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise ApiError(415, "send the file itself as the body, and not a form: curl --data-binary @FILE")
    name = name.replace("\\", "/").rpartition("/")[2]

    def store(path: Path) -> ImportReport:
        given = FileFacts(origin, device, miopen_version, overrule, modified_at, upload)
        return import_path(service.database, path, name, service.settings.limits.max_upload_bytes, given)

    with _scratch_folder() as folder:
        async with await anyio.open_file(folder / "upload", "wb") as file:
            async for chunk in request.stream():
                await file.write(chunk)
        try:
            report = await anyio.to_thread.run_sync(store, folder / "upload")
        except StoreError:
            raise
        except HipfindError as error:
            raise ApiError(413 if isinstance(error, TooLargeError) else 422, f"{name}: {error}") from None
    await anyio.to_thread.run_sync(service.cache.check)
    return report


@router.get("/miopen/files")
def miopen_files(service: Service) -> FileList:
    """The imported MIOpen databases, oldest first."""
    with service.database.read() as connection:
        return FileList(files=imported_files(connection))


@router.post("/miopen/files/{file_id}/remove")
def remove_miopen_file(service: Service, file_id: int) -> ImportedFile:
    """Removes an imported file with its records, and answers with what it was."""
    with service.database.read() as connection:
        file = next((it for it in imported_files(connection) if it.id == file_id), None)
    if file is None:
        raise ApiError(404, f"no imported file has the id {file_id}: `hipfind imports list` shows them")
    delete_file(service.database, file)
    service.cache.check()
    return file


@router.get(
    "/miopen/export", response_class=StreamingResponse, responses={200: {"content": {"application/zip": _BYTES}}}
)
def export_miopen(
    service: Service, device: Word, miopen_version: MaybeWord = None, backend: Backend | None = None
) -> StreamingResponse:
    """A zip file of a device's user find-db and perf-db, with the counts and warnings in report.json."""
    with service.database.read() as connection:
        device = service.miopen.device(device, imported_files(connection))
    with _scratch_folder() as folder:
        report = export_files(service.database, device, folder, miopen_version, backend)
        packed = tempfile.TemporaryFile()  # noqa: SIM115 (the download closes it)
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(REPORT_NAME, json.dumps(asdict(report), indent=2))
            for name in report.files:
                archive.write(folder / name, name)
    return _download(packed, f"miopen-{device.replace(':', '-')}.zip", "application/zip")


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": {"application/jsonl": _BYTES}}})
def export_results(service: Service, device: MaybeWord = None) -> StreamingResponse:
    """hipfind's own trials as JSON Lines, which /v1/import merges into another perf db."""
    with _scratch_folder():
        lines = tempfile.TemporaryFile()  # noqa: SIM115 (a slow download must not hold a snapshot open)
        lines.writelines(line.encode() for line in exchange.export_results(service.database, device))
    return _download(lines, "hipfind-results.jsonl", "application/jsonl")


@router.post("/coverage")
def workload_coverage(service: Service, body: CoverageRequest) -> coverage.CoverageReport:
    """Which of a workload's problems are stored, fall to a naive solver, or are missing. It measures nothing."""
    workload = read_workload(body.workload, service.settings.limits.max_job_problems)
    if not workload.entries:
        raise HipfindError(workload.why_empty())
    with service.database.read() as connection:
        files = imported_files(connection)
        imported = sorted({file.device for file in files if file.kind == "find"})
        if body.library == "miopen":
            name = service.miopen.device(body.device, files)
            findings = coverage.miopen_findings(
                ImportedRecords(connection, (it for it in files if it.device == name)), workload
            )
            note = f"no MIOpen find-db was imported for {name}, only for: {', '.join(imported) or 'none'}"
            return coverage.report(workload, name, body.library, findings, None if name in imported else note)
    device = service.devices.resolve(body.device)
    findings = coverage.own_findings(service.store, service.devices, device)
    note = "these are hipfind's own results: the library miopen has the databases that were imported for this device"
    label = service.devices.label(device)
    return coverage.report(workload, label, body.library, findings, note if device.name in imported else None)


@router.get("/network-configs")
def network_configs(service: Service, device: MaybeWord = None) -> list[str]:
    """Of every problem that has been measured on a device. A client that has them need not ask about any other."""
    return service.network_configs(device)


@router.get("/outdated")
def outdated(service: Service, device: MaybeWord = None) -> coverage.OutdatedReport:
    """The problems that must be measured again after an upgrade. A plain find of each does that in a few trials."""
    return coverage.outdated(service.store, service.devices, service.devices.resolve(device))


@router.get("/diff/sides")
def diff_sides(service: Service) -> SideList:
    """What /v1/diff can compare. A version is MIOpen's, or for hipfind's own results the compiler."""
    with service.database.read() as connection:
        return SideList(sides=[SideName(**side._asdict()) for side in diff.sides(connection)])


@router.get("/diff")
def compare(
    service: Service,
    old_device: Word,
    new_device: MaybeWord = None,
    old_version: MaybeWord = None,
    new_version: MaybeWord = None,
    library: Library | None = None,
    threshold: Annotated[float, Query(ge=0, le=100)] = 0.05,
    show: diff.Show = "changed",
    limit: Annotated[int, Query(ge=0, le=1_000_000)] = 100,
    offset: Annotated[int, Query(ge=0, le=2**40)] = 0,
) -> diff.Diff:
    """Compares the winners of two devices, or of two versions, on the problems that both have.

    Without `library`, it is hipfind if both devices have such results, and otherwise miopen.
    """
    with service.database.read() as connection:
        old = diff.Wanted(connection, old_device, old_version or None)
        new = diff.Wanted(connection, new_device or old_device, new_version or None)
        return diff.compare(old, new, library, threshold, show, slice(offset, offset + limit))


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="hipfind-") as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ApiError(507, "the service's temporary folder is full: free some space, or set TMPDIR") from None


def _download(file: IO[bytes], name: str, media_type: str) -> StreamingResponse:
    def chunks() -> Iterator[Any]:
        with file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    headers = {"Content-Disposition": f'attachment; filename="{name}"', "Content-Length": str(file.tell())}
    file.seek(0)
    return StreamingResponse(chunks(), headers=headers, media_type=media_type)
