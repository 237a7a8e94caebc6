"""Prometheus metrics, and the middleware that times and logs requests."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hipfind.engine.engine import Engine
from hipfind.perfdb.predict.pace import Pace
from hipfind.solvers.find.trial import Outcome

ROUTE_KEY = "hipfind.route"
"""Where a request's scope holds the pattern of the route that took it."""
_BUCKETS_S = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5, 30, 300)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"})

_log = logging.getLogger("hipfind.requests")


class Metrics(Collector):
    """Each service has its own registry. What is counted for every stored find is a plain number until it is read."""

    def __init__(self, engine: Engine) -> None:
        self.registry = prometheus.CollectorRegistry()
        self.answers = engine.finds.sources
        self.trials = engine.measurer.outcomes if engine.measurer else Counter(dict.fromkeys(Outcome, 0))
        labels = ("method", "route", "status")
        requests = prometheus.Histogram(
            "hipfind_request_seconds", "HTTP requests", labels, buckets=_BUCKETS_S, registry=self.registry
        )
        self.requests: Callable[[str, str, int], prometheus.Histogram] = cache(requests.labels)
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)
        self.gauge("held_answer_bytes", "Stored answers held in memory", lambda: engine.cache.size_bytes)
        if measurer := engine.measurer:
            self.gauge("queued_finds", "Finds that wait for the device or run on it", lambda: len(measurer.queue))

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"hipfind_{name}", meaning, registry=self.registry).set_function(read)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, label, counts in (
            ("hipfind_answers", "Answers to finds", "source", self.answers),
            ("hipfind_trials", "Trials measured by this process", "outcome", self.trials),
        ):
            family = CounterMetricFamily(name, meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([str(value)], count)
            yield family


class Observed:
    """Refusals are logged at level info, and other requests at debug."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        Pace.note_request()
        status, start = 500, time.perf_counter()

        async def noting_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_send)
        finally:
            seconds = time.perf_counter() - start
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._metrics.requests(method, scope.get(ROUTE_KEY, "other"), status).observe(seconds)
            if _log.isEnabledFor(level := logging.INFO if status >= 400 else logging.DEBUG):
                facts = {"method": method, "path": scope["path"][:200], "status": status, "ms": round(seconds * 1e3, 2)}
                _log.log(level, "request", extra=facts)
