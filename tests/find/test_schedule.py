"""Which trials a find runs, on simulated times."""

import math
from dataclasses import replace

import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.solvers.find import FindOptions, Hint, rank, rejections, unsettled
from hipfind.solvers.find.ranking import defended
from hipfind.solvers.find.schedule import Schedule
from hipfind.solvers.find.trial import Outcome
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Plan
from hipfind.solvers.registry import registered
from hipfind.solvers.solver import Solver

PROBLEM = parse_problem("conv -n 2 -c 3 -H 5 -W 7 -k 4 -y 1 -x 1 -F 1")
DEVICE = Device(amd_target("gfx942"), 304, "simulated", 2**36, 0, "", "")


class Simulated(Solver):
    """Its time is a bowl around `best`, which its estimate does not know of."""

    operation = "conv"
    files = ()

    def __init__(self, id, time_us, best=(), sides=12, estimate=None, dynamic=False, **plan):
        self.id, self.dynamic, self.least_us, self.sides, self.properties = id, dynamic, time_us, sides, plan
        self.best, self.estimate = dict(zip("abcde", best, strict=False)), estimate or 0.9 * time_us

    def space(self, problem, device):
        return dict.fromkeys(self.best, range(self.sides))

    def prune(self, problem, device, config):
        return "seven is unlucky" if config.get("a") == 7 else None

    def shortlist(self, problem, device):
        return [dict.fromkeys(self.best, 0)]

    def estimate_us(self, problem, device, config):
        return self.estimate

    def plan(self, problem, device, config):
        return Plan((), **self.properties)

    def time_us(self, config):
        return self.least_us * (1 + sum(abs(config[name] - best) for name, best in self.best.items()) / 20)


class SimulatedEvaluator:
    problem, device, overturned = PROBLEM, DEVICE, False

    def __init__(self):
        self.runs, self.races = [], []

    def compile(self, proposal):
        return []

    def measure(self, proposal, compiles, best_us=None):
        if best_us is not None:  # finalists are verified again without one
            self.runs.append(proposal.key)
        time_us = proposal.solver.time_us(proposal.config)
        return proposal.trial(DEVICE, Outcome.OK, time_us=time_us, spread_us=time_us / 50, samples=9, compile_s=0.5)

    def race(self, finalists):
        self.races.append({trial.solver for _, trial in finalists})
        return [trial for _, trial in finalists]

    def cross_check(self):
        pass

    def release(self):
        pass


class Find:
    def __init__(self, solvers, known=(), hints=(), starts=(), starts_only=False, **options):
        self.options = FindOptions(solvers=frozenset(solver.id for solver in solvers), **options)
        evaluator = SimulatedEvaluator()
        with registered(*solvers):
            measured = list(Schedule(evaluator, self.options, known, hints, 3, starts, starts_only).trials())
            self.trials = list({trial.key: trial for trial in (*known, *measured)}.values())
            self.rejected = dict(rejections(PROBLEM, DEVICE, self.options, self.trials))
            self.unsettled = unsettled(PROBLEM, DEVICE, self.options, self.trials, self.options.solvers)
        self.runs, self.races, self.ran = evaluator.runs, evaluator.races, [solver for solver, _ in evaluator.runs]
        self.ranking = rank(self.trials, self.options)
        self.winner = self.ranking[0]


def test_low_estimates_run_first_and_a_hopeless_one_never_starts():
    found = Find([Simulated("naive", 5000), Simulated("fair", 200), Simulated("good", 100)])
    assert (found.ran, found.winner.solver, found.unsettled) == (["good", "fair"], "good", frozenset())
    assert found.rejected == {"naive": "cut off: its estimate is 45 times the best time"}


def test_a_start_from_before_the_solver_had_another_choice_is_measured_with_its_first_value():
    found = Find([Simulated("grown", 100, [5, 0])], starts=[Hint("grown", {"a": 5})], starts_only=True)
    assert [trial.config for trial in found.trials] == [{"a": 5, "b": 0}]


class Listed(Simulated):
    def shortlist(self, problem, device):
        return [{"a": a} for a in range(3)]


@pytest.mark.parametrize(("time_us", "runs"), [(150, 1), (95, 3)])
def test_a_solver_that_should_lose_gets_its_whole_shortlist_only_if_it_does_well(time_us, runs):
    found = Find([Listed("favourite", 100, [0]), Listed("outsider", time_us, [2], estimate=140)])
    assert (found.ran.count("favourite"), found.ran.count("outsider")) == (3, runs)
    assert found.winner.time_us == min(100, time_us)


@pytest.mark.parametrize(
    ("trait", "option", "reason"),
    [
        ({"workspace_bytes": 64}, {"workspace_limit_bytes": 63}, "needs 64 bytes of workspace, and the limit is 63"),
        ({"deterministic": False}, {"deterministic": True}, "not deterministic"),
        ({}, {"dynamic_only": True}, "only dynamic solvers"),
    ],
)
def test_a_solver_that_was_cut_off_gets_its_turn_when_the_winner_is_ruled_out(trait, option, reason):
    solvers = [Simulated("naive", 5000, dynamic=True), Simulated("good", 100, **trait)]
    first = Find(solvers)
    with registered(*solvers):
        assert unsettled(PROBLEM, DEVICE, replace(first.options, **option), first.trials, first.options.solvers) == {
            "naive"
        }
    second = Find(solvers, first.trials, **option)
    assert (second.ran, second.winner.solver) == (["naive"], "naive")
    assert reason in second.rejected["good"]


