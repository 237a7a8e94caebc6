"""Reading a file that may be compressed."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any

from hipfind.kernels.errors import HipfindError

_FORMATS: dict[bytes, tuple[str, Callable[[IO[bytes]], Any]]] = {
    b"BZh": ("bzip2", bz2.open),
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\xfd7zXZ": ("xz", lzma.open),
}
_OTHER_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z"}
ENDINGS = (".bz2", ".gz", ".xz")
_MARK_BYTES = 8
_MAX_EXPANSION = 1000
"""MIOpen's databases expand about twenty times. Reaching the limit on size would take a small file many seconds."""
_ANY_EXPANSION_BYTES = 2**26


class TooLargeError(HipfindError):
    """A file passes a limit once it is decompressed."""


def is_compressed(start: bytes) -> bool:
    """Judged by a file's first bytes. Raises for an archive that cannot be read."""
    for mark, name in _OTHER_ARCHIVES.items():
        if start.startswith(mark):
            raise HipfindError(f"it is a {name} file, and only bzip2, gzip and xz are read: unpack it first")
    return start.startswith(tuple(_FORMATS))


def decompressed(file: IO[bytes], limit_bytes: int | None = None) -> io.BufferedReader[Any]:
    """The content of a file or a pipe, as a stream. Closing that leaves the file open.

    Reading raises HipfindError at damaged data. With a limit, it also raises TooLargeError once the content passes
    that, or has expanded far more than any real file does.
    """
    start = file.read(_MARK_BYTES)
    whole = _Rejoined(start, file)
    if not is_compressed(start):
        return io.BufferedReader(whole, 2**16)
    name, unpack = next(entry for mark, entry in _FORMATS.items() if start.startswith(mark))
    return io.BufferedReader(_Unpacked(name, unpack(io.BufferedReader(whole)), whole, limit_bytes), 2**16)


class _Rejoined(io.RawIOBase):
    """A stream whose start was read already. A pipe cannot be rewound."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        self.bytes_read += len(data)
        return len(data)


class _Unpacked(io.RawIOBase):
    def __init__(self, name: str, content: io.BufferedIOBase, packed: _Rejoined, limit_bytes: int | None) -> None:
        self._name, self._content, self._packed, self._limit_bytes = name, content, packed, limit_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise HipfindError(f"its {self._name} data is damaged or cut short ({error})") from None
        if self._limit_bytes is not None:
            size = self._content.tell()
            if size > self._limit_bytes:
                raise TooLargeError(
                    f"once decompressed it passes the limit of {self._limit_bytes} bytes (max_upload_bytes)"
                )
            if size > max(self._packed.bytes_read * _MAX_EXPANSION, _ANY_EXPANSION_BYTES):
                raise TooLargeError(f"once decompressed it passes the limit of {_MAX_EXPANSION} times its own size")
        return count
