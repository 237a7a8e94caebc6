"""What is served is what was verified, and tuning outlasts a change of kernel, compiler or host."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from hipfind.kernels.errors import CompilerStoppedError
from hipfind.perfdb.db import pruning
from hipfind.service.cli import hipfind
from hipfind.solvers.find.evaluator import Evaluator
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.made_up import store_times, trial_of, with_code
from support.row_sums import line
from support.services import find, metric, service

PROBLEM = line(9)


def edit(solver):
    solver.source_hash = lambda device: "edited"


def coverage(http):
    [problem] = http.post("/v1/coverage", json={"workload": PROBLEM}).json()["problems"]
    return problem["state"], problem["reason"]


def code_status(http, answer):
    return http.get(f"/v1/code/{answer['winner']['invoker']['launches'][0]['code']}").status_code


def test_a_solver_that_now_plans_other_launches_still_serves_those_that_were_verified(db, solvers):
    with service(db) as http:
        verified = find(http, PROBLEM)
    for solver in solvers.values():
        plan = solver.plan
        solver.plan = lambda *args, plan=plan: replace(plan(*args), steps=plan(*args).steps * 2)
    with service(db) as http:
        assert find(http, PROBLEM) == verified | {"source": "stored"}


def test_a_tuned_problem_is_tuned_again_after_a_few_trials(db, solvers):
    solvers["plain"].variants = range(30)
    with service(db) as http:
        find(http, PROBLEM, effort="exhaustive")
    edit(solvers["plain"])
    with service(db) as http:
        again = find(http, PROBLEM, effort="exhaustive", trials=True)
        assert (again["source"], "note" in again) == ("measured", False)
        assert 1 <= sum(trial["solver"] == "plain" for trial in again["trials"]) <= 4
        assert find(http, PROBLEM, effort="exhaustive")["source"] == "stored"


def test_a_find_that_may_not_measure_gets_the_older_code_until_the_version_is_raised(db, solvers):
    with service(db) as http:
        verified = find(http, PROBLEM)["winner"]
    for solver in solvers.values():
        edit(solver)
    with service(db, device="none") as http:
        answer = find(http, PROBLEM)
        assert (answer["winner"], code_status(http, answer)) == (verified, 200)
        assert "older code: it was verified, but its kernel's source has changed" in answer["note"]
        assert coverage(http) == ("outdated", "its kernel's source has changed")
    for solver in solvers.values():
        solver.version = 2
    with service(db, device="none") as http:
        assert find(http, PROBLEM, mode="fast")["source"] != "stored"
        assert coverage(http) == ("outdated", "its solver's version has changed")


def test_one_command_refreshes_a_perf_db(db, solvers):
    def refresh(*flags):
        result = CliRunner().invoke(hipfind, ["refresh", "--db", str(db), "--device", "cpu", "--json", *flags])
        assert result.exit_code == 0, result.output
        return len(json.loads(result.stdout)["problems"])

    with service(db) as http:
        find(http, PROBLEM), find(http, line(10))
    assert refresh() == 0
    edit(solvers["roomy"])
    assert [refresh("--dry-run"), refresh(), refresh()] == [2, 2, 0]


def test_a_trial_from_another_compiler_hides_nothing_and_prunes_nothing(db, solvers):
    with service(db) as http:
        measured, device = find(http, PROBLEM), http.context.measurer.device
        store_times(http.context.store, replace(device, compiler="another"), PROBLEM, plain=1e9)
        assert pruning.prune(http.context.database) == pruning.Pruned()
        assert find(http, PROBLEM) == measured | {"source": "stored"}
    with service(db, device="none") as http:
        answer = find(http, PROBLEM)
        assert (answer["winner"], code_status(http, answer)) == (measured["winner"], 200)


def test_a_killed_compiler_is_tried_again(db, solvers, monkeypatch):
    def built(evaluator, proposal, compiles, real=Evaluator._built):
        if proposal.solver.id == "static":
            raise CompilerStoppedError("the compiler was stopped (Killed)")
        return real(evaluator, proposal, compiles)

    with service(db) as http:
        with monkeypatch.context() as patched:
            patched.setattr(Evaluator, "_built", built)
            assert "static did not have a whole turn" in find(http, PROBLEM)["note"]
        answer = find(http, PROBLEM)
    assert ("note" in answer, answer["rejected"]) == (False, [])


def test_a_dynamic_find_plans_no_static_solver_and_says_why_it_is_left_out(db, solvers, monkeypatch):
    planned, plan = [], solvers["static"].plan
    monkeypatch.setattr(solvers["static"], "plan", lambda *args: planned.append(args) or plan(*args))
    for source in ("measured", "stored"):
        with service(db) as http:
            answer = find(http, PROBLEM, mode="dynamic_hybrid")
        [rejected] = answer["rejected"]
        assert (answer["source"], rejected["solver"], planned) == (source, "static", [])
        assert "only dynamic solvers" in rejected["reason"]
    with service(db) as http:
        assert "note" not in find(http, PROBLEM, mode="dynamic_hybrid", solvers=["plain"])
        assert find(http, PROBLEM)["source"] == "measured"
        answer = find(http, PROBLEM, mode="dynamic_hybrid")
    assert ("note" in answer, answer["rejected"]) == (False, [])
    assert "static" in [each["solver"] for each in answer["candidates"]]


def test_an_answer_from_a_dynamic_or_unfinished_find_says_so(db, solvers):
    with service(db) as http:
        assert "only dynamic solvers" in find(http, PROBLEM, mode="dynamic_hybrid")["note"]
        problem, device = parse_problem(line(3)), http.context.measurer.device
        http.context.store.add_trials(
            problem, device, [with_code(problem, device, trial_of(solvers["plain"], device, 1))]
        )
        assert "unfinished" in find(http, line(3), mode="fast", queue_miss=False)["note"]


@pytest.mark.parametrize("change", [{"outcome": "ok", "time_us": 1e-3}, {"workspace_bytes": 0, "time_us": 1e-3}])
def test_an_edited_file_overrules_neither_a_measurement_nor_a_callers_limit(db, tmp_path, solvers, change):
    def edited(text):
        rows = [json.loads(row) for row in text.splitlines()]
        later = [row | change | {"measured_at": row["measured_at"] + 3600} if "outcome" in row else row for row in rows]
        return "\n".join(map(json.dumps, later))

    with service(db) as http:
        find(http, PROBLEM)
        file, device = edited(http.get("/v1/export").text), http.context.measurer.device
        wrong = trial_of(solvers["static"], device, None, outcome=Outcome.WRONG_RESULT)
        http.context.store.add_trials(parse_problem(PROBLEM), device, [wrong])
        before = find(http, PROBLEM)
        http.post("/v1/import", params={"name": "r.jsonl"}, content=file).raise_for_status()
        assert find(http, PROBLEM) == before
    with service(tmp_path / "other.db") as http:
        http.post("/v1/import", params={"name": "r.jsonl"}, content=file).raise_for_status()
        limited = find(http, PROBLEM, workspace_limit_bytes=0)
        assert {each["invoker"]["workspace_bytes"] for each in limited["candidates"]} == {0}
        assert metric(http, "trials_total") == 0
        assert all(each["time_us"] > 1e-3 for each in find(http, PROBLEM, mode="normal")["candidates"])
