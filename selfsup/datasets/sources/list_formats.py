"""Detect the format of an image list file: its delimiter, columns and base folder."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from selfsup.datasets.io.decode import ALL_IMAGE_SUFFIXES, IMAGE_SUFFIXES
from selfsup.errors import UserError, check_choice

_PATH_HEADER = re.compile(r'((image|img)s?[ _-]?)?(file[ _-]?)?(path|name|file)?s?')
_LABEL_HEADERS = (
    'class',
    'category',
    'target',
    'class_name',
    'gt_label',
    'labels',
    'tags',
)
_SPLIT_HEADERS = ('split', 'subset', 'set', 'is_valid')
_OTHER_HEADER = re.compile(
    r'|id|index|unnamed: 0|split|(sub)?set|usage|is_valid|k?fold|caption|width|height'
)
_SUFFIX_PATTERN = '|'.join(map(re.escape, ALL_IMAGE_SUFFIXES))
_PATH_AND_REST = re.compile(rf'(.*(?:{_SUFFIX_PATTERN})"?)\s+(.*)', re.IGNORECASE)
_PATH_AFTER_NEWLINE = re.compile(rf'[\r\n].*(?:{_SUFFIX_PATTERN})', re.IGNORECASE)


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split lines into cells.

    With the delimiter ' ', a line is split only at the end of the image path, so paths
    and labels may contain spaces.
    """
    if delimiter != ' ':
        reader, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        for row in reader:
            if reader.line_num > last + 1 and any(map(_PATH_AFTER_NEWLINE.search, row)):
                raise csv.Error(f'a quote in line {last + 1:,} is not closed')
            last = reader.line_num
            yield row
        return
    for line in map(str.strip, lines):
        path, _, label = line.rpartition(' ')
        if has_image_suffix(path):
            yield [path, label]
        elif not has_image_suffix(line) and (match := _PATH_AND_REST.fullmatch(line)):
            yield [part.strip('"') for part in match.groups()]
        elif path and label.isdecimal():
            yield [path, label]
        else:
            yield [line.strip('"'), '']


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in an image suffix, supported or not."""
    return name.lower().endswith(ALL_IMAGE_SUFFIXES)


def path_in_row(row: list[str], column: int) -> str:
    """Return the normalised path in one column of a row, or '' if it is missing."""
    cell = row[column] if column < len(row) else ''
    return cell.strip().replace('\\', '/').removeprefix('./')


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but return False instead of raising `OSError`."""
    try:
        return path.is_file()
    except OSError:  # An unsplit row may be too long for a file name.
        return False


@dataclass
class ListFormat:
    """The format of a list file, as detected from its first lines.

    Attributes:
        delimiter: The character that separates cells.
        rows: The first lines, split into cells.
        path_column: The index of the column with the image paths.
        folder: The folder that relative paths start from.
        first: The number of rows before the first image.
        header: The column names, from the last header row. Empty if there is none.
    """

    delimiter: str
    rows: list[list[str]]
    path_column: int
    folder: Path
    first: int
    header: list[str]

    def title(self, column: int) -> str:
        """Return the name of a column, or '' if it has none."""
        return self.header[column] if column < len(self.header) else ''

    def split_column(self) -> int | None:
        """Return the index of the column that names each image's split, if any."""
        names = [name.lower() for name in self.header]
        return next((names.index(n) for n in _SPLIT_HEADERS if n in names), None)

    def label_columns(self, wanted: str | None) -> list[int]:
        """Return the indices of the columns that could contain the labels.

        Args:
            wanted: The name of the label column, if the user gave one.
        """
        if self.delimiter == ' ':
            return [1]
        header = [name.lower() for name in self.header]
        if wanted is not None:
            check_choice('column', wanted.lower(), header)
            return [header.index(wanted.lower())]
        if 'label' in header:
            return [header.index('label')]
        if named := [header.index(name) for name in _LABEL_HEADERS if name in header]:
            return named
        cells = (enumerate(row) for row in self.rows[self.first :])
        filled = {n for row in cells for n, cell in row if cell.strip()}
        others = {n for n, name in enumerate(header) if _OTHER_HEADER.fullmatch(name)}
        return sorted(filled - others - {self.path_column})


