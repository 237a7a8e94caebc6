"""Hands what is stored under a GPU's model name to its chip id.

A migration cannot do this, since only the card can tell its chip id. A card may have had several names, one for each
list of names that a host or container had installed, so it may adopt more than once.
"""

from __future__ import annotations

from contextlib import suppress

import sqlalchemy as sa

from hipfind.kernels.device import Device
from hipfind.perfdb.db import tables
from hipfind.perfdb.db.schema import metadata
from hipfind.perfdb.jobs.tables import jobs
from hipfind.perfdb.predict.tables import models
from hipfind.perfdb.results import rows
from hipfind.perfdb.results.summary import summarise
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError


def adopt(connection: sa.Connection, device: Device) -> None:
    """Where both ids hold a row about the same thing, the chip id's stays. Call it within `Database.write`."""
    devices, results = tables.devices, tables.results
    old_id = connection.scalar(sa.select(devices.c.id).where(devices.c.key == device.model_id))
    if not device.chip_id or old_id is None:
        return
    new_id = connection.scalar(sa.select(devices.c.id).where(devices.c.key == device.id))
    if new_id is None:
        connection.execute(devices.update().where(devices.c.id == old_id).values(key=device.id))
    else:
        own = sa.select(tables.problems.c.network_config).join(results).where(results.c.library == tables.OWN_LIBRARY)
        under_old, under_new = (own.where(results.c.device_id == each) for each in (old_id, new_id))
        in_both = connection.scalars(under_old.intersect(under_new)).all()
        for table in metadata.sorted_tables:
            if "device_id" in table.c:
                _delete(connection, table, (table.c.device_id == old_id) & _has_twin(table, new_id))
                connection.execute(table.update().where(table.c.device_id == old_id).values(device_id=new_id))
        connection.execute(devices.delete().where(devices.c.id == old_id))
        for network_config in in_both:
            with suppress(ProblemError):
                summarise(connection, parse_problem(network_config), device)
    connection.execute(jobs.update().where(jobs.c.device == device.model_id).values(device=device.id))
    connection.execute(models.delete().where(models.c.device_key == device.model_id))  # they are trained again
    rows.reset_answers(connection)


def _has_twin(table: sa.Table, device_id: int) -> sa.ColumnElement[bool]:
    """Whether a row's key is taken under that device."""
    twin = table.alias()
    keys = [each for each in table.constraints if isinstance(each, sa.PrimaryKeyConstraint | sa.UniqueConstraint)]
    same = (
        sa.and_(sa.true(), *(twin.c[column.name] == column for column in key if column.name != "device_id"))
        for key in keys
        if "device_id" in key
    )
    return sa.exists().where(twin.c.device_id == device_id, sa.or_(sa.false(), *same)).correlate(table)


def _delete(connection: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> None:
    """With the rows that refer to them."""
    for other in metadata.sorted_tables:
        for reference in other.foreign_keys:
            if reference.references(table):
                _delete(connection, other, reference.parent.in_(sa.select(reference.column).where(which)))
    connection.execute(table.delete().where(which))
