"""Images that a text file lists: `path label` lines, or the rows of a table."""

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
    is_file,
    is_picture,
    path_in,
    read_format,
    split_rows,
)
from selfsup.errors import UserError
from selfsup.registry import DATASETS

LIST_SUFFIXES = ('.txt', '.csv', '.tsv', '.lst', '.list')
_HEAD = 200  # lines, which show the list's format
_FEW = 20  # images, which may truly be of as many classes
_MAX_CLASSES = 200_000  # A column with more values holds ids or captions.


@DATASETS.register_module()
class ImageList(ImageFiles):
    """The images that the file `root` lists, in its order.

    Args:
        data_prefix: The folder that relative paths start at. By default the list's
            own, or else the one nearby that has the files.
        label_column: The heading of a table's column of classes, if it is not clear.
        path_column: The same for its column of images.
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
        self._numbers: dict[str, int] = {}
        labels = array('i')
        try:
            with self.file.open(encoding='utf-8-sig', newline='') as lines:
                head = list(islice(lines, _HEAD))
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
                'Several of its columns could hold the classes. Head that one "label".'
            )
        self._number_classes(labels)

    def _read(
        self,
        lines: Iterable[str],
        layout: ListFormat,
        column: int | None,
        labels: array,
    ) -> Iterator[str]:
        numbers = self._numbers
        rows = enumerate(split_rows(lines, layout.delimiter), 1)
        for line, row in islice(rows, layout.first, None):
            name = path_in(row, layout.path_column)
            if not is_picture(name) or '\0' in name or '\n' in name:
                if not ''.join(row).strip():
                    continue
                if not (name and is_file(layout.folder / name)):
                    shown = layout.delimiter.join(row).strip()[:80]
                    raise UserError(
                        f'Line {line:,} of {self.file} names no image: {shown!r}.'
                    )
            yield name
            if column is not None:
                label = row[column] if column < len(row) else ''
                labels.append(numbers.setdefault(label, len(numbers)))
                if len(numbers) > _MAX_CLASSES:
                    column = None

    def _number_classes(self, labels: array) -> None:
        self.classes, self.labels = [], np.full(len(self.names), -1)
        # pandas writes 3.0 for 3.
        names = [re.sub(r'^(-?\d+)\.0+$', r'\1', raw.strip()) for raw in self._numbers]
        names = list(map(normalize_name, names))
        del self._numbers
        if len(labels) < len(self.names) or not set(names) - {'', '-1'}:
            return
        if len(names) == len(labels) > _FEW:
            self.unlabelled_because = 'Each of its images has a label of its own.'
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
        places = {name: place for place, name in enumerate(self.classes)}
        np.take([places[name] for name in names], labels, out=self.labels, mode='clip')
