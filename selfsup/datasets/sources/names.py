"""A compact list of file names that scales to a hundred million entries."""

import hashlib
import os
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

_BLOCK = 16384
_ABSOLUTE_FOLDER = re.compile(rb'\0/(?:[^\0]*/)?')


class Names:
    """A read-only list of names, stored in blocks that each keep a common prefix once.

    The names are stored in NumPy arrays. With a Python list, reference counting would
    copy the memory into every forked worker.

    Attributes:
        fingerprint: A hash of the names and their order. The folders of absolute paths
            are excluded.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._blocks: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._count, digest, remaining = 0, hashlib.sha256(), iter(names)
        while block := list(islice(remaining, _BLOCK)):
            text = os.fsencode('\0'.join(['', *block, '']))
            digest.update(_ABSOLUTE_FOLDER.sub(b'\0', text)[1:])
            prefix = os.path.commonprefix(block)  # noqa: RUF071 (need not be a path)
            text = text.replace(b'\0' + os.fsencode(prefix), b'\0')
            suffixes = np.frombuffer(text, np.uint8)
            bounds = np.flatnonzero(suffixes == 0).astype(np.int32)
            self._blocks.append((prefix, suffixes, bounds))
            self._count += len(block)
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> str:
        block_index, offset = divmod(int(index), _BLOCK)
        prefix, suffixes, bounds = self._blocks[block_index]
        suffix = suffixes[bounds[offset] + 1 : bounds[offset + 1]]
        return prefix + os.fsdecode(suffix.tobytes())
