"""The compile cache: code objects on disk by code id, within a size limit. Any number of processes can share it."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import struct
import uuid
from contextlib import suppress
from pathlib import Path

DEFAULT_LIMIT_BYTES = 2**30
_CODE_ID = re.compile(r"[0-9a-f]{64}")
_ENTRY = re.compile(r"[0-9a-f]{64}\.(code|\w+\.part)")
_SEAL_BYTES = 32
_SECONDS = struct.Struct("<d")
_SLACK = 0.1
"""The share of the limit that trimming frees, so that the folder need not be listed at every write."""

_log = logging.getLogger(__name__)


def default_folder() -> Path:
    """HIPFIND_CACHE_DIR, or else `hipfind` in the user's cache folder."""
    if named := os.environ.get("HIPFIND_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hipfind"


class CodeCache:
    """Losing an entry only costs a compile, so a damaged entry is a miss and a failed write is only logged.

    The entries that were used least recently are dropped first.
    """

    def __init__(self, folder: Path | None = None, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = folder or default_folder()
        self.limit_bytes = limit_bytes
        self._room_bytes = 0

    def get(self, code_id: str) -> bytes | None:
        entry = self.entry(code_id)
        return entry[0] if entry else None

    def entry(self, code_id: str) -> tuple[bytes, float] | None:
        """The code object, and the seconds it took to compile."""
        if not _CODE_ID.fullmatch(code_id):
            return None
        path = self._path(code_id)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        seal, body = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
        if seal != _seal(code_id, body):
            return None
        with suppress(OSError):
            os.utime(path)
        return body[_SECONDS.size :], _SECONDS.unpack_from(body)[0]

    def put(self, code_id: str, code: bytes, compile_s: float = 0.0) -> None:
        if not _CODE_ID.fullmatch(code_id):
            raise ValueError(f"{code_id!r} is not a code id")
        body = _SECONDS.pack(compile_s) + code
        part = self.folder / f"{code_id}.{uuid.uuid4().hex}.part"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._room_bytes -= part.write_bytes(_seal(code_id, body) + body)
            part.replace(self._path(code_id))
            if self._room_bytes < 0:
                self._trim()
        except OSError as error:
            _log.warning("cannot write to the compile cache in %s: %s", self.folder, error)
            with suppress(OSError):
                part.unlink()

    def _path(self, code_id: str) -> Path:
        return self.folder / f"{code_id}.code"

    def _trim(self) -> None:
        """Leaves files that the cache did not write alone, and treats what a killed writer left as an entry."""
        entries = []
        for path in self.folder.iterdir():
            if _ENTRY.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total_bytes = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total_bytes <= self.limit_bytes * (1 - _SLACK):
                break
            path.unlink(missing_ok=True)
            total_bytes -= size
        self._room_bytes = int(self.limit_bytes * _SLACK)


def _seal(code_id: str, body: bytes) -> bytes:
    """It covers the id too, so that an entry under another's name is damaged as well."""
    return hashlib.sha256(code_id.encode() + body).digest()
