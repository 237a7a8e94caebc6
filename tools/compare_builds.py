"""Compares what two commits build: each solver's first configs for each problem, their launches and machine code.

    python tools/compare_builds.py main                       # with the working tree, for NVIDIA Hopper
    python tools/compare_builds.py HEAD~3 HEAD --arch gfx942,gfx1100 --solver patch --problems benchmarks/suite.txt

It needs the compilers, and no GPU. Only programs whose source differs are compiled. The exit status is 1 if anything
differs, so a change that should leave some target's code alone can be seen to.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TOOLS = Path(__file__).resolve().parent
_PACKAGES = ("kernels", "solvers")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--arch", default="sm90", help="one or more, such as sm90,gfx942")
    parser.add_argument("--solver", default="", help="a regular expression for solver ids")
    parser.add_argument("--configs", type=int, default=1, help="how many of each shortlist")
    parser.add_argument("--problems", type=Path, help="a file with one on each line (default: the selftest's examples)")
    parser.add_argument("--repository", type=Path, default=_TOOLS.parent)
    return parser.parse_args()


def _lay_out(repository: Path, commit: str | None, folder: Path) -> Path:
    """Makes `folder` one from which that commit's hipfind can be imported."""
    (package := folder / "hipfind").mkdir(parents=True)
    (package / "__init__.py").touch()
    if commit is None:
        for name in _PACKAGES:
            (package / name).symlink_to(repository.resolve() / name)
        return folder
    done = subprocess.run(
        ["git", "archive", commit, "--", *_PACKAGES], cwd=repository, capture_output=True, check=False
    )
    if done.returncode:
        sys.exit(f"cannot read the commit {commit}: {done.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(package, filter="data")
    return folder


def _describe(tree: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Runs describe_builds.py on one tree's packages."""
    path = os.pathsep.join(filter(None, (str(tree), os.environ.get("PYTHONPATH"))))
    command, environment = [sys.executable, str(_TOOLS / "describe_builds.py")], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        command, input=json.dumps(request), stdout=subprocess.PIPE, text=True, env=environment, check=False
    )
    if done.returncode:
        sys.exit(2)
    described: dict[str, Any] = json.loads(done.stdout)
    return described


def _differences(old: dict[str, Any] | None, new: dict[str, Any] | None) -> Iterator[str]:
    if old is None or new is None:
        yield f"only the {'old' if old else 'new'} commit has it"
    elif old["config"] != new["config"]:
        yield f"the config {old['config']} is now {new['config']}"
    elif old["launches"] != new["launches"]:
        yield "its launches or their arguments differ"
    else:
        for launch, before, after in zip(old["launches"], old["codes"], new["codes"], strict=True):
            if before["id"] != after["id"] and before["digest"] != after["digest"]:
                yield f"the code of {launch['kernel']} differs ({before['size']}, and now {after['size']})"


def main() -> int:
    given = _arguments()
    try:
        lines = given.problems.read_text(encoding="utf-8-sig").splitlines() if given.problems else []
    except OSError as error:
        sys.exit(str(error))
    spellings = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
    request = {"archs": given.arch.split(","), "solver": given.solver, "problems": spellings, "build": []}
    request["configs"] = given.configs
    with tempfile.TemporaryDirectory() as folder:
        commits = {"old": given.old, "new": given.new}
        trees = [_lay_out(given.repository, commit, Path(folder, side)) for side, commit in commits.items()]
        plans = [_describe(tree, request) for tree in trees]
        ids = [{code["id"] for case in side.values() for code in case["codes"]} for side in plans]
        old, new = (_describe(tree, request | {"build": sorted(ids[0] ^ ids[1])}) for tree in trees)
    cases = dict.fromkeys([*old, *new])
    if not cases:
        sys.exit("no solver takes any of the problems")
    changed = {case: found for case in cases if (found := list(_differences(old.get(case), new.get(case))))}
    for case, found in changed.items():
        print(f"{case}: {'; '.join(found)}")
    print(f"{len(cases) - len(changed)} the same, {len(changed)} different")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
