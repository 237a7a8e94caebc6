"""Requests generated from the OpenAPI document get no 5xx, and answers that fit it.

With TEST_THOROUGH=1 it tries every boundary value too, which takes minutes.
"""

import os
import subprocess
import sys
from pathlib import Path

from support.row_sums import ROW_SUMS
from support.services import served, service
from support.tools import thorough

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
QUICK = ["--phases", "examples,fuzzing", "--max-examples", "8"]
THOROUGH = ["--phases", "examples,coverage,fuzzing", "--max-examples", "50"]


@thorough
def test_schemathesis_finds_no_fault(tmp_path):
    with served(tmp_path / "db", command=ROW_SUMS) as http:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{http.base_url}/openapi.json"]
        command += ["--checks", CHECKS, "--generation-deterministic", "--suppress-health-check", "all"]
        command += THOROUGH if os.environ.get("TEST_THOROUGH") else QUICK
        env = os.environ | {"no_proxy": "127.0.0.1"}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout + done.stderr
        assert not [event for event in http.log() if "traceback" in event]


def test_fields_are_described_by_their_docstrings(tmp_path):
    with service(tmp_path / "perf.db", device="none", background=False) as http:
        schemas = http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["FindRequest"]["properties"]["solvers"]["description"] == "Only the solvers with these ids."
    assert "median" in schemas["Trial"]["properties"]["time_us"]["description"]


def test_the_steps_have_schemas_and_an_example_that_parses(tmp_path):
    with service(tmp_path / "perf.db", device="none", background=False) as http:
        schemas = http.get("/openapi.json").json()["components"]["schemas"]
        _, as_object = schemas["FindRequest"]["properties"]["problem"]["anyOf"]
        parsed = http.post("/v1/parse", json={"problem": as_object["examples"][0]}).json()
    assert parsed["problems"][0]["network_config"].endswith("-stores:bias,statistics.per=image")
    assert as_object["properties"]["loads"]["items"]["$ref"].endswith("/LoadStep")
    (loads, *_), (stores, *objects) = (schemas[name]["anyOf"] for name in ("LoadStep", "StoreStep"))
    assert {"gate", "relu"} <= set(loads["enum"]) and not {"gate", "max_pool"} & set(stores["enum"])
    by_title = {each.get("title"): each for each in objects}
    assert by_title["statistics"]["properties"]["per"]["enum"] == ["channel", "image"]
    assert "bf16" in by_title["bias"]["properties"]["dtype"]["enum"] and "window" in by_title["max_pool"]["required"]
