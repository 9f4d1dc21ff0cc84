"""A file for HDF5 to write to. HDF5 crashes when it closes a file after a failed write, so errors are deferred."""

import io
import os
from collections.abc import Buffer
from pathlib import Path


class DeferredErrorFile(io.RawIOBase):
    """A new binary file whose first failed write is kept in `error`, to be raised by `raise_deferred_error`.

    Later writes stay in memory, so that reads remain consistent. To bound that memory, check between large writes.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b", buffering=0)
        self._position = self._size = 0
        self._unwritten: list[tuple[int, bytes]] = []
        self.error: OSError | None = None

    def raise_deferred_error(self) -> None:
        if self.error is not None:
            raise self.error

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        start = self._position
        view = memoryview(buffer).cast("B")[: max(self._size - start, 0)]
        self._file.seek(start)
        count = self._file.readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for offset, data in self._unwritten:
            low, high = max(offset, start), min(offset + len(data), start + len(view))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Buffer) -> int:
        view, count = memoryview(buffer).cast("B"), 0
        try:
            while self.error is None and count < len(view):
                self._file.seek(self._position + count)
                count += self._file.write(view[count:])
        except OSError as error:
            self.error = error.with_traceback(None)
        if count < len(view):
            self._unwritten.append((self._position + count, bytes(view[count:])))
        self._position += len(view)
        self._size = max(self._size, self._position)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._file.truncate(self._size)
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        return self._size

    def close(self) -> None:
        super().close()
        if "_file" in vars(self):  # The finaliser also runs after a failure to open.
            self._file.close()
