"""Reading and writing MIOpen's SQLite perf-dbs."""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from hipfind.perfdb.miopen.items import read_perf_items, write_perf_items
from hipfind.perfdb.miopen.names import MiopenError, device_name
from hipfind.perfdb.miopen.text_db import MAX_LINE_CHARS, PerfRecord
from hipfind.perfdb.transfer.reading import BadLine
from hipfind.solvers.conv.miopen_key import PERF_KEY

_MAGIC = b"SQLite format 3\0"
SCHEMA_VERSION = "1.1.0"
_NUMBERS = (
    *("spatial_dim", "in_channels", "in_h", "in_w", "in_d", "fil_h", "fil_w", "fil_d", "out_channels", "batchsize"),
    *("pad_h", "pad_w", "pad_d", "conv_stride_h", "conv_stride_w", "conv_stride_d"),
    *("dilation_h", "dilation_w", "dilation_d", "bias", "group_count"),
)
_WORDS = ("layout", "data_type", "direction")
_KEY_COLUMNS = ", ".join(_NUMBERS + _WORDS)
_SCHEMA = f"""
CREATE TABLE config (
    id INTEGER PRIMARY KEY ASC,
    {", ".join([*(f"{name} TEXT NOT NULL" for name in _WORDS), *(f"{name} INT NOT NULL" for name in _NUMBERS)])}
);
CREATE UNIQUE INDEX idx_config ON config ({", ".join(_WORDS + _NUMBERS)});
CREATE TABLE perf_db (id INTEGER PRIMARY KEY ASC, solver TEXT NOT NULL, config INTEGER NOT NULL, params TEXT NOT NULL);
CREATE UNIQUE INDEX idx_perf_db ON perf_db (solver, config);
"""


def is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_sqlite_db(path: Path) -> dict[str | None, list[PerfRecord | BadLine]]:
    """The records by device. That is None, except in the old files that hold every GPU's."""
    found: dict[str | None, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    read: dict[str | None, list[PerfRecord | BadLine]] = defaultdict(list)
    try:
        for number, device, key, item in _rows(path):
            params, fault = read_perf_items(item)
            if key is None or not PERF_KEY.fullmatch(key):
                read[device].append(BadLine(number, "its config is missing, or is not a convolution's"))
            elif fault or ";" in item:
                read[device].append(BadLine(number, fault or "its parameters hold a semicolon"))
            else:
                found[device][key] = params | found[device][key]
    except (sqlite3.Error, UnicodeDecodeError) as error:  # the second, if SQLite's message quotes the damage
        raise MiopenError(f"it is damaged, or is not an MIOpen convolution perf-db ({error})") from None
    for device, records in found.items():
        read[device] += (PerfRecord(key, write_perf_items(params), key) for key, params in records.items())
    return read or {None: []}


def _rows(path: Path) -> Iterator[tuple[int, str | None, str | None, str]]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as db:
        # The file comes from outside, and a view or a computed column in it could run any query for any time.
        db.execute("PRAGMA trusted_schema = OFF")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_LINE_CHARS)
        tables = {
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        }
        if "alembic_version" in tables:
            raise MiopenError("it is one of hipfind's own perf dbs: use `hipfind db merge`")
        if not {"config", "perf_db"} <= tables:
            raise MiopenError("it lacks the tables config and perf_db of an MIOpen perf-db")
        columns = {table: db.execute(f"PRAGMA table_xinfo({table})").fetchall() for table in ("config", "perf_db")}
        if any(hidden for rows in columns.values() for *_, hidden in rows):
            raise MiopenError("it has computed columns, which no MIOpen perf-db has")
        keys = {row[0]: "x".join(map(str, row[1:])) for row in db.execute(f"SELECT id, {_KEY_COLUMNS} FROM config")}
        has_devices = any(name == "arch" for _, name, *_ in columns["perf_db"])
        device = "arch || ':' || num_cu" if has_devices else "NULL"
        for number, name, config, *item in db.execute(f"SELECT rowid, {device}, config, solver, params FROM perf_db"):
            yield number, device_name(str(name)) if has_devices else None, keys.get(config), ":".join(map(str, item))


def has_columns(key: str) -> bool:
    """Whether the schema can hold all of a perf-db key."""
    match = PERF_KEY.fullmatch(key)
    return match is not None and not match["suffix"]


def write_sqlite_db(path: Path, records: Mapping[str, Mapping[str, str]]) -> None:
    """Writes a new file, given each perf-db key's parameters by solver."""
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(_SCHEMA)
        add_config = f"INSERT OR IGNORE INTO config ({_KEY_COLUMNS}) VALUES ({', '.join('?' * len(_NUMBERS + _WORDS))})"
        for key, params in records.items():
            added = db.execute(add_config, key.split("x"))
            rows = [(solver, added.lastrowid, text) for solver, text in params.items() if added.rowcount]
            db.executemany("INSERT INTO perf_db (solver, config, params) VALUES (?, ?, ?)", rows)
