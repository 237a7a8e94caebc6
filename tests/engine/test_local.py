"""LocalClient and bundles: finds with no service."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

from hipfind.client import ServiceError
from hipfind.engine import LocalClient
from hipfind.service.cli import hipfind
from support.row_sums import line

SUMS = "reduce -D 4,33 -R 1 -O 0"


def test_it_finds_runs_and_refuses_as_a_client_of_a_service_does(db, solvers):
    x, y = np.arange(4 * 33, dtype=np.float32).reshape(4, 33), np.zeros((4, 1), np.float32)
    with LocalClient(db=db, device="cpu") as client:
        found = client.find(SUMS)
        stored, refused = client.find_batch([SUMS, "conv -n 0"], solvers=["roomy"])
        with pytest.raises(ServiceError, match="workspace_limit: Extra inputs") as error:
            client.find(SUMS, workspace_limit=0)
        with pytest.raises(ServiceError, match="there is no reduce solver 'nothing': choose from plain"):
            client.find(SUMS, solvers=["nothing"])
    found.invoker(x=x, y=y)
    assert y.ravel().tolist() == x.sum(1).tolist()
    assert (found.source, stored.source, stored.winner.solver) == ("measured", "stored", "roomy")
    assert refused.status == error.value.status == 422


def test_clients_that_share_a_perf_db_measure_a_problem_once(db, solvers):
    def source(_):
        with LocalClient(db, "cpu") as client:
            return client.find(line(5)).source

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(source, range(3))) == ["measured", "stored", "stored"]


def test_the_baseline_is_measured_once_and_only_when_asked_for(db, solvers):
    torch = pytest.importorskip("torch")
    with LocalClient(db, "cpu") as client:
        assert client.find(SUMS).baseline is None
        first, second = (client.find(SUMS, baseline=True).baseline for _ in range(2))
    assert first == second
    assert (first["name"], first["version"], first["time_us"] > 0) == ("pytorch", torch.__version__, True)


_WITH_THE_BUNDLE = """
import json, sys
import numpy as np
from hipfind.engine import LocalClient

x, y = np.ones((4, 33), np.float32), np.zeros((4, 1), np.float32)
with LocalClient(sys.argv[1], "cpu") as client:
    found, missing = client.find_batch([sys.argv[2], "reduce -D 4,34 -R 1 -O 0"])
    found.invoker(x=x, y=y)
loaded = sorted({"fastapi", "starlette", "uvicorn", "dbos", "alembic"} & sys.modules.keys())
print(json.dumps([found.source, found.answer.get("note"), y.ravel().tolist(), str(missing), loaded]))
"""


def test_a_bundle_answers_read_only_with_no_compiler_cache_or_web_framework(db, tmp_path):
    folder, workload = tmp_path / "shipped", tmp_path / "workload.txt"
    folder.mkdir()
    workload.write_text(SUMS)
    command = ["bundle", str(workload), "--db", str(db), "--device", "cpu", "-o"]
    assert CliRunner().invoke(hipfind, [*command, str(folder / "model.db")]).exit_code == 0
    assert "is not a bundle, so it was left as it is" in CliRunner().invoke(hipfind, [*command, str(db)]).output
    before = (folder / "model.db").read_bytes()
    bare = os.environ | {"CXX": "no-such-compiler", "HIPFIND_CACHE_DIR": str(tmp_path / "empty")}
    printed = subprocess.check_output([sys.executable, "-c", _WITH_THE_BUNDLE, folder / "model.db", SUMS], env=bare)
    source, note, sums, missing, loaded = json.loads(printed)
    assert (source, note, sums, loaded) == ("stored", None, [33] * 4, [])
    assert "read-only bundle" in missing
    assert [path.read_bytes() for path in folder.iterdir()] == [before]


@pytest.mark.parametrize(
    ("problems", "status", "limit"),
    [
        (["x"] * 100_000, 413, "max_batch_problems"),
        (["x" * 2**20] * 65, 413, "max_body_bytes"),
        ([json.loads('{"a":' * 40 + "1" + "}" * 40)], 400, "max_json_depth"),
    ],
    ids=["problems", "bytes", "nesting"],
)
def test_it_keeps_the_services_limits(tmp_path, problems, status, limit):
    with LocalClient(tmp_path / "perf.db", "none") as client, pytest.raises(ServiceError, match=limit) as refused:
        client.find_batch(problems)
    assert refused.value.status == status


def test_opening_a_new_perf_db_imports_nothing_that_only_some_jobs_need(tmp_path):
    script = (
        "import sys; from hipfind.engine import LocalClient; LocalClient('a.db', 'cpu').close(); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert not {"alembic", "dbos", "elftools", "httpx", "lightgbm", "sqlalchemy.dialects.postgresql"} & set(imported)
