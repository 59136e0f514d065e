"""Datasets defined by a text file of `path label` lines, or by a table."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from selfsup.datasets.sources.class_names import (
    first_non_class,
    normalize_name,
    sorted_classes,
    split_role,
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
from selfsup.datasets.sources.tags import flags_of, split_tags, tags_to_labels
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

    Attributes:
        split_rows: If the table has a column of splits, the indices of each by role.
            The role None is for other values.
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
        self._label_ids: dict[tuple[str, ...], int] = {}
        labels = array('i')
        self._rows_by_role: dict[str | None, array] = defaultdict(partial(array, 'q'))
        try:
            with self.file.open(encoding='utf-8-sig', newline='') as lines:
                head = list(islice(lines, _HEAD_LINES))
                layout = read_format(self.file, head, data_prefix, path_column)
                columns = layout.label_columns(label_column)
                names = self._read(chain(head, lines), layout, columns, labels)
                super().__init__(layout.folder, names, short_side)
        except (UnicodeDecodeError, csv.Error) as error:
            raise UserError(
                f'{self.file} is not a UTF-8 list or table: {error}. In a spreadsheet, '
                'save it as "CSV UTF-8".'
            ) from error
        cells, self.classes = list(self._label_ids), []
        self.labels = np.full(len(self.names), -1)
        self.split_rows = {r: np.array(x) for r, x in self._rows_by_role.items()}
        del self._label_ids, self._rows_by_role
        if len(columns) > 1:
            self._set_flags(cells, labels, [layout.title(n) for n in columns])
        elif len(labels) == len(self.names):
            title = layout.title(columns[0]).lower()
            self._set_classes([cell for (cell,) in cells], labels, title)

    def _read(
        self,
        lines: Iterable[str],
        layout: ListFormat,
        columns: Sequence[int],
        labels: array,
    ) -> Iterator[str]:
        """Yield each image path, and append an id for its label cells to `labels`."""
        label_ids, split, count = self._label_ids, layout.split_column(), 0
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
            if split is not None:
                cell = row[split] if split < len(row) else ''
                self._rows_by_role[_role(cell, layout.title(split))].append(count)
            count += 1
            if columns and len(label_ids) <= _MAX_CLASSES:
                cells = tuple([row[n] if n < len(row) else '' for n in columns])
                labels.append(label_ids.setdefault(cells, len(label_ids)))

    def _set_flags(
        self, rows: list[tuple[str, ...]], labels: array, titles: list[str]
    ) -> None:
        """Treat several label columns as one 0/1 column for each class."""
        flags = list(map(flags_of, rows))
        is_named = all(titles) and len(set(titles)) == len(titles)
        if None not in flags and is_named and len(labels) == len(self.names):
            self.classes = list(map(normalize_name, titles))
            self.labels = np.array(flags, np.int8)[np.asarray(labels)]
            return
        self.unlabelled_because = (
            'Several of its columns could contain the labels. Name the correct one '
            '"label". For several labels per image, give each class a named column '
            'that has 0 or 1 in every row.'
        )
        if None in flags and any(flags):
            name = self.names[labels.index(flags.index(None))]
            self.unlabelled_because += f' The row of {name} has another value.'

    def _set_classes(self, cells: list[str], labels: array, title: str) -> None:
        """Set `classes` and `labels`, unless the distinct `cells` are not classes."""
        # pandas writes 3.0 for 3.
        names = [re.sub(r'^(-?\d+)\.0+$', r'\1', cell.strip()) for cell in cells]
        names = list(map(normalize_name, names))
        if not set(names) - {'', '-1'}:
            return
        if tags := split_tags(names, title):
            self.classes, self.labels = tags_to_labels(tags, labels)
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
                f'{name!r}. Give every image one class, or separate several with |.'
            )
        if self.unlabelled_because:
            return
        self.classes = sorted_classes(names)
        indices = {name: index for index, name in enumerate(self.classes)}
        np.take([indices[name] for name in names], labels, out=self.labels, mode='clip')


@lru_cache(64)
def _role(cell: str, title: str) -> str | None:
    """Return the split that a cell names. fastai's `is_valid` is true or false."""
    if title.lower() == 'is_valid':
        flags = flags_of([cell])
        return ('train', 'val')[flags[0]] if flags else None
    return split_role(cell.strip())
