"""Which imported files belong together, and removing them."""

import bz2
import gzip
import lzma
from itertools import count, permutations

import pytest

from hipfind.perfdb.miopen import removing
from support.miopen_files import (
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


UPLOADS = count()
FIRST, SECOND = (find_db(2, 1, 2), perf_db("a1", "b1", "c1")), (find_db(1, 2, 1), perf_db("a2", "b2"))
MERGED = [(1000, "a2"), (1000, "b1"), (1000, None)]


def send(home, *files, **params):
    """As one upload."""
    word = next(UPLOADS)
    return [home.upload(*file, upload=word, **params) for file in files]


def winners(home):
    """Each problem's time and parameters, on which finds and the export must agree."""
    files, _ = home.export()
    found = [home.ranking(it)[0][1:] for it in files[USER_FIND]]
    tuned = [files.get(USER_PERF, {}).get(perf_key(n), {}).get("A") for n in range(1, len(found) + 1)]
    assert [params for _, params in found] == tuned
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


@pytest.mark.parametrize(
    "removed", [it for size in (1, 2) for it in permutations(range(4), size) if it == tuple(sorted(it))]
)
def test_each_time_has_its_own_machines_parameters_whatever_is_removed_and_imported_again(home, removed):
    for pair in (FIRST, SECOND[::-1]):
        send(home, *pair)
    assert winners(home) == MERGED
    ids = [it["id"] for it in home.files()]
    for place in removed:
        home.remove(ids[place])
    for pair in {SECOND if place > 1 else FIRST: None for place in removed}:
        send(home, *pair)
    assert (winners(home), len(home.files())) == (MERGED, 4)


def test_parameters_that_lost_their_find_db_go_with_no_other_machines_time(home):
    send(home, *FIRST)
    send(home, *SECOND)
    home.remove(home.files()[0]["id"])
    assert winners(home) == [(1000, "a2"), (2000, "b2"), (1000, None)]
    assert "came with no find-db" in home.export()[1][0]


def test_files_that_came_apart_are_not_paired_until_they_come_together(home):
    home.upload(*FIRST[0])
    assert "came alone" in home.upload(*FIRST[1])["notes"][0]
    assert home.ranking() == [("A", 2000, None)]
    assert home.export()[0][USER_PERF][perf_key()] == {"A": "a1"}
    for file in SECOND:
        home.upload(*file)
    assert winners(home) == [(1000, None)] * 3
    assert all(it["unchanged"] and not it["notes"] for it in send(home, *FIRST) + send(home, *SECOND, origin="node2"))
    assert (winners(home), [it["origin"] for it in home.files()][2:]) == (MERGED, ["node2"] * 2)


def test_a_file_that_two_uploads_share_is_one_file_that_goes_with_both(home):
    for times in ((1, 2), (2, 1)):
        send(home, find_db(*times), perf_db("a", "b"))
    assert (winners(home), len(home.files())) == ([(1000, "a"), (1000, "b")], 3)
    send(home, find_db(1, 2), perf_db("later", "later"))
    assert winners(home) == [(1000, "later"), (1000, "b")]


def test_a_named_machines_later_parameters_go_with_no_upload_that_shared_its_earlier_ones(home):
    home.upload(*perf_db("alike"), origin="node1")
    send(home, find_db(1), perf_db("alike"))
    home.upload(*perf_db("later"), origin="node1")
    assert home.ranking() == [("A", 1000, None)]


def test_two_machines_in_one_upload_are_told_apart_by_a_prefix_or_not_at_all(home):
    send(home, *FIRST, *((name.replace(".txt", " (1).txt"), content) for name, content in SECOND))
    assert home.ranking() == [("A", 1000, None)]
    for file in home.files():
        home.remove(file["id"])
    send(home, *((f"{node}_{name}", text) for node, pair in (("a", FIRST), ("b", SECOND)) for name, text in pair))
    assert winners(home) == MERGED


@pytest.mark.parametrize("order", [1, -1])
def test_dates_order_the_states_of_a_named_machines_file(home, order):
    for times, date in [((1, 2, None, 4), 10), ((1, 5, 3), 20)][::order]:
        report = home.upload(*find_db(*times), origin="node1", modified_at=date)
    assert ("replaced 1 of" if order == 1 else "its records stay") in report["notes"][0]
    assert ([time for time, _ in winners(home)], len(home.files())) == ([1000, 5000, 3000, 4000], 1)


def test_a_file_with_no_origin_replaces_nothing(home):
    for times in ((1, 2), (1, 5, 3)):
        home.upload(*find_db(*times))
    assert [it["records"] for it in home.files()] == [2, 3]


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
