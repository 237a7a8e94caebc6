import pytest

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.results.store import Store
from support.row_sums import row_sums


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    return tmp_path / "perf.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def store(location):
    with Database(location) as database:
        yield Store(database)


@pytest.fixture
def solvers():
    with row_sums() as by_id:
        yield by_id


@pytest.fixture
def device():
    return Device(amd_target("gfx942"), 304, "Test card", 2**36, 2**22, "driver 1", "compiler 1")
