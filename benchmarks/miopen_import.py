"""The time and memory of importing one of MIOpen's find-dbs into a new perf db, and of exporting it again.

python benchmarks/miopen_import.py gfx90a68.HIP.fdb.txt.bz2
"""

from __future__ import annotations

import argparse
import bz2
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def timed(label: str, *words: object) -> Any:
    """Runs a whole command, its start included, and gives what it prints."""
    command = [sys.executable, "-m", "hipfind.service.cli", *map(str, words), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    wall_s, cpu_s = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{label:14}{wall_s:6.1f} s{cpu_s:6.1f} s of CPU{usage.ru_maxrss * 1024 / 1e6:6.0f} MB at the peak")
    return json.loads(output)


def items(path: Path) -> Iterator[tuple[str, ...]]:
    """The key, solver, time, workspace and algorithm of each item, in either form."""
    with bz2.open(path, "rt") if path.suffix == ".bz2" else path.open() as file:
        for key, _, record in (line.strip().partition("=") for line in file if line.strip()):
            for fields in (item.replace(":", ",", 1).split(",") for item in record.split(";")):
                yield (key, *fields[1:4], fields[0]) if fields[0].startswith("miopenConv") else (key, *fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "perf.db")
        (report,) = timed("import", "import", file, "--db", db)["files"]
        timed("import again", "import", file, "--db", db)
        (name,) = timed("export", "export", "--device", report["devices"][0], "--to", folder, "--db", db)["files"]
        differing = len(set(items(file)) ^ set(items(Path(folder, name))))
        print(
            f"{report['records']} records, {report['skipped']} bad lines, a perf db of {db.stat().st_size / 1e6:.0f} MB"
        )
    print(f"{differing} items differ between the file and its export")
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
