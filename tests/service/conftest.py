import itertools
from contextlib import contextmanager

import pytest

from support.made_up import store_times
from support.row_sums import HOLD_FILE, line, row_sums
from support.services import service

_widths = itertools.count(100)


@pytest.fixture(scope="module")
def solvers():
    with row_sums() as by_id:
        yield by_id


@pytest.fixture(scope="module")
def http(tmp_path_factory, solvers):
    with service(tmp_path_factory.mktemp("service") / "perf.db") as client:
        yield client


@pytest.fixture
def new():
    """A problem that no other test asks for."""
    return line(next(_widths))


@pytest.fixture
def known(http):
    """A stored problem, on which the static solver is the fastest and the plain one the slowest."""
    problem = line(next(_widths))
    store_times(http.context.store, http.context.measurer.device, problem, static=1.0, roomy=2.0, plain=3.0)
    return problem


@pytest.fixture
def held(tmp_path, monkeypatch):
    """A context in which no measurement ends, here or in a service that the test goes on to start."""
    monkeypatch.chdir(tmp_path)

    @contextmanager
    def holding():
        (tmp_path / HOLD_FILE).touch()
        try:
            yield
        finally:
            (tmp_path / HOLD_FILE).unlink()

    return holding
