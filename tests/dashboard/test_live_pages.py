"""Pages while work goes on: finds that overlap, jobs that others start, and going back and forth."""

import gzip
import json
import re
from contextlib import contextmanager

from playwright.sync_api import expect

from hipfind.solvers.find import torch_version
from support.jobs import report_at_end, stored_trials, wait_for_workers, worker
from support.paced import CONFIGS, PACED
from support.pages import figure, paste, rows, upload
from support.row_sums import HOLD_FILE, line
from support.services import served

TOO_LARGE = "reduce -D 65536,65536 -R 1 -O 0"


@contextmanager
def held(http):
    (http.folder / HOLD_FILE).touch()
    try:
        yield
    finally:
        (http.folder / HOLD_FILE).unlink()


def ask(page, text):
    page.get_by_label("Problem", exact=True).fill(text)
    page.keyboard.press("Enter")


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_have_text(name)


def test_a_second_find_takes_the_place_of_the_first_and_back_returns_to_its_answer(page, http):
    page.open("find")
    with held(http):
        ask(page, line(61))
        expect(page.get_by_role("status")).to_contain_text("Finding")
        with page.expect_request("**/v1/find/watch"):
            ask(page, line(62))
        page.get_by_label("Workspace limit").fill("7")
        go(page, "Jobs")
    page.go_back()
    expect(page.panel("Answer").locator(".shape")).to_have_text(re.compile("^4.62 "))
    expect(page.get_by_label("Workspace limit")).to_have_value("7")

    page.panel("Answer").get_by_role("link", name="Details").click()
    provenance = page.panel("Provenance")
    before = http.get("/v1/overview").json()
    page.button("Tune again").click()
    expect(provenance).to_contain_text(re.compile(r"effort\s*tune"))
    after = http.get("/v1/overview").json()
    assert (after["hits"], after["misses"]) == (before["hits"], before["misses"])


def test_a_result_that_is_being_tuned_again_is_not_final_after_back(page, http):
    http.post("/v1/find", json={"problem": line(66)}).raise_for_status()
    page.open("problem", problem=line(66))
    with held(http):
        with page.expect_response("**/v1/find/watch"):
            page.button("Tune again").click()
        go(page, "Problems")
        expect(rows(page).filter(has_text="66").first).to_contain_text("unfinished")
        page.go_back()
        expect(page.get_by_role("status")).to_contain_text("Not final. Measuring: 3 trials")
    expect(page.panel("Provenance")).to_contain_text(re.compile(r"effort\s*tune"))
    expect(page.locator("main")).not_to_contain_text(re.compile("Not final|so far unfinished"))


def test_a_double_click_on_cancel_leaves_the_job_cancelled(page, http):
    asked = []
    page.on("request", lambda request: request.method == "POST" and asked.append(request.url.rpartition("/")[2]))
    with held(http):
        page.open("job", id=http.post("/v1/jobs", json={"workload": line(67), "baseline": False}).json()["id"])
        page.button("Cancel").click()
        expect(page.get_by_role("status")).to_have_text("cancelled")
        page.mouse.down()
        page.mouse.up()
        page.button("Resume").dispatch_event("click", {"detail": 2})
        go(page, "Jobs")
    assert asked == ["cancel"]


def test_timing_pytorch_where_there_is_none_says_so_and_starts_no_job(page, http):
    job = report_at_end(http, http.post("/v1/jobs", json={"workload": line(68), "baseline": False}).json()["id"])
    baseline = {"name": "pytorch", "version": "", "library": "", "reason": "PyTorch is not installed"}
    page.route(
        "**/v1/find/watch", lambda it: it.fulfill(body=f"event: answer\ndata: {json.dumps({'baseline': baseline})}\n\n")
    )
    page.open("job", id=job["id"])
    page.button("Time PyTorch").click()
    expect(page.get_by_role("alert")).to_contain_text("PyTorch is not installed")
    assert http.get("/v1/jobs").json()["jobs"][0]["id"] == job["id"]


def test_filters_and_sorting_take_the_search_as_it_stands_in_the_box(page):
    page.open("problems", q="fp16")
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Device").select_option("gfx90a:104")
    expect(page.get_by_role("status")).to_have_text("120 results")
    page.get_by_role("searchbox").fill("fp32")
    page.get_by_role("link", name="Time").click()
    expect(page.get_by_role("status")).to_have_text("60 results")
    expect(page.get_by_role("searchbox")).to_have_value("fp32")


def test_a_page_says_that_the_service_is_down_and_shows_once_it_is_back(page):
    page.refusals.add("net::ERR_CONNECTION_REFUSED")
    page.open("find")
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    page.get_by_role("navigation").get_by_role("link", name="Compare").click()
    expect(page.get_by_role("alert")).to_contain_text("The service did not answer")
    page.unroute("**/*")
    page.button("Try again").click()
    expect(page.locator("h1")).to_have_text("Compare")


