"""hipfind import, hipfind export, and their counterparts for hipfind's own results under hipfind db."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection, json_option, target_options
from hipfind.service.cli.output import plain, print_json

if TYPE_CHECKING:
    from hipfind.service.cli.api import Api

_CHUNK_BYTES = 2**18
_KINDS = {"find": "find-db record", "perf": "perf-db record", "results": "result"}
_force_option = click.option("--force", is_flag=True, help="Replace files that are there already.")


@click.command("import")
@click.argument(
    "paths", metavar="FILE...", type=click.Path(True, allow_dash=True, path_type=Path), nargs=-1, required=True
)
@click.option("--device", help="Such as gfx942:304. If some files' names tell none, it is for those only.")
@click.option("--miopen-version", help="Such as 3.5.2.9d056e8e328.  [default: what each file's name tells]")
@click.option("--origin", help="The machine that the files are from.  [default: this host and the files' folder]")
@json_option
@target_options()
def import_files(
    paths: Sequence[Path],
    device: str | None,
    miopen_version: str | None,
    origin: str | None,
    as_json: bool,
    target: Connection,
) -> None:
    """Import MIOpen's find-dbs and perf-dbs, or hipfind's JSON Lines.

    FILE is plain or compressed (.bz2, .gz, .xz), a folder, or - for standard input. A bad line is reported by number
    and skipped. A file that cannot be imported does not stop the others, and makes the exit status 1.
    """
    from hipfind.service.cli.api import connect
    from hipfind.service.cli.sources import files_for_device, shared_upload, sources

    reports = []
    with _file_errors():
        found = sources(paths, origin)
        upload = shared_upload(paths, found)
        overruled = files_for_device([path for path, _ in found]) if device else []
    with connect(target) as api:
        for path, its_origin in found:
            try:
                with _file_errors(), click.open_file(path, "rb") as file:
                    name = "stdin" if str(path) == "-" else path.name
                    facts = {
                        "origin": its_origin,
                        "upload": upload,
                        "device": device if path in overruled else None,
                        "miopen_version": miopen_version,
                        "modified_at": str(max(path.stat().st_mtime, 0)) if path.is_file() else None,
                    }
                    report = _upload(api, file, name, **facts)
            except HipfindError as error:
                report = {"name": path.name, "error": str(error)}
            reports.append(_tell(str(path), report, as_json))
    _conclude(reports, as_json)


def _upload(api: Api, file: IO[bytes], name: str, **params: str | None) -> Any:
    from hipfind.service.cli.api import given

    texts = {key: plain(value) for key, value in given({"name": name, **params}).items()}
    chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")  # a pipe has no length, and a live database's changes
    return api.json("POST", "/v1/import", params=texts, content=chunks)


def _tell(path: str, report: Any, as_json: bool) -> Any:
    if "error" in report:
        click.echo(plain(f"Error: {path}: {report['error'].removeprefix(report['name'] + ': ')}"), err=True)
        return report
    for bad in report["bad_lines"]:
        click.echo(plain(f"{path}, line {bad['line']}: {bad['reason']}"), err=True)
    for note in report.get("notes", ()):
        click.echo(plain(f"note: {path}: {note}"), err=True)
    if not as_json:
        told = f"{path}: {_count(report['records'], _KINDS[report['kind']])}"
        told += f" for {', '.join(report['devices'])}" if report["devices"] else ""
        told += f", MIOpen {report['miopen_version']}" if report["miopen_version"] else ""
        told += f"; {_count(report['skipped'], 'bad line')}" if report["skipped"] else ""
        click.echo(plain(told + (" (nothing new)" if report["unchanged"] else "")))
    return report


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _conclude(reports: list[Any], as_json: bool) -> None:
    if as_json:
        print_json({"files": reports})
    sys.exit(any("error" in report for report in reports))


@click.command()
@click.option("--device", required=True, help="Such as gfx942:304.")
@click.option("--to", "folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--miopen-version", help="Such as 3.5.2.9d056e8e328.  [default: the newest that was imported]")
@click.option("--backend", type=click.Choice(["HIP", "OpenCL"]), help="[default: HIP, unless all is OpenCL's]")
@_force_option
@json_option
@target_options()
def export(folder: Path, force: bool, as_json: bool, target: Connection, **terms: str | None) -> None:
    """Write a device's imported records as MIOpen's user find-db and perf-db.

    Point MIOPEN_USER_DB_PATH at DIR. For hipfind's own results, see `hipfind db export`.
    """
    with _file_errors(), _download(target, "/v1/miopen/export", **terms) as packed, zipfile.ZipFile(packed) as archive:
        report = json.loads(archive.read("report.json"))
        paths = {name: folder / Path(name).name for name in report["files"]}
        for name, path in paths.items():
            if not force and path.exists() and path.read_bytes() != archive.read(name):
                raise HipfindError(f"{path} holds other records: import it to keep them, then export with --force")
        folder.mkdir(parents=True, exist_ok=True)
        for name, path in paths.items():
            with archive.open(name) as content:
                _save(content, path, target)
    for warning in report["warnings"]:
        click.echo(plain(f"warning: {warning}"), err=True)
    if as_json:
        return print_json(report)
    for name, path in paths.items():
        click.echo(plain(f"{path}: {_count(report['files'][name], 'record')}"))


@click.command("export")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="-")
@click.option("--device", help="Only this one's, such as gfx942:304.")
@_force_option
@target_options()
def export_results(file: Path, device: str | None, force: bool, target: Connection) -> None:
    """Write hipfind's own results as JSON Lines, to FILE or standard output.

    `hipfind import` merges them into another perf db.
    """
    if str(file) != "-" and file.is_file() and not force:
        raise HipfindError(f"{file} is there already: name a new file, or replace it with --force")
    with _download(target, "/v1/export", device=device) as lines:
        if str(file) == "-":
            return shutil.copyfileobj(lines, sys.stdout.buffer)
        with _file_errors():
            _save(lines, file, target)


@click.command()
@click.argument("others", metavar="PATH_OR_URL...", nargs=-1, required=True)
@json_option
@target_options()
def merge(others: Sequence[str], as_json: bool, target: Connection) -> None:
    """Add hipfind's own results from other perf dbs. Of two measurements of one config, the later is kept."""
    from hipfind.perfdb.db.location import database_url, shown_url
    from hipfind.service.cli.api import connect

    reports = []
    for other in others:
        source = Connection(None, None, replace(target.settings, db=other))
        name = shown_url(database_url(other))
        with _download(source, "/v1/export") as lines, connect(target) as api:
            reports.append(_tell(name, _upload(api, lines, name), as_json))
    _conclude(reports, as_json)


