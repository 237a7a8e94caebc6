"""Services for tests: inside the test's process, or as a real `hipfind serve`."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

from hipfind.engine.engine import Engine
from hipfind.engine.settings import Settings
from hipfind.service.http.server import private_service

HIPFIND = [sys.executable, "-m", "hipfind.service.cli"]


@contextmanager
def service(db, **settings):
    """An httpx client of a service in this process, on the cpu device. Its `context` holds the service's parts."""
    with Engine(Settings(db=str(db), **{"device": "cpu", **settings})) as context, private_service(context) as http:
        http.context = context
        yield http


@contextmanager
def served(db, *flags, command=HIPFIND, **popen):
    """An httpx client of a `hipfind serve` on a free port. It has `process`, and `log()` for the events so far."""
    log_path = db.with_suffix(".log") if hasattr(db, "with_suffix") else popen.pop("log_path")
    arguments = ["serve", "--db", str(db), "--port", "0", "--device", "cpu", "--log-format", "json", *flags]
    with log_path.open("w") as log_file:
        process = subprocess.Popen([*command, *arguments], stderr=log_file, **popen)

    def log():
        return [json.loads(line) for line in log_path.read_text().splitlines(True) if line.endswith("}\n")]

    def url():
        assert process.poll() is None, log_path.read_text()
        return next((event["message"].split()[-1] for event in log() if "serving on" in event["message"]), None)

    try:
        with httpx.Client(base_url=wait_for(url), timeout=120, trust_env=False, verify=False) as http:
            http.process, http.log = process, log
            yield http
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(60)
        finally:
            process.kill()


def wait_for(condition, timeout_s=120):
    """The condition's first true value. Asking costs both sides time, so a long wait asks less often."""
    start = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - start
        assert waited_s < timeout_s, f"still waiting after {timeout_s} s"
        time.sleep(min(0.02 + waited_s / 20, 0.1))
    return value


def find(http, problem, **terms):
    response = http.post("/v1/find", json={"problem": problem, **terms})
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response, status):
    """The detail of an RFC 9457 error with that status."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    assert response.json()["status"] == status
    return response.json()["detail"]


def metric(http, name):
    """The sum of the samples whose name and labels start with `hipfind_` and this."""
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"hipfind_{name}"))
