"""Find the images and annotation files of a split, in each supported layout."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from selfsup.datasets import ImageFolder
from selfsup.datasets.sources.class_names import TEST_NAMES, TRAIN_NAMES, VAL_NAMES
from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import DataOptions

# The default split names. Each tuple is in order of preference.
TRAIN_SPLIT = TRAIN_NAMES[0]
TRAINVAL_SPLIT = 'trainval'
_TEST_SPLIT = TEST_NAMES[0]
_SCORED_SPLITS = (*VAL_NAMES, _TEST_SPLIT)
_VOC_TRAIN_SPLITS = ('train_aug', 'trainaug', TRAIN_SPLIT)


class Listing(NamedTuple):
    """A split's name, and its image and annotation paths relative to the data root.

    An image without objects may have '' as its annotation.
    """

    split: str
    images: list[str]
    annotations: list[str]
    remarks: Sequence[str] = ()


def split_names(role: str, options: DataOptions) -> tuple[str, ...]:
    """Return the split names to try for the role 'train' or 'test', best first."""
    if role == 'train':
        return (options.train_split or TRAIN_SPLIT,)
    return (options.test_split,) if options.test_split else _SCORED_SPLITS


def read_lines(file: Path) -> list[str]:
    """Return the stripped, non-empty lines of a UTF-8 text file."""
    try:
        return [
            line.strip()
            for line in file.read_text('utf-8-sig').splitlines()
            if line.strip()
        ]
    except UnicodeDecodeError as error:
        raise UserError(f'{file} is not UTF-8 text. Save it as UTF-8.') from error


def _by_stem(root: Path, files: Iterable[str], folder: Path) -> dict[str, str]:
    """Map each path within `folder`, without suffix, to its path within `root`."""
    found: dict[str, str] = {}
    for file in files:
        stem = os.path.splitext(os.path.relpath(file, folder))[0]  # noqa: PTH122
        if found.setdefault(stem, name := os.path.relpath(file, root)) != name:
            raise UserError(
                f'{root / found[stem]} and {file} differ only in their suffix. Keep '
                'one of them.'
            )
    return found


def _images(root: Path, folder: Path) -> dict[str, str]:
    images = ImageFolder(folder)
    return _by_stem(root, map(images.path, range(len(images))), folder)


def _annotations(root: Path, folder: Path, suffixes: Sequence[str]) -> dict[str, str]:
    files = (p for p in folder.rglob('[!.]*') if p.suffix.lower() in suffixes)
    return _by_stem(root, map(str, files), folder)


def _find(stems: Iterable[str], files: dict[str, str], folder: Path) -> list[str]:
    try:
        return [files[stem] for stem in stems]
    except KeyError as stem:
        raise UserError(f'{folder} has no file for {stem}.') from stem


def listing_of(
    root: Path,
    split: str,
    pairs: Mapping[str, str],
    options: DataOptions,
    default: str | None = None,
) -> Listing:
    """Apply `data.unannotated` to images and their annotation files, or '' for none."""
    missing = [image for image, file in pairs.items() if not file]
    if not missing:
        return Listing(split, list(pairs), list(pairs.values()))
    problem = (
        f'{len(missing):,} of the {len(pairs):,} images of {split} in {root} have no '
        f'annotation file, such as {missing[0]}.'
    )
    if len(missing) == len(pairs):
        raise UserError(problem)
    if not (how := options.unannotated or default):
        options.reject(
            UserError(
                f'{problem} Set data.unannotated=empty if they have no objects, or '
                'data.unannotated=skip to leave them out.'
            )
        )
    if how == 'empty':
        remark = f'{problem} They count as images without objects.'
        return Listing(split, list(pairs), list(pairs.values()), [remark])
    kept = {image: file for image, file in pairs.items() if file}
    remarks = [f'{problem} They are left out.'] if how else []
    return Listing(split, list(kept), list(kept.values()), remarks)


def _child(folder: Path, *names: str) -> Path:
    """Return `folder / names`, in whatever letter case those exist."""
    for name in names:
        if not (folder / name).exists() and folder.is_dir():
            name = next(
                (x.name for x in folder.iterdir() if x.name.lower() == name.lower()),
                name,
            )
        folder = folder / name
    return folder


def paired(
    root: Path, role: str, options: DataOptions, suffixes: Sequence[str]
) -> Listing | None:
    """List `images/SPLIT/NAME.*` with the matching `annotations/SPLIT/NAME.*`.

    Returns None if `root` has no such split. Only annotation files with one of
    `suffixes` are used.
    """
    for split in split_names(role, options):
        image_dir, annotation_dir = (
            root / 'images' / split,
            root / 'annotations' / split,
        )
        if image_dir.is_dir() and (
            files := _annotations(root, annotation_dir, suffixes)
        ):
            images = _images(root, image_dir)
            pairs = {image: files.get(stem, '') for stem, image in images.items()}
            return listing_of(root, split, pairs, options)
    return None


def cityscapes(root: Path, role: str, options: DataOptions) -> Listing | None:
    """List a Cityscapes split with its fine labels, or return None if it is absent."""
    split = split_names(role, options)[0]
    if not (folder := root / 'leftImg8bit' / split).is_dir():
        return None
    images, fine = _images(root, folder), root / 'gtFine' / split
    stems = (stem.replace('_leftImg8bit', '_gtFine_labelIds') for stem in images)
    maps = _find(stems, _annotations(root, fine, ['.png']), fine)
    return Listing(split, list(images.values()), maps)


def voc(root: Path, role: str, options: DataOptions, boxes: bool) -> Listing | None:
    """List a split of a Pascal VOC folder, or of some years of a VOCdevkit.

    Returns None if `root` has no such split.

    Args:
        boxes: List the detection XML files instead of the segmentation maps.
    """
    year_dirs = sorted(root.glob('VOC[0-9][0-9][0-9][0-9]'))
    if year_dirs and options.years:
        year_dirs = [root / f'VOC{year}' for year in options.years]
    if absent := [year_dir for year_dir in year_dirs if not year_dir.is_dir()]:
        raise UserError(f'{absent[0]} does not exist. Add it, or set data.years.')
    year_dirs = year_dirs or [root]
    lists = 'ImageSets', 'Main' if boxes else 'Segmentation'

    def first_existing(year_dir: Path, names: Iterable[str]) -> str | None:
        return next(
            (n for n in names if _child(year_dir, *lists, f'{n}.txt').is_file()), None
        )

    # The standard detection protocol scores the test split, so it can train on val too.
    test_names = split_names('test', options)
    if boxes and not options.test_split:
        test_names = (_TEST_SPLIT, *test_names)
    scored = first_existing(year_dirs[0], test_names)
    if options.train_split:
        train_names = [options.train_split]
    elif scored in (_TEST_SPLIT, None):
        train_names = [TRAINVAL_SPLIT, *_VOC_TRAIN_SPLITS]
    else:
        train_names = list(_VOC_TRAIN_SPLITS)
    listing = Listing('', [], [])
    for year_dir in year_dirs if role == 'train' else year_dirs[:1]:
        split = first_existing(year_dir, train_names) if role == 'train' else scored
        if not split:
            if year_dir == year_dirs[0]:
                return None
            raise UserError(
                f'{_child(year_dir, *lists)} has no {train_names[0]}.txt. Set '
                'data.years.'
            )
        folder = _child(year_dir, 'Annotations' if boxes else 'SegmentationClass')
        if not boxes and 'aug' in split:
            folder = _child(year_dir, 'SegmentationClassAug')
        if not (image_dir := _child(year_dir, 'JPEGImages')).is_dir():
            image_dir = _child(year_dir, 'images')
        images = _images(root, image_dir)
        lines = (
            line.replace('\\', '/')
            for line in read_lines(_child(year_dir, *lists, f'{split}.txt'))
        )
        # A line is an image name, or a file path as in the augmented list.
        stems = [
            n if n in images else Path(n.split()[0]).stem for n in dict.fromkeys(lines)
        ]
        listing.images.extend(_find(stems, images, image_dir))
        files = _annotations(root, folder, ['.xml' if boxes else '.png'])
        listing.annotations.extend(_find(stems, files, folder))
        name = os.path.relpath(year_dir / split, root)
        listing = listing._replace(
            split=f'{listing.split} + {name}'.removeprefix(' + ')
        )
    return listing
