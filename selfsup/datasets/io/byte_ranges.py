"""Reading parts of large files."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from selfsup.errors import Unreadable

_MAX_OPEN = 128  # open files per process


class RangeReader:
    """Reads byte ranges of `files`, each with one `pread` call.

    A memory-mapped file would be slow on a network file system, and would kill the
    process if the file is truncated.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self._open: dict[int, io.FileIO] = {}

    def __reduce__(self) -> tuple:
        return RangeReader, (self.files,)  # Open files cannot be pickled.

    def read(self, number: int, start: int, size: int, name: str) -> bytes:
        """Return `size` bytes of file `number`. `name` is the image, for errors."""
        try:
            if (file := self._open.get(number)) is None:
                if len(self._open) >= _MAX_OPEN:
                    self._open.popitem()
                file = self._open[number] = io.FileIO(self.files[number])
            return os.pread(file.fileno(), size, start)
        except OSError as error:
            self._open.pop(number, None)  # Reopening the file fixes a stale handle.
            raise Unreadable(
                f'{name} cannot be read from {self.files[number]}: {error.strerror}.'
            ) from error
