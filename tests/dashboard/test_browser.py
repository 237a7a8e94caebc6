"""The dashboard in Chromium, against a real `hipfind serve`."""

import bz2
import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from support.dashboard import FORMULA, GPU, MARKUP, RECORDS, STALE, TUNED, find_db, key
from support.pages import figure, paste, rows, upload
from support.row_sums import HOLD_FILE, line
from support.services import served
from support.tools import thorough

IMPORTED = {"device": "gfx90a:104", "library": "miopen"}
CPU_NOTICE = "cpu timing, not a GPU measurement"
UNSUPPORTED = "convint8 -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -F 1"


def test_a_find_is_measured_then_stored_and_always_marked_as_a_cpu_timing(page):
    page.open("find")
    page.keyboard.type(line(21))
    page.keyboard.press("Enter")
    answer = page.panel("Answer")
    expect(answer.locator("header .tag")).to_have_text("measured")
    expect(answer).to_contain_text(CPU_NOTICE)
    expect(rows(answer).locator(".tag", has_text="cpu")).to_have_count(3)

    page.get_by_label("Workspace limit").fill("0")
    page.get_by_label("Deterministic solvers only").check()
    page.button("Find").click()
    expect(answer.locator("header .tag")).to_have_text("stored")
    expect(rows(answer)).to_have_text([re.compile("plain")])
    expect(page.panel("Rejected solvers")).to_contain_text("1024 bytes")

    answer.get_by_role("link", name="Details").click()
    expect(figure(page, "Time")).to_contain_text("cpu")
    first = page.panel("Provenance").element_handle()
    with page.expect_request("**/v1/find/watch") as sent:
        page.button("Tune again").click()
    assert sent.value.post_data_json["mode"] == "normal"
    first.wait_for_element_state("hidden")
    expect(page.panel("Provenance")).to_contain_text(re.compile(r"effort\s*tune"))


def test_a_link_starts_no_find_and_a_guess_shows_no_time(page, http):
    page.refusals = {422}
    asked = http.get("/v1/overview").json()["misses"]
    page.open("find", problem=key(999), mode="fast", **IMPORTED)
    assert http.get("/v1/overview").json()["misses"] == asked
    page.button("Find").click()
    answer = page.panel("Answer")
    expect(answer).to_contain_text("Predicted, not measured")
    expect(rows(answer).first).to_contain_text("not measured")
    expect(answer).not_to_contain_text(re.compile(r"\d\s(µs|ms)"))

    page.get_by_label("Problem", exact=True).fill("conv -n many")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("expected a whole number, not 'many'")
    expect(answer).to_have_count(0)


def test_a_line_that_names_three_directions_gets_three_answers(page):
    page.open("find", problem=TUNED.replace("-F 1", "-F 0"), device="gfx1100:48", mode="fast")
    page.button("Find").click()
    expect(page.panel("Answer").locator("a.problem")).to_contain_text(["fwd", "bwd data", "bwd weights"])


def test_filters_sorting_and_paging_live_in_the_url(page):
    page.open("problems")
    page.get_by_label("Device").select_option("gfx90a:104")
    expect(page.get_by_role("status")).to_have_text(f"{RECORDS} results")
    page.get_by_label("Type").select_option("fp16")
    expect(page.get_by_role("status")).to_have_text("60 results")
    page.get_by_role("link", name="Time").click()
    expect(page.locator("[aria-sort=descending]")).to_have_text("Time")
    expect(rows(page).first).to_contain_text("120 ms")
    page.button("Next").click()
    expect(rows(page)).to_have_count(10)

    page.reload()
    expect(rows(page).first).to_contain_text("20.0 ms")
    expect(page.get_by_label("Type")).to_have_value("fp16")
    page.go_back()
    expect(rows(page)).to_have_count(50)
    page.get_by_role("searchbox").fill("x:100x16")
    page.keyboard.press("Enter")
    expect(rows(page)).to_have_text([re.compile(r"100\sms")])
    page.get_by_role("searchbox").fill("100%")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No result matches")).to_be_visible()


@pytest.mark.parametrize(("text", "winner"), [(f"./bin/MIOpenDriver {TUNED} -t 1", "conv_igemm"), (key(7), "Gemm")])
def test_pasting_a_line_or_key_jumps_to_its_problem_and_back_returns(page, text, winner):
    page.open("problems")
    paste(page, "Search", text)
    expect(figure(page, "Winner")).to_have_text(winner)
    page.go_back()
    expect(page.locator("h1")).to_have_text("Problems")


