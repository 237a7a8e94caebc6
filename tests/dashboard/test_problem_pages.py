"""What the pages say of a problem of any operation: its label, its requests to copy, and how good its winner is."""

import json
import re
import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.families import Families
from hipfind.perfdb.results.store import Store
from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.families import Family, Variant
from hipfind.solvers.find import Baseline, FindOptions
from hipfind.solvers.find.ranking import defended
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problem, parse_problems
from hipfind.solvers.registry import solver_for, solvers_for
from support.dashboard import GPU, STALE, TUNED, find_db, key, list_result, made_up_trial, store_find, store_gpu_results
from support.look_alikes import LOOK_ALIKES
from support.pages import figure, paste, rows, upload
from support.services import served

READER, WRITER = "may-only-read", "may-also-write"
MAX_POOLING = "pool -n 1 -c 8 -H 8 -W 8 -y 3 -x 3 -p 1 -q 1 -m max"
COLUMN_MAJOR = "linear-forward-x:4x8:1x4:fp32-w:6x8:fp32-y:4x6:fp32"


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """The pages have its read-only token, so a miss is predicted, and nothing is measured behind the tests' backs."""
    db = tmp_path_factory.mktemp("problems") / "perf.db"
    with Database(db) as database:
        store_gpu_results(store := Store(database))
        store.add_baseline(parse_problem(TUNED), GPU, Baseline(version="2.9", library="MIOpen 3.4", time_us=250.0))
        for problem in LOOK_ALIKES:
            list_result(store, problem.network_config)
    with served(db, "--read-token", READER, "--write-token", WRITER) as http:
        http.headers["Authorization"], http.db = f"Bearer {WRITER}", db
        yield http


@pytest.fixture(autouse=True)
def signed_in(page):
    page.add_init_script(f"localStorage.setItem('hipfind.token', '{READER}')")


def test_no_two_problems_share_a_label_and_whatever_a_row_shows_finds_it(page, http):
    shown = {}
    for offset in (0, 50):
        page.open("problems", offset=offset)
        read = "all => all.map(row => [row.querySelector('a.problem').title, [...row.cells].map(it => it.innerText)])"
        shown |= dict(rows(page).evaluate_all(read))
    assert len({tuple(cells[:3]) for cells in shown.values()}) == len(shown) == len(LOOK_ALIKES) + 3
    for network_config, cells in shown.items():
        text = " ".join([*cells[:5], cells[8]])
        found = http.get("/v1/results", params={"q": text, "limit": 1000}).json()["results"]
        assert network_config in [it["network_config"] for it in found], text

    assert set(ACTIVATIONS) <= set(page.locator("#fusion option").evaluate_all("all => all.map(it => it.value)"))
    page.get_by_label("Fused steps").select_option("silu")
    expect(rows(page)).to_contain_text(["groupnorm fwd", "batchnorm training"])


@pytest.mark.parametrize(
    ("direction", "steps", "shown"),
    [
        ("forward", "loads:batchnorm,relu-stores:statistics.per=image", ["batchnorm, relu", "statistics per image"]),
        ("forward", "stores:statistics.variance=0", ["statistics without variance"]),
        ("backward_data", "stores:mask,norm_sums.relu=1", ["mask, norm sums with relu"]),
    ],
)
def test_the_shape_panel_gives_the_steps_in_words(page, direction, steps, shown):
    bare = parse_problem(TUNED).network_config.replace("forward", direction)
    page.open("problem", problem=f"{bare}-{steps}")
    assert page.panel("Shape").locator("dd").all_inner_texts()[-1 - len(shown) : -1] == shown


def test_a_family_is_labelled_like_a_problem_with_a_row_for_each_variant(page, http):
    page.open("families")
    expect(page.locator("main")).to_contain_text("None is stored yet")
    problems = [*(it for it in LOOK_ALIKES if Family.of(it)), parse_problem(COLUMN_MAJOR)]
    with Database(http.db) as database:
        for number, problem in enumerate(problems):
            solver = solvers_for(problem)[0]
            stamp = {"solver_version": solver.version, "source_hash": solver.source_hash(GPU), "compiler": GPU.compiler}
            variant = Variant("new", solver.id, {"tile": 8}, "{}", problem.x.lengths, 12.0, True, 480.0, **stamp)
            older = [replace(variant, id="old", source_hash="older")] if number == len(problems) - 1 else []
            for each in (*older, variant):
                Families(database).put(GPU, Family.of(problem).key, each.id, each.to_json(), {})
    keys = {Family.of(it).key for it in problems}
    labels = set()
    for offset in range(0, len(keys), 25):
        page.open("families", offset=offset)
        labels |= set(page.locator("tbody .problem").all_inner_texts())
    assert len(labels) == len(keys)
    assert not [label for label in labels if "NaN" in label or "undefined" in label]

    page.get_by_label("Operation").select_option("linear")
    expect(page.get_by_role("status")).to_have_text("6 families")
    label = r"linear fwd \*.8 . 6.8 x in axis order 1\.0 fp32"
    expect(rows(page).first).to_contain_text(re.compile(rf"{label}gfx942.*4.8linear_igemm.*12\.0.*480"))
    expect(rows(page).locator(".tag")).to_have_text(["outdated"])
    assert http.get("/v1/families", params={"device": "gfx90a:104"}).json()["total"] == 0


