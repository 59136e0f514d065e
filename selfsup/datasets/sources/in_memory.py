"""Datasets from Python objects: arrays, lists, and torch or Hugging Face datasets."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from selfsup.datasets.io.decode import (
    MaxDownscale,
    decode,
    from_array,
    from_pillow,
    read_image,
)
from selfsup.datasets.sources.archive_paths import find_archives
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.class_names import normalize_name
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.list_formats import has_image_suffix
from selfsup.datasets.sources.lists import LIST_SUFFIXES
from selfsup.datasets.sources.skip_unreadable import as_unreadable
from selfsup.errors import InvalidPixels, UserError

_CHECKED_IMAGES = 8
_MAX_COLOUR_CHANNELS = 4


class InMemoryImages(ImageFiles):
    """Images from a Python object, which is read on demand and never modified.

    Args:
        data: The images, or a pair `(images, labels)`. The images are an (N, H, W, C),
            (N, C, H, W) or (N, H, W) array or tensor; a list of paths, PIL images or
            arrays; a torch dataset whose items are images, `(image, label)` pairs or
            dicts with those keys; or a Hugging Face dataset.
        name: The name used in messages. An image without a path is `name[index]`.
        short_side: Downscale larger images to this short side when reading them.
    """

    def __init__(
        self, data: Any, name: str = 'data', short_side: int | None = None
    ) -> None:
        super().__init__(Path(), [], short_side)
        self.name = name
        items, labels = data if _is_labelled_pair(data) else (data, None)
        names = getattr(items, 'classes', None) if labels is None else None
        if hasattr(items, 'features') and hasattr(items, 'cast_column'):
            items, own_labels, own_names = _hugging_face_columns(items, name)
            if labels is None:
                labels, names = own_labels, own_names
            else:
                names = None
        self.items = _indexable(items, name)
        self._set_labels(_labels_of(self.items) if labels is None else labels, names)
        for index in self.evenly_spaced(min(_CHECKED_IMAGES, len(self))):
            _check_not_normalised(self._image(index), f'{name}[{index}]')

    def __str__(self) -> str:
        return self.name

    def _set_labels(self, labels: Any, names: Sequence[str] | None) -> None:
        self.classes, self.labels = [], np.full(len(self.items), -1)
        if labels is None:
            return
        values = np.array([x.tolist() if isinstance(x, Tensor) else x for x in labels])
        is_table = values.ndim == 2 and values.shape[1] > 1 and len(values) == len(self)
        if is_table and np.isin(values, [0, 1]).all():
            self.classes = list(map(str, range(values.shape[1])))
            self.labels = values.astype(np.int8)
            return
        if values.shape != self.labels.shape:
            raise UserError(
                f'{self.name} has {len(self)} images, but labels of shape '
                f'{values.shape}. Give each image one class number or name, or a 0 or '
                '1 for each class.'
            )
        if values.dtype.kind == 'f' and (values == values.round()).all():
            values = values.astype(int)
        if (
            values.dtype.kind not in 'biuU'
            or np.isin(values.astype(str), ['', '-1']).any()
        ):
            self.unlabelled_because = 'Give every image a class number or a name.'
        elif names and values.dtype.kind in 'iu':
            if not 0 <= values.min() <= values.max() < len(names):
                raise UserError(
                    f'{self.name} has labels outside its {len(names)} classes.'
                )
            self.classes = [normalize_name(str(name)) for name in names]
            self.labels = values.astype(np.int64)
        else:
            distinct, self.labels = np.unique(values, return_inverse=True)
            self.classes = [normalize_name(str(value)) for value in distinct]

    def _image(self, index: int) -> Any:
        return _split_item(self.items[int(index)])[0]

    def path(self, index: int) -> str:
        item = self.items[index] if isinstance(self.items, list) else None
        is_path = isinstance(item, str | os.PathLike)
        return os.fspath(item) if is_path else f'{self.name}[{index}]'  # type: ignore[arg-type]

    def decoded(self, index: int, max_downscale: MaxDownscale | None) -> np.ndarray:
        image = self._image(index)
        if isinstance(image, Mapping):  # a Hugging Face image that is not decoded
            image = image['bytes'] or image['path']
        if isinstance(image, bytes):
            return decode(image, self.path(index), max_downscale, self._keeps_alpha)
        if isinstance(image, str | os.PathLike):
            return read_image(
                Path(image).expanduser(), max_downscale, self._keeps_alpha
            )
        try:
            if isinstance(image, Image.Image):
                return from_pillow(image, self._keeps_alpha)
            if isinstance(image, Tensor):
                image = image.detach().cpu().numpy()
            if not isinstance(image, np.ndarray):
                raise InvalidPixels(f'is a {type(image).__name__}, not an image.')
            return from_array(image)
        except (InvalidPixels, OSError) as error:
            raise as_unreadable(self, index, error) from error

    def fingerprint(self) -> str:
        # Do not hash the pixels: a dataset's random transform would change them.
        paths = map(self.path, range(len(self))) if isinstance(self.items, list) else ()
        names = [Path(path).name for path in paths]
        return hashlib.sha256(ascii([len(self), names]).encode()).hexdigest()[:16]

    def stored_bytes(self, index: int) -> int:
        return 0


def as_data(data: Any, name: str) -> Any:
    """Wrap a Python object in `InMemoryImages`.

    A path, a list of sources, an `ImageSource` or None is returned unchanged.
    """
    if (
        data is None
        or isinstance(data, str | Path | ImageSource)
        or is_source_list(data)
    ):
        return data
    return InMemoryImages(data, name)


def is_source_list(data: Any) -> bool:
    """Return whether `data` is a list of folders, list files or archives."""

    def is_source(item: Any) -> bool:
        if not isinstance(item, str | Path) or has_image_suffix(str(item)):
            return False
        path = Path(item).expanduser()
        is_data_file = path.suffix.lower() in LIST_SUFFIXES or find_archives(path)[0]
        return bool(is_data_file) or not path.is_file()

    return (
        isinstance(data, list | tuple)
        and all(isinstance(item, str | Path) for item in data)
        and any(map(is_source, data[:_CHECKED_IMAGES]))
    )


def _is_labelled_pair(data: Any) -> bool:
    if type(data) is not tuple or len(data) != 2:
        return False
    is_image = isinstance(data[1], str | os.PathLike | Image.Image)
    is_table = getattr(data[1], 'ndim', 1) == 2 and getattr(data[0], 'ndim', 1) != 2
    return not is_image and (getattr(data[1], 'ndim', 1) == 1 or is_table)


def _indexable(items: Any, name: str) -> Any:
    """Validate `items`, and return it as a non-empty object that can be indexed."""
    if isinstance(items, Image.Image):
        return [items]
    if isinstance(items, np.ndarray | Tensor) and items.ndim > 1:
        maybe_single_image = (
            items.ndim == 3 and min(items.shape[::2]) <= _MAX_COLOUR_CHANNELS
        )
        if items.ndim not in (3, 4) or maybe_single_image:
            raise UserError(
                f'{name} has the shape {tuple(items.shape)}. Pass (N, H, W, C) images, '
                'or one image in a list.'
            )
    elif isinstance(items, tuple | np.ndarray) or hasattr(items, 'iloc'):
        items = list(items) if getattr(items, 'ndim', 1) == 1 else None
    if isinstance(items, Mapping | IterableDataset) or not all(
        hasattr(items, method) for method in ('__len__', '__getitem__')
    ):
        raise UserError(
            f'{name} must be a path, an array, a list, or one split of a dataset that '
            'has a length and can be indexed.'
        )
    if not len(items):
        raise UserError(f'{name} is empty.')
    if isinstance(items, list):
        for item in items:
            if isinstance(item, Image.Image):
                with suppress(OSError):  # A corrupt image is reported when it is read.
                    item.load()  # Forked workers would share an open file's position.
    return items


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label of a dataset item. The label may be None."""
    if isinstance(item, Mapping) and 'image' in item:
        return item['image'], item.get('label')
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        return item[0], item[1] if len(item) == 2 else None
    return item, None


