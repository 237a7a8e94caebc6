"""Exporting user databases for a version of MIOpen."""

import pytest

from support.miopen_files import (
    ALGORITHM,
    SYSTEM_FIND,
    USER_FIND,
    USER_PERF,
    find_record,
    key,
    line,
    perf_key,
    perf_record,
)


@pytest.mark.parametrize(
    ("version", "find_name", "perf_name", "tuned_key"),
    [
        ("3.5.2.abc", USER_FIND, USER_PERF, perf_key()),
        ("3.3.0", "gfx942130.HIP.3_3_0_.ufdb.txt", "gfx942130.HIP.3_3_0_.udb.txt", perf_key()),
        ("3_1_0_x", "gfx942130.HIP.3_1_0_x.ufdb.txt", "gfx942130_1.1.0.udb", perf_key()),
        ("2.0.1", "gfx942130.HIP.2_0_1_.ufdb.txt", "gfx942130.cd.updb.txt", key()),
    ],
)
def test_each_version_gets_its_names_and_formats(home, version, find_name, perf_name, tuned_key):
    home.upload(USER_FIND, find_record(key(), A=(0.25, 8)))
    home.upload(USER_PERF, perf_record(perf_key(), A="1, 2"))
    files = {find_name: {key(): {"A": ("0.25", "8", ALGORITHM)}}, perf_name: {tuned_key: {"A": "1, 2"}}}
    assert home.export(miopen_version=version) == (files, [])


def test_an_old_version_gets_the_fastest_solver_of_each_algorithm_in_the_old_form(home, tmp_path):
    home.upload(USER_FIND, find_record(key(), Slow=2, Fast=1, Unmeasured=0))
    (name,) = home.export(miopen_version="2.19.0")[0]
    assert (tmp_path / "exported" / name).read_text() == f"{key()}={ALGORITHM}:Fast,1,0,{ALGORITHM},<unused>\n"


def test_the_records_of_the_version_that_is_asked_for_come_first(home):
    home.upload(USER_FIND, find_record(key(1), New=1) + find_record(key(2), New=1))
    home.upload(older := "gfx942130.HIP.3_3_0_.ufdb.txt", find_record(key(1), Old=2))
    records = home.export(miopen_version="3.3.0")[0][older]
    assert {name: list(items) for name, items in records.items()} == {key(1): ["Old"], key(2): ["New"]}
    assert list(home.export()[0]) == [USER_FIND]


def test_a_record_of_that_version_needs_no_time_to_come_first(home):
    find_name, perf_name = (f"gfx942130.HIP.3_3_0_.{ending}.txt" for ending in ("ufdb", "udb"))
    home.upload(USER_FIND, "".join(find_record(key(n), A=1) for n in (1, 2, 3)), origin="new")
    home.upload(USER_PERF, "".join(perf_record(perf_key(n), A="new", B="new") for n in (1, 2, 3)), origin="new")
    home.upload(find_name, find_record(key(1), Old=0), origin="old")
    home.upload(perf_name, perf_record(perf_key(2), A="old"), origin="old")
    files, _ = home.export(miopen_version="3.3.0")
    assert {name: list(items) for name, items in files[find_name].items()} == {key(1): ["Old"], key(3): ["A"]}
    assert files[perf_name] == {perf_key(2): {"A": "old"}, perf_key(3): {"A": "new", "B": "new"}}


def test_names_that_miopen_would_not_find_bring_a_warning(home):
    assert "hipfind import" in home.get("/v1/miopen/export", 422, device="gfx942:304")
    home.upload(SYSTEM_FIND, find_record(key(), A=1))
    assert "no MIOpen version is known" in home.export()[1][0]
    home.upload(USER_FIND, find_record(key(), A=1))
    assert "its version is 3_5_2_abc" in home.export(miopen_version="3.5.2")[1][0]
    assert "ROCm" in home.export(miopen_version="6.2.0")[1][0]
    assert "expected an MIOpen version" in home.get("/v1/miopen/export", 422, device="gfx942", miopen_version="../x")


@pytest.mark.parametrize("device", ["gfx1151:40", "gfx1151:20", "gfx1151", "gfx115128"])
def test_both_names_of_a_radeon_are_one_device_and_each_version_gets_its_own(home, device):
    new, old = "gfx115128.HIP.3_6_2_abc.ufdb.txt", "gfx1151_20.HIP.3_6_0_def.ufdb.txt"
    assert home.upload(new, find_record(key(1), A=1))["devices"] == ["gfx1151:20"]
    assert home.upload(old, find_record(key(2), A=1))["devices"] == ["gfx1151:20"]
    files, warnings = home.export(device)
    assert (list(files), list(files[new]), warnings) == ([new], [key(1), key(2)], [])
    assert list(home.export(device, miopen_version="3.6.0.def")[0]) == [old]
    assert list(home.export(device, miopen_version="3.5.1.x")[0]) == ["gfx1151_20.HIP.3_5_1_x.ufdb.txt"]
    files, (warning,) = home.export(device, miopen_version="3.7.0.x")
    assert list(files) == ["gfx115128.HIP.3_7_0_x.ufdb.txt"] and "gfx1151_20" in warning
    assert home.ranking(line(2), device=device) == [("A", 1000, None)]


def test_tf32_records_and_unknown_suffixes_stay_apart_and_come_back(home):
    suffixes = {"": "", "_cxTF32": "xTF32", "_cxNEW": "xNEW"}
    home.upload(USER_FIND, "".join(find_record(key() + it, A=time) for time, it in enumerate(suffixes, 1)), origin="a")
    home.upload(USER_PERF, "".join(perf_record(perf_key() + it, A=f"for{it}") for it in suffixes.values()), origin="a")
    assert home.ranking() == [("A", 1000, "for")]
    assert home.ranking(f"{line()} -M 0") == home.ranking(f"{key()}_cxTF32") == [("A", 2000, "forxTF32")]
    assert home.coverage(f"{line()} -M 0")["problems"][0]["time_us"] == 2000
    files, _ = home.export()
    assert set(files[USER_FIND]) == {key() + it for it in suffixes}
    assert set(files[USER_PERF]) == {perf_key() + it for it in suffixes.values()}
    files, (warning,) = home.export(miopen_version="3.1.0")
    assert files["gfx942130_1.1.0.udb"] == {perf_key(): {"A": "for"}} and "2 tuned records" in warning


def test_it_warns_where_a_perf_db_key_merges_two_problems(home):
    keys = [f"896-59-91-3x3-896-118-{width}-4-1x1-2x2-1x1-0-NCHW-BF16-B_g16" for width in (181, 182)]
    home.upload(USER_FIND, "".join(find_record(it, A=1) for it in keys))
    home.upload(USER_PERF, perf_record("2x896x59x91x1x3x3x1x896x4x1x1x0x2x2x0x1x1x0x0x16xNCHWxBF16xB", A="1"))
    files, (warning,) = home.export()
    assert list(files[USER_FIND]) == keys and " and ".join(keys) in warning


def test_it_warns_where_a_find_db_key_merges_two_problems_that_were_asked_for(home):
    home.upload(USER_FIND, find_record(key(), A=1))
    asked = [home.find(it)["network_config"] for it in (line(), line().replace("-F 1", "-m trans -F 2"))]
    home.http.context.demand.flush()
    (warning,) = home.export()[1]
    assert len(set(asked)) == 2 and all(name in warning for name in (key(), *asked))
