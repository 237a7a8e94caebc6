"""Mode fast for hipfind's own solvers. The perf dbs here hold made-up times, in which there is a rule to learn."""

import json
import sys
import zlib

import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.predict import models
from hipfind.perfdb.predict.tables import models as models_table
from hipfind.perfdb.results.history import FinishedSearch
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from support.made_up import trial_of, with_code
from support.row_sums import line, row_sums
from support.services import find, metric, service, wait_for


def gpu(arch, compute_units):
    return Device(amd_target(arch), compute_units, "", 2**36, 2**22, "driver", "compiler")


GPU, SIBLING, STRANGER = gpu("gfx942", 304), gpu("gfx90a", 110), gpu("gfx1100", 48)
WIDTHS = [int(1.35**power) + 20 for power in range(1, 36)]
NARROW, WIDE = line(51), line(20_001)


@pytest.fixture
def solvers():
    with row_sums() as by_id:
        for solver in by_id.values():
            solver.variants = (0, 1, 2)
        yield by_id


@pytest.fixture
def http(tmp_path, solvers):
    with service(tmp_path / "db", device="none", background=False) as client:
        yield client


def store(http, device, spelling, trials):
    problem = parse_problem(spelling)
    searches = {t.solver: FinishedSearch(t.solver, 1, t.source_hash, device.compiler, "tune", {}) for t in trials}
    http.context.store.add_trials(problem, device, [with_code(problem, device, each) for each in trials])
    http.context.store.finish(problem, device, list(searches.values()))
    http.context.cache.check()


def teach(http, solvers, device=GPU, widths=WIDTHS):
    """Variant 1 of `static` wins on narrow rows, and variant 2 of `roomy` on wide ones."""
    for width in widths:
        winner, variant = ("static", 1) if width < 1000 else ("roomy", 2)
        trials = [
            trial_of(solver, device, (2 - (name == winner)) * (2 - (each == variant)), config={"variant": each})
            for name, solver in solvers.items()
            for each in solver.variants
        ]
        store(http, device, line(width), trials)


def guess(http, problem, device=GPU, **terms):
    return find(http, problem, mode="fast", device=device.name, **terms)


def choice(answer):
    return answer["source"], answer["winner"]["solver"], answer["winner"]["config"]["variant"]


def test_an_unseen_problem_gets_the_solver_and_config_that_won_on_problems_like_it(http, solvers):
    teach(http, solvers)
    assert choice(guess(http, NARROW)) == ("predicted", "static", 1)
    answer = guess(http, WIDE)
    assert choice(answer) == ("predicted", "roomy", 2)
    assert answer["winner"]["invoker"]["tensors"]["x"]["lengths"] == [4, 20_001]
    assert not any({"time_us", "max_error"} & each.keys() for each in answer["candidates"])


def test_a_prediction_obeys_the_callers_limits(http, solvers):
    teach(http, solvers)
    tight = guess(http, WIDE, workspace_limit_bytes=0)
    assert tight["source"] == "predicted"
    assert "roomy" not in [each["solver"] for each in tight["candidates"]]
    assert "1024 bytes of workspace" in next(each["reason"] for each in tight["rejected"] if each["solver"] == "roomy")
    assert all(each["deterministic"] for each in guess(http, NARROW, deterministic=True)["candidates"])
    assert guess(http, NARROW, expected_calls=1)["winner"]["solver"] != "static"


def test_applicability_is_checked_on_the_exact_problem(http, solvers, monkeypatch):
    teach(http, solvers)
    monkeypatch.setattr(
        solvers["roomy"], "reject", lambda problem, _: "odd" if problem.x.lengths[1] == 20_001 else None
    )
    monkeypatch.setattr(solvers["static"], "prune", lambda _, __, config: "no" if config["variant"] == 1 else None)
    assert {"solver": "roomy", "reason": "odd"} in guess(http, WIDE)["rejected"]
    assert choice(guess(http, NARROW))[1:] != ("static", 1)


def test_a_device_without_data_borrows_from_a_sibling_and_says_so(http, solvers):
    assert guess(http, WIDE, SIBLING)["source"] == "default"
    teach(http, solvers)
    borrowed = guess(http, WIDE, SIBLING)
    assert choice(borrowed) == ("predicted", "roomy", 2)
    assert "measured on gfx942:304" in borrowed["note"]
    assert "borrowed for gfx90a:110" in borrowed["note"]
    assert borrowed["winner"]["invoker"]["arch"] == "gfx90a"
    assert guess(http, WIDE, STRANGER)["source"] == "default"


@pytest.mark.parametrize("taught", [True, False])
def test_a_config_that_was_wrong_on_any_problem_is_not_offered(http, solvers, taught):
    if taught:
        teach(http, solvers)
    _, solver, variant = choice(guess(http, WIDE))
    wrong = trial_of(solvers[solver], GPU, None, outcome=Outcome.WRONG_RESULT, config={"variant": variant})
    store(http, GPU, line(77), [wrong])
    offered = [(each["solver"], each["config"]["variant"]) for each in guess(http, WIDE)["candidates"]]
    assert offered
    assert (solver, variant) not in offered


def test_models_are_retrained_in_the_background_and_stored_as_json(tmp_path, solvers, monkeypatch):
    def stored_sizes():
        with http.context.database.read() as connection:
            rows = connection.execute(models_table.select()).all()
        return [len(json.loads(zlib.decompress(row.body))["points"]) for row in rows]

    monkeypatch.setattr(models, "_POLL_S", 0.05)
    with service(tmp_path / "db", device="none") as http:
        teach(http, solvers, widths=WIDTHS[:18])
        wait_for(lambda: sum(stored_sizes()) >= 17)
        assert choice(guess(http, WIDE)) == ("predicted", "static", 1)
        teach(http, solvers, widths=WIDTHS[18:])
        wait_for(lambda: sum(stored_sizes()) >= 32)
        wait_for(lambda: choice(guess(http, WIDE)) == ("predicted", "roomy", 2))


def test_a_caller_can_decline_to_have_its_miss_measured(tmp_path, solvers):
    with service(tmp_path / "db") as http:
        find(http, line(5), mode="fast", queue_miss=False)
        find(http, line(6), mode="fast")
        wait_for(lambda: find(http, line(6), mode="fast")["source"] == "stored" and not metric(http, "queued_finds"))
        assert find(http, line(5), mode="fast", queue_miss=False)["source"] == "predicted"


def test_without_lightgbm_it_still_predicts_and_says_what_to_install(tmp_path, solvers, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with service(tmp_path / "db", device="none", background=False) as http:
        teach(http, solvers)
        answer = guess(http, WIDE)
    assert (answer["source"], "[predict]" in answer["note"]) == ("predicted", True)
    monkeypatch.undo()
    with service(tmp_path / "db", device="none", background=False) as http:
        assert choice(guess(http, WIDE)) == ("predicted", "roomy", 2)
