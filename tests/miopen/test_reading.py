"""The readers of MIOpen's names, text files and SQLite files."""

import sqlite3
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.miopen.facets import problem_row
from hipfind.perfdb.miopen.items import FindItem, read_find_items, read_perf_items, write_find_items, write_perf_items
from hipfind.perfdb.miopen.names import FileName, base_names, device_name, is_database_name
from hipfind.perfdb.miopen.sqlite_db import read_sqlite_db, write_sqlite_db
from hipfind.perfdb.miopen.text_db import MAX_LINE_CHARS, FindRecord, kind_of, read_text_db
from hipfind.perfdb.results import rows
from hipfind.perfdb.transfer.reading import BadLine
from hipfind.solvers.conv.miopen_key import FindKey
from hipfind.solvers.problem import ProblemError
from support.miopen_files import ALGORITHM, find_record, key, perf_key, perf_record

FIND = find_record(key(1), A=0.5, B=(0.25, 64)) + find_record(key(2), A=1e-05)
PERF = perf_record(perf_key(1), A="1,2", B="Gemm<256, 128, Version: v3>") + perf_record(perf_key(2), A="3")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """The records, without their text, and the bad lines."""

    def reading(content, kind=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = list(read_text_db(path, kind or kind_of(path)))
        records = {
            it.key: read_find_items(it.entries)[0] if isinstance(it, FindRecord) else it.entries
            for it in found
            if not isinstance(it, BadLine)
        }
        return records, [it for it in found if isinstance(it, BadLine)]

    path = tmp_path_factory.mktemp("reading") / "file"
    return reading


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("gfx90a68.HIP.fdb.txt.bz2", ("gfx90a:104", "find", False, "HIP", None)),
        ("gfx90878.OpenCL.fdb.txt", ("gfx908:120", "find", False, "OpenCL", None)),
        ("gfx950100.HIP.3_3_0_.ufdb.txt", ("gfx950:256", "find", True, "HIP", "3_3_0_")),
        ("gfx906_60.HIP.2_6_0_81-rel-3.7-c1.udb.txt", ("gfx906:60", "perf", True, "HIP", "2_6_0_81-rel-3.7-c1")),
        ("gfx942e4_1.1.0.udb", ("gfx942:228", "perf", True, None, None)),
        ("gfx120020.db.txt", ("gfx1200:16", "perf", False, None, None)),
        ("gfx110060.HIP.fdb.txt.gz", ("gfx1100:48", "find", False, "HIP", None)),
        ("gfx1100_48.HIP.fdb.txt (2).XZ", ("gfx1100:48", "find", False, "HIP", None)),
        ("gfx115110.db.txt", ("gfx1151:8", "perf", False, None, None)),
        ("gfx1250100.db.txt", ("gfx1250:256", "perf", False, None, None)),
        ("gfx90a_xnack68.db", ("gfx90a_xnack:104", "perf", False, None, None)),
        ("gfx906_60.cd.pdb.txt", ("gfx906:60", "perf", False, None, None)),
        ("node7-gfx1030_36.HIP.fdb (1).TXT", ("gfx1030:36", "find", False, "HIP", None)),
        ("gfx1250.HIP.fdb.txt", (None, "find", False, None, None)),
        ("notes.txt", (None, None, True, None, None)),
    ],
)
def test_a_name_tells_the_device_the_kind_and_the_version(name, told):
    assert FileName.read(name)[:5] == told


@given(
    st.tuples(st.sampled_from(["gfx803", "gfx908", "gfx90a", "gfx942", "gfx1250"]), st.integers(1, 999))
    | st.tuples(st.sampled_from(["gfx1030", "gfx1100", "gfx1201"]), st.integers(8, 32))
)
def test_the_names_that_are_written_read_back(parts):
    device = "{}:{}".format(*parts)
    assert set(map(device_name, base_names(device))) == {device}


def test_bookkeeping_files_are_no_databases():
    others = ["gfx942130.ukdb", "gfx942130.HIP.ufdb.txt.time", "._gfx942130.db", "batchnorm_gfx942130.db.txt", "my.db"]
    assert list(filter(is_database_name, [*others, "miopen.udb"])) == ["miopen.udb"]


SAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "blank lines": lambda text: "\n \t\n" + text.replace("\n", "\n\n"),
    "indented": lambda text: "\t" + text.replace("\n", "  \n    "),
    "spaced": lambda text: text.replace("=", " = ").replace(";", " ; ").replace("A:", "A : "),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "last semicolon": lambda text: text.replace("\n", ";\n"),
    "quoted": lambda text: "".join(f'"{line}"\n' for line in text.splitlines()),
    "joined by cat": lambda text: "".join("\ufeff" + line for line in text.splitlines(True)),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", [FIND, PERF], ids=["find", "perf"])
def test_a_file_as_users_save_it_reads_like_a_clean_one(read, text, save):
    clean = read(text)
    assert len(clean[0]) == 2 and not clean[1]
    assert read(save(text)) == clean


def test_spaces_after_the_commas_of_a_find_db_change_nothing(read):
    assert read(FIND.replace(",", ", ")) == read(FIND)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("Tuned on Monday", "expected KEY="),
        (f"{key(3)}=", "expected KEY="),
        (f"8-9-9=A:1,0,{ALGORITHM}", "not an MIOpen convolution key"),
        (f"{key(3)}=A:nan,0,{ALGORITHM}", "expected solver:time"),
        (f"{key(3)}=A:0,5,0,{ALGORITHM}", "expected solver:time"),
        (f"{key(3)}=A:1,-1,{ALGORITHM}", "expected solver:time"),
        (f"{key(3)}=A:1,0,miopenConv", "expected solver:time"),
        (find_record(key(1), A=9).strip(), "already on line 1"),
        (f"{key(3)}=" + "A" * 3 * MAX_LINE_CHARS, "passes the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_line_is_reported_by_number_and_the_rest_is_kept(read, bad, cause):
    records, faults = read(FIND.replace("\n", f"\n\n{bad}\n", 1) + "the end")
    assert records == read(FIND)[0]
    assert [fault.line for fault in faults] == [3, 5] and cause in faults[0].reason


def test_a_bad_item_costs_only_itself(read):
    records, (fault,) = read(FIND.replace("A:0.5", "A:fast"))
    assert [item.solver for item in records[key(1)]] == ["B"] and "other items were kept" in fault.reason


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        (FIND.encode("utf-16"), None, "UTF-8"),
        (PERF.replace(";", '";"'), None, "spreadsheet"),
        (perf_record(perf_key(), A="é").encode("latin-1"), None, "expected solver:parameters"),
        (FIND.replace(",0,", ",0.0,"), None, "expected solver:time"),
        (PERF.replace("\n", ""), None, "run together"),
        (FIND, "perf", "a find-db's items"),
    ],
    ids=["utf-16", "cells", "latin-1", "no perf-db for being damaged", "one line", "misnamed"],
)
def test_what_could_be_misread_is_refused_with_its_cause(read, content, kind, cause):
    assert cause in read(content, kind)[1][0].reason


solvers = st.from_regex(r"Conv[A-Za-z0-9_]{1,8}(<[0-9]-[0-9]>)?", fullmatch=True)
params = st.from_regex(r"[A-Za-z0-9]([A-Za-z0-9<>+:, =]{0,20}[0-9>])?", fullmatch=True)
find_items = st.builds(
    FindItem,
    solvers,
    st.floats(0, 1e9).filter(lambda time: not 0 < time < 1e-90).map("{:g}".format),
    st.integers(0, 2**50),
    st.sampled_from([ALGORITHM, "miopenConvolutionBwdWeightsAlgoImplicitGEMM"]),
    st.sampled_from([None, "rocBlas,<unused>", "not used"]),
)


@given(st.lists(find_items, max_size=4, unique_by=lambda item: item.solver))
def test_find_items_of_both_forms_read_back(items):
    assert read_find_items(write_find_items(items)) == (items, None)


@given(st.dictionaries(solvers, params, max_size=4))
def test_perf_items_read_back(items):
    assert read_perf_items(write_perf_items(items)) == (items, None)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    noise = st.binary(max_size=6) | st.text("0123456789-x=;:,.e \n", max_size=25).map(str.encode)
    return data[:start] + draw(noise) + data[start + draw(st.integers(0, 6)) :]


