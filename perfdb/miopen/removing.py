"""Deleting imported files and all that was derived from them."""

from __future__ import annotations

import sqlalchemy as sa

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.schema import metadata
from hipfind.perfdb.db.tables import demand, devices
from hipfind.perfdb.miopen import tables
from hipfind.perfdb.miopen.merging import ImportedFile, ImportedRecords, imported_files
from hipfind.perfdb.miopen.summary import summarise_again
from hipfind.perfdb.results import rows

_BATCH = 2000
"""Records per transaction, so that a find never waits long for its turn to write."""


def delete_file(database: Database, file: ImportedFile) -> None:
    """If it is interrupted, the file stays as an unfinished one with the rest of its records."""
    table, row = tables.RECORDS[file.kind], tables.files.c.id == file.id
    its = table.c.file_id == file.id
    while True:
        with database.write() as connection:
            device_id = connection.scalar(sa.select(tables.files.c.device_id).where(row))
            if device_id is None:
                return
            keys = connection.scalars(sa.select(table.c.miopen_key).where(its).limit(_BATCH)).all()
            connection.execute(table.delete().where(its, table.c.miopen_key.in_(keys)))
            fewer = tables.files.c.records - len(keys)
            connection.execute(tables.files.update().where(row).values(sha256="", records=fewer))
            if file.kind == "find":
                left = (it for it in imported_files(connection, file.device) if it.kind == "find")
                summarise_again(connection, device_id, ImportedRecords(connection, left), keys)
            rows.reset_answers(connection)
            if len(keys) < _BATCH:
                connection.execute(tables.files.delete().where(row))
                return _forget_if_unused(connection, device_id)


def _forget_if_unused(connection: sa.Connection, device_id: int) -> None:
    """A device that only imported files told of goes with the last of them."""
    if connection.scalar(sa.select(sa.exists().where(tables.files.c.device_id == device_id))):
        return
    connection.execute(demand.delete().filter_by(device_id=device_id, library=tables.LIBRARY))
    users = [key.parent for table in metadata.tables.values() for key in table.foreign_keys if key.references(devices)]
    unused = (~sa.exists().where(column == device_id) for column in users)
    connection.execute(devices.delete().where(devices.c.id == device_id, devices.c.description.is_(None), *unused))
