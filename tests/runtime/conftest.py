"""A bundle, a saved invoker and an answer, as this release makes them."""

import json
from types import SimpleNamespace

import pytest

from hipfind.engine import LocalClient
from hipfind.engine.bundles import make_bundle
from hipfind.solvers.families import Family
from hipfind.solvers.parse import parse_problem


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """The bundle has one sum of rows, and two families: that sum's, and a pooling's that rounds its output up."""
    folder = tmp_path_factory.mktemp("shipped")
    sums = parse_problem("reduce -D 4,8 -R 1 -O 0")
    x = {"lengths": [2, 2, 7, 7], "dtype": "fp32"}
    window = {"mode": "max", "window": [2, 2], "strides": [2, 2], "pad_mode": "same"}
    pooling = parse_problem({"operation": "pooling", "x": x, **window})
    with LocalClient(folder / "perf.db", device="cpu") as client:
        found = client.find(sums.network_config, solvers=["reduce_threadwise_dynamic"])
        found.invoker.save(folder / "sums.invoker")
        for problem in (sums, pooling):
            client.engine.families.find(problem, fixed=True)
        families = [Family.of(problem) for problem in (sums, pooling)]
        make_bundle(client.engine, [sums], folder / "a bundle?#%", {}, [each.key for each in families])
    return SimpleNamespace(
        perf_db=folder / "perf.db",
        bundle=folder / "a bundle?#%",
        saved=folder / "sums.invoker",
        answer=json.dumps(found.answer).encode(),
        codes={code_id: found.invoker.fetch_code(code_id) for code_id in found.invoker.plan.code_ids},
        sums=sums.network_config,
        sums_family=families[0],
        pooling_family=families[1],
    )