def test_a_dynamic_only_answer_says_so_until_the_rest_is_measured(page):
    page.open("find", problem=line(63), mode="dynamic_hybrid")
    page.button("Find").click()
    expect(page.panel("Answer")).to_contain_text("Only dynamic solvers have been measured")
    page.open("problems", q="Dynamic  Only")
    expect(rows(page)).to_contain_text(["dynamic only"])
    page.open("problems", caveat="dynamic_only")
    page.button("Measure these again").click()
    expect(page.get_by_role("status")).to_have_text("done")
    page.go_back()
    expect(page.get_by_text("No result matches")).to_be_visible()


def test_a_miss_has_a_tune_button_only_while_that_would_help(page, http):
    for problem in (TOO_LARGE, line(6400)):
        http.post("/v1/find", json={"problem": problem, "mode": "fast", "queue_miss": False}).raise_for_status()
    page.open()
    hopeless, tunable = (rows(page.panel("Most costly misses")).filter(has_text=text) for text in ("65536", "6400"))
    expect(tunable.get_by_role("button")).to_have_text("Tune")
    expect(hopeless).to_contain_text(re.compile("bytes.*cannot run"))
    with held(http):
        job = http.post("/v1/jobs", json={"workload": line(6400), "baseline": False}).json()
        expect(tunable).to_contain_text("being tuned")
        expect(hopeless.or_(tunable).get_by_role("button")).to_have_count(0)
    report_at_end(http, job["id"])


def test_the_job_form_outlasts_paging_and_back_and_the_list_shows_the_jobs_of_others(page, http):
    def start(name):
        terms = {"workload": TOO_LARGE, "name": name, "baseline": False}
        http.post(f"/v1/jobs/{http.post('/v1/jobs', json=terms).json()['id']}/cancel").raise_for_status()

    page.open("jobs")
    page.get_by_label("Or upload a log").set_input_files(upload("model.log.gz", gzip.compress(line(65).encode())))
    page.get_by_label("Name").fill("half")
    for number in range(21):
        start(f"theirs {number}")
    expect(rows(page.panel("All jobs")).first).to_contain_text("theirs 20")
    page.button("Next").click()
    rows(page.panel("All jobs")).get_by_role("link", name="theirs 0").click()
    expect(page.locator("h1")).to_have_text("theirs 0")
    page.go_back()
    expect(page.get_by_label("Name")).to_have_value("half")
    expect(page.get_by_label("Or upload a log")).to_have_value(re.compile("model.log.gz$"))
    expect(page.panel("Coverage")).to_contain_text("1 missing")


def test_the_next_page_starts_at_its_first_row_and_back_returns_to_the_last(page):
    page.open("problems")
    page.button("Next").click()
    expect(page.locator(".pager")).to_contain_text("100 of")
    expect(rows(page).first).to_be_in_viewport()
    page.go_back()
    expect(page.locator(".pager")).to_contain_text("50 of")
    expect(rows(page).last).to_be_in_viewport()


def test_a_job_goes_from_the_dashboard_through_postgresql_to_a_separate_worker(page, postgres_url, tmp_path):
    db = postgres_url
    with served(db, "--device", "none", command=PACED, log_path=tmp_path / "log") as http, worker(db):
        wait_for_workers(http, 1)
        page.open("jobs", service=http)
        paste(page, "Workload", "\n".join(map(line, (71, 72, 71))))
        expect(page.panel("Coverage")).to_contain_text("2 missing")
        page.get_by_label("Effort").select_option("exhaustive")
        page.get_by_label("Also time PyTorch").uncheck()
        page.button("Start tuning").click()
        expect(page.get_by_role("status")).to_have_text("done", timeout=120_000)
        expect(figure(page, "Problems done")).to_have_text("2 / 2")
        expect(figure(page, "Trials")).to_have_text(str(2 * CONFIGS))
        assert len(stored_trials(db)) == 2 * CONFIGS
        expect(page.panel("Before and after")).to_contain_text("default config")

        page.button("Time PyTorch").click()
        if torch_version():
            expect(page.locator("h1")).to_contain_text("PyTorch's times", timeout=120_000)
            expect(page.get_by_role("status")).to_have_text("done", timeout=120_000)
            expect(figure(page, "vs PyTorch")).to_have_text(re.compile(r"\d"))
        else:
            expect(page.get_by_role("alert")).to_contain_text("PyTorch is not installed")
        rows(page.panel("Before and after")).first.get_by_role("link").click()
        expect(figure(page, "Winner")).to_have_text("paced")
        expect(page.locator(".baseline")).to_contain_text("as fast" if torch_version() else "has not been timed")
        page.goto("about:blank")
