"""The compile cache stays within its limit, and never returns anything but what was put."""

import hashlib
import os
import subprocess
import sys

import pytest

from hipfind.kernels.cache import CodeCache


def code_id(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def test_an_entry_outlives_its_cache_object(tmp_path):
    CodeCache(tmp_path / "new").put(code_id(1), b"code", compile_s=1.5)
    assert CodeCache(tmp_path / "new").entry(code_id(1)) == (b"code", 1.5)
    assert CodeCache(tmp_path / "new").get(code_id(2)) is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(tmp_path, damage):
    cache = CodeCache(tmp_path)
    cache.put(code_id(1), b"code")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get(code_id(1)) is None
    cache.put(code_id(1), b"code")
    assert cache.get(code_id(1)) == b"code"


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    CodeCache(tmp_path).put(code_id(1), b"code")
    (path,) = tmp_path.iterdir()
    path.rename(path.with_stem(code_id(2)))
    assert CodeCache(tmp_path).get(code_id(2)) is None


def test_the_least_recently_used_entries_go_first_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(20_000))
    cache = CodeCache(tmp_path, limit_bytes=10_000)
    for number in range(30):
        cache.put(code_id(number), bytes(1000))
        os.utime(tmp_path / f"{code_id(number)}.code", (number, number))
        assert cache.get(code_id(0))
        assert sum(path.stat().st_size for path in tmp_path.glob("*.code")) <= 10_000
    assert cache.get(code_id(29)) and not cache.get(code_id(1))
    assert (tmp_path / "notes.txt").exists()


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = CodeCache(tmp_path / "file" / "cache")
    cache.put(code_id(1), b"code")
    assert cache.get(code_id(1)) is None
    assert "cannot write to the compile cache" in caplog.text


def test_readers_see_whole_entries_while_other_processes_write(tmp_path):
    script = f"""
import pathlib, sys
from hipfind.kernels.cache import CodeCache
cache = CodeCache(pathlib.Path(sys.argv[1]))
for _ in range(200):
    cache.put({code_id(1)!r}, sys.argv[2].encode() * 100_000)
    assert cache.get({code_id(1)!r}) in (b"a" * 100_000, b"b" * 100_000)
"""
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path, letter]) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]


def test_the_folder_is_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        CodeCache(tmp_path / "new" / "cache").put(code_id(1), b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o700, 0o644]


def test_a_cache_of_ours_that_others_could_write_starts_anew_as_a_private_one(tmp_path):
    cache = CodeCache(tmp_path)
    cache.put(code_id(1), b"planted")
    (tmp_path / "perf-host.db").touch()
    (tmp_path / "launcher-00ff").mkdir()
    tmp_path.chmod(0o775)
    assert [cache.get(code_id(1)), cache.get(code_id(1))] == [None, None]
    cache.put(code_id(1), b"code")
    assert (cache.get(code_id(1)), tmp_path.stat().st_mode & 0o777) == (b"code", 0o700)
    assert {path.name for path in tmp_path.iterdir()} == {"perf-host.db", f"{code_id(1)}.code"}


def test_nothing_is_read_from_a_shared_folder_or_a_file_that_others_can_write(tmp_path, caplog):
    cache = CodeCache(tmp_path)
    cache.put(code_id(1), b"planted")
    (tmp_path / "a colleague's notes").touch()
    tmp_path.chmod(0o775)
    assert (cache.get(code_id(1)), tmp_path.stat().st_mode & 0o777) == (None, 0o775)
    assert "other users can write to it" in caplog.text
    tmp_path.chmod(0o700)
    (tmp_path / f"{code_id(1)}.code").chmod(0o664)
    assert cache.get(code_id(1)) is None
