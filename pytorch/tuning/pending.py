"""Finishing what jobs left undone, with no job: `hipfind tune --pending`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

import psutil

from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.results.pending import PendingItem
from hipfind.solvers.families import Family
from hipfind.torch.dispatch import building
from hipfind.torch.settings import TorchSettings
from hipfind.torch.tuning.answers import FINDS_AT_ONCE, Answers, TuningTask

_LAST_WORDS_S = 15.0


class Finished(NamedTuple):
    key: str
    failure: str | None
    """What failed stays pending."""


def finish_pending(db: str | None, selector: str) -> Iterator[Finished]:
    """What can save most comes first. Without `db`, it is the perf db that jobs use by default."""

    def finish(item: PendingItem) -> Finished:
        try:
            task = TuningTask.from_pending(item)
            if task.is_family:
                _find_variant(answers, task)
            else:
                answers.find(0, task.problem, task.terms, with_baseline=task.terms.compares)
            answers.remember(done=[item.key])
        except HipfindError as error:
            return Finished(item.key, str(error))
        return Finished(item.key, None)

    _wait_for_last_words()
    pool = ThreadPoolExecutor(FINDS_AT_ONCE + 1)
    with closing(Answers(TorchSettings(None, db, None, True, None, None), selector)) as answers:
        try:
            if items := answers.pending():
                dispatcher = pool.submit(building.fetch_or_build, None)
                yield from pool.map(finish, items)
                with suppress(HipfindError, OSError):  # the next job will try again, and say why it cannot
                    dispatcher.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _find_variant(answers: Answers, task: TuningTask) -> None:
    variant, family = answers.find_variant(task.problem, fixed=False), Family.of(task.problem)
    is_beaten = variant.time_us and task.first_call_us and task.first_call_us > variant.time_us
    if family and task.first_call_us and is_beaten and variant.pytorch_us is None:
        answers.keep_variant_baseline(family, variant.id, task.first_call_us)


def _wait_for_last_words() -> None:
    """A job that has just ended does not wait long for its tuner, which may still be storing what is pending."""
    orphans = []
    for process in psutil.process_iter(["cmdline", "ppid"]):
        module, job = ["", "", *(process.info["cmdline"] or [])][-2:]
        if module == __package__ and job != str(process.info["ppid"]):
            orphans.append(process)
    deadline_s = time.monotonic() + _LAST_WORDS_S
    for process in orphans:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
                time.sleep(0.02)