def _labels_of(items: Any) -> Any:
    """Return the label of every item, or None if the items have no class labels."""
    label = _split_item(items[0])[1]
    if not (isinstance(label, int | str) or getattr(label, 'ndim', None) == 0):
        return None  # such as a second view, or a detector's boxes
    # torchvision datasets have `targets`, which avoids decoding every image.
    if hasattr(items, 'targets') and getattr(items, 'target_transform', True) is None:
        return items.targets
    return [_split_item(items[index])[1] for index in range(len(items))]


def _hugging_face_columns(data: Any, name: str) -> tuple[Any, Any, list[str] | None]:
    """Return the undecoded images, the labels and the class names, where present."""
    kinds = {
        column: type(feature).__name__ for column, feature in data.features.items()
    }
    images = [column for column in kinds if kinds[column] == 'Image']
    labels = [column for column in kinds if kinds[column] == 'ClassLabel']
    labels = ['label'] if 'label' in kinds else labels
    if len(images) != 1 or len(labels) > 1 or not hasattr(data, '__len__'):
        raise UserError(
            f'{name} must have a length, one column of type Image and at most one '
            f'label column. Use select_columns to choose from: {", ".join(kinds)}.'
        )
    data, feature = data.with_format(None), data.features[images[0]]
    # Keep the images encoded, so that they are decoded in the same way as files.
    items = data.select_columns(images).cast_column(
        images[0], type(feature)(decode=False)
    )
    items = items if images == ['image'] else items.rename_column(images[0], 'image')
    if not labels:
        return items, None, None
    return (
        items,
        list(data[labels[0]]),
        getattr(data.features[labels[0]], 'names', None),
    )


def _check_not_normalised(image: Any, name: str) -> None:
    if isinstance(image, Tensor) and image.is_floating_point() and image.min() < 0:
        raise UserError(
            f'{name} has negative values, so it seems to be normalised already. Pass '
            'the images without Normalize. If they really are signed, pass NumPy '
            'arrays.'
        )
