"""hipfind tune and hipfind jobs."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection, baseline_option, json_option, target_options
from hipfind.service.cli.output import duration, plain, print_json, print_table
from hipfind.service.cli.pending import tune_pending
from hipfind.service.cli.workloads import file_name, read_files

if TYPE_CHECKING:
    from hipfind.service.cli.api import Api

_ACTIVE = ("queued", "running")
detach_option = click.option("--detach", is_flag=True, help="Queue the job for a service or workers, and do not wait.")


@click.command()
@click.argument("files", metavar="FILE...", type=click.File("rb"), nargs=-1)
@click.option("--pending", is_flag=True, help="Finish the tuning that PyTorch jobs left undone, in place of files.")
@click.option("--effort", type=click.Choice(["find", "tune", "exhaustive"]), help="[default: tune]")
@click.option("--budget-s", type=float, help="Seconds of measuring in all.  [default: 3.5 a problem, 180 at least]")
@click.option("--priority", type=int, help="Higher goes first.  [default: 0]")
@click.option("--name", help="What lists call the job.  [default: the files' names]")
@baseline_option
@detach_option
@json_option
@target_options(device=True)
def tune(
    files: Sequence[IO[bytes]],
    pending: bool,
    name: str | None,
    detach: bool,
    as_json: bool,
    target: Connection,
    **terms: Any,
) -> None:
    """Tune the problems in logs or lists, and report their times before and after.

    FILE may be - for standard input. Ctrl-C keeps what was measured, and the same command carries on.
    """
    from hipfind.service.cli.api import connect

    if bool(files) == pending:
        raise click.UsageError("name the files to tune, or else give --pending")
    if pending:
        tune_pending(target, as_json)
        return
    text, places, skipped, skipped_counts, notes = read_files(files)
    name = plain(name or " ".join(map(file_name, files)))[:200]
    with connect(target) as api:
        job = api.post("/v1/jobs", workload=text, name=name, device=target.device, carry_on=True, **terms)
        report = _see_through(api, job, detach)
    for problem in (*report.get("problems", ()), *report["failures"]):
        problem["file"], problem["line"] = places[problem["network_config"]]
    _conclude(report | {"skipped": skipped, "skipped_counts": skipped_counts, "notes": notes}, as_json)


def _see_through(api: Api, job: Any, detach: bool) -> Any:
    """The report of a job that this command has started. An interruption cancels it."""
    if detach:
        return job
    try:
        return _watch(api, job)
    except KeyboardInterrupt:
        api.post(f"/v1/jobs/{job['id']}/cancel")
        click.echo("Stopped. What was measured is stored, and the same command carries on.", err=True)
        raise


def _watch(api: Api, job: Any) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    logged = None
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=1.0)
        for _, job in api.events("GET", f"/v1/jobs/{job['id']}/events"):  # noqa: B020
            status = f"job {job['id']} {job['state']}: {_counts(job)}"
            progress.update(bar, completed=job["progress"], description=status)
            if not console.is_terminal and logged != (logged := (job["state"], int(job["progress"] * 20))):
                click.echo(f"{job['progress']:4.0%} {status}", err=True)
    if job["state"] in _ACTIVE:
        raise HipfindError(f"the service stopped. Job {job['id']} goes on when it is back")
    return api.get(f"/v1/jobs/{job['id']}/report")


def _counts(job: Any) -> str:
    failed = f", {job['failed']} failed" if job["failed"] else ""
    return f"{job['done']} of {job['total']} problems done{failed}, {job['trials']} trials"


def _gain(times: Any) -> str:
    return f"{times['before_us'] / times['after_us']:.2f}x" if times["after_us"] else ""


def _print(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    if measured := [problem for problem in report.get("problems", ()) if problem["after_us"]]:
        several_files = len({p.get("file") for p in measured}) > 1
        rows = [
            (
                f"{p['file']}:{p['line']}" if several_files else p["line"],
                p["calls"],
                duration(p["before_us"]),
                duration(p["after_us"]),
                _gain(p),
                f"{p['baseline_us'] / p['after_us']:.2f}x" if p["baseline_us"] else "",
                p["solver"],
            )
            for p in measured
        ]
        print_table(
            (">line", ">calls", ">before", ">after", ">gain", ">vs PyTorch", "solver", "problem"),
            ((*row, problem["network_config"]) for row, problem in zip(rows, measured, strict=True)),
        )
        click.echo()
    for failure in report.get("failures", ()):
        file = f"{failure['file']}, " if "file" in failure else ""
        click.echo(plain(f"{file}line {failure['line']} failed: {failure['reason']}"))
    click.echo(plain(f"job {report['id']} {report['state']} on {report['device']}: {_counts(report)}"))
    if report["after_us"]:
        times = f"{duration(report['before_us'])} before, {duration(report['after_us'])} after"
        on_cpu = "; cpu times say nothing about a GPU" if report["device"].startswith("cpu") else ""
        click.echo(f"whole workload: {times} ({_gain(report)}){on_cpu}")
        click.echo("Before is hipfind's own stored winner, or its default config where it had none.")
    if report["baseline_speedup"]:
        theirs = duration(report["baseline_us"])
        click.echo(f"PyTorch takes {theirs}: the winners are {report['baseline_speedup']:.2f}x as fast")


def _conclude(report: Any, as_json: bool) -> None:
    _print(report, as_json)
    sys.exit(report["state"] in ("failed", "cancelled"))


def _path(job_id: str) -> str:
    if not (job_id.isascii() and job_id.isalnum()):
        raise HipfindError(f"there is no job {plain(job_id)!r}")
    return f"/v1/jobs/{job_id}"


@click.group()
def jobs() -> None:
    """List, watch, cancel and resume tuning jobs."""


@jobs.command("list")
@json_option
@target_options()
def list_jobs(as_json: bool, target: Connection) -> None:
    """The latest jobs, newest first."""
    from hipfind.service.cli.api import connect

    with connect(target) as api:
        answer = api.get("/v1/jobs")
    if as_json:
        print_json(answer)
        return
    print_table(
        ("id", "state", ">priority", ">done", ">failed", ">total", ">gain", "device", "name"),
        (
            (j["id"], j["state"], j["priority"], j["done"], j["failed"], j["total"], _gain(j), j["device"], j["name"])
            for j in answer["jobs"]
        ),
    )


@jobs.command()
@click.argument("job_id", metavar="ID")
@click.option("--watch", is_flag=True, help="Wait for it to end. Ctrl-C leaves it running.")
@json_option
@target_options()
def show(job_id: str, watch: bool, as_json: bool, target: Connection) -> None:
    """A job's report so far."""
    from hipfind.service.cli.api import connect

    with connect(target) as api:
        report = api.get(f"{_path(job_id)}/report")
        _print(_watch(api, report) if watch else report, as_json)


@jobs.command()
@click.argument("job_id", metavar="ID")
@json_option
@target_options()
def cancel(job_id: str, as_json: bool, target: Connection) -> None:
    """Stop a job. What it measured is kept."""
    from hipfind.service.cli.api import connect

    with connect(target) as api:
        _print(api.post(f"{_path(job_id)}/cancel"), as_json)


@jobs.command()
@click.argument("job_id", metavar="ID")
@click.option("--retry", is_flag=True, help="Queue its failed problems again too.")
@detach_option
@json_option
@target_options(device=True)
def resume(job_id: str, retry: bool, detach: bool, as_json: bool, target: Connection) -> None:
    """Carry on with a job."""
    from hipfind.service.cli.api import connect

    with connect(target) as api:
        report = _see_through(api, api.post(f"{_path(job_id)}/{'retry' if retry else 'resume'}"), detach)
    _conclude(report, as_json)
