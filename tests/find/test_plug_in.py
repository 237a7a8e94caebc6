"""The plug-in of docs/solvers.md, taken from the page as it stands."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "solvers.md").read_text()


@pytest.fixture
def run(tmp_path):
    """Runs Python with the page's package installed, beside a plug-in that is broken."""
    for name, text in re.findall(r"^`([\w./]+)`:\n\n(?:<!--[^\n]*\n)?```\w+\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    [(group, entries)] = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"].items()
    lines = [f"[{group}]", "broken = no_such_module:Solver", *(f"{name} = {value}" for name, value in entries.items())]
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info" / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info" / "entry_points.txt").write_text("\n".join(lines))

    def run(*args):
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_it_takes_part_in_a_find_and_a_broken_one_is_left_out(run):
    command = shlex.split(re.search(r"^hipfind (find .*)$", PAGE, re.MULTILINE)[1])
    done = run(
        "-m", "hipfind.service.cli", *command, "--mode", "dynamic_hybrid", "--device", "cpu", "--db", "db", "--json"
    )
    assert "acme_pointwise" in [candidate["solver"] for candidate in json.loads(done.stdout)["candidates"]]
    assert "no_such_module:Solver is left out" in done.stderr


def test_the_selftest_checks_it_and_a_find_can_be_limited_to_it(run):
    common = "--solver", "acme_pointwise", "--device", "cpu", "--json"
    report = json.loads(run("-m", "hipfind.service.cli", "selftest", "--no-speed", *common).stdout)
    assert [(row["solver"], row["passed"] > 0) for row in report["solvers"]] == [("acme_pointwise", True)]
    problem = "conv -n 1 -c 3 -H 4 -W 5 -k 8 -y 1 -x 1 -F 1"
    answer = json.loads(run("-m", "hipfind.service.cli", "find", problem, "--no-baseline", *common).stdout)
    assert {candidate["solver"] for candidate in answer["candidates"]} == {"acme_pointwise"}


def test_one_config_can_be_checked(run):
    assert run("-c", re.search(r"```python\n(from acme .*?)```", PAGE, re.DOTALL)[1]).stdout.strip() == "ok"
