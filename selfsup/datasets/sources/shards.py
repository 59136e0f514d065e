"""Images packed into a few large Arrow files, in the Hugging Face `datasets` layout.

Arrow is used only to find the byte offset of each image.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets.io.byte_ranges import RangeReader
from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import UserError
from selfsup.registry import DATASETS

VERSION = 1
_END_OF_STREAM = b'\xff\xff\xff\xff\0\0\0\0'
_BATCH_BYTES = 64 * 2**20

Row = tuple[str, bytes, int]  # name, file contents, label


def import_arrow() -> Any:
    """Return the module `pyarrow`, or raise `UserError` if it is not installed."""
    try:
        import pyarrow
    except ImportError as error:
        raise UserError(
            "Shards and parquet files need `pip install 'selfsup[shards]'`."
        ) from error
    return pyarrow


def list_shards(folder: Path) -> list[Path]:
    """Return the shard files in `folder`, in order."""
    return sorted(folder.glob('data-*-of-*.arrow'))


def contains_shards(folder: Path) -> bool:
    """Return whether `folder` contains a sharded dataset."""
    # Check state.json first, to avoid listing a folder with millions of images.
    return (folder / 'state.json').is_file() and bool(list_shards(folder))


@DATASETS.register_module()
class ImageShards(ImageFiles):
    """The images in the shard folder `root`, as written by `selfsup pack`.

    Args:
        short_side: Downscale larger images to this short side when reading them.
    """

    def __init__(self, root: str | Path, short_side: int | None = None) -> None:
        root = Path(root).expanduser()
        self.files = list_shards(root)
        totals = {int(re.findall(r'\d+', file.name)[-1]) for file in self.files}
        if totals != {len(self.files)}:
            raise UserError(
                f'{root} has {len(self.files)} of {max(totals, default="its")} shards.'
            )
        self._reader = RangeReader(self.files)
        self.classes = []
        # For each record batch: its shard index and the byte offsets of its images.
        self._batches: list[tuple[int, np.ndarray]] = []
        labels: list[np.ndarray] = []
        names = (n for s in range(len(self.files)) for n in self._index(s, labels))
        super().__init__(root, names, short_side)
        if not self.names:
            raise UserError(f'The shards in {root} contain no images.')
        self._batch_starts = np.cumsum([0, *map(len, labels)])
        self.labels = np.concatenate(labels, dtype=np.int64)
        if self.labels.min() < 0 or self.labels.max() >= len(self.classes):
            self.classes, self.labels[:] = [], -1

    def _index(self, shard: int, labels: list[np.ndarray]) -> Iterator[str]:
        """Yield a shard's image names, record their offsets and extend `labels`."""
        arrow, file = import_arrow(), self.files[shard]
        try:
            mapped = arrow.memory_map(str(file)).read_buffer()
            if mapped[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
                raise EOFError('it has no end-of-stream marker')
            reader = arrow.ipc.open_stream(mapped)
            self.classes = _read_metadata(reader.schema.metadata or {}, file)
            for batch in filter(len, reader):
                contents = batch['image'].field('bytes')
                _, offsets, data = contents.buffers()
                if not 0 <= (start := data.address - mapped.address) < mapped.size:
                    raise ValueError('it is compressed')
                large_offsets = arrow.types.is_large_binary(contents.type)
                bounds = np.frombuffer(
                    offsets, '<i8' if large_offsets else '<i4', len(batch) + 1
                )
                self._batches.append((shard, bounds.astype(np.int64) + start))
                batch_labels = (
                    batch['label'].fill_null(-1) if self.classes else [-1] * len(batch)
                )
                labels.append(np.array(batch_labels, np.int32))
                for row, name in enumerate(batch['image'].field('path').to_pylist()):
                    yield name or f'{file.name}[{len(labels) - 1}, {row}]'
        except (AttributeError, EOFError, KeyError, OSError, ValueError) as error:
            raise UserError(
                f'{file} is truncated or is not an image shard: {error}.'
            ) from error

    def _locate(self, index: int) -> tuple[int, int, int]:
        """Return the shard index, byte offset and byte size of an image."""
        batch_index = self._batch_starts.searchsorted(index, 'right') - 1
        shard, bounds = self._batches[batch_index]
        start, end = bounds[index - self._batch_starts[batch_index] :][:2].tolist()
        return shard, start, end - start

    def stored_bytes(self, index: int) -> int:
        return self._locate(index)[2]

    def encoded(self, index: int, path: str) -> bytes:
        return self._reader.read(*self._locate(index), path)


def _read_metadata(metadata: dict[bytes, bytes], file: Path) -> list[str]:
    """Check the format version of a shard, and return its class names."""
    if (version := int(metadata.get(b'selfsup_shards', VERSION))) > VERSION:
        raise UserError(
            f'{file} has format version {version}, but this selfsup reads up to '
            f'{VERSION}. Upgrade selfsup.'
        )
    info = json.loads(metadata.get(b'huggingface', '{}')).get('info', {})
    return info.get('features', {}).get('label', {}).get('names', [])


def write_shards(
    rows: Iterable[Row], classes: Sequence[str], folder: Path, shard_bytes: float
) -> None:
    """Write `rows`, in order, as shards in the empty directory `folder`.

    Args:
        rows: The (name, file contents, label) of each image.
        classes: The class names. If empty, no labels are written.
        shard_bytes: A new shard is started once the current one reaches this size.
    """
    arrow = import_arrow()
    fields = dict(image=arrow.struct(dict(bytes=arrow.binary(), path=arrow.string())))
    features: dict[str, Any] = dict(image=dict(_type='Image'))
    if classes:
        fields['label'] = arrow.int64()
        features['label'] = dict(_type='ClassLabel', names=list(classes))
    info = json.dumps(dict(info=dict(features=features)))
    schema = arrow.schema(fields, dict(huggingface=info, selfsup_shards=str(VERSION)))

    batches = _in_batches(rows, min(_BATCH_BYTES, shard_bytes))
    count, batch = 0, next(batches)
    while batch:
        with (folder / str(count)).open('wb') as file:
            with arrow.ipc.new_stream(file, schema) as writer:
                while batch and file.tell() < shard_bytes:
                    writer.write(arrow.RecordBatch.from_pylist(batch, schema))
                    batch = next(batches, [])
            file.flush()
            os.fsync(file.fileno())
        count += 1
    names = [f'data-{number:05}-of-{count:05}.arrow' for number in range(count)]
    for number, name in enumerate(names):
        (folder / str(number)).rename(folder / name)
    # `datasets.load_from_disk` needs these two files.
    state = dict.fromkeys(['_split', '_format_columns', '_format_type'])
    state |= dict(_format_kwargs={}, _output_all_columns=False, _fingerprint='selfsup')
    state['_data_files'] = [dict(filename=name) for name in names]
    (folder / 'state.json').write_text(json.dumps(state))
    (folder / 'dataset_info.json').write_text(json.dumps(dict(features=features)))


def _in_batches(rows: Iterable[Row], limit: float) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for name, contents, label in rows:
        batch.append(dict(image=dict(bytes=contents, path=name), label=label))
        if (size := size + len(contents) + len(name)) >= limit:
            yield batch
            batch, size = [], 0
    yield batch
