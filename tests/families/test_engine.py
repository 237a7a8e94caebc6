"""Finding, storing and serving variants."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from math import ceil
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from hipfind.engine.engine import Engine
from hipfind.engine.settings import Settings
from hipfind.kernels.errors import OutOfMemoryError
from hipfind.kernels.formulas import least
from hipfind.kernels.runtime import NativeInvoker
from hipfind.perfdb.db import maintenance, pruning
from hipfind.perfdb.results.families import Families
from hipfind.service.cli import hipfind
from hipfind.solvers.families import Family, NoVariantError, sizes_of
from hipfind.solvers.find.runner import Runner
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import integers
from hipfind.solvers.registry import registered
from support.family_cases import conv, of_x
from support.launcher import aligned
from support.planted import SMALL, Fault, Planted
from support.row_sums import line, row_sums

SUMS = parse_problem(line(33))


def opened(db, device=None):
    return Engine(Settings(db=str(db), device="cpu", background=False), device)


def launched(engine, variant, sizes, **arrays):
    invoker = NativeInvoker(variant.invoker_json, engine.families.codes(variant), 0)
    workspace = aligned(np.full(invoker.workspace_bytes(sizes) // 4 + 1, np.nan))
    invoker.launch([arrays[name].ctypes.data for name in invoker.tensors], None, workspace.ctypes.data, 0, sizes)


@pytest.fixture
def solvers():
    with row_sums() as by_id:
        yield by_id


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("families") / "perf.db") as engine:
        yield engine


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        conv((1, 64, 1, 40), (16, 64, 1, 7), dtype="fp32", pads=[0, 3], bias=True),
        conv((2, 8, 6, 10), (8, 8, 1, 3), "NHWC", loads=["gate"], stores=[{"step": "statistics", "per": "image"}]),
        of_x("batchnorm", (4, 16, 12, 10), direction="training"),
        of_x("groupnorm", (2, 32, 12, 10), "NHWC", groups=4),
        of_x("pooling", (2, 16, 12, 10), window=[3, 3], strides=[2, 2]),
        of_x("reduce", (4, 16, 12, 10), None, op="mean", axes=[2, 3]),
    ],
    ids=lambda problem: problem.operation,
)
def test_a_found_variant_is_stored_with_its_code_and_not_found_twice(engine, problem, fixed):
    variant = engine.families.find(problem, fixed=fixed)
    assert (variant.sizes, variant.fixed) == (sizes_of(problem), fixed)
    assert variant.fits((*variant.sizes[:-1], variant.sizes[-1] + 1))
    assert variant in engine.families.stored(Family.of(problem))
    assert list(engine.families.codes(variant)) == variant.code_ids
    assert engine.families.find(problem, fixed=fixed) == variant


@pytest.mark.parametrize("length", [2, 41, 700])
def test_the_native_launcher_runs_a_variant_at_sizes_that_were_never_planned(engine, length):
    variant = engine.families.find(conv((1, 64, 1, 40), (16, 64, 1, 7), dtype="fp32", pads=[0, 3], bias=True))
    rng = np.random.default_rng(0)
    x, w, bias, y = (aligned(rng.normal(size=count)) for count in (64 * length, 16 * 64 * 7, 16, 16 * length))
    launched(engine, variant, (1, 64, 1, length), x=x, w=w, bias=bias, y=y)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.reshape(64, -1), [(0, 0), (3, 3)]), 7, axis=1)
    expected = np.einsum("cpt,kct->kp", windows, w.reshape(16, 64, 7)) + bias[:, None]
    np.testing.assert_allclose(y.reshape(16, -1), expected, atol=2e-4)


def test_sizes_far_from_every_winner_get_another_and_its_edges_are_not_verified_again(engine, solvers, monkeypatch):
    first = engine.families.find(SUMS)
    assert engine.families.find(parse_problem(line(100))) == first
    used, call = set(), Runner.call

    def noting(runner, method, *args, **options):
        used.update([sizes_of(args[0])] if method == "use" else [])
        return call(runner, method, *args, **options)

    monkeypatch.setattr(Runner, "call", noting)
    second = engine.families.find(parse_problem(line(200)))
    assert (second.sizes, used) == ((4, 200), {(4, 200)})
    assert {first.id, second.id} <= {each.id for each in engine.families.stored(Family.of(SUMS))}


class WrongWhenSmall(Planted):
    def plan(self, problem, device, config):
        plan = super().plan(problem, device, config)
        (step,), is_small = plan.steps, 1 - least(1, problem.x.lengths[3] - 2)
        fault = integers(step.args[-1].dtype, is_small * Fault.UNWRITTEN_TAIL.value)
        return replace(plan, steps=[replace(step, args=[*step.args[:-1], fault])])


class InFloats(Planted):
    def reject(self, problem, device):
        return "too wide" if ceil(problem.x.lengths[3] / 64) > 9 else None


class Cached(Planted):
    plan = lru_cache(Planted.plan)


class Pinning(Planted):
    def reject(self, problem, device):
        return "too wide" if len(range(problem.x.lengths[3])) > 999 else None


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("kind", [Planted, InFloats, Cached, Pinning])
def test_a_plug_in_gets_a_family_only_if_it_can_be_traced(engine, kind, fixed):
    channels = 3 + [Planted, InFloats, Cached, Pinning].index(kind)
    with registered(kind(estimate=0.01)):
        variant = engine.families.find(conv((2, channels, 5, 7), (4, channels, 1, 1), dtype="fp32"), fixed=fixed)
    assert variant.solver == ("planted_none" if kind is Planted else "conv_igemm_dynamic")


def test_a_winner_that_is_wrong_only_at_an_edge_is_not_served(engine):
    problem = parse_problem(SMALL.replace("-k 4", "-k 5"))
    with registered(WrongWhenSmall(estimate=0.01)):
        assert engine.families.find(problem).solver == "conv_igemm_dynamic"
        with pytest.raises(NoVariantError, match=r"x:2x3x2x2.*wrong_result") as error:
            engine.families.find(problem, fixed=True)
    assert not error.value.passing


def test_a_lack_of_memory_is_a_passing_failure_and_an_unsupported_type_a_lasting_one(engine, monkeypatch):
    with pytest.raises(NoVariantError, match="unsupported") as lasting:
        engine.families.find(conv((1, 4, 5, 5), (4, 4, 1, 1), dtype="int8"))

    def full(*_, **__):
        raise OutOfMemoryError("no room")

    problem = of_x("pooling", (2, 5, 12, 10), window=[3, 3], strides=[2, 2])
    with monkeypatch.context() as patch, pytest.raises(NoVariantError, match="no room") as passing:
        patch.setattr(Runner, "call", full)
        engine.families.find(problem)
    assert (lasting.value.passing, passing.value.passing) == (False, True)
    assert engine.families.find(problem).solver == "pool_direct"


def test_ranks_that_share_a_perf_db_find_a_family_once(engine):
    problem = of_x("pooling", (2, 7, 12, 10), window=[3, 3], strides=[2, 2])
    with opened(engine.settings.db) as other, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda each: each.families.find(problem), (engine, other))
    assert first.time_us == second.time_us


@pytest.mark.parametrize("on_postgres", [False, True])
def test_variants_of_an_older_solver_are_replaced_or_pruned_and_a_saved_time_is_kept(
    tmp_path, solvers, request, on_postgres
):
    family = Family.of(SUMS)
    with opened(request.getfixturevalue("postgres_url") if on_postgres else tmp_path / "perf.db") as engine:
        engine.families.save(family, replace(engine.families.find(SUMS), pytorch_time_us=5.0))
        assert [each.pytorch_time_us for each in engine.families.stored(family)] == [5.0]
        engine.families.find(parse_problem(line(999)))
        for solver in solvers.values():
            solver.version += 1
        assert engine.families.stored(family) == []
        assert engine.families.find(SUMS).solver_version == 2
        assert len(Families(engine.database).all(engine.measurer.device)) == 1
        assert pruning.prune(engine.database) == pruning.Pruned()
        for solver in solvers.values():
            solver.version += 1
        assert pruning.prune(engine.database) == pruning.Pruned(code_objects=1, variants=1)
        assert Families(engine.database).all(engine.measurer.device) == []
        assert maintenance.check(engine.database).faults == []


def test_a_bundle_runs_an_unseen_size_with_no_compiler_even_after_an_upgrade(engine, tmp_path, solvers, monkeypatch):
    (tmp_path / "workload.txt").write_text(line(33))
    command = ["bundle", str(tmp_path / "workload.txt"), "--db", str(tmp_path / "perf.db"), "--device", "cpu"]
    result = CliRunner().invoke(hipfind, [*command, "-o", str(tmp_path / "model.db")])
    assert (result.exit_code, "other batch and image sizes: 1 on" in result.output) == (0, True)
    for solver in solvers.values():
        monkeypatch.setattr(solver, "source_hash", lambda _: "edited")
    with opened(tmp_path / "model.db", replace(engine.measurer.device, compiler="none")) as shipped:
        (variant,) = shipped.families.stored(Family.of(SUMS))
        x, y = aligned(np.ones(9 * 50)), aligned(np.zeros(9))
        launched(shipped, variant, (9, 50), x=x, y=y)
        assert list(y) == [50] * 9
        with pytest.raises(NoVariantError, match="no compiler"):
            shipped.families.find(parse_problem(line(9999)))


def test_a_variant_from_a_merged_file_is_not_served_but_says_which_config_to_verify(tmp_path, solvers):
    family, exported = Family.of(SUMS), str(tmp_path / "results.jsonl")
    with opened(tmp_path / "theirs.db") as theirs, mock.patch.object(solvers["plain"], "estimate_us", return_value=9.0):
        assert theirs.families.find(SUMS).solver == "roomy"
    for command in (
        ["db", "export", exported, "--db", theirs.settings.db],
        ["import", exported, "--db", str(tmp_path / "ours.db")],
    ):
        result = CliRunner().invoke(hipfind, command)
        assert result.exit_code == 0, result.output
    with opened(tmp_path / "ours.db") as ours:
        assert ours.families.stored(family) == []
        assert [ours.families.find(SUMS)] == ours.families.stored(family)
        assert ours.families.find(SUMS).solver == "roomy"
