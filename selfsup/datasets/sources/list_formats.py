"""How a list file is laid out: its delimiter, its columns, and where paths start."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from selfsup.datasets.io.decode import IMAGE_SUFFIXES, PICTURE_SUFFIXES
from selfsup.errors import UserError, check_choice

_PATH_HEAD = re.compile(r'((image|img)s?[ _-]?)?(file[ _-]?)?(path|name|file)?s?')
_LABEL_HEADS = ('class', 'category', 'target', 'class_name', 'gt_label', 'labels')
_OTHER_HEAD = re.compile(
    r'|id|index|unnamed: 0|split|(sub)?set|usage|is_valid|k?fold|caption|width|height'
)
_ENDING = '|'.join(map(re.escape, PICTURE_SUFFIXES))
_PATH_AND_REST = re.compile(rf'(.*(?:{_ENDING})"?)\s+(.*)', re.IGNORECASE)
_LATER_PATH = re.compile(rf'[\r\n].*(?:{_ENDING})', re.IGNORECASE)


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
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
        if is_picture(path):
            yield [path, label]
        elif not is_picture(line) and (match := _PATH_AND_REST.fullmatch(line)):
            yield [part.strip('"') for part in match.groups()]
        elif path and label.isdecimal():
            yield [path, label]
        else:
            yield [line.strip('"'), '']


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def path_in(row: list[str], column: int) -> str:
    cell = row[column] if column < len(row) else ''
    return cell.strip().replace('\\', '/').removeprefix('./')


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A whole row may be too long for a name.
        return False


@dataclass
class ListFormat:
    """The layout that a list's first lines show.

    Attributes:
        first: The number of rows above the first image.
        header: The last of those, in lower case, or none.
    """

    delimiter: str
    rows: list[list[str]]
    path_column: int
    folder: Path
    first: int
    header: list[str]

    def label_columns(self, wanted: str | None) -> list[int]:
        """List the columns that may hold the classes. Only one is an answer."""
        if self.delimiter == ' ':
            return [1]
        header = self.header
        if wanted is not None:
            check_choice('column', wanted.lower(), header)
            return [header.index(wanted.lower())]
        if 'label' in header:
            return [header.index('label')]
        if named := [header.index(name) for name in _LABEL_HEADS if name in header]:
            return named
        cells = (enumerate(row) for row in self.rows[self.first :])
        filled = {n for row in cells for n, cell in row if cell.strip()}
        others = {n for n, name in enumerate(header) if _OTHER_HEAD.fullmatch(name)}
        return sorted(filled - others - {self.path_column})


def read_format(
    file: Path, head: list[str], data_prefix: str | Path | None, path_column: str | None
) -> ListFormat:
    """Decide by the text of `head`. Files that are missing cannot change a column."""
    delimiter, rows = _split(file, head)
    width = max(map(len, rows))
    columns = [
        n for n in range(width) if any(is_picture(path_in(row, n)) for row in rows)
    ]
    first = next(n for n, row in enumerate(rows) if _names_picture(row))
    header = _header(rows[:first])
    if path_column is not None:
        check_choice('column', path_column.lower(), header)
        columns = [header.index(path_column.lower())]
    elif delimiter == ' ':
        columns = [0]
    elif len(columns) > 1:
        columns = _headed_as_images(columns, header)
    if len(columns) != 1:
        raise UserError(
            f'Several columns of {file} name image files. Head the one to read "image".'
            " A config's data set also takes path_column."
        )
    names = [path_in(row, columns[0]) for row in rows]
    folder = _start_of_paths(file, [*filter(is_picture, names)], data_prefix)
    # An image may have any suffix.
    found = (n for n, name in enumerate(names[:first]) if is_file(folder / name))
    first = next(found, first)
    return ListFormat(delimiter, rows, columns[0], folder, first, _header(rows[:first]))


def _header(above: list[list[str]]) -> list[str]:
    """Return the last row with several cells, in lower case. A title has only one."""
    rows = [row for row in above if ''.join(row[1:]).strip()]
    return [cell.strip().lower() for cell in rows[-1]] if rows else []


def _names_picture(row: list[str]) -> bool:
    return any(is_picture(cell.strip()) for cell in row)


def _split(file: Path, head: list[str]) -> tuple[str, list[list[str]]]:
    """Take the first delimiter that cuts a path out of each row that has one."""
    count = sum(bool(re.search(_ENDING, line, re.IGNORECASE)) for line in head)
    for delimiter in '\t,;| ':
        rows = list(split_rows(head, delimiter))
        named = [row for row in rows if _names_picture(row)]
        # Half, since a comma may be part of a name, and a row may lack its label.
        cut = sum(len(row) > 1 for row in named)
        if cut and (2 * cut > count or delimiter == ' '):
            return delimiter, rows
    raise UserError(
        f'{file} names no image ({" ".join(IMAGE_SUFFIXES)}) in its first '
        f'{len(head)} lines.'
    )


def _headed_as_images(columns: list[int], header: list[str]) -> list[int]:
    heads = {n: header[n] for n in columns if n < len(header) and header[n]}
    images = [n for n, name in heads.items() if _PATH_HEAD.fullmatch(name)]
    # Beside `path`, a column `filename` names the same file.
    paths = [n for n in images if 'path' in heads[n]]
    return paths if len(paths) == 1 else images


def _start_of_paths(
    file: Path, names: list[str], data_prefix: str | Path | None
) -> Path:
    """Return the list's own folder if it has the files, or else the one nearby."""
    home, above = file.parent, file.parent.absolute().parent
    # mmpretrain keeps meta/train.txt beside train/.
    nearby = [above, *(f / n for f in (home, above) for n in (file.stem, 'images'))]
    if data_prefix is not None:
        home, nearby = Path(data_prefix).expanduser(), []
    if any(is_file(home / name) for name in names):
        return home
    holding = {
        folder.resolve(): folder
        for folder in reversed(nearby)
        if any(is_file(folder / name) for name in names)
    }
    if len(holding) == 1:
        return holding.popitem()[1]
    example = names[0] if names else 'no image in that column'
    place = f'is not in {home}'
    if holding:
        place = f'may be {" or ".join(sorted(str(each / example) for each in holding))}'
    raise UserError(
        f'{file} lists {example}, which {place}. Put the list in the folder that its '
        "paths start at, or give whole paths. A config's data set also takes "
        'data_prefix.'
    )
