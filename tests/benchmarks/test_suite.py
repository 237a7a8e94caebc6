"""benchmarks/suite.py from end to end, on the cpu device."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from support.tools import require, thorough

ROOT = Path(__file__).parents[2]
LINES = """
# family: unsupported
MIOpenDriver convint8 -n 1 -c 4 -H 5 -W 5 -k 4 -F 1
# family: pooling
MIOpenDriver poolfp16 --input 2x8x9x9,NHWC -u 2 -v 2 -p 1 -q 1 -F 2
"""


@thorough
def test_the_suite_checks_and_times_each_winner_and_survives_a_failure(tmp_path):
    require(importlib.util.find_spec("torch"), "needs PyTorch")
    (tmp_path / "lines.txt").write_text(LINES)
    options = ["--device", "cpu", "--effort", "find", "--peers", "eager", "--cache", ROOT / "build" / "test-cache"]
    command = [sys.executable, ROOT / "benchmarks" / "suite.py", "lines.txt", *options, "--json", "results.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1, done.stderr
    refused, pooled = json.loads((tmp_path / "results.json").read_text())["problems"]
    assert "int8" in refused["errors"][0]
    assert refused["speed_up"] is None
    assert (pooled["family"], pooled["errors"], pooled["find"]["matches"]) == ("pooling", [], True)
    assert pooled["speed_up"] == pooled["peers_us"]["eager"] / pooled["find"]["time_us"]
    assert {"pool_direct", "pool_tiled"} <= {trial["solver"] for trial in pooled["trials"]}
    assert "1/2" in done.stdout.splitlines()[-2]
