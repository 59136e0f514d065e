"""Images that a text file lists: `path label` lines, or the rows of a table."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from selfsup.datasets.decode import IMAGE_SUFFIXES
from selfsup.datasets.files import ImageFiles
from selfsup.errors import UserError, check_choice
from selfsup.registry import DATASETS

LIST_SUFFIXES = ('.txt', '.csv', '.tsv', '.lst', '.list')
_HEAD = 200  # lines, which show the list's form
_FEW = 20  # images, which may truly be of as many classes
_MAX_CLASSES = 200_000  # A column with more values holds ids or captions.
_PATH_HEADS = ('path', 'image', 'file', 'filename', 'file_name', 'img_path')
_LABEL_HEADS = ('label', 'class', 'category', 'target', 'class_name', 'gt_label')
_ENDING = '|'.join(map(re.escape, IMAGE_SUFFIXES))
_PATH_AND_REST = re.compile(rf'(.*(?:{_ENDING})"?)\s+(.*)', re.IGNORECASE)
_LATER_PATH = re.compile(rf'[\r\n].*(?:{_ENDING})', re.IGNORECASE)
# None, several, a number with more fields, or a file. mmpretrain writes −1 for none.
_NO_CLASS = re.compile(
    rf'|-1|NA|N/A|[Nn]a[Nn]|NULL|null|\d+[ ,;|]+(?:[\d ,;|]+|train|val|test)'
    rf'|.*\t.*|.*(?:{_ENDING})'
)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split lines. The delimiter ' ' splits only where an image's name ends."""
    if delimiter != ' ':
        reader, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        for row in reader:
            if reader.line_num > last + 1 and any(map(_LATER_PATH.search, row)):
                raise csv.Error(f'a quote in line {last + 1:,} is not closed')
            last = reader.line_num
            yield row
        return
    for line in map(str.strip, lines):
        path, _, label = line.rpartition(' ')
        if path.lower().endswith(IMAGE_SUFFIXES):
            yield [path, label]
        elif not line.lower().endswith(IMAGE_SUFFIXES) and (
            match := _PATH_AND_REST.fullmatch(line)
        ):
            yield [part.strip('"') for part in match.groups()]
        elif path and label.isdecimal():
            yield [path, label]
        else:
            yield [line.strip('"'), '']


def _name(field: str) -> str:
    return field.strip().replace('\\', '/').removeprefix('./')


@dataclass
class _Form:
    """One way to read a list: its `column` of paths, which start at `folder`."""

    delimiter: str
    column: int
    folder: Path
    rows: list[list[str]]

    def __post_init__(self) -> None:
        cells = [_name(''.join(row[self.column :][:1])) for row in self.rows]
        names = {
            n: c for n, c in enumerate(cells) if c.lower().endswith(IMAGE_SUFFIXES)
        }
        self.first = min(names, default=len(self.rows))
        self.example = names.get(self.first)
        above = cells[: self.first] if names else []
        files = (n for n, cell in enumerate(above) if _is_file(self.folder / cell))
        self.first = next(files, self.first)
        self.headed = any(cell.lower() in _PATH_HEADS for cell in above)
        self.found = sum(_is_file(self.folder / name) for name in names.values())


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A whole row may be too long for a name.
        return False


