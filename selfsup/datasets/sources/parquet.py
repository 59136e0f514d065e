"""Images in parquet files, as on the Hugging Face Hub."""

import json
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from selfsup.datasets.io.parquet_blocks import (
    CODECS,
    UNCOMPRESSED,
    blocks_of,
    decompress,
)
from selfsup.datasets.sources.packed import PackedImages, Root
from selfsup.datasets.sources.shards import import_arrow
from selfsup.datasets.sources.tags import tags_to_labels
from selfsup.errors import Unreadable, UserError, check_choice, one_line
from selfsup.registry import DATASETS

_LENGTH_BYTES = 4  # before each plainly encoded value


@DATASETS.register_module()
class ImageParquet(PackedImages):
    """The images in parquet files, read in place.

    Args:
        image_column: The column with the encoded images, if there are several.
        label_column: The column with the labels. The default is `label`, `labels`, or
            the only column of Hugging Face's type `ClassLabel`.
    """

    def __init__(
        self,
        root: Root,
        short_side: int | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        self._image_column, self._label_column = image_column, label_column
        # An image's offset counts the raw bytes of all blocks before it.
        self._raw_bytes = 0
        self._rows = array('q')
        self._label_ids: dict[Any, int] = {}
        self._ids = array('i')
        super().__init__(root, short_side)
        self._blocks = np.array(self._rows).reshape(-1, 4)
        self._starts = np.cumsum([0, *self._blocks[:, 3]])
        values, ids = list(self._label_ids), self._ids
        del self._rows, self._label_ids, self._ids
        if self.unlabelled_because or values == [None]:
            return
        if None in values:
            self.unlabelled_because = 'Some of its images have no label.'
        elif all(isinstance(value, tuple) for value in values):
            self.classes, self.labels = tags_to_labels(values, ids)
        else:
            self.set_classes(values, ids)

    def scan(self, number: int) -> Iterator[tuple[str, Sequence[int]]]:
        arrow, file = import_arrow(), self.files[number]
        from pyarrow.parquet import ParquetFile

        try:
            with ParquetFile(file) as table:
                yield from self._scan_table(table, number)
        except (
            arrow.ArrowException,
            IndexError,
            KeyError,
            OSError,
            ValueError,
        ) as error:
            raise UserError(
                f'{file} is truncated, or is not a parquet file of images: '
                f'{one_line(error)}'
            ) from error

    def _scan_table(
        self, table: Any, number: int
    ) -> Iterator[tuple[str, Sequence[int]]]:
        leaf, image = self._find_image_column(table, number)
        label, names = self._find_label_column(table.schema_arrow)
        columns, row = [image, *filter(None, [label])], 0
        for group in range(table.num_row_groups):
            if not (rows := table.read_row_group(group, columns, use_threads=False)):
                continue
            first, cursor = self._raw_bytes, 0
            raw = self._add_blocks(number, table.metadata.row_group(group).column(leaf))
            for batch in rows.to_batches(64):
                for cells in batch.to_pylist():
                    cell = cells[image]
                    cell = cell if isinstance(cell, dict) else dict(bytes=cell)
                    contents = cell['bytes'] or b''
                    start = _find(raw, contents, cursor)
                    cursor = max(cursor, start + len(contents))
                    value, ids = _label_name(cells.get(label), names), self._label_ids
                    self._ids.append(ids.setdefault(value, len(ids)))
                    yield cell.get('path') or str(row), (first + start, len(contents))
                    row += 1

    def _find_image_column(self, table: Any, number: int) -> tuple[int, str]:
        """Return the index of the image bytes among the leaves, and their column."""
        found = {
            leaf.path.removesuffix('.bytes'): index
            for index, leaf in enumerate(table.schema)
            if leaf.physical_type == 'BYTE_ARRAY' and leaf.logical_type.type == 'NONE'
            if leaf.path.removesuffix('.bytes') in table.schema_arrow.names
        }
        if self._image_column is None and len(found) != 1:
            raise UserError(
                f'{self.files[number]} has {len(found)} columns of encoded images '
                f'({", ".join(found) or "none"}). To choose one, use the dataset '
                "dict(type='ImageParquet', image_column=...)."
            )
        check_choice('image column', name := self._image_column or min(found), found)
        return found[name], name

    def _find_label_column(self, schema: Any) -> tuple[str | None, list[str]]:
        """Return the label column, if any, and the names of its class numbers."""
        info = json.loads((schema.metadata or {}).get(b'huggingface', '{}'))
        features = info.get('info', {}).get('features', {})
        named = {
            column: feature.get('feature', feature).get('names')
            for column, feature in features.items()
            if isinstance(feature, dict) and 'ClassLabel' in str(feature)
        }
        if self._label_column:
            check_choice('label column', self._label_column, schema.names)
        usual = [
            n for n in (self._label_column or 'label', 'labels') if n in schema.names
        ]
        if len(columns := usual[:1] or [n for n in named if named[n]]) > 1:
            self.unlabelled_because = (
                f'Its columns {", ".join(columns)} could all be the labels. Use the '
                "dataset dict(type='ImageParquet', label_column=...)."
            )
        return (columns[0], named.get(columns[0]) or []) if columns else (None, [])

    def _add_blocks(self, number: int, chunk: Any) -> bytearray:
        """Record the blocks of a column chunk, and return their raw contents."""
        start = chunk.data_page_offset
        if chunk.has_dictionary_page:
            start = chunk.dictionary_page_offset
        codec = chunk.compression.lower().replace('lz4', 'lz4_raw')
        check_choice('parquet compression', codec, CODECS)
        with self.files[number].open('rb') as file:
            file.seek(start)
            data, raw = file.read(chunk.total_compressed_size), bytearray()
        for block in blocks_of(data, codec):
            stored = data[block.start : block.start + block.size]
            raw += decompress(stored, block.codec, block.raw_size)
            self._rows.extend(block._replace(start=start + block.start))
        self._raw_bytes += len(raw)
        return raw

    def encoded(self, index: int, path: str) -> bytes:
        number, position, size = self.places[index].tolist()
        block, end = self._starts.searchsorted(position, 'right') - 1, position + size
        parts = []
        while position < end:
            start, stored, codec, raw_size = self._blocks[block].tolist()
            skipped = position - int(self._starts[block])
            count = min(end - position, raw_size - skipped)
            if CODECS[codec] == UNCOMPRESSED:
                parts.append(self.reader.read(number, start + skipped, count, path))
            else:
                data = self.reader.read(number, start, stored, path)
                try:
                    raw = decompress(data, codec, raw_size)
                except OSError as error:
                    raise Unreadable(f'{path} is damaged.') from error
                parts.append(raw[skipped : skipped + count])
            block, position = block + 1, position + count
        return b''.join(parts)


def _find(raw: bytearray, contents: bytes, cursor: int) -> int:
    """Return where `contents` are in a column's raw pages, most likely at `cursor`."""
    if raw.startswith(contents, cursor + _LENGTH_BYTES):
        return cursor + _LENGTH_BYTES
    # A new page starts with its levels, and a dictionary stores repeats only once.
    if (start := raw.find(contents, cursor)) < 0 and (start := raw.find(contents)) < 0:
        raise ValueError('its images are delta-encoded. Write it with plain encoding.')
    return start


def _label_name(value: Any, names: Sequence[str]) -> Any:
    """Return a class name, a tuple of them for a list, or None for no label."""
    if isinstance(value, list):
        return tuple(filter(None, (_label_name(each, names) for each in value)))
    if not isinstance(value, int | str) or value in ('', -1):
        return None
    return names[int(value)] if names else str(value)
