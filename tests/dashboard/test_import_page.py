"""The Import page, on a service of its own."""

import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from support.miopen_files import DEVICE, USER_FIND, USER_PERF, find_record, key, line, perf_key, perf_record
from support.pages import paste
from support.services import served

RECORD = find_record(key(), A=1)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with served(db := tmp_path_factory.mktemp("import") / "perf.db") as http:
        http.db = db
        yield http


@pytest.fixture(autouse=True)
def empty(http):
    for file in listed(http):
        http.post(f"/v1/miopen/files/{file['id']}/remove").raise_for_status()


def listed(http):
    return http.get("/v1/miopen/files").json()["files"]


def choose(page, files):
    chosen = [{"name": name, "mimeType": "text/plain", "buffer": text.encode()} for name, text in files.items()]
    page.get_by_label("Files to import").set_input_files(chosen)


def upload(page, files=None):
    if files:
        choose(page, files)
    with page.expect_response("**/v1/import?*"):
        page.button("Import").click()
    expect(page.button("Import")).not_to_have_attribute("aria-disabled", "true")


def test_a_file_that_comes_again_with_its_pair_is_stored_once_and_can_be_removed(page, http):
    page.open("import")
    upload(page, {USER_FIND: RECORD})
    upload(page, {USER_FIND: RECORD, USER_PERF: perf_record(perf_key(), A="tuned")})
    answer = http.post("/v1/find", json={"problem": key(), "device": DEVICE, "library": "miopen"}).json()
    assert (answer["winner"]["config"], len(listed(http))) == ("tuned", 2)

    page.button("Remove…").first.click()
    page.button("Keep").click()
    page.button("Remove…").first.click()
    page.button("Remove").click()
    expect(page.button("Remove…")).to_have_count(1)
    expect(page.locator(".notice")).to_have_text([f"{USER_PERF} was removed, with its records."])
    assert [it["name"] for it in listed(http)] == [USER_FIND]


def test_each_upload_is_one_machine_and_an_origin_holds_for_one_upload(page, http):
    def pair(time_ms):
        return {USER_FIND: find_record(key(), A=time_ms), USER_PERF: perf_record(perf_key(), A=f"for {time_ms}")}

    page.open("import")
    page.get_by_label("Origin").fill("node1")
    for time_ms in (3, 2, 1):
        upload(page, pair(time_ms))
    page.button("Remove…").nth(1).click()
    page.button("Remove").click()
    expect(page.button("Remove…")).to_have_count(5)
    upload(page, pair(1))
    winner = http.post("/v1/find", json={"problem": key(), "device": DEVICE, "library": "miopen"}).json()["winner"]
    assert (winner["time_us"], winner["config"]) == (1000, "for 1")
    assert [it["origin"] == "node1" for it in listed(http)] == [True] * 2 + [False] * 4


def test_coverage_follows_a_removal_and_says_how_a_number_was_read(page, http):
    batches = range(1, 11)
    text = "".join(find_record(key(n), A=0.1) for n in batches)
    http.post("/v1/import", params={"name": USER_FIND}, content=text).raise_for_status()
    page.open("jobs", device=DEVICE, library="miopen")
    paste(page, "Workload", "\n".join(f"3 {line(n)}" for n in batches))
    expect(page.panel("Coverage").locator(".legend")).to_have_text("10 stored100% of the cost")
    expect(page.get_by_text("was read as its count of calls")).to_be_visible()
    page.open("import")
    page.button("Remove…").click()
    page.button("Remove").click()
    expect(page.get_by_text("was removed")).to_be_visible()
    page.go_back()
    expect(page.panel("Coverage")).to_contain_text("10 missing")


def test_an_unfinished_import_is_shown_as_such_until_it_is_repeated(page, http):
    http.post("/v1/import", params={"name": USER_FIND}, content=RECORD).raise_for_status()
    with closing(sqlite3.connect(http.db)) as db, db:
        db.execute("UPDATE miopen_files SET sha256 = ''")
    page.open("import")
    expect(page.panel("Imported MIOpen files")).to_contain_text("unfinished")
    upload(page, {USER_FIND: RECORD})
    expect(page.panel("Imported MIOpen files")).not_to_contain_text("unfinished")


def test_a_device_that_is_typed_for_a_refused_file_refiles_no_other(page, http):
    page.refusals.add(422)
    page.open("import")
    upload(page, {"gfx90a68.HIP.fdb.txt": RECORD, "tuned.txt": RECORD})
    expect(page.get_by_role("alert")).to_contain_text("tells no device")
    page.get_by_label("Device", exact=True).fill(DEVICE)
    upload(page)
    expect(page.get_by_label("Device", exact=True)).to_have_value("")
    page.get_by_label("Device", exact=True).fill("gfx950:256")
    upload(page, {"gfx90878.HIP.fdb.txt": RECORD, "other.txt": RECORD})
    page.get_by_label("Device", exact=True).fill("gfx906:64")
    page.get_by_label("Overrule").check()
    upload(page, {"gfx906_60.HIP.fdb.txt": RECORD})
    expect(page.get_by_label("Overrule")).not_to_be_checked()
    assert [it["device"] for it in listed(http)] == ["gfx90a:104", DEVICE, "gfx908:120", "gfx950:256", "gfx906:64"]


def test_an_upload_that_fails_after_its_page_was_left_is_still_reported(page, http):
    held = []
    page.refusals.add(422)
    page.open("import")
    page.route("**/v1/import?*", lambda route: held.append(route), times=1)
    choose(page, {"gfx90a68.HIP.fdb.txt": "<html>", USER_FIND: RECORD})
    page.button("Import").click()
    expect(page.get_by_text("is being imported")).to_be_visible()
    page.open("jobs")
    held[0].continue_()
    page.get_by_role("link", name="See why").click()
    expect(page.get_by_role("alert")).to_contain_text("it holds no record")
    expect(page.panel("Imported MIOpen files")).to_contain_text(USER_FIND)
