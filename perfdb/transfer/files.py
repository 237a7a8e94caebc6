"""Importing a file of any kind that hipfind reads."""

from __future__ import annotations

import tempfile
from pathlib import Path

from hipfind.perfdb.db.database import Database
from hipfind.perfdb.miopen.importing import UNTOLD, FileFacts, import_file
from hipfind.perfdb.transfer import exchange
from hipfind.perfdb.transfer.reading import ImportReport, unpacked


def import_path(database: Database, path: Path, name: str, limit_bytes: int, given: FileFacts = UNTOLD) -> ImportReport:
    """`limit_bytes` bounds the file once it is decompressed. `given` is for MIOpen's databases."""
    with tempfile.TemporaryDirectory(prefix="hipfind-") as folder:
        plain = unpacked(path, Path(folder, "plain"), limit_bytes)
        if exchange.is_results_file(plain):
            return exchange.import_results(database, plain, name)
        return import_file(database, plain, name, given)
