"""Programs that use the launcher with no Python in their process, and how its library is built."""

import hashlib
import json
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from hipfind.kernels.errors import CompileError
from hipfind.kernels.runtime import binding, building, library_is_built, library_path
from hipfind.service.cli.runtime import runtime
from support.launcher import scaling_plan
from support.tools import THOROUGH

HERE = Path(__file__).parent


def test_a_c_program_builds_with_the_printed_flags_and_its_launches_allocate_nothing(shipped, tmp_path):
    cflags, libs = (shlex.split(CliRunner().invoke(runtime, [option]).output) for option in ("--cflags", "--libs"))
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]
    subprocess.run(["cc", *strict, *cflags, HERE / "launches.c", *libs, "-o", tmp_path / "launches"], check=True)
    printed = subprocess.run([tmp_path / "launches", shipped.saved], env={}, capture_output=True, text=True).stdout
    assert printed == "0 wrong, 0 allocations\n"


def fuzzer():
    """It is kept between runs, since building it takes longer than running it."""
    source = HERE / "fuzz.cpp"
    name = hashlib.sha256(building.source_digest().encode() + source.read_bytes()).hexdigest()[:16]
    if not (program := HERE.parents[1] / "build" / f"fuzz-{name}").exists():
        program.parent.mkdir(exist_ok=True)
        sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
        building.compile_source(part := program.with_suffix(".part"), [*sanitizers, "-Wall", "-Werror", str(source)])
        part.replace(program)
    return program


def test_the_readers_take_or_refuse_changed_inputs_under_the_sanitizers(shipped, tmp_path):
    with closing(sqlite3.connect(shipped.bundle)) as bundle:
        families = [
            json.loads(json.loads(body)["invoker_json"]) for (body,) in bundle.execute("SELECT body FROM families")
        ]
    mapped = scaling_plan(64) | {"format": 2}
    mapped["launches"][1]["tensor_maps"] = [dict.fromkeys(("lengths", "strides", "box", "steps"), (1, 2, 3, 4, 5))]
    inputs = [f"saved={shipped.saved}", f"bundle={shipped.bundle}", f"answer={tmp_path / 'answer'}"]
    for number, plan in enumerate([families[0], scaling_plan(), mapped]):
        launches = [launch | {"code": "code"} for launch in plan["launches"]]
        (tmp_path / str(number)).write_text(json.dumps(plan | {"launches": launches}))
        inputs.append(f"json={tmp_path / str(number)}")
    (tmp_path / "answer").write_bytes(shipped.answer)
    (tmp_path / "code").write_bytes(*shipped.codes.values())
    command = [fuzzer(), "5000" if THOROUGH else "100", "1", tmp_path / "code", *inputs]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    counts = [line.split() for line in done.stdout.splitlines()]
    assert len(counts) == len(inputs), done.stdout
    for kind, taken, refused in counts:  # a saved invoker's checksums let almost no change through
        assert int(refused) and (int(taken) or kind == "saved"), done.stdout


@pytest.fixture
def edited_tree(tmp_path, monkeypatch):
    """A source folder with one small file, which is quick to build."""
    shutil.copy(building.SOURCE_FOLDER / "hipfind.h", tmp_path)
    (tmp_path / "one.cpp").write_text("int one = 1;")
    monkeypatch.setattr(building, "SOURCE_FOLDER", tmp_path)
    monkeypatch.setattr(binding, "_INSTALLED", tmp_path / "lib")
    return tmp_path


def test_the_library_is_built_again_only_when_its_source_has_changed(edited_tree, monkeypatch):
    assert not library_is_built()
    assert library_path().exists() and library_is_built()
    monkeypatch.setenv("CXX", "absent")
    assert library_path().exists()
    (edited_tree / "one.cpp").write_text("int one = 2;")
    assert not library_is_built()
    with pytest.raises(CompileError, match=r"cannot build hipfind's launcher: there is no C\+\+ compiler"):
        library_path()


def test_a_tree_that_cannot_be_written_builds_into_the_compile_cache(edited_tree, monkeypatch):
    monkeypatch.setattr(binding, "_INSTALLED", edited_tree / "absent" / "lib")
    monkeypatch.setenv("HIPFIND_CACHE_DIR", str(edited_tree / "cache"))
    assert library_path().is_relative_to(edited_tree / "cache") and library_is_built()
