"""The client against a real service."""

import multiprocessing
import socket
import threading
from importlib.metadata import version

import httpx
import numpy as np
import pytest

from hipfind.client import Client, Invoker, ServiceError
from support.paced import PACED, line
from support.services import served


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with served(tmp_path_factory.mktemp("client") / "perf.db", command=PACED) as http:
        yield http


@pytest.fixture
def client(http):
    with Client(str(http.base_url)) as client:
        yield client


def sums(invoker, width):
    y = np.zeros(4, np.float32)
    invoker(x=np.ones((4, width), np.float32), y=y)
    return y.tolist()


def test_code_is_fetched_once_and_the_invoker_outlives_the_client(client, tmp_path):
    paths = []
    client._http.event_hooks["request"].append(lambda request: paths.append(request.url.path))
    first, second = client.find(line(8)), client.find(line(12))
    client.close()
    assert sum(path.startswith("/v1/code/") for path in paths) == 1
    second.invoker.save(tmp_path / "saved")
    assert (sums(first.invoker, 8), sums(Invoker.load(tmp_path / "saved"), 12)) == ([8] * 4, [12] * 4)


def test_a_batch_gives_each_problem_its_answer_or_its_error(client):
    found, refused = client.find_batch([line(16), "conv -n x"])
    assert sums(found.invoker, 16) == [16] * 4
    assert (type(refused), refused.status) == (ServiceError, 422)


def test_a_refusal_is_raised_in_the_services_words(client):
    with pytest.raises(ServiceError, match="effort"):
        client.find(line(8), effort="plenty")


def test_code_that_was_damaged_on_the_way_is_not_run(client):
    def damage(response: httpx.Response):
        if "/code/" in response.url.path:
            response._content = response.read()[:-1]

    client._http.event_hooks["response"].append(damage)
    with pytest.raises(ServiceError, match="does not match its digest"):
        sums(client.find(line(8)).invoker, 8)


def test_a_service_that_is_not_there_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with Client(address) as client, pytest.raises(ServiceError, match=f"no answer .*{address}"):
            client.find(line(8))


def test_a_saved_invoker_says_where_it_is_from(client, tmp_path):
    found = client.find(line(8))
    found.invoker.save(tmp_path / "saved")
    loaded = Invoker.load(tmp_path / "saved")
    assert (loaded.network_config, loaded.solver) == (found.network_config, found.winner.solver)
    assert loaded.release == version("hipfind")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_get_their_own_answers_beside_a_calling_thread(client):
    widths, done = (8, 12, 16), threading.Event()
    invoker = [client.find(line(width)).invoker for width in widths][0]  # noqa: RUF015

    def call():
        while not done.is_set():
            sums(invoker, 8)

    def child(width):
        assert sums(invoker, 8) == [8] * 4
        for _ in range(10):
            assert sums(client.find(line(width)).invoker, width) == [width] * 4

    children = [multiprocessing.get_context("fork").Process(target=child, args=(each,), daemon=True) for each in widths]
    caller = threading.Thread(target=call)
    caller.start()
    with client._fetching:  # as if another thread were fetching code
        for each in children:
            each.start()
    done.set()
    caller.join()
    for each in children:
        each.join(60)
    assert [each.exitcode for each in children] == [0, 0, 0]
