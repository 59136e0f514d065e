"""Write predictions as CSV, as JSON or COCO JSON, or as PNG maps."""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from shutil import copyfileobj
from typing import Any

import numpy as np
from PIL import Image

from selfsup.datasets import ImageSource
from selfsup.errors import UserError
from selfsup.fileio import atomic_path, unused_name, write_csv
from selfsup.prediction.base import Prediction, Predictor
from selfsup.version import __version__
from selfsup.visualization.predictions import palette

_DESCRIPTIONS = {'.csv': 'a .csv file', '.json': 'a .json file', '': 'a new folder'}
_MILLIMETRES = 1000


def check_output(model: Predictor, out: Path) -> None:
    """Raise `UserError` unless the model's predictions can be written to `out`."""
    allowed = [''] if model.kind in ('classes', 'depth') else ['.csv', '.json']
    if out.suffix not in allowed:
        forms = ' or '.join(_DESCRIPTIONS[suffix] for suffix in allowed)
        raise UserError(f'For this model, --out must be {forms}, but got {out}.')


def compact(model: Predictor, prediction: Prediction) -> Prediction:
    """Return a prediction with its map as PNG bytes, and its masks as COCO's RLE."""
    if 'map' in prediction:
        return dict(png=_as_png(prediction['map'], len(model.classes)))
    if 'masks' not in prediction:
        return prediction
    from faster_coco_eval import mask as rle  # slow to import

    encoded = [rle.encode(mask) for mask in prediction['masks']]
    masks = [dict(size=x['size'], counts=x['counts'].decode()) for x in encoded]
    return dict(prediction, masks=masks, areas=[int(rle.area(x)) for x in encoded])


def _as_png(values: np.ndarray, classes: int) -> bytes:
    """Encode depth in millimetres, or class indices with the top value for void."""
    if not classes:
        millimetres = (values * _MILLIMETRES).round().clip(0, 2**16 - 1)
        picture = Image.fromarray(millimetres.astype(np.uint16))
    elif classes < 256:
        picture = Image.fromarray(values.astype(np.uint8))
        picture.putpalette(
            np.pad(palette(classes), [(0, 256 - classes), (0, 0)]).tobytes()
        )
    else:
        picture = Image.fromarray(values.astype(np.uint16))
    picture.save(file := io.BytesIO(), 'PNG', compress_level=3)
    return file.getvalue()


class MirrorFolder:
    """Writes one file for each image, with the images' own names and subfolders."""

    def __init__(self, folder: Path, images: ImageSource, suffix: str) -> None:
        self.folder, self.suffix = folder, suffix
        parents = {self._absolute(images.path(n)).parent for n in range(len(images))}
        self._shared = os.path.commonpath(parents)

    @staticmethod
    def _absolute(path: str) -> PurePosixPath:
        # Without '..', a name in an archive or a list cannot lead out of the folder.
        return PurePosixPath('/', os.path.abspath(path).lstrip('/'))  # noqa: PTH100

    def write(self, path: str, contents: bytes) -> None:
        """Write the file for the image at `path`, without replacing another's."""
        own = self.folder / self._absolute(path).relative_to(self._shared)
        file = own.with_suffix(self.suffix)
        if file.exists():  # as for a.jpg and a.bmp
            file = own.with_name(own.name + self.suffix)
        file.parent.mkdir(parents=True, exist_ok=True)
        (unused_name(file) if file.exists() else file).write_bytes(contents)


def write_table(model: Predictor, records: Iterable[Prediction], path: Path) -> None:
    """Write one row for each image, or for each detection."""
    header = ['path', 'label', 'probability']
    if model.kind == 'tags':
        header += [f'probability_{name}' for name in model.classes]
    elif model.kind != 'label':
        header += ['x0', 'y0', 'x1', 'y1']
    write_csv(path, header, (row for each in records for row in _rows(model, each)))


def _rows(model: Predictor, record: Prediction) -> Iterator[list[Any]]:
    path = record['path']
    if model.kind == 'label':
        yield [path, record['label'], round(record['probability'], 6)]
    elif model.kind == 'tags':
        labels, by_name = record['labels'], record['probabilities']
        chosen = '|'.join(f'{by_name[name]:.6f}' for name in labels)
        yield [path, '|'.join(labels), chosen, *by_name.values()]
    elif not len(record['boxes']):
        yield [path, *[''] * 6]
    else:
        columns = (record[key].tolist() for key in ('labels', 'scores', 'boxes'))
        for label, score, box in zip(*columns, strict=True):
            yield [
                path,
                model.classes[label],
                round(score, 6),
                *(round(x, 2) for x in box),
            ]


def write_json(model: Predictor, records: Iterable[Prediction], path: Path) -> None:
    """Write a classifier's records, or a detector's as a COCO instances file."""
    with atomic_path(path) as partial, partial.open('w') as file:
        file.write(f'{{"selfsup": "{__version__}",\n')
        if model.kind in ('label', 'tags'):
            file.write('"predictions": [')
            file.writelines(_as_lines(records))
        else:
            _write_coco(model, records, file, path.parent)
        file.write(']}\n')


def _as_lines(items: Iterable[Any], first: int = 0) -> Iterator[str]:
    """Yield JSON list items, of which `first` have been written before."""
    for number, item in enumerate(items, first):
        yield (',\n' if number else '\n') + json.dumps(item)


def _write_coco(
    model: Predictor, records: Iterable[Prediction], file: Any, folder: Path
) -> None:
    categories = [dict(id=n, name=name) for n, name in enumerate(model.classes, 1)]
    file.write(
        f'"info": {{}},\n"categories": {json.dumps(categories)},\n"annotations": ['
    )
    count = 0
    # The list of images waits on disk, so that memory does not grow with their number.
    with tempfile.TemporaryFile('w+', dir=folder) as images:
        for number, record in enumerate(records):
            height, width = record['size']
            about = dict(
                id=number + 1, file_name=record['path'], height=height, width=width
            )
            images.writelines(_as_lines([about], number))
            file.writelines(
                _as_lines(_annotations(record, number + 1, count + 1), count)
            )
            count += len(record['boxes'])
        file.write('],\n"images": [')
        images.seek(0)
        copyfileobj(images, file)


def _annotations(record: Prediction, image_id: int, first_id: int) -> Iterator[dict]:
    for n, (x0, y0, x1, y1) in enumerate(record['boxes'].tolist()):
        annotation = dict(
            id=first_id + n,
            image_id=image_id,
            category_id=int(record['labels'][n]) + 1,
            bbox=[x0, y0, x1 - x0, y1 - y0],
            score=float(record['scores'][n]),
            area=(x1 - x0) * (y1 - y0),
            iscrowd=0,
        )
        if 'masks' in record:
            annotation |= dict(segmentation=record['masks'][n], area=record['areas'][n])
        yield annotation