@DATASETS.register_module()
class ImageList(ImageFiles):
    """The images that the file `root` lists, in its order.

    Args:
        data_prefix: The folder that relative paths start at. By default the list's
            own, or else the one nearby that has the files.
        label_column: The heading of a table's column of classes, if it is not clear.
    """

    def __init__(
        self,
        root: str | Path,
        data_prefix: str | Path | None = None,
        label_column: str | None = None,
        short_side: int | None = None,
    ) -> None:
        self.file = Path(root).expanduser()
        self._numbers: dict[str, int] = {}
        labels = array('i')
        try:
            with self.file.open(encoding='utf-8-sig', newline='') as lines:
                head = list(islice(lines, _HEAD))
                form = self._find_form(head, data_prefix)
                column = self._find_labels(form, label_column)
                names = self._read(chain(head, lines), form, column, labels)
                super().__init__(form.folder, names, short_side)
        except (UnicodeDecodeError, csv.Error) as error:
            raise UserError(
                f'{self.file} is not a UTF-8 list or table: {error}. In a spreadsheet, '
                'save it as "CSV UTF-8".'
            ) from error
        self._number_classes(labels)

    def _find_form(self, head: list[str], data_prefix: str | Path | None) -> _Form:
        home, stem = self.file.parent, self.file.stem
        # mmpretrain keeps meta/train.txt beside train/.
        above = home.absolute().parent
        folders = [
            home,
            above,
            *(f / n for f in (home, above) for n in (stem, 'images')),
        ]
        if data_prefix is not None:
            folders = [Path(data_prefix).expanduser()]
        forms = []
        for delimiter in '\t,;| ':
            rows = list(_rows(head, delimiter))
            if delimiter == ' ' or any(len(row) > 1 for row in rows):
                columns = range(max(map(len, rows), default=0))
                forms += [
                    _Form(delimiter, c, f, rows) for f in folders for c in columns
                ]
        if not (forms := [form for form in forms if form.example]):
            raise UserError(
                f'{self.file} names no image ({" ".join(IMAGE_SUFFIXES)}) in its first '
                f'{_HEAD} lines.'
            )
        best = max(forms, key=lambda form: (form.found, form.headed))
        if not best.found:
            raise UserError(
                f'{self.file} lists {best.example}, which is not in {folders[0]}. Put '
                'the list in the folder that its paths start at, or give whole '
                "paths. A config's data set also takes data_prefix."
            )
        rivals = {
            (form.folder / str(form.example)).resolve()
            for form in forms
            if form.found == best.found and form.column == best.column
        }
        if best.folder != folders[0] and len(rivals) > 1:
            raise UserError(
                f'{self.file} lists {best.example}, which may be '
                f'{" or ".join(sorted(map(str, rivals)))}. Put the list in the folder '
                'that its paths start at.'
            )
        return best

    def _find_labels(self, form: _Form, wanted: str | None) -> int | None:
        if form.delimiter == ' ':
            return 1
        above = [row for row in form.rows[: form.first] if ''.join(row[1:]).strip()]
        header = [cell.strip().lower() for cell in above[-1]] if above else []
        if wanted is not None:
            check_choice('column', wanted.lower(), header)
            return header.index(wanted.lower())
        if named := [header.index(name) for name in _LABEL_HEADS if name in header]:
            return named[0]
        cells = (enumerate(row) for row in form.rows[form.first :])
        filled = {n for row in cells for n, cell in row if cell.strip()} - {form.column}
        others = [n for n in filled if header[n : n + 1] not in ([''], ['id'])]
        if len(others) > 1:
            self.unlabelled_because = (
                'Several of its columns could hold the classes. Head that one "label".'
            )
        return others[0] if len(others) == 1 else None

    def _read(
        self, lines: Iterable[str], form: _Form, column: int | None, labels: array
    ) -> Iterator[str]:
        numbers, paths = self._numbers, form.column
        rows = enumerate(_rows(lines, form.delimiter), 1)
        for line, row in islice(rows, form.first, None):
            name = _name(row[paths]) if paths < len(row) else ''
            if (
                not name.lower().endswith(IMAGE_SUFFIXES)
                or '\0' in name
                or '\n' in name
            ):
                if not ''.join(row).strip():
                    continue
                if not (name and _is_file(form.folder / name)):
                    shown = form.delimiter.join(row).strip()[:80]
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
        del self._numbers
        if len(labels) < len(self.names) or not set(names) - {'', '-1'}:
            return
        if len(names) == len(labels) > _FEW:
            self.unlabelled_because = 'Each of its images has a label of its own.'
            return
        for number, name in enumerate(names):
            if _NO_CLASS.fullmatch(name):
                self.unlabelled_because = (
                    f'It gives {self.names[labels.index(number)]} the label {name!r}. '
                    'Give every image one class.'
                )
                return
        numeric = all(name.isdecimal() for name in names)
        self.classes = sorted(set(names), key=lambda n: (numeric and int(n), n))
        places = {name: place for place, name in enumerate(self.classes)}
        np.take([places[name] for name in names], labels, out=self.labels, mode='clip')
