"""A job that is killed or suspended keeps nothing from the next one, and nothing here needs Linux."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from hipfind.kernels import locks
from hipfind.perfdb.db.claims import open_claims
from hipfind.perfdb.db.database import Database
from hipfind.solvers.find.gpu_lock import exclusive

SILENCE_S = 1.0
HOLDER = f"""
import os, sys, time
from hipfind.kernels import locks
from hipfind.perfdb.db.claims import open_claims
from hipfind.perfdb.db.database import Database
from hipfind.solvers.find.gpu_lock import exclusive
locks.HEARTBEAT_S, locks.SILENCE_LIMIT_S = 0.05, {SILENCE_S}
claims = open_claims(Database(sys.argv[1]))
with exclusive("a GPU"):
    claims.take("a problem")
    if os.fork():
        print(flush=True)
    time.sleep(60)
"""


@contextmanager
def job(script, *arguments, **variables):
    """It has printed a line by the time that it is given out."""
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables, process_group=0) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
@pytest.mark.parametrize("event", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
def test_a_job_with_a_forked_child_holds_its_claim_and_gpu_only_while_it_runs(
    event, kind, request, tmp_path, monkeypatch
):
    location = tmp_path / "perf.db" if kind == "sqlite" else request.getfixturevalue("postgres_url")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(locks, "SILENCE_LIMIT_S", SILENCE_S)
    with job(HOLDER, location, TMPDIR=str(tmp_path)) as holder, Database(location) as database:
        with closing(open_claims(database)) as claims:
            until = time.monotonic() + 1.5 * SILENCE_S * (event == signal.SIGSTOP)
            while not claims.take("a problem") and time.monotonic() < until:
                time.sleep(0.05)
            assert (claims.take("a problem"), claims.take("another")) == (False, True)
            if event == signal.SIGKILL:  # then a file's lock must end at once, and not by silence
                monkeypatch.setattr(locks, "SILENCE_LIMIT_S", 600)
            holder.send_signal(event)
            wait_until(lambda: claims.take("a problem"))
        with exclusive("a GPU", limit_s=30):
            assert locks.try_lock(next(tmp_path.glob("*.lock"))) is None


def test_the_runner_and_a_hung_compiler_die_with_a_job_that_has_forked(tmp_path):
    (compiler := tmp_path / "compiler").write_text('#!/bin/sh\n[ "$1" = --version ] || exec sleep 600\n')
    compiler.chmod(0o755)
    script = """
import os, time
from hipfind.solvers.find import Finder
from hipfind.solvers.find.messages import VERIFY_PROGRAM
finder = Finder("cpu")
finder.compiler.submit(VERIFY_PROGRAM)
time.sleep(0.2)
if os.fork():
    print(flush=True)
time.sleep(60)
"""
    with job(script, CXX=str(compiler), HIPFIND_CACHE_DIR=str(tmp_path / "cache")) as process:
        parent = psutil.Process(process.pid)
        wait_until(lambda: "sleep" in [each.name() for each in parent.children(recursive=True)])
        children = [each for each in parent.children(recursive=True) if os.getpgid(each.pid) != process.pid]
        assert len(children) == 3
        process.kill()
        wait_until(lambda: not any(map(is_running, children)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_the_engine_imports_nothing_that_windows_lacks():
    script = """
import os, signal, sys
import filelock, httpx, platformdirs, psutil, pydantic, sqlalchemy.dialects.postgresql, numpy.random, importlib.metadata
for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
del os.register_at_fork, os.fork, os.sched_getaffinity, os.geteuid, os.killpg, os.sysconf, signal.SIGKILL
sys.platform = "win32"
from hipfind.engine import LocalClient
import hipfind.kernels.backends.cpu, hipfind.solvers.find.child
"""
    subprocess.run([sys.executable, "-c", script], check=True)