def read_format(
    file: Path, head: list[str], data_prefix: str | Path | None, path_column: str | None
) -> ListFormat:
    """Detect the format of `file` from `head`, its first lines.

    Columns are chosen from the text alone, so missing image files cannot change them.
    """
    delimiter, rows = _detect_delimiter(file, head)
    width = max(map(len, rows))
    columns = [
        n
        for n in range(width)
        if any(has_image_suffix(path_in_row(row, n)) for row in rows)
    ]
    first = next(n for n, row in enumerate(rows) if _has_image_path(row))
    header = [name.lower() for name in _header(rows[:first])]
    if path_column is not None:
        check_choice('column', path_column.lower(), header)
        columns = [header.index(path_column.lower())]
    elif delimiter == ' ':
        columns = [0]
    elif len(columns) > 1:
        columns = _columns_with_image_header(columns, header)
    if len(columns) != 1:
        raise UserError(
            f'Several columns of {file} contain image paths. Name the one to read '
            '"image", or set path_column in the dataset config.'
        )
    names = [path_in_row(row, columns[0]) for row in rows]
    folder = _find_base_folder(file, [*filter(has_image_suffix, names)], data_prefix)
    # Earlier rows may be images with an unknown suffix.
    found = (n for n, name in enumerate(names[:first]) if is_file(folder / name))
    first = next(found, first)
    return ListFormat(delimiter, rows, columns[0], folder, first, _header(rows[:first]))


def _header(leading_rows: list[list[str]]) -> list[str]:
    """Return the last row with several cells, skipping title rows."""
    rows = [row for row in leading_rows if ''.join(row[1:]).strip()]
    return [cell.strip() for cell in rows[-1]] if rows else []


def _has_image_path(row: list[str]) -> bool:
    return any(has_image_suffix(cell.strip()) for cell in row)


def _detect_delimiter(file: Path, head: list[str]) -> tuple[str, list[list[str]]]:
    """Return the first delimiter that separates the paths, and the split rows."""
    count = sum(bool(re.search(_SUFFIX_PATTERN, line, re.IGNORECASE)) for line in head)
    for delimiter in '\t,;| ':
        rows = list(split_rows(head, delimiter))
        image_rows = [row for row in rows if _has_image_path(row)]
        # Require only half: a name may contain a comma, and a row may have no label.
        split_count = sum(len(row) > 1 for row in image_rows)
        if split_count and (2 * split_count > count or delimiter == ' '):
            return delimiter, rows
    raise UserError(
        f'{file} lists no image ({" ".join(IMAGE_SUFFIXES)}) in its first '
        f'{len(head)} lines.'
    )


def _columns_with_image_header(columns: list[int], header: list[str]) -> list[int]:
    """Return those of `columns` whose header suggests image paths."""
    headers = {n: header[n] for n in columns if n < len(header) and header[n]}
    images = [n for n, name in headers.items() if _PATH_HEADER.fullmatch(name)]
    # Prefer `path` to `filename`: if both exist, they refer to the same file.
    paths = [n for n in images if 'path' in headers[n]]
    return paths if len(paths) == 1 else images


def _find_base_folder(
    file: Path, names: list[str], data_prefix: str | Path | None
) -> Path:
    """Return the folder that the listed paths are relative to.

    This is `data_prefix` if it is given. Otherwise it is the folder of the list if the
    files are there, or else the only nearby folder that has them.
    """
    default, parent = file.parent, file.parent.absolute().parent
    # mmpretrain keeps meta/train.txt next to train/.
    nearby = [
        parent,
        *(f / n for f in (default, parent) for n in (file.stem, 'images')),
    ]
    if data_prefix is not None:
        default, nearby = Path(data_prefix).expanduser(), []
    if any(is_file(default / name) for name in names):
        return default
    matches = {
        folder.resolve(): folder
        for folder in reversed(nearby)
        if any(is_file(folder / name) for name in names)
    }
    if len(matches) == 1:
        return matches.popitem()[1]
    example = names[0] if names else 'no image in that column'
    problem = f'is not in {default}'
    if matches:
        problem = (
            f'could be {" or ".join(sorted(str(each / example) for each in matches))}'
        )
    raise UserError(
        f'{file} lists {example}, which {problem}. Put the list in the folder that its '
        'paths are relative to, use absolute paths, or set data_prefix in the dataset '
        'config.'
    )
