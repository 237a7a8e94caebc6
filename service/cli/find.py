"""hipfind find."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from hipfind.kernels.errors import HipfindError
from hipfind.service.cli.options import Connection, baseline_option, json_option, target_options
from hipfind.service.cli.output import duration, plain, print_json, print_table, size
from hipfind.service.cli.workloads import spelled

if TYPE_CHECKING:
    from hipfind.service.cli.api import Api

_SOURCES = {
    "measured": "measured now",
    "stored": "from the perf db",
    "predicted": "predicted, not measured",
    "default": "the solvers' own estimates, not measured",
}


# With no one-letter option of its own, the command can take a driver line without quotes.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("words", metavar="PROBLEM", nargs=-1, required=True)
@click.option("--mode", type=click.Choice(["fast", "hybrid", "dynamic_hybrid", "normal"]), help="[default: hybrid]")
@click.option("--effort", type=click.Choice(["find", "tune", "exhaustive"]), help="[default: find]")
@click.option("--budget-s", type=float, help="Start no new trial after this long.")
@click.option("--workspace-limit-bytes", type=int, help="Allow no more workspace than this.")
@click.option("--deterministic", is_flag=True, help="Allow only kernels that always give the same bits.")
@click.option("--expected-calls", type=int, help="Rank by compile time plus this many runs.")
@click.option("--library", type=click.Choice(["hipfind", "miopen"]), help="[default: hipfind]")
@click.option("--solver", "solvers", multiple=True, metavar="ID", help="Only this solver; may be repeated.")
@click.option("--constant-weights", is_flag=True, help="Rank without the launches that only prepare the weights.")
@click.option("--alignment-bytes", type=int, help="Allow only kernels that take tensors with this alignment.")
@baseline_option
@click.option("--trials", is_flag=True, help="List every trial too.")
@json_option
@target_options(device=True)
def find(words: tuple[str, ...], as_json: bool, target: Connection, **terms: Any) -> None:
    """Rank the kernels for a problem.

    PROBLEM is an MIOpenDriver line, a network config or a JSON object. A line that names several directions gets
    an answer for each.
    """
    from hipfind.service.cli.api import connect, given
    from hipfind.solvers.parse import parse_problems

    text = " ".join(words)
    try:
        problems = [spelled(problem) for problem in parse_problems(text)]
    except HipfindError:
        if terms["library"] != "miopen":  # MIOpen's databases hold some keys that are no valid problem
            raise
        problems = [text]
    problems = problems if len(problems) > 1 else [text]  # one of MIOpen's keys is looked up as it is written
    terms |= {"device": target.device, "queue_miss": bool(target.url), "solvers": terms["solvers"] or None}
    if terms["baseline"] is None:
        terms["baseline"] = find_spec("torch") is not None and terms["library"] != "miopen"
    terms = given(terms)
    with connect(target) as api:
        for index, problem in enumerate(problems):
            answer = _watch(api, {"problem": problem, **terms})
            if as_json:
                print_json(answer)
            else:
                click.echo("\n" if index else "", nl=False)
                _print_answer(answer)


def _watch(api: Api, request: dict[str, Any]) -> Any:
    from rich.console import Console
    from rich.text import Text

    times: dict[str, float | None] = {}
    with Console(stderr=True).status("compiling and measuring") as status:
        for name, data in api.events("POST", "/v1/find/watch", json=request):
            if name == "answer":
                return data
            if name == "error":
                raise HipfindError(data["detail"])
            times[f"{data['solver']} {_config(data['config'])}"] = data.get("time_us")
            best = min(((time_us, trial) for trial, time_us in times.items() if time_us), default=None)
            so_far = f"; best so far {duration(best[0])}, {best[1].split()[0]}" if best else ""
            status.update(Text(plain(f"{len(times)} trials{so_far}")))
    raise HipfindError("the service stopped before it had answered")


def _print_answer(answer: dict[str, Any]) -> None:
    click.echo(plain(answer["network_config"]))
    on_cpu = " (cpu times say nothing about a GPU)" if answer["device"].startswith("cpu") else ""
    click.echo(plain(f"{answer['device']}: {_SOURCES[answer['source']]}{on_cpu}"))
    if note := answer.get("note"):
        click.echo(plain(note))
    best_us = answer["winner"].get("time_us")
    click.echo()
    print_table(
        (">#", "solver", ">time", ">vs best", ">workspace", ">error", "config"),
        (
            (
                place,
                each["solver"],
                duration(each.get("time_us")),
                f"{each['time_us'] / best_us:.2f}x" if best_us and each.get("time_us") else "",
                size(each.get("workspace_bytes")),
                f"{each['max_error']:.1e}" if "max_error" in each else "",
                _config(each.get("config")),
            )
            for place, each in enumerate(answer["candidates"], 1)
        ),
    )
    if baseline := answer.get("baseline"):
        click.echo("\n" + plain(_against(baseline, best_us)))
    if answer["rejected"]:
        click.echo()
        print_table(("rejected", "why"), ((each["solver"], each["reason"]) for each in answer["rejected"]))
    if trials := answer.get("trials"):
        click.echo()
        rows = ((t["solver"], t["outcome"], duration(t.get("time_us")), _config(t["config"])) for t in trials)
        print_table(("trial of", "outcome", ">time", "config"), rows)


def _against(baseline: dict[str, Any], best_us: float | None) -> str:
    if not (best_us and baseline.get("time_us")):
        return f"no gain over PyTorch can be given: {baseline.get('reason', 'the winner has no time')}"
    name = " with ".join(filter(None, (f"PyTorch {baseline['version']}", baseline["library"])))
    return f"{name} takes {duration(baseline['time_us'])}: the winner is {baseline['time_us'] / best_us:.2f}x as fast"


def _config(config: dict[str, int] | str | None) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items()) if isinstance(config, dict) else config or ""
