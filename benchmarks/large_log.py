"""The peak memory of `hipfind tune` while it reads a large log and queues its job. It needs no GPU."""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

_COMMAND = (
    "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convfp16 -n {} -c 64 -H 56 -W 56 -k 64 -y 3 -x 3"
    " -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--problems", type=int, default=1000, help="how many distinct ones the log holds")
    arguments = parser.parse_args()
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "model.log"
        with log.open("wb") as file:
            while (at := file.tell()) < arguments.megabytes * 10**6:
                command = _COMMAND.format(draw.randint(1, arguments.problems))
                file.write(f"[{at}] {command}\nstep {at}: loss {draw.random()}\n".encode())
        tune = ["tune", str(log), "--db", f"{folder}/perf.db", "--device", "cpu", "--detach"]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "hipfind.service.cli", *tune]).pid, 0)
    if status:
        raise SystemExit("hipfind tune failed")
    print(f"peak memory {usage.ru_maxrss * 1024 / 1e6:.0f} MB, CPU time {usage.ru_utime + usage.ru_stime:.1f} s")


if __name__ == "__main__":
    main()
