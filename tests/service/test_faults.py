"""A real `hipfind serve`, and what can happen to it."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support.row_sums import ENDLESS, ROW_SUMS, line
from support.services import find, metric, refusal, served, service, wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with served(folder / "perf.db", "--cache-dir", str(folder / "cache"), command=ROW_SUMS, cwd=folder) as http:
        http.folder = folder
        find(http, line(2))
        yield http
        assert not [event for event in http.log() if "traceback" in event]


def status_of(pid):
    """A living process's state and parent, or None."""
    with suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state in "ZX" else (state, int(parent))


def descendants(pid):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    children = [each for each in pids if (status := status_of(each)) and status[1] == pid]
    return children + [each for child in children for each in descendants(child)]


def runner(http):
    [pid] = [pid for pid in descendants(http.process.pid) if b"find.child" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return pid


def start_endless_kernel(http, pool):
    """Gives the future of its response, once the runner has spent half a second in it."""

    def ticks():
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11])

    pid = runner(http)
    idle = ticks()
    response = pool.submit(http.post, "/v1/find", json={"problem": ENDLESS})
    wait_for(lambda: ticks() - idle > os.sysconf("SC_CLK_TCK") / 2)
    return response


def test_a_full_disk_is_named_loses_nothing_and_passes(server, new):
    """A limit on the size of files stands in for the disk, since mounting a small one needs privileges."""
    full = (server.folder / "perf.db-wal").stat().st_size
    unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (full, unlimited[1]))
    try:
        assert "disk is full" in refusal(server.post("/v1/find", json={"problem": new}), 503)
        assert find(server, line(2))["source"] == "stored"
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert find(server, new)["source"] == "measured"


def test_a_damaged_compile_cache_costs_only_a_compile(server, new):
    path = f"/v1/code/{find(server, line(2))['winner']['invoker']['launches'][0]['code']}"
    code = server.get(path).content
    entries = list((server.folder / "cache").glob("*.code"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))
    assert entries
    assert server.get(path).content == code
    assert find(server, new)["source"] == "measured"


def test_a_device_that_faults_between_finds_is_opened_again(server, new):
    os.kill(pid := runner(server), signal.SIGSEGV)
    wait_for(lambda: not status_of(pid))
    assert "fault" not in {trial["outcome"] for trial in find(server, new, trials=True)["trials"]}


def test_a_device_that_runs_out_of_memory_is_not_held_against_the_solvers(server):
    problem, pid = "reduce -D 4,2000000 -R 1 -O 0", runner(server)
    unlimited = resource.prlimit(pid, resource.RLIMIT_AS)
    used = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (used + 2**24, unlimited[1]))
    trials = metric(server, "trials_total")
    response = server.post("/v1/find", json={"problem": problem})
    resource.prlimit(pid, resource.RLIMIT_AS, unlimited)
    assert "take 32,000,016 bytes, and too little" in refusal(response, 422)
    assert metric(server, "trials_total") == trials
    assert find(server, line(3))["source"] == "measured"


def test_a_find_goes_on_when_its_client_disconnects(server, new):
    (server.folder / "hold").touch()
    with pytest.raises(httpx.ReadTimeout):
        server.post("/v1/find", json={"problem": new}, timeout=httpx.Timeout(60, read=0.2))
    wait_for(lambda: metric(server, "queued_finds"))
    (server.folder / "hold").unlink()
    wait_for(lambda: not metric(server, "queued_finds"))
    assert find(server, new)["source"] == "stored"


def test_logs_are_json_with_the_facts_as_fields(server):
    server.get("/v1/no%0Aroute")
    event = wait_for(lambda: next((each for each in server.log() if each.get("status") == 404), None))
    assert event.keys() == {"time", "level", "logger", "message", "method", "path", "status", "ms"}
    assert event["path"] == "/v1/no\nroute"


def test_sigterm_lets_a_find_finish_and_leaves_no_child(tmp_path, held):
    def is_closed():
        with suppress(httpx.TransportError):
            return not http.get("/healthz")
        return True

    with served(tmp_path / "db", "--drain-s", "120", command=ROW_SUMS) as http, ThreadPoolExecutor() as pool:
        with held():
            asked = pool.submit(find, http, line(2))
            wait_for(lambda: metric(http, "queued_finds"))
            children = descendants(http.process.pid)
            http.process.terminate()
            wait_for(is_closed)
        assert asked.result()["source"] == "measured"
        assert http.process.wait(60) == 0
    assert children
    assert not any(map(status_of, children))


def test_sigterm_ends_a_kernel_that_outlasts_the_drain(tmp_path):
    with served(tmp_path / "db", "--drain-s", "0", command=ROW_SUMS) as http, ThreadPoolExecutor() as pool:
        asked = start_endless_kernel(http, pool)
        children = descendants(http.process.pid)
        http.process.terminate()
        assert "stopping" in refusal(asked.result(), 503)
        assert http.process.wait(60) == 0
    assert not any(map(status_of, children))


def test_kill_9_loses_no_answer_and_leaves_no_child(tmp_path, solvers):
    with served(tmp_path / "db", command=ROW_SUMS) as http, ThreadPoolExecutor() as pool:
        answer = find(http, line(2))
        start_endless_kernel(http, pool)
        children = descendants(http.process.pid)
        http.process.kill()
        wait_for(lambda: not any(map(status_of, children)))
    with service(tmp_path / "db", device="none") as again:
        assert find(again, line(2)) == answer | {"source": "stored"}
