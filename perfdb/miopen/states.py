"""Telling from their records whether two files are states of one."""

from __future__ import annotations

from collections.abc import Mapping

import sqlalchemy as sa

from hipfind.perfdb.miopen import tables
from hipfind.perfdb.miopen.merging import ImportedFile

Contents = Mapping[str, int]
"""A fingerprint of each record, by its key."""


def fingerprint(entries: str) -> int:
    """It holds within one process. Neither spaces nor the order of the items mean anything to MIOpen."""
    return hash(frozenset(filter(None, entries.replace(" ", "").split(";"))))


def stored_contents(connection: sa.Connection, file: ImportedFile) -> Contents:
    table = tables.RECORDS[file.kind]
    query = sa.select(table.c.miopen_key, table.c.entries).where(table.c.file_id == file.id)
    return {key: fingerprint(entries) for key, entries in connection.execute(query.execution_options(yield_per=2000))}


def grew_into(earlier: Contents, later: Contents) -> bool:
    """MIOpen adds records and now and then replaces one, while another machine measures other times throughout.

    So a later state has every key of the earlier one, and at least half of its records unchanged.
    """
    return earlier.keys() <= later.keys() and 2 * len(earlier.items() & later.items()) >= len(earlier)