def one_of_each_kind():
    examples = [example for operation in OPERATIONS.values() for example in operation.examples]
    problems = [problem for spelling in (MAX_POOLING, *examples) for problem in parse_problems(spelling)]
    kinds = {}
    for it in problems:
        kinds.setdefault((it.operation, it.direction, it.is_fused), it)
    return list(kinds.values())


def test_the_copied_curl_and_python_run_for_every_operation_and_direction(page, monkeypatch, capsys):
    monkeypatch.setenv("HIPFIND_TOKEN", READER)
    monkeypatch.setenv("no_proxy", "*")
    problems = one_of_each_kind()
    assert {(it.operation, it.direction) for it in problems} >= {(it.operation, it.direction) for it in LOOK_ALIKES}
    for problem in problems:
        page.open("problem", problem=problem.network_config)
        curl, python = page.panel("Ask for it").locator("pre").all_text_contents()
        answer = json.loads(subprocess.run(["sh", "-c", curl], capture_output=True, check=True).stdout)
        assert answer["network_config"] == problem.network_config
        names = {}
        exec(python, names)
        assert names["tensors"].keys() == problem.operands.keys()
        assert capsys.readouterr().out.split()[0] == answer["winner"]["solver"]


def test_a_line_for_both_directions_of_a_max_pooling_gets_both(page):
    page.open("find")
    paste(page, "Problem", MAX_POOLING)
    page.keyboard.press("Enter")
    expect(page.panel("Answer").locator("a.problem")).to_contain_text(["pooling fwd", "pooling bwd"])


def test_an_unfinished_find_says_so_and_a_stored_baseline_gives_the_gain(page):
    page.open("problem", problem=TUNED)
    expected = ["Its find is unfinished", "2.50\N{MULTIPLICATION SIGN} as fast as PyTorch", "2.9 with MIOpen 3.4"]
    for text in expected:
        expect(page.locator("main")).to_contain_text(text)
    page.open("find", problem=TUNED, device=GPU.id)
    page.button("Find").click()
    for text in expected:
        expect(page.panel("Answer")).to_contain_text(text)


def test_a_former_winner_that_was_kept_is_the_only_winner_on_its_page(page, http):
    problem = parse_problem(TUNED.replace("-n 8", "-n 2"))
    config = next(solver_for(problem, "conv_igemm").configs(problem, GPU))
    rival = made_up_trial(problem, "conv_igemm", config, 98.0, workspace_bytes=4096)
    kept = defended(made_up_trial(problem, "conv_naive", {}, 100.0), [rival], FindOptions())
    with Database(http.db) as database:
        store_find(Store(database), problem, [kept, rival])
    page.open("problem", problem=problem.network_config)
    expect(figure(page, "Winner")).to_have_text("conv_naive")
    expect(page.panel("Ranked solvers")).to_contain_text("a rival's lead of 2.00 us is within the noise")
    expect(page.panel("Best so far")).to_contain_text("Trial 1 of 2 is the winner")
    expect(page.panel("Time against workspace")).to_contain_text("The winner needs no workspace.")
    page.open("problem", problem=TUNED)
    expect(page.panel("Roofline")).to_contain_text("This result sets the arithmetic roof. The roof is")


def test_a_mistyped_token_signs_no_other_tab_out_and_signing_out_ends_the_notices(browser, http):
    def sign_in(tab, token):
        tab.get_by_label("Token").fill(token)
        tab.get_by_label("Stay signed in").check()
        tab.get_by_role("button", name="Sign in").click()

    with browser.new_context() as context:
        tabs = first, second = context.new_page(), context.new_page()
        for tab in tabs:
            tab.goto(f"{http.base_url}#/import")
            expect(tab.locator("h1")).to_have_text("Sign in")
        sign_in(first, WRITER)
        expect(first.locator("h1")).to_have_text("Import")
        sign_in(second, "mistyped")
        expect(second.get_by_role("alert")).to_contain_text("not one of this service's")
        first.reload()
        first.get_by_label("Files to import").set_input_files(upload("secret.txt", b"no database"))
        first.get_by_role("button", name="Import").last.click()
        expect(first.get_by_role("alert")).to_contain_text("secret.txt")
        first.get_by_role("button", name="Sign out").click()
        sign_in(first, READER)
        expect(first.locator("h1")).to_have_text("Import")
        expect(first.get_by_role("alert")).to_have_count(0)


def test_coverage_counts_what_is_outdated_and_says_why(page):
    page.open("jobs", device=GPU.id)
    paste(page, "Workload", STALE)
    expect(page.panel("Coverage")).to_contain_text(re.compile("1 outdated.*source has changed"))


def test_a_row_of_a_comparison_opens_the_version_in_that_row(page, http):
    for version, ms in (("3.4.0", 1), ("3.5.0", 2)):
        name = {"name": "gfx90a68.HIP.fdb.txt", "miopen_version": version}
        http.post("/v1/import", params=name, content=find_db({key(1): ("Gemm", ms)})).raise_for_status()
    page.open("compare", library="miopen")
    rows(page).locator("a.problem").click()
    expect(figure(page, "Time")).to_have_text("2.00 ms")
    page.get_by_role("link", name="Show the current result").click()
    expect(figure(page, "Time")).to_have_text("1.00 ms")
