import pytest

from support.row_sums import row_sums


@pytest.fixture
def solvers():
    with row_sums() as by_id:
        yield by_id


@pytest.fixture
def db(tmp_path):
    return tmp_path / "perf.db"
