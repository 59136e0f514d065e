"""Pair images with annotation files by name, whatever their folders are called."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from selfsup.datasets.io.decode import ALL_IMAGE_SUFFIXES
from selfsup.datasets.sources.class_names import split_role
from selfsup.datasets.sources.folder import MASK_FILE, MASK_FOLDER, is_hidden
from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import DataOptions
from selfsup.evaluation.transfer.data.layouts import Listing, listing_of
from selfsup.fileio import is_work_dir

UNSPLIT = 'all images'
_MAP_FOLDER = re.compile(
    rf'(.*[_ -])?{MASK_FOLDER.pattern}|ann_dir/|.*annot/|depths?/', re.IGNORECASE
)


def list_files(root: Path) -> Iterator[PurePosixPath]:
    """Yield the visible files below `root`, relative to it and in sorted order."""
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not (is_hidden(name) or is_work_dir(child := Path(folder, name)))
            if child.resolve() not in seen
        ]
        prefix = PurePosixPath(Path(folder).relative_to(root))
        yield from (prefix / name for name in sorted(names) if not is_hidden(name))


def is_image(file: PurePosixPath) -> bool:
    """Return whether a file has the suffix of an image."""
    return file.suffix.lower() in ALL_IMAGE_SUFFIXES


def role_of(file: PurePosixPath) -> str | None:
    """Return the split that a file's folders name, if any."""
    folders = (re.sub('annot$', '', name) for name in reversed(file.parent.parts))
    return next(filter(None, map(split_role, folders)), None)


def in_split(
    files: list[PurePosixPath], role: str, options: DataOptions
) -> tuple[str, list[PurePosixPath]]:
    """Return the name and the files of the split for the role 'train' or 'test'.

    If no folder is named like a split, all files are the training split.
    """
    if name := options.train_split if role == 'train' else options.test_split:
        return name, [file for file in files if name in file.parent.parts]
    by_role = defaultdict(list)
    for file in files:
        by_role[role_of(file)].append(file)
    if role == 'train':
        return (
            ('train', by_role['train'])
            if by_role['train']
            else (UNSPLIT, by_role[None])
        )
    return ('val', by_role['val']) if by_role['val'] else ('test', by_role['test'])


def by_name(
    root: Path,
    role: str,
    options: DataOptions,
    suffixes: Sequence[str],
    default: str | None = None,
) -> Listing | None:
    """List a split's images with the annotation files that have the same base name.

    Returns None if no image of the split has one.

    Args:
        suffixes: Those of the annotation files. If they are images too, they must be in
            a folder such as `masks`, or have a name such as `NAME_mask.png`.
        default: The default of `data.unannotated`.
    """
    images, files = [], defaultdict(list)
    for file in list_files(root):
        if (stem := _annotated_stem(file, suffixes)) is not None:
            files[stem].append(file)
        elif is_image(file) and not _is_map(file):
            images.append(file)
    split, images = in_split(images, role, options)
    pairs = {str(image): _partner(root, image, files[image.stem]) for image in images}
    if not any(pairs.values()):
        return None
    owners: dict[str, str] = {}
    for image, annotation in pairs.items():
        if annotation and owners.setdefault(annotation, image) != image:
            raise UserError(
                f'{root / annotation} could belong to {owners[annotation]} or to '
                f'{image}. Pass a folder that has each image once.'
            )
    return listing_of(root, split, pairs, options, default)


def _is_map(file: PurePosixPath) -> bool:
    in_folder = any(_MAP_FOLDER.fullmatch(f'{name}/') for name in file.parent.parts)
    return in_folder or bool(MASK_FILE.search(file.name))


def _annotated_stem(file: PurePosixPath, suffixes: Sequence[str]) -> str | None:
    """Return the base name of the image that `file` annotates, if any."""
    if file.suffix.lower() not in suffixes or (is_image(file) and not _is_map(file)):
        return None
    return MASK_FILE.sub('', file.name) if MASK_FILE.search(file.name) else file.stem


def _partner(root: Path, image: PurePosixPath, files: list[PurePosixPath]) -> str:
    """Return the one of `files` that annotates `image`, or '' if none does."""
    files = [file for file in files if role_of(file) in (None, role_of(image))]
    if (
        len(files) > 1
    ):  # The names repeat, so the paths must differ in one folder at most.
        own = image.parent.parts
        files = [f for f in files if len(set(f.parent.parts) - set(own)) <= 1] or files
        files = [f for f in files if f.parent == image.parent] or files
    if len(files) > 1:
        raise UserError(
            f'{root / image} could be annotated by {files[0]} or by {files[1]}. Pass a '
            'folder that has each annotation once.'
        )
    return str(files[0]) if files else ''