def test_markup_stays_text_in_pages_and_formulas_stay_text_in_the_csv(page):
    page.open("problems", sort="time", order="asc", **IMPORTED)
    expect(rows(page).first).to_contain_text(MARKUP)
    with page.expect_download() as download:
        page.button("Download CSV").click()
    with download.value.path().open(newline="") as file:
        solvers = [row["solver"] for row in csv.DictReader(file)]
    assert solvers == [MARKUP, f"'{FORMULA}", *["Gemm"] * (RECORDS - 2)]

    rows(page).first.get_by_role("link").click()
    expect(figure(page, "Winner")).to_have_text(MARKUP)
    expect(page.get_by_text("Imported from MIOpen")).to_be_visible()
    page.open()
    expect(page.panel("Which solvers win where")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_a_problem_shows_why_its_solver_won(page):
    page.open("problem", problem=TUNED)
    expect(page.locator("h1")).to_contain_text(re.compile("conv forward 8.64.56.56 . 64.64.3.3"))
    expect(page.locator("main")).not_to_contain_text(CPU_NOTICE)
    expect(figure(page, "Time")).to_have_text("100 µs")
    expect(figure(page, "Arithmetic")).to_have_text("18.5 TFLOP/s")  # 2 * 8 * 64 * 56 * 56 * 64 * 9 in 100 us
    expect(figure(page, "Bandwidth")).to_have_text("65.0 GB/s")  # 2 * (2 * 8 * 64 * 56 * 56 + 64 * 64 * 9)
    expect(rows(page.panel("Ranked solvers"))).to_contain_text(["conv_igemm", "conv_naive"])
    expect(page.panel("Ranked solvers").locator(".spread")).to_have_count(1)
    expect(page.panel("Best so far").locator("circle")).to_have_count(41)
    expect(page.panel("Time against workspace").locator("circle")).to_have_count(41)
    expect(page.panel("Roofline").locator("circle")).to_have_count(2)
    expect(page.panel("Roofline").locator(".provisional")).to_have_count(2)
    expect(rows(page.panel("Which parameters mattered")).first).to_contain_text("tile_k")
    expect(page.panel("Rejected solvers")).to_contain_text("compile error")
    page.panel("Failed and abandoned trials").locator("summary").press("Enter")
    expect(page.panel("Failed and abandoned trials").locator("pre")).to_contain_text(MARKUP, use_inner_text=True)
    expect(page.panel("Provenance")).to_contain_text(GPU.compiler)
    expect(page.panel("Launches")).to_contain_text("igemm")
    expect(page.button("Tune again")).to_have_attribute("title", re.compile("Start hipfind worker"))

    page.open("problem", problem=STALE)
    expect(page.get_by_text("It is outdated, because its kernel's source has changed")).to_be_visible()
    page.open("problem", problem=line(22))
    page.button("Measure").click()
    expect(rows(page.panel("Ranked solvers"))).to_have_count(3)


def test_the_requests_to_copy_run_as_they_are(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.open("problem", problem=key(7), **IMPORTED)

    def output(title, *command):
        page.button(f"Copy {title}").click()
        expect(page.button(f"Copy {title}")).to_have_text("Copied")
        text = page.evaluate("navigator.clipboard.readText()")
        return subprocess.run(["env", "no_proxy=*", *command, "-c", text], capture_output=True, check=True).stdout

    assert json.loads(output("curl", "sh"))["winner"]["time_us"] == 7000
    assert output("Python", sys.executable, "-P").split() == [b"Gemm", b"7000.0"]


def test_a_job_goes_from_a_log_to_its_report_through_cancel_and_resume(page, http):
    logged = [f"MIOpen(HIP): Command [Reduce] ./bin/MIOpenDriver {line(width)}" for width in (31, 32, 31)]
    log = "\r\n".join(["\ufeffepoch 1", *logged, f"conv -n {MARKUP}", UNSUPPORTED])
    page.open("jobs")
    page.get_by_label("Or upload a log").set_input_files(upload(f"{MARKUP}.log", log.encode()))
    expect(page.panel("Coverage")).to_contain_text("2 missing")
    expect(page.panel("Lines left out")).to_contain_text(MARKUP)

    (http.folder / HOLD_FILE).touch()
    try:
        page.button("Start tuning").click()
        expect(page.locator("h1")).to_have_text(f"{MARKUP}.log")
        expect(page.get_by_role("status")).to_have_text("running")
        page.button("Cancel").click()
        expect(page.get_by_role("status")).to_have_text("cancelled")
        page.button("Resume").click()
        expect(page.button("Cancel")).to_be_focused()
    finally:
        (http.folder / HOLD_FILE).unlink()
    expect(page.get_by_role("status")).to_have_text("done")
    expect(figure(page, "Problems done")).to_have_text("2 / 3")
    expect(figure(page, "After")).to_have_text(re.compile(r"cpu [\d.]+\s.?s"))
    expect(rows(page.panel("Before and after")).filter(has_text=re.compile(r"cpu \d.*cpu \d"))).to_have_count(2)
    expect(page.panel("Failed problems")).to_contain_text("int8")

    page.open("jobs")
    expect(page.panel("All jobs").get_by_role("link", name=MARKUP)).to_be_visible()
    paste(page, "Workload", log)
    expect(page.panel("Coverage")).to_contain_text("2 stored")
    expect(page.locator("main img")).to_have_count(0)


def test_the_overview_offers_to_tune_what_was_missed(page, http):
    http.post("/v1/find", json={"problem": line(41), "mode": "fast", "queue_miss": False}).raise_for_status()
    page.open()
    expect(page.panel("Devices and workers")).to_contain_text(re.compile(r"cpu:\d+ not a GPU.*attached"))
    expect(rows(page.panel("Problems per operation")).first).to_contain_text("conv")
    expect(page.panel("Which solvers win where")).to_contain_text(re.compile(r"Gemm\s*98%"))
    missed = rows(page.panel("Most costly misses")).filter(has_text=re.compile("4.41"))
    expect(missed).to_contain_text("missing")
    page.get_by_role("button", name=re.compile("Tune (it|these)")).click()
    expect(page.get_by_role("status")).to_have_text("done")
    page.open()
    expect(missed).to_have_count(0)


def test_uploads_report_what_was_read_and_why_a_file_was_refused(page):
    page.refusals = {422}
    text = find_db({key(1): ("Uploaded", 1), key(2): ("Uploaded", 2)}) + f"{MARKUP}\n"
    name = f"{MARKUP}gfx1030_36.HIP.fdb.txt.bz2"
    page.open("import")
    files = [upload("notes.txt", b"no database"), upload(name, bz2.compress(text.encode()))]
    page.get_by_label("Files to import").set_input_files(files)
    page.button("Import").click()
    expect(page.get_by_role("alert")).to_contain_text("notes.txt")
    report = page.locator(".notice", has_text=name)
    expect(report).to_contain_text("has 2 records for gfx1030:36, now imported. 1 line could not be read.")
    expect(rows(page.panel("Lines left out"))).to_contain_text(["3"])
    expect(rows(page.panel("Imported MIOpen files")).first).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    report.get_by_role("link").click()
    expect(rows(page)).to_contain_text(["Uploaded", "Uploaded"])


def test_two_devices_are_compared_on_the_problems_that_they_share(page):
    page.open("compare", library="miopen", old_device="gfx90a:104")
    page.get_by_label("Device B").select_option("gfx908:120")
    expect(figure(page, "Shared problems")).to_have_text("3")
    expect(figure(page, "Time of B over A")).to_contain_text("1.59")  # the cube root of 1 * 0.5 * 8
    expect(rows(page)).to_contain_text(["8.00", "0.500"])
    page.get_by_label("Show").select_option("winner")
    expect(rows(page)).to_contain_text([re.compile("Gemm.*Winograd")])
    expect(rows(page)).to_have_count(1)


def test_it_works_by_keyboard_alone(page):
    page.open()
    page.keyboard.press("Tab")
    expect(page.button("Skip to the content")).to_be_focused()
    for name in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(name)
    expect(page.locator("h1")).to_have_text("Problems")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    for name in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(name)
    expect(rows(page)).to_have_text([re.compile("batchnorm")])
    expect(page.get_by_label("Operation")).to_be_focused()
    for _ in range(20):
        if page.evaluate("document.activeElement.matches('a.problem')"):
            break
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("batchnorm inference")
    expect(page.locator("main")).to_be_focused()


def test_every_page_fits_both_widths_and_names_its_controls(page, http):
    job = http.post("/v1/jobs", json={"workload": f"{line(51)}\n{UNSUPPORTED}", "name": "long" * 50}).json()
    http.get(f"/v1/jobs/{job['id']}/events")
    visits = [("problem", {"problem": TUNED}), ("problem", {"problem": key(1)}), ("job", {"id": job["id"]})]
    visits += [(name, {}) for name in ("", "problems", "families", "find", "jobs", "import")]
    visits.append(("compare", {"library": "miopen", "old_device": "gfx90a:104", "new_device": "gfx908:120"}))
    too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.textContent.slice(0, 80))"
    cut_off = "all => all.filter(it => it.getBoundingClientRect().right > innerWidth).map(it => it.textContent)"
    unnamed = "all => all.filter(it => !it.labels.length && !it.ariaLabel).map(it => it.id)"
    for name, params in visits:
        page.open(name, **params)
        expect(page.get_by_role("alert")).to_have_count(0)
        assert page.locator("input, select, textarea").evaluate_all(unnamed) == [], name
        for width in (390, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
            assert page.locator("html, .scroll").evaluate_all(too_wide) == [], (name, width)
        # On a small phone with text of twice the size, only tables may need scrolling sideways.
        page.set_viewport_size({"width": 320, "height": 800})
        page.evaluate("document.documentElement.style.fontSize = '200%'")
        page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
        assert page.locator(".top a, .top button").evaluate_all(cut_off) == [], name
        assert page.locator("html").evaluate_all(too_wide) == [], name
        page.evaluate("document.documentElement.style.fontSize = ''")


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 22)"
    page.emulate_media(color_scheme="dark")
    page.open("find")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.button("Theme: auto").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_wrong_address_says_what_is_wrong(page):
    page.refusals = {404, 422}
    page.open("job", id="abc")
    expect(page.get_by_role("alert")).to_contain_text("There is no job 'abc'")
    page.open("problem", problem=MARKUP)
    expect(page.get_by_role("alert")).to_be_visible()
    page.open("nowhere")
    expect(page.get_by_role("link", name="Go to the overview")).to_be_visible()


@thorough
def test_signing_in_to_an_empty_service_leads_to_the_first_result(page, tmp_path):
    page.refusals = {401}

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    folders = [folder for folder in os.get_exec_path() if not shutil.which("hipfind", path=folder)]
    without_hipfind = os.environ | {"PATH": os.pathsep.join(folders), "no_proxy": "*"}
    tokens = ("--read-token", "may-only-read", "--write-token", "may-also-write")
    with served(tmp_path / "perf.db", *tokens, env=without_hipfind) as http:
        page.open("jobs", service=http)
        sign_in("not-the-token")
        expect(page.get_by_role("alert")).to_contain_text("not one of this service's")
        sign_in(" may-only-read ")
        expect(page.button("Start tuning")).to_be_disabled()
        expect(page.locator("header").get_by_text("read-only")).to_be_visible()
        other = page.context.new_page()
        other.goto(page.url)
        other.get_by_label("Token").fill("may-only-read")
        other.keyboard.press("Enter")
        expect(other.locator("h1")).to_have_text("Jobs")
        page.button("Sign out").click()
        expect(other.locator("h1")).to_have_text("Sign in")
        other.reload()
        expect(other.locator("h1")).to_have_text("Sign in")
        other.close()
        sign_in("may-also-write")
        expect(page.button("Start tuning")).to_be_enabled()

        page.open("compare", service=http)
        expect(page.get_by_text("needs results of two devices or versions")).to_be_visible()
        page.open(service=http)
        expect(page.locator("h1")).to_have_text("No results yet")
        advice = page.panel("Find a kernel").locator("pre").text_content()
        subprocess.run(["/bin/sh", "-c", advice], env=without_hipfind | {"HIPFIND_TOKEN": "may-also-write"}, check=True)
        page.get_by_role("link", name="Try an example").click()
        page.button("Find").click()
        expect(page.panel("Answer").locator("header .tag")).to_have_text("stored")
        expect(page.panel("Ask for it")).to_contain_text("Bearer $HIPFIND_TOKEN")
        assert "may-also-write" not in page.content() + page.url
        page.open("problems", service=http)
        with page.expect_download() as download:
            page.button("Download CSV").click()
        assert len(download.value.path().read_text().splitlines()) == 2
        page.goto("about:blank")
