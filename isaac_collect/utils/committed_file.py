"""A file that, on disk, stays as it was at its last commit while more is written to it."""

import io
import os
from typing import Any, BinaryIO

_PAGE = 4096


class CommittedFile(io.RawIOBase):
    """New bytes go to the file's end at once. Changes to committed bytes wait in memory, until `commit`.

    That suits a format like HDF5, which appends its data, and then changes a few pointers to it.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file
        self._position = 0
        self._committed = 0  # bytes
        self._changed: dict[int, bytearray] = {}  # whole pages, by their offset

    def commit(self) -> None:
        os.fsync(self._file.fileno())  # No pointer may reach the disk before its data.
        for offset, page in sorted(self._changed.items()):
            self._write_at(offset, page)
        self._changed.clear()
        self._committed = self._file.seek(0, os.SEEK_END)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(max(self._position if size is None else size, self._committed))

    def readinto(self, buffer: Any) -> int:
        start = self._position
        self._file.seek(start)
        data = bytearray(self._file.read(len(buffer)))
        for offset, in_page, in_data in self._committed_parts(start, len(data)):
            if offset in self._changed:
                data[in_data] = self._changed[offset][in_page]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        start = self._position
        for offset, in_page, in_data in self._committed_parts(start, len(data)):
            if offset not in self._changed:
                self._file.seek(offset)
                self._changed[offset] = bytearray(self._file.read(min(_PAGE, self._committed - offset)))
            self._changed[offset][in_page] = data[in_data]
        held_back = max(0, self._committed - start)
        self._write_at(start + held_back, data[held_back:])
        self._position += len(data)
        return len(data)

    def _committed_parts(self, start: int, length: int) -> list[tuple[int, slice, slice]]:
        """Returns each committed page that a range touches: its offset, and the overlap within it and the range."""
        stop = min(start + length, self._committed)
        offsets = range(start - start % _PAGE, stop, _PAGE) if start < stop else ()
        overlaps = [(offset, max(start, offset), min(stop, offset + _PAGE)) for offset in offsets]
        return [(offset, slice(a - offset, b - offset), slice(a - start, b - start)) for offset, a, b in overlaps]

    def _write_at(self, offset: int, data: Any) -> None:
        self._file.seek(offset)
        while len(data):  # A write may take only a part.
            data = data[self._file.write(data) :]
