"""The files that MIOpen ships and that its users have published. benchmarks/miopen_import.py takes the largest."""

import pytest

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.exporting import export_files
from hipfind.perfdb.transfer.files import import_path
from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.operations import miopen_key
from hipfind.solvers.parse import parse_problems
from support.miopen_data import miopen_data
from support.miopen_files import records_in

USER_DB = "userdb/gfx942130.HIP.3_5_2_9d056e8e328"


@pytest.mark.parametrize(
    ("name", "version"),
    [
        *((f"finddb/{it}.HIP.fdb.txt", None) for it in ("gfx90a68", "gfx942130", "gfx1030_36", "gfx803_36")),
        ("finddb/gfx1030_36.HIP.fdb.txt", "2.19.0"),
        ("finddb/gfx906_64.OpenCL.fdb.txt", None),
        ("finddb/old_gfx90a68.HIP.fdb.txt", None),
        ("finddb/usr_gfx90a68.HIP.fdb.txt", None),
        ("full/gfx942130.HIP.fdb.txt.bz2", None),
        ("perfdb/gfx1030_36.db", None),
        ("perfdb/gfx942130.db", "3.1.0"),
        ("perfdb/gfx906_60.cd.pdb.txt", "2.0.0"),
        (f"{USER_DB}.ufdb.txt", None),
        (f"{USER_DB}.udb.txt", None),
    ],
)
def test_import_then_export_gives_back_the_same_records(tmp_path, name, version):
    path = miopen_data(name)
    with Database(tmp_path / "perf.db") as database:
        report = import_path(database, path, path.name, 2**30)
        (exported,) = export_files(database, report.devices[0], tmp_path, version).files
    records = records_in(path)
    assert (report.records, report.skipped) == (len(records), 0)
    assert records_in(tmp_path / exported) == records


def distinct_lines(folder):
    lines = (text.strip() for file in miopen_data(folder).iterdir() for text in file.read_text().splitlines())
    return sorted(set(filter(None, lines)))


def upload(home, name):
    home.upload(miopen_data(name).name, miopen_data(name).read_bytes(), origin="sample")


def test_the_diffusion_models_are_in_their_publishers_user_db(home):
    upload(home, f"{USER_DB}.ufdb.txt")
    upload(home, f"{USER_DB}.udb.txt")
    lines = distinct_lines("commands/diffusion")
    problems = home.coverage("\n".join(lines))["problems"]
    missing = [lines[it["line"] - 1] for it in problems if it["state"] == "missing"]
    assert (len(lines), len(problems), len(missing)) == (274, 274, 17)
    assert all(max(parse_problems(text)[0].dilations) in (3, 5) for text in missing)

    times, tuned = (records_in(miopen_data(f"{USER_DB}.{it}.txt")) for it in ("ufdb", "udb"))
    assert len(times) == 421 and all(FindKey.read(key).perf_key in tuned for key in times)
    for text in sorted(set(lines) - set(missing))[::8]:
        key = miopen_key(parse_problems(text)[0])
        time_ms, solver = min((float(cost[0]), solver) for solver, cost in times[key].items())
        params = tuned[FindKey.read(key).perf_key].get(solver)
        assert home.ranking(text)[0] == (solver, pytest.approx(time_ms * 1000), params)


def test_a_find_db_and_then_its_pair_give_what_the_pair_gives(home):
    for ending, upload in (("ufdb", None), ("ufdb", "pair"), ("udb", "pair")):
        path = miopen_data(f"{USER_DB}.{ending}.txt")
        home.upload(path.name, path.read_bytes(), upload=upload)
    keys = records_in(miopen_data(f"{USER_DB}.ufdb.txt"))
    assert sum(home.ranking(key)[0][2] is not None for key in keys) == 328
    assert sorted(map(len, home.export()[0].values())) == [421, 447]


def test_the_model_lists_are_in_the_shipped_find_db_unless_only_their_output_is_nhwc(home):
    upload(home, "finddb/gfx90a68.HIP.fdb.txt")
    lines = distinct_lines("commands/perf_models")
    problems = home.coverage("\n".join(lines), device="gfx90a:104")["problems"]
    gaps = {it["network_config"] for it in problems if it["state"] == "missing"}
    missing = [text for text in lines if any(it.network_config in gaps for it in parse_problems(text))]
    assert (len(lines), len(missing)) == (430, 59)
    assert all("--out_layout NHWC" in text and "--in_layout NHWC" not in text for text in missing)
