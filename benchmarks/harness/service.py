"""A private `hipfind serve` for a benchmark."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

START_TIMEOUT_S = 120


@contextmanager
def private_service(device: str, db: str, cache: Path, log: Path) -> Iterator[str]:
    """Starts a service on a free port of this machine, and gives its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "hipfind.service.cli",
        "serve",
        "--db",
        db,
        "--device",
        device,
        "--port",
        str(port),
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | {"HIPFIND_CACHE_DIR": str(cache)}, stdout=output, stderr=output
        )
    try:
        give_up = time.monotonic() + START_TIMEOUT_S
        with httpx.Client(trust_env=False) as http:
            while True:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/healthz").is_success:
                        break
                if process.poll() is not None or time.monotonic() > give_up:
                    raise SystemExit(f"the service did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.1)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        process.kill()
