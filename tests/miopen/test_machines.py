"""Which imported files are states of one, which are two machines', and removing them."""

import bz2
import gzip
import lzma
from itertools import permutations

import pytest

from hipfind.perfdb.db import pruning
from hipfind.perfdb.miopen import removing
from support.miopen_files import (
    DEVICE,
    SYSTEM_FIND,
    USER_FIND,
    USER_PERF,
    find_record,
    key,
    line,
    perf_key,
    perf_record,
)


def find_db(*times):
    """Batch sizes count from 1, and None leaves one out."""
    return USER_FIND, "".join(find_record(key(n), A=time) for n, time in enumerate(times, 1) if time)


def perf_db(*params):
    return USER_PERF, "".join(perf_record(perf_key(n), A=it) for n, it in enumerate(params, 1) if it)


def outcomes(home, uploads, **params):
    """For each order of the uploads, the files' sizes and the export's times and parameters."""
    found = set()
    for order in permutations(uploads):
        for name, content, *date in order:
            home.upload(name, content, **params, **({"modified_at": date[0]} if date else {}))
        files, exported = home.files(), home.export()[0]
        times = tuple(float(it["A"][0]) for it in exported[USER_FIND].values())
        tuned = tuple(it["A"] for it in exported.get(USER_PERF, {}).values())
        found.add((tuple(sorted(it["records"] for it in files)), times, tuned))
        for file in files:
            home.remove(file["id"])
    return found


def listed(home):
    return [(it["solver"], it["time_us"]) for it in home.get("/v1/results", library="miopen")["results"]]


def test_the_same_content_is_one_file_however_it_is_packed_named_or_saved(home):
    name, content = find_db(1, 2)
    home.upload(name, content)
    before = home.files()
    for copy in [
        (f"{name}.bz2", bz2.compress(content.encode())),
        (f"{name}.gz", gzip.compress(content.encode())),
        (f"{name}.xz", lzma.compress(content.encode())),
        (name.replace(".txt", " (1).txt"), content),
        (name, "\ufeff" + "\r\n\r\n".join(content.splitlines()[::-1])),
    ]:
        assert home.upload(*copy)["unchanged"]
    assert home.files() == before


@pytest.mark.parametrize("origin", [{}, {"origin": "node1"}])
def test_a_later_state_replaces_the_earlier_in_any_order(home, origin):
    uploads = [find_db(1, 2), perf_db("a", "b"), find_db(1, 5, 3), perf_db("a", "new", "c")]
    assert outcomes(home, uploads, **origin) == {((3, 3), (1, 5, 3), ("a", "new", "c"))}


@pytest.mark.parametrize("origin", [{}, {"origin": "node1"}])
def test_dates_order_the_states_that_have_the_same_problems(home, origin):
    assert outcomes(home, [(*find_db(1, 2), 10), (*find_db(1, 5), 20)], **origin) == {((2,), (1, 5), ())}


def test_a_later_perf_db_takes_over_even_if_the_find_db_has_not_grown(home):
    uploads = [find_db(1, 2), perf_db("a", "b"), perf_db("a", "new", "c")]
    assert outcomes(home, uploads) == {((2, 3), (1, 2), ("a", "new", "c"))}


def test_two_machines_stay_two_and_keep_their_own_parameters_in_any_order(home):
    uploads = [find_db(2, 1), perf_db("same", "b1"), find_db(1, 2, 3), perf_db("same", "b2", "c2")]
    assert outcomes(home, uploads) == {((2, 2, 3, 3), (1, 1, 3), ("same", "b1", "c2"))}


def test_machines_with_the_same_problems_are_told_apart_by_date_or_not_at_all(home):
    uploads = [find_db(2, 1, 1), perf_db("a1", "same", "same"), find_db(1, 2, 2), perf_db("a2", "same", "same")]
    dated = [(*it, date) for it, date in zip(uploads, (10, 11, 50, 49), strict=True)]
    assert outcomes(home, dated) == {((3, 3, 3, 3), (1, 1, 1), ("a2", "same", "same"))}
    *_, last = (home.upload(*it) for it in uploads)
    assert "cannot be told apart" in last["notes"][0]
    assert [home.ranking(line(n)) for n in (1, 2)] == [[("A", 1000, None)], [("A", 1000, "same")]]


def test_a_copy_of_a_find_db_takes_no_parameters_away(home):
    home.upload(*find_db(1))
    home.upload(*find_db(1), origin="downloads")
    home.upload(*find_db(1), origin="node1")
    home.upload(*perf_db("a"), origin="node1")
    assert home.ranking() == [("A", 1000, "a")]
    assert [it["origin"] for it in home.files()] == ["downloads", "node1", "node1"]


def test_removing_a_file_brings_back_what_it_hid_and_the_last_takes_the_device_along(home, monkeypatch):
    monkeypatch.setattr(removing, "_BATCH", 2)
    home.upload(SYSTEM_FIND, find_record(key(1), System=9))
    home.upload(*find_db(1, 2, 3, 4))
    system, user = home.files()
    assert home.ranking() == [("A", 1000, None)]
    assert home.remove(user["id"]) == user
    assert (home.ranking(), listed(home)) == ([("System", 9000, None)], [("System", 9000)])
    home.upload(*perf_db("a"))
    assert "no imported file" in home.remove(user["id"], 404)
    for file in home.files():
        home.remove(file["id"])
    assert (listed(home), home.get("/v1/devices")["devices"]) == ([], [])
    assert not home.upload(SYSTEM_FIND, find_record(key(1), System=9))["unchanged"]
    assert home.files()[0]["id"] > system["id"]


def test_removing_one_machines_find_db_leaves_the_other_its_own_parameters(home):
    for upload in (find_db(2, 1), perf_db("same", "b1"), find_db(1, 2, 3), perf_db("same", "b2", "c2")):
        home.upload(*upload)
    home.remove(home.files()[2]["id"])
    assert (home.ranking(line(2)), len(home.files())) == ([("A", 1000, "b1")], 3)


def test_a_problem_stays_listed_while_another_of_its_keys_does(home):
    pixel = "8-1-1-1x1-8-1-1-1-0x0-1x1-1x1-0-{}-FP32-F"
    home.upload(USER_FIND, find_record(pixel.format("NCHW"), A=1), origin="node1")
    home.upload(USER_FIND, find_record(pixel.format("NHWC-NHWC-NHWC"), B=2), origin="node2")
    home.remove(home.files()[1]["id"])
    assert listed(home) == [("A", 1000)]


def test_predictions_forget_a_removed_file(home):
    home.upload(SYSTEM_FIND, find_record(key(1), Kept=5))
    home.upload(USER_FIND, "".join(find_record(key(n), Wrong=1, Kept=5) for n in range(2, 9)))
    assert home.find(line(20))["winner"]["solver"] == "Wrong"
    home.remove(home.files()[1]["id"])
    assert "Wrong" not in [it["solver"] for it in home.find(line(20))["candidates"]]


def test_pruning_drops_the_hidden_states_of_a_perf_db(home):
    home.upload(*perf_db("a", "b"))
    assert "replaces an earlier state" in home.upload(*perf_db("a", "new", "c"))["notes"][0]
    before = home.export(DEVICE)
    assert [pruning.prune(home.http.context.database).replaced_files for _ in range(2)] == [1, 0]
    assert home.export(DEVICE) == before