@settings(max_examples=300)
@given(st.data(), st.sampled_from([(FIND, "find"), (PERF, "perf")]))
def test_damage_to_one_line_loses_no_other(read, data, sample):
    first, second = sample[0].encode().splitlines(True)
    records, _ = read(first + data.draw(damaged(second)), sample[1])
    assert read(first)[0].items() <= records.items()
    for text in records if sample[1] == "find" else ():
        assert problem_row(text, FindKey.read(text))["network_config"]


@st.composite
def keys(draw):
    """Mostly valid ones, with many axes of length 1."""
    rank, small = draw(st.sampled_from([2, 3])), st.integers(1, 3)
    size, taps, pads, strides, dilations = (
        draw(st.tuples(*[each] * rank)) for each in (st.sampled_from([1, 8]), small, st.integers(0, 1), small, small)
    )
    axes = zip(size, taps, pads, strides, dilations, strict=True)
    out = tuple(max(1, (i + 2 * p - d * (f - 1) - 1) // s + 1) for i, f, p, s, d in axes)
    last = "NHWC" if rank == 2 else "NDHWC"
    layout = draw(st.sampled_from(["NCHW" if rank == 2 else "NCDHW", f"{last}-{last}-{last}", last, "NCHW"]))
    letter, groups = draw(st.sampled_from("FBW")), draw(st.integers(0, 2))
    a, b = (size, out) if letter == "F" or not draw(st.integers(0, 9)) else (out, size)
    types = draw(st.sampled_from(["FP32", "BF16", "INT8", "INT8INT8INT32"]))
    fields = (draw(small), a, taps, draw(small), b, draw(small), pads, strides, dilations)
    return FindKey(*fields, 0, layout, types, letter, groups)


@settings(max_examples=400)
@given(keys())
def test_a_key_is_filed_under_its_problem_or_else_under_itself(its_key):
    assert FindKey.read(str(its_key)) == its_key
    row = problem_row(str(its_key), its_key)
    try:
        assert row == rows.problem_row(its_key.problem())
    except ProblemError:
        assert row["network_config"] == str(its_key)


@pytest.fixture
def sqlite_file(tmp_path):
    write_sqlite_db(tmp_path / "perf.db", {perf_key(1): {"A": "1,2"}, perf_key(2): {"A": "3", "B": "4"}})
    return tmp_path / "perf.db"


def altered(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    return read_sqlite_db(path)


def test_a_row_without_a_config_is_reported_by_its_id(sqlite_file):
    fault, *records = altered(sqlite_file, "UPDATE perf_db SET config = 99 WHERE id = 2")[None]
    assert fault.line == 2 and [it.entries for it in records] == ["A:1,2", "B:4"]


def test_an_old_file_holds_several_devices(sqlite_file):
    script = "ALTER TABLE perf_db ADD arch; ALTER TABLE perf_db ADD num_cu;"
    found = altered(sqlite_file, script + "UPDATE perf_db SET arch = 'gfx906', num_cu = 56 + 4 * config")
    assert {device: [it.key for it in its] for device, its in found.items()} == {
        "gfx906:60": [perf_key(1)],
        "gfx906:64": [perf_key(2)],
    }


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("DROP TABLE config", "lacks the tables"),
        ("ALTER TABLE config RENAME TO other; CREATE VIEW config AS SELECT * FROM other", "lacks the tables"),
        ("ALTER TABLE config RENAME in_h TO height", "not an MIOpen convolution perf-db"),
        ("CREATE TABLE alembic_version (version_num)", "db merge"),
    ],
)
def test_another_kind_of_sqlite_file_is_refused(sqlite_file, script, cause):
    with pytest.raises(HipfindError, match=cause):
        altered(sqlite_file, script)


def test_a_damaged_sqlite_file_is_read_or_refused(sqlite_file):
    sound = sqlite_file.read_bytes()
    written = [at for at, byte in enumerate(sound) if byte]

    @settings(max_examples=150)
    @given(st.sampled_from(written), st.integers(0, 255))
    def check(at, byte):
        sqlite_file.write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
        with suppress(HipfindError):
            assert sum(map(len, read_sqlite_db(sqlite_file).values())) <= 3

    check()