def test_few_calls_get_the_dynamic_kernel_without_a_compile_and_many_the_fastest():
    solvers = [Simulated("static", 100), Simulated("dynamic", 120, dynamic=True)]
    once = Find(solvers, expected_calls=10)
    assert (once.ran, once.winner.solver, once.unsettled) == (["dynamic"], "dynamic", frozenset())
    hot = Find(solvers, once.trials, expected_calls=10**6)
    assert (hot.ran, hot.winner.solver) == (["static"], "static")
    break_even = 0.5e6 / (120 - 100)
    for calls, winner in (break_even - 1, "dynamic"), (break_even + 1, "static"):
        assert rank(hot.trials, FindOptions(expected_calls=calls))[0].solver == winner


def test_only_a_solver_with_no_known_trial_is_measured():
    solvers = [Simulated("one", 100), Simulated("other", 150)]
    known = Find(solvers).trials
    assert Find(solvers, known).ran == []
    assert Find(solvers, known[:1]).ran == ["other"]


def test_a_config_that_its_solver_no_longer_accepts_is_no_rival():
    solver = Simulated("one", 100, best=(7,))
    [trial] = Find([solver]).trials
    assert Find([solver], [replace(trial, config={"a": 7}, time_us=1.0)]).runs == [trial.key]


def test_a_failure_is_repeated_only_while_there_is_no_winner():
    solvers = [Simulated("one", 100), Simulated("other", 150)]
    one, other = Find(solvers).trials
    failed = replace(one, outcome=Outcome.COMPILE_ERROR, time_us=None)
    assert Find(solvers, [failed, other]).ran == []
    assert Find(solvers, [failed]).ran == ["one", "other"]


def test_a_solver_that_raises_is_rejected_and_the_others_answer():
    broken = Simulated("broken", 50)
    broken.plan = lambda *_: 1 / 0
    found = Find([broken, Simulated("good", 100)])
    assert found.winner.solver == "good"
    assert "ZeroDivisionError" in found.rejected["broken"]


@pytest.mark.parametrize(("challenger_us", "winner"), [(99.0, "holder"), (95.0, "challenger")])
def test_a_known_winner_gives_way_only_to_a_lead_above_the_noise(challenger_us, winner):
    holder = Simulated("holder", 100)
    found = Find([holder, Simulated("challenger", challenger_us)], Find([holder]).trials)
    assert (found.winner.solver, found.races) == (winner, [{"holder", "challenger"}])


@pytest.mark.parametrize(("rival_us", "is_kept"), [(1150.0, True), (1100.0, False), (684.0, False)])
@pytest.mark.parametrize("timing", [{"spread_us": 900.0, "samples": 9}, {"spread_us": 0.0, "samples": 1}])
def test_no_unsteady_timing_keeps_a_winner_that_is_clearly_slower(rival_us, is_kept, timing):
    options = FindOptions()
    holder = replace(Find([Simulated("holder", 1190)]).winner, **timing)
    rival = replace(holder, solver="rival", time_us=rival_us)
    kept, stored = defended(holder, [rival], options), replace(holder, margin_us=1191 - rival_us)
    assert bool(kept.message) == is_kept
    for each in (kept, stored):
        assert rank([rival, each], options)[0].solver == ("holder" if is_kept else "rival")


def test_a_known_winner_is_judged_by_its_time_today():
    holder = Simulated("holder", 100)
    known = Find([holder]).trials
    holder.least_us = 130
    assert Find([holder, Simulated("challenger", 110)], known).winner.solver == "challenger"


def test_measuring_again_keeps_the_tuned_winner():
    solver = Simulated("one", 100, best=(9, 4))
    tuned = Find([solver], effort="exhaustive")
    assert len(tuned.runs) == len(set(tuned.runs)) == 11 * 12
    again = Find([solver], tuned.trials, remeasure=True)
    assert tuned.winner.key in again.runs
    assert again.winner.config == solver.best


@pytest.mark.parametrize("best", [(9, 4, 6), (9, 4, 6, 2, 10)], ids=["listed", "sampled"])
def test_the_search_comes_near_the_best_of_a_large_space(best):
    found = Find([Simulated("rival", 140, best=(3, 3)), Simulated("one", 100, best)], effort="tune", budget_trials=80)
    assert found.winner.time_us <= 100 * 1.151


def test_the_search_keeps_to_its_budget_and_its_seed_and_repeats_nothing():
    solvers = [Simulated("one", 100, best=(9, 4, 6))]
    first = Find(solvers, effort="tune", budget_trials=20)
    assert first.runs == Find(solvers, effort="tune", budget_trials=20).runs
    assert first.runs != Find(solvers, effort="tune", budget_trials=20, seed=1).runs
    resumed = Find(solvers, first.trials, effort="tune", budget_trials=20)
    assert len({*first.runs, *resumed.runs}) == len(first.runs) + len(resumed.runs) == 40
    assert all(dict(config)["a"] != 7 for _, config in first.runs + resumed.runs)


def test_a_spent_budget_still_gives_a_winner():
    found = Find([Simulated("one", 100, best=(9, 4))], effort="tune", budget_s=0)
    assert len(found.runs) == 1
    assert math.isfinite(found.winner.time_us)


def test_a_hint_is_measured_if_it_fits():
    hints = [Hint("gone", {}), Hint("one", {"a": 7, "b": 4}), Hint("one", {"a": 99}), Hint("one", {"a": 9, "b": 4})]
    found = Find([Simulated("one", 100, best=(9, 4))], hints=hints)
    assert (len(found.runs), found.winner.time_us) == (2, 100)
