"""A list of file names that stays small at a hundred million."""

import hashlib
import os
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

_BLOCK = 16384
_ABSOLUTE_FOLDER = re.compile(rb'\0/(?:[^\0]*/)?')


class Names:
    """Names in blocks, each of which holds its common beginning once.

    They lie in arrays: reference counts would copy a list into each worker.

    Attributes:
        fingerprint: Of the names and their order; of absolute ones, less their folders.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._blocks: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._count, digest, remaining = 0, hashlib.sha256(), iter(names)
        while block := list(islice(remaining, _BLOCK)):
            text = os.fsencode('\0'.join(['', *block, '']))
            digest.update(_ABSOLUTE_FOLDER.sub(b'\0', text)[1:])
            start = os.path.commonprefix(block)  # noqa: RUF071 (any text will do)
            text = text.replace(b'\0' + os.fsencode(start), b'\0')
            endings = np.frombuffer(text, np.uint8)
            bounds = np.flatnonzero(endings == 0).astype(np.int32)
            self._blocks.append((start, endings, bounds))
            self._count += len(block)
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> str:
        number, place = divmod(int(index), _BLOCK)
        start, endings, bounds = self._blocks[number]
        ending = endings[bounds[place] + 1 : bounds[place + 1]]
        return start + os.fsdecode(ending.tobytes())
