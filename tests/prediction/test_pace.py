"""Background training gives way to requests. The clock is made up."""

from types import SimpleNamespace

import pytest

from hipfind.perfdb.predict import pace


def test_training_rests_only_while_requests_are_coming(monkeypatch):
    clock, rests = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: clock.now))

    class Own(pace.Pace):
        last_request = 0.0

    paced = Own()
    monkeypatch.setattr(paced.stopping, "wait", rests.append)

    def work(seconds):
        clock.now += seconds
        paced.give_way()

    work(0.05)
    assert rests == []
    Own.note_request()
    work(0.05)
    assert rests == [pytest.approx(0.95)]
    work(1.0)
    assert len(rests) == 1

    paced.check()
    paced.stopping.set()
    with pytest.raises(pace.TrainingStoppedError):
        paced.check()
