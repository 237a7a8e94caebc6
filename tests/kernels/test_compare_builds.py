"""tools/compare_builds.py tells a change of the machine code from one of the source alone."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_comment_changes_nothing_and_an_operator_does(tmp_path):
    pytest.importorskip("cuda.bindings")
    for name in ("kernels", "solvers"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "lib"))
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    (tmp_path / "layers.txt").write_text(
        "# Two operations\nconv -n 1 -c 2 -H 3 -W 3 -k 2 -y 1 -x 1 -F 1\nreduce -D 3,4 -R 1\n"
    )
    for file, old, new in ("conv/naive.hip", "// Any", "// Every"), ("reduce/ops.h", "*= alpha", "+= alpha"):
        source = tmp_path / "kernels/src" / file
        source.write_text(source.read_text().replace(old, new))
    options = ["--repository", ".", "--problems", "layers.txt", "--solver", "conv_naive|reduce_threadwise_static"]
    command = [sys.executable, ROOT / "tools/compare_builds.py", "HEAD", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    changed, total = done.stdout.splitlines()
    assert changed.startswith("sm90 reduce_threadwise_static") and "the code of" in changed
    assert (total, done.returncode) == ("1 the same, 1 different", 1)
