"""The tables of imported MIOpen databases. Each file's records are kept apart, and merged only when they are read."""

from typing import Final

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Table, Text, UniqueConstraint, true

from hipfind.perfdb.db.tables import RowId, metadata

LIBRARY: Final = "miopen"

files = Table(
    "miopen_files",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("device_id", RowId, ForeignKey("devices.id"), nullable=False),
    Column("origin", Text, nullable=False),  # the machine or folder; its times and tuned parameters belong together
    Column("name", Text, nullable=False),
    Column("version", Text, nullable=False),  # MIOpen's, as in file names; empty where it is not known
    Column("kind", Text, nullable=False),  # find or perf
    Column("is_user", Boolean, nullable=False),
    Column("backend", Text, nullable=False),
    Column("sha256", Text, nullable=False),  # of what was last imported whole; empty while it is unfinished
    Column("records", BigInteger, nullable=False),
    Column("imported_at", Double, nullable=False),
    Column("modified_at", Double),  # the file's own date, if it was told
    Column("origin_named", Boolean, nullable=False, server_default=true()),  # if not, `origin` is made of its digest
    Column("uploads", JSON),  # those that it came in with others, oldest first
    UniqueConstraint("device_id", "origin", "name", "version", "kind"),
)

find_records = Table(
    "miopen_find_records",
    metadata,
    Column("file_id", RowId, ForeignKey("miopen_files.id"), primary_key=True),
    Column("miopen_key", Text, primary_key=True),
    Column("entries", Text, nullable=False),  # the items, as in the file
)

perf_records = Table(
    "miopen_perf_records",
    metadata,
    Column("file_id", RowId, ForeignKey("miopen_files.id"), primary_key=True),
    Column("miopen_key", Text, primary_key=True),  # as written: the oldest perf-dbs use find-db keys
    Column("perf_key", Text, nullable=False),
    Column("entries", Text, nullable=False),
    Index(None, "perf_key"),
)

RECORDS: Final = {"find": find_records, "perf": perf_records}
"""By the kind of file."""