@contextmanager
def _download(target: Connection, route: str, **params: str | None) -> Iterator[IO[bytes]]:
    """The whole answer, so that a broken connection leaves no half-written file."""
    from hipfind.service.cli.api import connect, given

    with tempfile.TemporaryFile() as file:
        with (
            _file_errors(),
            connect(target, create=False) as api,
            api.stream("GET", route, params=given(params)) as response,
        ):
            file.writelines(response.iter_bytes())
        file.seek(0)
        yield file


def _save(content: IO[bytes], path: Path, source: Connection) -> None:
    """A running MIOpen sees the old file or the new one, and a full disk leaves the old one.

    The file has the mode of the one that it replaces, or else that of the perf db.
    """
    from hipfind.perfdb.db.files import keep_mode
    from hipfind.perfdb.db.location import database_url, sqlite_path

    if path.exists() and not path.is_file():  # such as a pipe
        with path.open("wb") as file:
            return shutil.copyfileobj(content, file)
    with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".hipfind-") as folder:
        with (new := Path(folder, "new")).open("wb") as file:
            shutil.copyfileobj(content, file)
        perf_db = None if source.url else sqlite_path(database_url(source.settings.db))
        if model := path if path.exists() else perf_db:
            keep_mode(model, new)
        new.replace(path.resolve())


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HipfindError(f"cannot use {error.filename or 'a file'}: {error.strerror or error}") from None
