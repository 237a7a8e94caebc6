"""A job's budget goes where calls times expected gain is largest, and is never promised twice."""

import pytest

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.jobs.progress import Progress
from hipfind.perfdb.jobs.store import JobStore
from hipfind.solvers.spelling.workload import read_workload
from support.paced import line


@pytest.fixture
def found_job(tmp_path):
    """Makes a job whose problems have each had a find of 1 s, and gives their searches in the order they are due."""
    with Database(tmp_path / "perf.db") as database:
        jobs, progress = JobStore(database), Progress(database)

        def make(hopes_us, budget_s):
            workload = read_workload("\n".join(line(2 + index) for index in range(len(hopes_us))))
            job_id = jobs.create(workload, name="", device_key="d", effort="tune", budget_s=budget_s, priority=0)
            for turn, hope_us in zip(progress.due(job_id, 99), hopes_us, strict=True):
                progress.note(turn, state="found", hope_us=hope_us, spent_s=1.0)
            return jobs, progress, list(progress.due(job_id, 99))

        yield make


def test_shares_follow_the_hopes_and_what_is_not_used_passes_on(found_job):
    _, progress, turns = found_job([10, 60, 30], budget_s=103)
    assert [turn.position for turn in turns] == [1, 2, 0]
    assert [progress.start(turn)[1].limit_s for turn in turns[:2]] == [1 + 60, 1 + 30]
    progress.note(turns[0], state="done", spent_s=1 + 20, limit_s=None)
    assert progress.start(turns[2])[1].limit_s == 1 + 10 + 40


def test_a_search_that_starts_again_keeps_its_limit_and_one_that_has_ended_stays_so(found_job):
    jobs, progress, turns = found_job([1, 1], budget_s=22)
    assert progress.start(turns[0])[1].limit_s == progress.start(turns[0])[1].limit_s == 11
    progress.note(turns[0], state="done", after_us=5.0)
    progress.note(turns[0], state="failed", after_us=None)
    assert progress.start(turns[0]) is None
    job = jobs.get(turns[0].job_id)
    assert (job.state, job.done, job.failed, job.after_us) == ("running", 1, 0, 5.0)


@pytest.mark.parametrize(("problems", "budget_s"), [(2, 180), (80, 280)])
def test_without_a_budget_a_job_has_one_by_its_size(found_job, problems, budget_s):
    _, progress, turns = found_job([1] * problems, budget_s=None)
    assert progress.start(turns[0])[1].limit_s == pytest.approx(budget_s / problems)


def test_a_small_budget_goes_whole_to_the_most_hopeful_and_then_the_job_ends(found_job):
    jobs, progress, turns = found_job([2, 3, 2, 2], budget_s=5)
    assert progress.start(turns[0])[1].limit_s == 2
    progress.note(turns[0], state="done", spent_s=2.0, limit_s=None)
    assert progress.start(turns[1]) is None
    job = jobs.get(turns[0].job_id)
    assert (job.state, job.done) == ("done", 4)
