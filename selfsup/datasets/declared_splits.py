"""Open the training and validation splits that one data path holds."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from selfsup.datasets.sources.archive_paths import find_archives
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.class_names import split_role, splits_among
from selfsup.datasets.sources.concat import ConcatDataset
from selfsup.datasets.sources.folder import is_hidden
from selfsup.datasets.sources.in_memory import is_source_list
from selfsup.datasets.sources.lists import LIST_SUFFIXES
from selfsup.datasets.sources.subset import Subset
from selfsup.errors import UserError
from selfsup.fileio import is_work_dir


class Split(NamedTuple):
    """Images, and the path or description by which messages name them."""

    images: ImageSource
    where: Any


def open_declared_splits(data: Any) -> tuple[Split, Split | None]:
    """Return the training split of `data`, and its labelled validation or test split.

    Splits are subfolders, list files or archives that are named like splits, folders in
    an archive, or a table's `split` column. Without any, all images are the first
    result. Call it on all ranks.
    """
    if is_source_list(data):
        trains, vals = zip(*map(open_declared_splits, data), strict=True)
        present = [each for each in vals if each]
        return _joined(list(trains)), _joined(present) if present else None
    if not (roots := _split_entries(data)):
        whole = open_dataset(data)
        rows = getattr(whole, 'split_rows', {})
        if None in rows and len(rows) > 1:
            raise UserError(
                f'In {data}, the split of {whole.path(rows[None][0])} is not train, '
                'val or test. Fix or remove that row.'
            )
        if 'train' in rows:
            parts = {
                role: Split(Subset(whole, indices), f'the {role} rows of {data}')
                for role, indices in rows.items()
            }
            return parts['train'], parts.get('val') or parts.get('test')
        if 'train' not in (packed := getattr(whole, 'splits', {})):
            return Split(whole, data), None
        kind = type(whole).__name__
        roots = {role: [dict(type=kind, root=root)] for role, root in packed.items()}

    def opened(*roles: str) -> Iterator[Split]:
        for role in roles:
            for root in roots.get(role, ()):
                where = root if isinstance(root, str) else f'the {role} split of {data}'
                yield Split(open_dataset(root), where)

    candidates = opened('train')
    train = next(candidates)
    if not train.images.classes:  # Its labels may be in a list next to it.
        train = next((each for each in candidates if each.images.classes), train)
    return train, next((x for x in opened('val', 'test') if x.images.classes), None)


def _joined(splits: list[Split]) -> Split:
    images, places = zip(*splits, strict=True)
    return Split(ConcatDataset(images), ' + '.join(map(str, places)))


def _split_entries(data: Any) -> dict[str, list[Any]]:
    """Return a folder's subfolder and list file for each role, if it has splits."""
    if not isinstance(data, str | Path):
        return {}
    if not (root := Path(data).expanduser()).is_dir() or find_archives(root)[0]:
        return {}
    entries = [each for each in sorted(root.iterdir()) if not is_hidden(each.name)]
    folders = {x.name: x for x in entries if x.is_dir() and not is_work_dir(x)}
    lists = {x.stem: x for x in entries if x.suffix.lower() in LIST_SUFFIXES}
    found: dict[str, list[Any]] = defaultdict(list)
    for named in (folders, lists):
        # A class may be called train, so one such folder among others is no split.
        names = (
            list(named) if named is lists or len(named) == 1 else splits_among(named)
        )
        for role in ('train', 'val', 'test'):
            matches = [name for name in names if split_role(name) == role]
            matches = [name for name in matches if name.lower() == role] or matches
            if len(matches) > 1:
                raise UserError(
                    f'{" and ".join(matches)} in {root} could each be the {role} '
                    'split. Pass the splits as --data and --val-data.'
                )
            found[role] += [str(named[name]) for name in matches]
    return found if found['train'] else {}
