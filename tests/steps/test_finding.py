"""A problem with steps from end to end: the HTTP API, the perf db, the baseline and a call."""

import random

import numpy as np
import pytest

from hipfind.engine import LocalClient
from hipfind.solvers.steps import ALL_STEPS
from support.conv_shapes import random_conv
from support.services import find, refusal, service
from support.solver_checks import finder
from support.step_cases import conv, with_gradient_steps, with_random_steps

PROBLEM = conv([2, 3, 4, 4], [2, 3, 1, 1], "fp32", "NCHW", loads=["gate"], stores=["relu", "factor", "statistics"])


def test_it_is_found_stored_and_called_with_the_names_of_its_steps(tmp_path):
    with service(tmp_path / "perf.db") as http:
        answer = find(http, PROBLEM.to_json(), solvers=["conv_naive", "conv_direct", "conv_direct_then_epilogue"])
        assert {each["solver"] for each in answer["candidates"]} == {"conv_naive", "conv_direct_then_epilogue"}
        assert "it does not compute these steps here: gate" in [each["reason"] for each in answer["rejected"]]
        assert http.get("/v1/results", params={"fusion": "gate"}).json()["total"] == 1
        wrong = PROBLEM.to_json() | {"stores": ["statistics", "relu"]}
        assert "must be the last" in refusal(http.post("/v1/find", json={"problem": wrong}), 422)

    rng = np.random.default_rng(0)
    given = {name: rng.normal(size=it.tensor.lengths).astype(np.float32) for name, it in PROBLEM.operands.items()}
    with LocalClient(db=str(tmp_path / "perf.db"), device="cpu") as client:
        found = client.find(PROBLEM.network_config, mode="fast")
        assert found.source == "stored"
        found.invoker(**given, factor=0.25)
    y = np.einsum("nchw,nc,kc->nkhw", given["x"], given["x_gate"], given["w"][:, :, 0, 0]).clip(0) / 4
    for name, expected in (("y", y), ("mean", y.mean((0, 2, 3))), ("variance", y.var((0, 2, 3)))):
        np.testing.assert_allclose(given[name], expected, atol=1e-5)


def test_pytorch_computes_every_step_as_a_baseline():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    rng, seen = random.Random(1), set()
    for with_steps in [with_random_steps] * 40 + [with_gradient_steps] * 6:
        problem = with_steps(rng, random_conv(rng, usual=True))
        baseline = finder().baseline(problem)
        assert baseline.time_us and baseline.bare_time_us, f"{problem.network_config}: {baseline.reason}"
        seen |= problem.step_kinds
    assert seen == ALL_STEPS
