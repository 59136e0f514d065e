"""Split a parquet column into blocks that can be decompressed one at a time.

pyarrow reads whole row groups, which would take a hundred images or more for each
image that training draws.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

UNCOMPRESSED, SNAPPY = 'uncompressed', 'snappy'
CODECS = (UNCOMPRESSED, SNAPPY, 'zstd', 'gzip', 'brotli', 'lz4_raw')
_SNAPPY_BLOCK = 2**16  # Snappy's compressors start afresh after this many bytes.
_RAW_SIZE, _STORED_SIZE, _HEADER_V2 = 2, 3, 8  # fields of Thrift's PageHeader
_DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 5, 6, 7  # of DataPageHeaderV2


class Block(NamedTuple):
    """A byte range of a column chunk, with its index in `CODECS` and its raw size."""

    start: int
    size: int
    codec: int
    raw_size: int


def decompress(data: Any, codec: int, raw_size: int) -> Any:
    """Return the raw contents of a block as a buffer."""
    import pyarrow

    if CODECS[codec] == UNCOMPRESSED:
        return data
    if CODECS[codec] == SNAPPY:  # A stream starts with its raw size, as a varint.
        shifts = range(0, raw_size.bit_length(), 7)
        more = [raw_size >> n & 127 | 128 * (raw_size >> n > 127) for n in shifts]
        data = bytes(more) + data
    return pyarrow.decompress(data, raw_size, CODECS[codec])


def blocks_of(chunk: bytes, codec: str) -> Iterator[Block]:
    """Yield the blocks of a column chunk's pages, without their headers."""
    position = 0
    while position < len(chunk):
        header, start = _thrift_struct(chunk, position)
        position = start + header[_STORED_SIZE]
        # Version 2 pages store their levels first, and never compress them.
        v2 = header.get(_HEADER_V2, {})
        levels = v2.get(_DEFINITION_BYTES, 0) + v2.get(_REPETITION_BYTES, 0)
        start, raw_size = start + levels, header[_RAW_SIZE] - levels
        used = codec if v2.get(_IS_COMPRESSED, True) else UNCOMPRESSED
        if used == SNAPPY:
            yield from _snappy_blocks(chunk, start, position)
        elif raw_size:
            yield Block(start, position - start, CODECS.index(used), raw_size)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] > 127:
        value |= (data[position] & 127) << shift
        position, shift = position + 1, shift + 7
    return value | data[position] << shift, position + 1


def _thrift_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """Parse a struct in Thrift's compact protocol. Return it by field, and its end."""
    fields: dict[int, Any] = {}
    field = 0
    while data[position]:
        step, kind = divmod(data[position], 16)
        field, position = field + step, position + 1
        if step and kind in (1, 2):
            fields[field] = kind == 1
        elif step and kind in (4, 5, 6):  # Page headers have no negative integers.
            zigzag, position = _varint(data, position)
            fields[field] = zigzag >> 1
        elif step and kind == 8:
            length, position = _varint(data, position)
            position += length
        elif step and kind == 12:
            fields[field], position = _thrift_struct(data, position)
        else:
            raise ValueError('a page header has an unknown field')
    return fields, position + 1


def _snappy_blocks(data: bytes, start: int, end: int) -> list[Block]:
    """Cut a Snappy stream wherever no later copy refers to the bytes before."""
    _, position = _varint(data, start)
    cuts, raw = [(position, 0)], 0
    while position < end:
        length, kind = divmod(data[position], 4)
        if kind == 0:  # literal bytes
            extra = max(0, length - 59)
            if extra:
                length = int.from_bytes(
                    data[position + 1 : position + 1 + extra], 'little'
                )
            position, raw = position + extra + length + 2, raw + length + 1
        else:  # a copy of earlier bytes
            extra = 2 ** (kind - 1)
            back = int.from_bytes(data[position + 1 : position + 1 + extra], 'little')
            if kind == 1:
                back, length = back | (length >> 3) << 8, (length & 7) + 3
            while raw - back < cuts[-1][1]:
                cuts.pop()
            position, raw = position + extra + 1, raw + length + 1
        if raw % _SNAPPY_BLOCK == 0 or position >= end:
            cuts.append((position, raw))
    codec = CODECS.index(SNAPPY)
    return [Block(a, b - a, codec, y - x) for (a, x), (b, y) in pairwise(cuts)]
