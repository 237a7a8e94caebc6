import json
import zipfile
from io import BytesIO

import pytest
from click.testing import CliRunner

from hipfind.service.cli import hipfind
from support.miopen_files import DEVICE, line, records_in
from support.services import service


class Home:
    """A service with no device, through the requests that these tests repeat."""

    def __init__(self, http, folder):
        self.http, self._folder = http, folder

    def upload(self, name, content, status=200, **params):
        return checked(self.http.post("/v1/import", params={"name": name, **params}, content=content), status)

    def files(self):
        return self.get("/v1/miopen/files")["files"]

    def remove(self, file_id, status=200):
        return checked(self.http.post(f"/v1/miopen/files/{file_id}/remove"), status)

    def find(self, problem=None, status=200, **terms):
        body = {"problem": problem or line(), "device": DEVICE, "library": "miopen", **terms}
        return checked(self.http.post("/v1/find", json=body), status)

    def ranking(self, problem=None, **terms):
        answer = self.find(problem, **terms)
        assert answer["source"] == "stored"
        return [(it["solver"], it["time_us"], it.get("config")) for it in answer["candidates"]]

    def coverage(self, workload, status=200, **terms):
        body = {"workload": workload, "device": DEVICE, "library": "miopen", **terms}
        return checked(self.http.post("/v1/coverage", json=body), status)

    def get(self, route, status=200, **params):
        return checked(self.http.get(route, params=params), status)

    def export(self, device=DEVICE, **params):
        """Each file's records by its name, and the warnings."""
        response = self.http.get("/v1/miopen/export", params={"device": device, **params})
        assert response.status_code == 200, response.text
        with zipfile.ZipFile(BytesIO(response.content)) as archive:
            archive.extractall(self._folder)
            report = json.loads(archive.read("report.json"))
        files = {name: records_in(self._folder / name) for name in report["files"]}
        assert report["files"] == {name: len(records) for name, records in files.items()}
        return files, report["warnings"]


def checked(response, status):
    """The answer, or for a refusal its cause."""
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["detail"]


@pytest.fixture
def open_home(tmp_path):
    def opened(db=tmp_path / "perf.db", **settings):
        services.append(service(db, device="none", background=False, **settings))
        return Home(services[-1].__enter__(), tmp_path / "exported")

    services = []
    yield opened
    for each in services:
        each.__exit__(None, None, None)


@pytest.fixture
def home(open_home):
    return open_home()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""

    def run(*words, status=0, stdin=None):
        result = CliRunner().invoke(hipfind, list(map(str, words)), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    monkeypatch.chdir(tmp_path)
    return run
