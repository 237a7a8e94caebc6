"""Compiling in children: work is shared and cached, and a compiler that fails, crashes or hangs costs one program."""

import signal
import time
from pathlib import Path

import pytest

from hipfind.kernels.backends import cpu, open_device
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.cache import CodeCache
from hipfind.kernels.compiler import Compiler
from hipfind.kernels.errors import CompileError

FINE, WRONG, CRASH, HANG = range(4)


@pytest.fixture
def device():
    return open_device("cpu").device


@pytest.fixture
def program(tmp_path, monkeypatch, device):
    """Makes programs for a stand-in compiler, which logs its process id and acts as the program says."""
    script = tmp_path / "compiler"
    script.write_text(f"""#!/bin/bash
[[ $1 == --version ]] && exit
echo $$ >> {tmp_path}/started
case $(grep '^#define ACT') in
    *{WRONG}) echo "no such type" >&2; exit 1 ;;
    *{CRASH}) kill -{signal.SIGSEGV:d} $PPID ;;
    *{HANG}) exec sleep 600 ;;
esac
while [[ $1 != -o ]]; do shift; done
echo code > "$2"
""")
    script.chmod(0o755)
    (tmp_path / "kernel.hip").touch()
    (tmp_path / "started").touch()
    monkeypatch.setenv("CXX", str(script))
    return lambda act, variant=0: Program(tmp_path / "kernel.hip", BuildParams(ACT=act, VARIANT=variant))


def started(tmp_path):
    return (tmp_path / "started").read_text().split()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_one_program_is_compiled_once_for_all_who_ask_and_for_later_runs(tmp_path, device, program):
    for _ in range(2):
        with Compiler(device, CodeCache(tmp_path / "cache"), jobs=2) as compiler:
            futures = [compiler.submit(program(FINE)) for _ in range(3)]
            assert {future.result().code for future in futures} == {b"code\n"}
            assert futures[0].result().compile_s > 0
    assert len(started(tmp_path)) == 1


@pytest.mark.parametrize(("act", "cause"), [(WRONG, "no such type"), (CRASH, "crashed .Segmentation fault")])
def test_a_failure_costs_one_program(tmp_path, device, program, act, cause):
    with Compiler(device, CodeCache(tmp_path / "cache"), jobs=1) as compiler:
        bad, good = compiler.submit(program(act)), compiler.submit(program(FINE))
        with pytest.raises(CompileError, match=cause):
            bad.result()
        assert good.result().code == b"code\n"


def test_a_hung_compiler_is_killed_and_cancelled_programs_are_dropped(tmp_path, device, program):
    with Compiler(device, CodeCache(tmp_path / "cache"), jobs=1, timeout_s=4) as compiler:
        hung = compiler.submit(program(HANG))
        unwanted, given_up, wanted = (compiler.submit(program(FINE, variant)) for variant in (1, 2, 2))
        assert unwanted.cancel() and given_up.cancel()
        with pytest.raises(CompileError, match="did not finish within 4 s"):
            hung.result()
        assert wanted.result().code == b"code\n"
    assert len(started(tmp_path)) == 2
    assert has_ended(started(tmp_path)[0])


def test_compiles_run_side_by_side_and_closing_ends_them(tmp_path, device, program):
    with Compiler(device, CodeCache(tmp_path / "cache"), jobs=2) as compiler:
        futures = [compiler.submit(program(HANG, variant)) for variant in range(3)]
        wait_until(lambda: len(started(tmp_path)) == 2)
        assert not any(future.done() for future in futures)
    assert all(future.cancelled() for future in futures)
    wait_until(lambda: all(map(has_ended, started(tmp_path))))


@pytest.mark.parametrize("named", ['g++ "-O2', "'", "no-such-compiler", __file__])
def test_a_cxx_that_cannot_be_used_means_that_there_is_no_compiler(named, monkeypatch):
    monkeypatch.setenv("CXX", named)
    assert cpu.compiler_version.__wrapped__() == "none"
    with pytest.raises(CompileError, match=r"there is no C\+\+ compiler"):
        cpu.compiler_command()
