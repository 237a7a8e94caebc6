"""Durable queues on DBOS Transact. No other module knows it, and this one is imported late, since that is slow.

They only carry work to workers. What has been done is in the perf db, so every handler can be run twice.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSPortableJSONSerializer

from hipfind.perfdb.db.files import create_beside
from hipfind.perfdb.db.location import StoreError, shown_url, sqlite_path

_PROTOCOL = "1"
"""DBOS's application version. Changing it strands queued work, so only a change in the messages may do that."""
_ENDED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_KEPT = timedelta(minutes=10)
_LAST_HANDLERS_S = 10

Message = dict[str, Any]


class QueueLane(NamedTuple):
    """A queue that this process takes work from."""

    handle: Callable[[Message], Message]
    concurrency: int
    poll_s: float


_lanes: dict[str, QueueLane] = {}


@DBOS.workflow(name="deliver")
def _deliver(queue: str, message: Message) -> Message:
    return _lanes[queue].handle(message)


class Queues:
    """DBOS keeps its state in globals, so a process can have only one of these open."""

    _is_open = False

    def __init__(self, perf_db: sa.URL, worker_id: str, lanes: Mapping[str, QueueLane]) -> None:
        """On PostgreSQL the queues are in the schema `dbos`. On SQLite they are in a file beside the perf db."""
        if Queues._is_open:
            raise StoreError("another service in this process already runs jobs")
        path = sqlite_path(perf_db)
        url = perf_db.set(database=f"{path}-queue") if path else perf_db
        _lanes.update(lanes)
        logging.getLogger("dbos").addHandler(logging.NullHandler())  # or it would add one with its own format
        try:
            if path:
                create_beside(path, "-queue")
            DBOS(
                config={
                    "name": "hipfind",
                    "system_database_url": url.render_as_string(hide_password=False),
                    "application_version": _PROTOCOL,
                    "executor_id": worker_id,
                    "serializer": DBOSPortableJSONSerializer(),
                    "log_level": "WARNING",
                    "sys_db_pool_size": 4,
                    "use_listen_notify": False,
                }
            )
            DBOS.listen_queues(list(lanes))
            DBOS.launch()
            for name, lane in lanes.items():
                DBOS.register_queue(name, worker_concurrency=lane.concurrency, polling_interval_sec=lane.poll_s)
        except Exception as error:
            self.close()
            remedy = ". It holds no results, so it can be deleted" if path else ""
            cause = getattr(error, "orig", error)
            raise StoreError(f"cannot open the job queue {shown_url(url)}: {cause}{remedy}") from error
        Queues._is_open = True
        self._file = sqlite_path(url)
        self._opened_file = self._file and self._file.stat()

    def is_lost(self) -> bool:
        """Whether its file has been deleted or replaced."""
        try:
            return bool(self._file and self._opened_file and not os.path.samestat(self._file.stat(), self._opened_file))
        except FileNotFoundError:
            return True

    def send(self, queue: str, message: Message, key: str, rank: int) -> str:
        """Returns a ticket. While a message with that key is queued or being handled, it is that message's ticket.

        Low ranks go first, from 1 up.
        """
        handle = DBOS.enqueue_workflow_with_options(
            {
                "queue_name": queue,
                "workflow_name": "deliver",
                "app_version": _PROTOCOL,
                "priority": rank,
                "deduplication_id": key,
                "duplication_policy": "return-existing",
            },
            queue,
            message,
        )
        return handle.get_workflow_id()

    def replies(self, tickets: Sequence[str]) -> dict[str, Message | None]:
        """By ticket, for the messages that have ended. None where the handler gave no reply."""
        ended = DBOS.list_workflows(workflow_ids=list(tickets), status=_ENDED, load_input=False)
        return {each.workflow_id: each.output for each in ended}

    def recover(self, worker_ids: list[str]) -> None:
        """Queues again what those workers were handling."""
        DBOS.recover_workflows(worker_ids)

    def forget_old(self) -> None:
        before = (datetime.now(UTC) - _KEPT).isoformat()
        old = DBOS.list_workflows(status=_ENDED, completed_before=before, limit=5000, load_input=False)
        if old:
            DBOS.delete_workflows([each.workflow_id for each in old])

    def close(self) -> None:
        """Stops taking work, and waits for the handlers, which must have been told to return."""
        DBOS.destroy(workflow_completion_timeout_sec=_LAST_HANDLERS_S)
        _lanes.clear()
        Queues._is_open = False
