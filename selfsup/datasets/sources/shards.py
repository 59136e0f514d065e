"""Images packed into a few large Arrow files, in Hugging Face `datasets`' layout.

Arrow's reader finds where each image lies. After that an image is one `pread`: a mapped
file would be slow on a network, and would kill the process if it were damaged.
"""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.datasets.sources.files import ImageFiles
from selfsup.errors import Unreadable, UserError
from selfsup.registry import DATASETS

VERSION = 1
_END_MARK = b'\xff\xff\xff\xff\0\0\0\0'
_BATCH_BYTES = 64 * 2**20
_MAX_OPEN = 128  # files in each process

Row = tuple[str, bytes, int]  # name, file contents, label


def _arrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise UserError("Shards need `pip install 'selfsup[shards]'`.") from error
    return pyarrow


def list_shards(folder: Path) -> list[Path]:
    return sorted(folder.glob('data-*-of-*.arrow'))


def holds_shards(folder: Path) -> bool:
    # Not by `list_shards`, which would list a folder of millions once more.
    return (folder / 'state.json').is_file() and bool(list_shards(folder))


@DATASETS.register_module()
class ImageShards(ImageFiles):
    """The images in the folder `root`, which `selfsup pack` has written."""

    def __init__(self, root: str | Path, short_side: int | None = None) -> None:
        root = Path(root).expanduser()
        self.files = list_shards(root)
        totals = {int(re.findall(r'\d+', file.name)[-1]) for file in self.files}
        if totals != {len(self.files)}:
            raise UserError(
                f'{root} has {len(self.files)} of {max(totals, default="its")} shards.'
            )
        self._open: dict[int, io.FileIO] = {}
        self.classes = []
        # For each record batch: its shard, and where in that its images start and end.
        self._batches: list[tuple[int, np.ndarray]] = []
        labels: list[np.ndarray] = []
        names = (n for s in range(len(self.files)) for n in self._index(s, labels))
        super().__init__(root, names, short_side)
        if not self.names:
            raise UserError(f'The shards in {root} hold no images.')
        self._firsts = np.cumsum([0, *map(len, labels)])
        self.labels = np.concatenate(labels, dtype=np.int64)
        if self.labels.min() < 0 or self.labels.max() >= len(self.classes):
            self.classes, self.labels[:] = [], -1

    def _index(self, shard: int, labels: list[np.ndarray]) -> Iterator[str]:
        arrow, file = _arrow(), self.files[shard]
        try:
            mapped = arrow.memory_map(str(file)).read_buffer()
            if mapped[-len(_END_MARK) :].to_pybytes() != _END_MARK:
                raise EOFError('it has no end mark')
            reader = arrow.ipc.open_stream(mapped)
            self.classes = _read_metadata(reader.schema.metadata or {}, file)
            for batch in filter(len, reader):
                contents = batch['image'].field('bytes')
                _, offsets, data = contents.buffers()
                if not 0 <= (start := data.address - mapped.address) < mapped.size:
                    raise ValueError('it is compressed')
                wide = arrow.types.is_large_binary(contents.type)
                bounds = np.frombuffer(
                    offsets, '<i8' if wide else '<i4', len(batch) + 1
                )
                self._batches.append((shard, bounds.astype(np.int64) + start))
                own = (
                    batch['label'].fill_null(-1) if self.classes else [-1] * len(batch)
                )
                labels.append(np.array(own, np.int32))
                for row, name in enumerate(batch['image'].field('path').to_pylist()):
                    yield name or f'{file.name}[{len(labels) - 1}, {row}]'
        except (AttributeError, EOFError, KeyError, OSError, ValueError) as error:
            raise UserError(
                f'{file} is cut short, or no shard of images: {error}.'
            ) from error

    def _place(self, index: int) -> tuple[int, int, int]:
        number = self._firsts.searchsorted(index, 'right') - 1
        shard, bounds = self._batches[number]
        start, end = bounds[index - self._firsts[number] :][:2].tolist()
        return shard, start, end - start

    def stored_bytes(self, index: int) -> int:
        return self._place(index)[2]

    def encoded(self, index: int, path: str) -> bytes:
        shard, start, size = self._place(index)
        try:
            if (file := self._open.get(shard)) is None:
                if len(self._open) >= _MAX_OPEN:
                    self._open.popitem()
                file = self._open[shard] = io.FileIO(self.files[shard])
            return os.pread(file.fileno(), size, start)
        except OSError as error:
            self._open.pop(shard, None)  # A stale handle mends on opening again.
            raise Unreadable(
                f'{path} cannot be read from {self.files[shard]}: {error.strerror}.'
            ) from error


def _read_metadata(metadata: dict[bytes, bytes], file: Path) -> list[str]:
    """Check a shard's version, and return its classes."""
    if (version := int(metadata.get(b'selfsup_shards', VERSION))) > VERSION:
        raise UserError(
            f'{file} has format version {version}, and this selfsup reads up to '
            f'{VERSION}. Upgrade selfsup.'
        )
    about = json.loads(metadata.get(b'huggingface', '{}')).get('info', {})
    return about.get('features', {}).get('label', {}).get('names', [])


def write_shards(
    rows: Iterable[Row], classes: Sequence[str], folder: Path, shard_bytes: float
) -> None:
    """Write `rows` in their order into `folder`, which is empty."""
    arrow = _arrow()
    fields = dict(image=arrow.struct(dict(bytes=arrow.binary(), path=arrow.string())))
    features: dict[str, Any] = dict(image=dict(_type='Image'))
    if classes:
        fields['label'] = arrow.int64()
        features['label'] = dict(_type='ClassLabel', names=list(classes))
    about = json.dumps(dict(info=dict(features=features)))
    schema = arrow.schema(fields, dict(huggingface=about, selfsup_shards=str(VERSION)))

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
    # These two are what `datasets.load_from_disk` looks for.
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
