"""Datasets defined by a text file of `path label` lines, or by a table."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from selfsup.datasets.sources.class_names import (
    first_non_class,
    normalize_name,
    splits_among,
)
from selfsup.datasets.sources.files import ImageFiles
from selfsup.datasets.sources.list_formats import (
    ListFormat,
    has_image_suffix,
    is_file,
    path_in_row,
    read_format,
    split_rows,
)
from selfsup.errors import UserError
from selfsup.registry import DATASETS

LIST_SUFFIXES = ('.txt', '.csv', '.tsv', '.lst', '.list')
_HEAD_LINES = 200  # lines used to detect the format
_SHORT_LIST = 20  # A list this short may really have a different class per image.
_MAX_CLASSES = 200_000  # A column with more distinct values is ids or captions.


@DATASETS.register_module()
class ImageList(ImageFiles):
    """The images listed in the file `root`, in the listed order.

    Args:
        root: The list file.
        data_prefix: The folder that relative paths start from. Defaults to the folder
            of the list, or else the nearby folder that contains the files.
        label_column: The name of the label column, if it cannot be detected.
        short_side: Downscale larger images to this short side when reading them.
        path_column: The name of the image path column, if it cannot be detected.
    """

    def __init__(
        self,
        root: str | Path,
        data_prefix: str | Path | None = None,
        label_column: str | None = None,
        short_side: int | None = None,
        path_column: str | None = None,
    ) -> None:
        self.file = Path(root).expanduser()
        self._label_ids: dict[str, int] = {}
        labels = array('i')
        try:
            with self.file.open(encoding='utf-8-sig', newline='') as lines:
                head = list(islice(lines, _HEAD_LINES))
                layout = read_format(self.file, head, data_prefix, path_column)
                columns = layout.label_columns(label_column)
                column = columns[0] if len(columns) == 1 else None
                names = self._read(chain(head, lines), layout, column, labels)
                super().__init__(layout.folder, names, short_side)
        except (UnicodeDecodeError, csv.Error) as error:
            raise UserError(
                f'{self.file} is not a UTF-8 list or table: {error}. In a spreadsheet, '
                'save it as "CSV UTF-8".'
            ) from error
        if len(columns) > 1:
            self.unlabelled_because = (
                'Several of its columns could contain the labels. Name the correct '
                'one "label".'
            )
        self._set_classes(labels)

    def _read(
        self,
        lines: Iterable[str],
        layout: ListFormat,
        column: int | None,
        labels: array,
    ) -> Iterator[str]:
        """Yield each image path, and append an id for its raw label to `labels`."""
        label_ids = self._label_ids
        rows = enumerate(split_rows(lines, layout.delimiter), 1)
        for line, row in islice(rows, layout.first, None):
            name = path_in_row(row, layout.path_column)
            if not has_image_suffix(name) or '\0' in name or '\n' in name:
                if not ''.join(row).strip():
                    continue
                if not (name and is_file(layout.folder / name)):
                    excerpt = layout.delimiter.join(row).strip()[:80]
                    raise UserError(
                        f'Line {line:,} of {self.file} has no image path: {excerpt!r}.'
                    )
            yield name
            if column is not None:
                label = row[column] if column < len(row) else ''
                labels.append(label_ids.setdefault(label, len(label_ids)))
                if len(label_ids) > _MAX_CLASSES:
                    column = None

    def _set_classes(self, labels: array) -> None:
        """Set `classes` and `labels`, unless the raw labels are not real classes."""
        self.classes, self.labels = [], np.full(len(self.names), -1)
        # pandas writes 3.0 for 3.
        names = [
            re.sub(r'^(-?\d+)\.0+$', r'\1', raw.strip()) for raw in self._label_ids
        ]
        names = list(map(normalize_name, names))
        del self._label_ids
        if len(labels) < len(self.names) or not set(names) - {'', '-1'}:
            return
        if len(names) == len(labels) > _SHORT_LIST:
            self.unlabelled_because = 'Every image in it has a different label.'
        elif splits := splits_among(names):
            self.unlabelled_because = (
                f'Its labels {", ".join(splits)} are splits, not classes.'
            )
        elif (name := first_non_class(names)) is not None:
            self.unlabelled_because = (
                f'It gives {self.names[labels.index(names.index(name))]} the label '
                f'{name!r}. Give every image one class.'
            )
        if self.unlabelled_because:
            return
        numeric = all(name.isdecimal() for name in names)
        self.classes = sorted(set(names), key=lambda n: (numeric and int(n), n))
        indices = {name: index for index, name in enumerate(self.classes)}
        np.take([indices[name] for name in names], labels, out=self.labels, mode='clip')
