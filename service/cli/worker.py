"""hipfind worker."""

from __future__ import annotations

import logging
import signal
import sys
from typing import Any

import click

from hipfind.engine.settings import NO_DEVICE, Settings
from hipfind.service.cli.options import db_option, device_options, log_options


@click.command()
@db_option
@device_options
@log_options
def worker(log_level: str, log_format: str, **arguments: Any) -> None:
    """Lend one device to the jobs and finds of every service that shares the perf db.

    Run one for each GPU. Stopping or losing one loses no work.
    """
    from hipfind.engine.engine import Engine
    from hipfind.service.logs import start_logging

    if arguments["device"] == NO_DEVICE:
        raise click.UsageError("a worker needs a device")
    start_logging(log_level, log_format)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))  # being told to stop is no failure
    with Engine(Settings(background=False, **arguments)) as context:
        context.node.serve_all()
        assert context.measurer
        facts = {"db": context.database.name, "device": context.measurer.device.id}
        logging.getLogger(__name__).info("taking work", extra=facts)
        while True:
            signal.pause()
