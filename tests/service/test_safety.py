"""Tokens, the Host and Origin checks, and the limits."""

import bz2
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hipfind.engine.settings import Limits, Settings
from hipfind.kernels.errors import HipfindError
from hipfind.service.http.guard import check_exposure
from support.row_sums import line
from support.services import find, metric, refusal, service, wait_for

READER, WRITER = ({"Authorization": f"Bearer {token}"} for token in ("reader-token", "writer-token"))
LIMITS = Limits(
    max_body_bytes=2000, max_upload_bytes=3000, max_batch_problems=3, max_job_problems=2, max_queued_finds=2
)


@pytest.fixture(scope="module")
def locked(tmp_path_factory, solvers):
    tokens = {"read_tokens": ("reader-token",), "write_tokens": ("writer-token",)}
    with service(tmp_path_factory.mktemp("locked") / "db", **tokens) as http:
        yield http


@pytest.fixture(scope="module")
def http(tmp_path_factory, solvers):
    with service(tmp_path_factory.mktemp("limited") / "db", limits=LIMITS, allowed_hosts=("Tuner.test",)) as http:
        yield http


def operations(http):
    paths = http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path.replace("{", "").replace("}", "")) for path in paths for method in paths[path]]


def test_an_address_other_than_loopback_needs_tokens_or_an_explicit_choice():
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(HipfindError, match="needs tokens"):
            check_exposure(Settings(host=address), address)
        check_exposure(Settings(host=address, write_tokens=("long enough",)), address)
        check_exposure(Settings(host=address, no_auth=True), address)
    check_exposure(Settings(), Settings().host)
    with pytest.raises(HipfindError, match="at least 8"):
        check_exposure(Settings(read_tokens=("short",)), "127.0.0.1")
    with pytest.raises(HipfindError, match="contradicts"):
        check_exposure(Settings(read_tokens=("long enough",), no_auth=True), "127.0.0.1")


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer writer-toke"}, {"Authorization": "writer-token"}])
def test_every_route_with_data_needs_a_token(locked, headers):
    statuses = {path: locked.request(method, path, headers=headers).status_code for method, path in operations(locked)}
    assert {path: status for path, status in statuses.items() if status != 401} == {"/healthz": 200}


def test_a_read_only_token_gets_stored_answers_and_starts_nothing(locked, new):
    body = {"problem": new}
    assert "read-only" in refusal(locked.post("/v1/find", json=body, headers=READER), 403)
    assert locked.post("/v1/find", json=body | {"mode": "fast"}, headers=READER).status_code == 200
    assert locked.post("/v1/find/batch", json={"problems": [new]}, headers=READER).json()["results"][0]["status"] == 403
    assert len(locked.context.measurer.queue) == locked.context.measurer.outcomes.total() == 0
    assert locked.post("/v1/find", json=body, headers=WRITER).json()["source"] == "measured"
    assert locked.post("/v1/find", json=body, headers=READER).json()["source"] == "stored"
    refusal(locked.post("/v1/find", json=body), 401)  # though the answer is now in memory
    refusal(locked.post("/v1/find", json=body | {"mode": "normal"}, headers=READER), 403)
    posts = [path for method, path in operations(locked) if method != "GET"]
    allowed = {path for path in posts if locked.post(path, headers=READER).status_code != 403}
    assert allowed == {"/v1/parse", "/v1/find", "/v1/find/batch", "/v1/find/watch", "/v1/coverage"}
    assert locked.get("/v1/access", headers=READER).json() == {"needs_token": True, "may_write": False}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Host": "localhost.other.test"},
    ],
)
def test_a_foreign_page_starts_no_work(http, new, headers):
    for path, body in (("/v1/find", {"problem": new}), ("/v1/jobs", {"workload": new}), ("/v1/import", {})):
        detail = refusal(http.post(path, json=body, headers=headers), 403)
        assert ("--allow-host" if "Host" in headers else "Origin") in detail


@pytest.mark.parametrize("host", ["localhost:8642", "127.0.0.1:8642", "[::1]:8642", "tuner.test"])
def test_the_services_own_pages_may_ask(http, new, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert http.post("/v1/parse", json={"problem": new}, headers=headers).status_code == 200


@pytest.mark.parametrize("field", ["source", "flags", "path"])
def test_no_request_can_bring_source_flags_or_a_path(http, new, field):
    problem = http.post("/v1/parse", json={"problem": new}).json()["problems"][0]["problem"]
    for body in ({"problem": new, field: "x"}, {"problem": problem | {field: "x"}}):
        assert field in refusal(http.post("/v1/find", json=body), 422)


def nested(depth):
    return b'{"problem": {"x": %s}}' % (b"[" * depth + b"]" * depth)


@pytest.mark.parametrize(
    ("path", "content", "status", "cause"),
    [
        ("/v1/find", {"problem": " " * 2000}, 413, "2000 bytes (max_body_bytes)"),
        ("/v1/find", [b" " * 1500] * 2, 413, "max_body_bytes"),
        ("/v1/find", nested(31), 400, "32 levels of nesting (max_json_depth)"),
        ("/v1/find", nested(900), 400, "max_json_depth"),
        ("/v1/find", {"problem": "reduce -D 2,2,2,2,2,2,2 -R 1 -O 0"}, 422, "6"),
        ("/v1/find", {"problem": "reduce -D 99999999,99999999 -R 1 -O 0"}, 422, "limit"),
        ("/v1/find/batch", {"problems": [line(2)] * 4}, 413, "limit is 3 (max_batch_problems)"),
        ("/v1/jobs", {"workload": "\n".join(map(line, (2, 3, 4)))}, 413, "max_job_problems"),
        ("/v1/import?name=gfx90a68.HIP.fdb.txt", b"\n" * 3001, 413, "3000 bytes (max_upload_bytes)"),
        ("/v1/import?name=gfx90a68.HIP.fdb.txt.bz2", bz2.compress(b"\n" * 3001), 413, "decompressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_limit(http, path, content, status, cause):
    content = json.dumps(content) if isinstance(content, dict) else content
    assert cause in refusal(http.post(path, content=content), status)


def test_a_full_queue_says_when_to_retry_and_stored_answers_go_on(http, known, held):
    with ThreadPoolExecutor() as pool:
        with held():
            queued = [pool.submit(find, http, line(width)) for width in (11, 12)]
            wait_for(lambda: metric(http, "queued_finds") == 2)
            response = http.post("/v1/find", json={"problem": line(13)})
            assert "max_queued_finds" in refusal(response, 429)
            assert int(response.headers["retry-after"]) > 0
            assert find(http, known)["source"] == "stored"
            assert "winner" in find(http, line(13), mode="fast")
        assert [each.result()["source"] for each in queued] == ["measured"] * 2
    assert find(http, line(13))["source"] == "measured"
