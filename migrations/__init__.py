"""The perf db's Alembic revisions."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alembic.config import Config
    from sqlalchemy import Connection

REVISIONS = ("0001", "0002", "0003")
"""Oldest first. They are listed here so that opening an up-to-date database need not import Alembic."""
_upgrading = threading.Lock()
"""Alembic keeps the connection in a global, so two upgrades at once would each change the other's database."""


def alembic_config(connection: Connection | None = None) -> Config:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def upgrade(connection: Connection) -> None:
    """Applies the missing revisions inside the connection's transaction."""
    from alembic import command

    with _upgrading:
        command.upgrade(alembic_config(connection), "head")
