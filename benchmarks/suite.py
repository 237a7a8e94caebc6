"""Finds or tunes each problem over HTTP, checks the winner against PyTorch, and times it beside PyTorch's best.

    python benchmarks/suite.py                          # benchmarks/suite.txt, tuned
    python benchmarks/suite.py model.log --effort find  # any list of driver lines

The peers are eager PyTorch with cudnn.benchmark off and on; torch.compile, except for a bare convolution; and cuDNN's
or MIOpen's fused kernels where PyTorch offers them. All are timed in one way: the median over replays of a captured
graph, each from a cold L2, with TF32 off unless the problem allows it. The floor is the larger of bytes over bandwidth
and operations over the matrix rate, both measured in the same run. The exit status is 1 if a problem failed or did not
match.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import httpx

from harness import report
from harness.cases import Case, read_cases, with_epilogues
from harness.lanes import Lane, Setup, TaskError
from harness.service import private_service
from hipfind.kernels.backends import attached
from hipfind.solvers.operations import driver_command

LIBRARY_OPERATIONS = ("conv", "batchnorm")
"""Those that PyTorch hands to cuDNN or MIOpen, where cudnn.benchmark could matter."""


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument

    def names(text: str) -> list[str]:
        return text.split(",")

    add("files", nargs="*", type=Path, default=[Path(__file__).with_name("suite.txt")])
    add("--url", help="a running service on this machine's device, instead of a private one")
    add("--device", default="auto", help="auto, cpu, hip:N or cuda:N")
    add("--db", help="the private service's perf db (default: an empty one)")
    add("--cache", type=Path, help="the private service's compile cache (default: an empty one)")
    add("--no-tma", action="store_true", help="turn Hopper's TMA off, which leaves the kernels that AMD has too")
    add("--effort", choices=("find", "tune", "exhaustive"), default="tune", help="a plain find always comes first")
    add("--budget-s", type=float, help="the time for tuning each problem")
    add("--families", type=names, help="only these, with commas between")
    add("--directions", type=names, help="only these, such as forward,backward_data")
    add("--peers", choices=("all", "eager", "none"), default="all", help="eager skips torch.compile")
    add("--peers-from", type=Path, help="take the peers' times from these earlier results, where they have them")
    add("--all-nhwc", action="store_true", help="make lines that set only --out_layout NHWC all-NHWC")
    add("--epilogues", action="store_true", help="add each forward convolution with bias and ReLU, and with all steps")
    add("--batch", action="store_true", help="find all problems in one batch first: quicker, but no cold find is timed")
    add("--deadline-s", type=float, default=86400, help="stop and report this long after the start")
    add("--repeats", type=int, default=25)
    add("--json", type=Path, help="the results with every trial, rewritten after each problem")
    options = parser.parse_args()
    if options.no_tma:
        if options.url:
            parser.error("--no-tma cannot change a running service: start that with HIPFIND_TMA=0")
        os.environ["HIPFIND_TMA"] = "0"
    options.end = time.monotonic() + options.deadline_s
    try:
        cases = [case for file in options.files for case in read_cases(file, options.all_nhwc)]
        options.earlier = json.loads(options.peers_from.read_text()) if options.peers_from else {"problems": []}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    options.cases = [
        case
        for case in cases
        if case.family in (options.families or [case.family])
        and case.problem.direction in (options.directions or [case.problem.direction])
    ]
    options.cases += with_epilogues(options.cases) if options.epilogues else []
    if not options.cases:
        parser.error(f"no problem is left to run; the families are {', '.join({c.family: 0 for c in cases}) or 'none'}")
    return options


class Suite:
    """The service, the winners and each kind of peer have their own processes, which take turns on the device."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        selector = attached()[0] if options.device == "auto" else options.device
        self._setup = Setup(selector, scratch / "turn", options.repeats)
        self._main = self._lane()
        ceilings = self._main.submit("ceilings")
        self._earlier = {row["problem"]: row["peers_us"] for row in options.earlier["problems"]}
        self._searching = self._lane() if any(self._wants(case, "eager_searched") for case in options.cases) else None
        compiled = [case.problem.network_config for case in options.cases if self._wants(case, "compiled")]
        compiling = self._lane(min(len(compiled), max(1, (os.cpu_count() or 1) // 4)))
        self._compiled = {key: compiling.submit("compiled", key) for key in dict.fromkeys(compiled)}
        log = options.json.with_suffix(".service.log") if options.json else scratch / "service.log"
        db, cache = options.db or str(scratch / "perf.db"), options.cache or scratch / "cache"
        self._url = options.url or stack.enter_context(private_service(selector, db, cache, log))
        token = os.environ.get("HIPFIND_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = stack.enter_context(httpx.Client(base_url=self._url, headers=headers, trust_env=False))
        self.ceilings: dict[str, Any] = ceilings.result(self.left_s)
        if self._earlier and options.earlier["ceilings"]["card"] != self.ceilings["card"]:
            raise SystemExit(f"{options.peers_from} was measured on {options.earlier['ceilings']['card']}")

    @property
    def left_s(self) -> float:
        return max(float(self._options.end) - time.monotonic(), 0.0)

    def _lane(self, processes: int = 1) -> Lane:
        return self._stack.enter_context(closing(Lane(self._setup, processes)))

    def _wants(self, case: Case, peer: str) -> bool:
        if self._options.peers == "none" or peer in self._earlier.get(case.problem.network_config, {}):
            return False
        if peer == "compiled":
            return self._options.peers == "all" and (case.problem.operation != "conv" or case.problem.is_fused)
        if peer == "eager_searched" and case.problem.is_fused and case.problem.operation != "conv":
            return False
        return peer == "eager" or case.problem.operation in LIBRARY_OPERATIONS

    def find_all(self) -> None:
        problems = [case.problem.network_config for case in self._options.cases]
        self._http.post("/v1/find/batch", json={"problems": problems}, timeout=self.left_s + 0.1).raise_for_status()

    def run(self, case: Case) -> dict[str, Any]:
        problem, key = case.problem, case.problem.network_config
        kind = "tf32" if getattr(problem, "math", "") == "tf32" else problem.dtype
        flops_per_us = self.ceilings["flops_per_us"].get(kind, float("inf"))
        row: dict[str, Any] = {
            "family": case.family,
            "problem": key,
            "driver_command": driver_command(problem),
            "calls": case.calls,
            "bare": problem.bare.network_config,
            "epilogue_us": (problem.moved_bytes - problem.bare.moved_bytes) / self.ceilings["bytes_per_us"],
            "floor_us": max(problem.moved_bytes / self.ceilings["bytes_per_us"], problem.flops / flops_per_us),
            "peers_us": dict(self._earlier.get(key, {})),
            "errors": [],
        }
        invokers = {}
        for label, effort in (("find", "find"), ("tune", self._options.effort))[: 1 + (self._options.effort != "find")]:
            try:
                invokers[label] = self._find(row, label, effort)
            except (TaskError, httpx.HTTPError) as error:
                row["errors"].append(f"{label}: {str(error) or type(error).__name__}")
                break
        self._measure(case, row, invokers)
        peers = {"compiled": self._compiled[key]} if key in self._compiled else {}
        if self._searching and self._wants(case, "eager_searched"):
            peers["eager_searched"] = self._searching.submit("eager_searched", key)
        for name, future in peers.items():
            if time_us := self._result(row, name, future):
                row["peers_us"][name] = time_us
        return row | report.derived(row)

    def _find(self, row: dict[str, Any], label: str, effort: str) -> Any:
        """Notes a find in the row, and gives its winner's invoker."""
        body = {"problem": row["problem"], "effort": effort, "trials": True}
        if effort != "find" and self._options.budget_s:
            body["budget_s"] = self._options.budget_s
        with self._setup.turn():
            start = time.monotonic()
            response = self._http.post("/v1/find", json=body, timeout=self.left_s + 0.1)
            wall_s = time.monotonic() - start
        if response.is_error:
            explained = "problem+json" in response.headers.get("Content-Type", "")
            raise TaskError(response.json()["detail"] if explained else f"the service answered {response.status_code}")
        answer = response.json()
        row.update(trials=answer["trials"], rejected=answer["rejected"])
        winner = answer["winner"]
        row[label] = {name: winner[name] for name in ("solver", "config", "workspace_bytes")}
        row[label].update(
            wall_s=wall_s if answer["source"] == "measured" else None,
            source=answer["source"],
            service_time_us=winner["time_us"],
        )
        return winner["invoker"]

    def _measure(self, case: Case, row: dict[str, Any], invokers: dict[str, Any]) -> None:
        """Times each distinct winner once, and eager PyTorch beside them."""
        first = {label: next(other for other in invokers if invokers[other] == invokers[label]) for label in invokers}
        distinct = {label: invokers[label] for label in first.values()}
        task = self._main.submit("winners", row["problem"], self._url, distinct, self._wants(case, "eager"))
        if results := self._result(row, "running beside PyTorch", task):
            row["peers_us"] |= {peer: results[peer] for peer in ("eager", "library_fused") if peer in results}
            row["peer_error"] = results.get("peer_error")
            for label, twin in first.items():
                row[label] |= results[twin]
                if not row[label]["matches"]:
                    row["errors"].append(f"the winner of {label} differs from PyTorch by {row[label]['error']:.3g}")

    def _result(self, row: dict[str, Any], what: str, future: Future[Any]) -> Any:
        try:
            return future.result(self.left_s)
        except (TaskError, TimeoutError) as error:
            row["errors"].append(f"{what}: {str(error) or 'the deadline passed'}")
            return None


def main() -> int:
    options, rows = read_options(), []
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        suite = Suite(options, stack)
        ceilings = suite.ceilings
        rates = ", ".join(f"{dtype} {rate / 1e6:.3g}" for dtype, rate in ceilings["flops_per_us"].items())
        bandwidth = ceilings["bytes_per_us"] / 1e6
        print(f"{ceilings['card']}, PyTorch {ceilings['torch']}: {bandwidth:.3g} TB/s; TFLOP/s {rates}")
        if options.no_tma:
            print("hipfind's kernels do not use TMA. PyTorch's may.")
        if options.peers_from:
            print(f"The peers' times are those of {options.peers_from}, where it has them.")
        if options.batch:
            suite.find_all()
        print(report.PROBLEM_HEADER, flush=True)
        for number, case in enumerate(options.cases, 1):
            if not suite.left_s:
                print(f"The deadline passed with {len(options.cases) - len(rows)} problems left.")
                break
            rows.append(suite.run(case))
            print(report.problem_lines(number, rows[-1]), flush=True)
            if options.json:
                unfinished = options.json.with_suffix(".part")
                unfinished.write_text(json.dumps({"command": sys.argv, "ceilings": ceilings, "problems": rows}))
                unfinished.replace(options.json)
        print(f"\n{report.family_table(rows)}", flush=True)
    return int(any(row["errors"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
