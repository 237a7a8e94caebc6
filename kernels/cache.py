"""The compile cache: code objects on disk by code id, within a size limit. Any number of processes can share it."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import stat
import struct
import uuid
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from hipfind.kernels import folders

DEFAULT_LIMIT_BYTES = 2**30
_CODE_ID = re.compile(r"[0-9a-f]{64}")
_ENTRY = re.compile(r"[0-9a-f]{64}\.(code|\w+\.part)")
_LAUNCHER = re.compile(r"launcher-[0-9a-f]+")
_PERF_DB = re.compile(r"perf-.*\.db.*")
_SEAL_BYTES = 32
_SECONDS = struct.Struct("<d")
_SLACK = 0.1
"""The share of the limit that trimming frees, so that the folder need not be listed at every write."""

_log = logging.getLogger(__name__)


class CodeCache:
    """Losing an entry only costs a compile, so a damaged entry is a miss and a failed write is only logged.

    The entries that were used least recently are dropped first. An entry is native code, so none is read from a
    file or folder that another user can write.
    """

    def __init__(self, folder: Path | None = None, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = folders.resolved(folder) if folder else folders.cache_folder()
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
            if not self._is_private():
                return None
            with path.open("rb") as file:
                entry = b"" if folders.others_can_write(os.fstat(file.fileno())) else file.read()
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
            if not self.make_private():
                return
            with open(part, "xb", opener=partial(os.open, mode=0o644)) as file:
                self._room_bytes -= file.write(_seal(code_id, body) + body)
            part.replace(self._path(code_id))
            if self._room_bytes < 0:
                self._trim()
        except OSError as error:
            _log.warning("cannot write to the compile cache in %s: %s", self.folder, error)
            with suppress(OSError):
                part.unlink()

    def make_private(self) -> bool:
        """Creates the folder if need be, and says whether code may be kept in it. Raises OSError."""
        folders.make_private_folder(self.folder)
        return self._is_private()

    def _is_private(self) -> bool:
        """A folder that is this user's and holds only hipfind's files is made private, and loses its entries."""
        status = self.folder.stat()
        if not folders.others_can_write(status):
            return True
        if folders.is_ours(status) and not status.st_mode & stat.S_ISVTX and self._holds_only_our_files():
            self.folder.chmod(folders.PRIVATE_FOLDER_MODE)
            for path in self.folder.iterdir():
                if _ENTRY.fullmatch(path.name):
                    path.unlink(missing_ok=True)
                elif _LAUNCHER.fullmatch(path.name):
                    with suppress(FileNotFoundError):
                        shutil.rmtree(path)
            _log.warning("others could write to the compile cache %s: it is now private, and starts anew", self.folder)
            return True
        _warn_of_shared(self.folder)
        return False

    def _holds_only_our_files(self) -> bool:
        ours = (_ENTRY, _LAUNCHER, _PERF_DB)
        return all(any(kind.fullmatch(path.name) for kind in ours) for path in self.folder.iterdir())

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


@cache
def _warn_of_shared(folder: Path) -> None:
    _log.warning(
        "the compile cache %s is not used, since other users can write to it: name a private one in HIPFIND_CACHE_DIR",
        folder,
    )


def _seal(code_id: str, body: bytes) -> bytes:
    """It covers the id too, so that an entry under another's name is damaged as well."""
    return hashlib.sha256(code_id.encode() + body).digest()
