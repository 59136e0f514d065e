"""Finding a split's images and their annotation files."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from selfsup.datasets import ImageFolder
from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import DataOptions

_SCORED = ('val', 'valid', 'validation', 'test')


class Listing(NamedTuple):
    """A split's name, and its images and annotation files, below the data folder."""

    split: str
    images: list[str]
    annotations: list[str]


def split_names(role: str, options: DataOptions) -> tuple[str, ...]:
    """List the names that the 'train' or the 'test' split may have, likeliest first."""
    given = options.train_split if role == 'train' else options.test_split
    return (given,) if given else ('train',) if role == 'train' else _SCORED


def read_lines(file: Path) -> list[str]:
    try:
        return [
            line.strip()
            for line in file.read_text('utf-8-sig').splitlines()
            if line.strip()
        ]
    except UnicodeDecodeError as error:
        raise UserError(f'{file} is not UTF-8 text. Save it as that.') from error


def _by_stem(root: Path, files: Iterable[str], folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for file in files:
        stem = os.path.splitext(os.path.relpath(file, folder))[0]  # noqa: PTH122
        if found.setdefault(stem, name := os.path.relpath(file, root)) != name:
            raise UserError(f'{root / found[stem]} and {file} have one name. Keep one.')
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


def paired(
    root: Path, role: str, options: DataOptions, suffixes: Sequence[str]
) -> Listing | None:
    """List `images/SPLIT/NAME.*`, each with `annotations/SPLIT/NAME.*`."""
    for split in split_names(role, options):
        ours, theirs = root / 'images' / split, root / 'annotations' / split
        if ours.is_dir() and (files := _annotations(root, theirs, suffixes)):
            images = _images(root, ours)
            return Listing(split, list(images.values()), _find(images, files, theirs))
    return None


def cityscapes(root: Path, role: str, options: DataOptions) -> Listing | None:
    split = split_names(role, options)[0]
    if not (folder := root / 'leftImg8bit' / split).is_dir():
        return None
    images, fine = _images(root, folder), root / 'gtFine' / split
    stems = (stem.replace('_leftImg8bit', '_gtFine_labelIds') for stem in images)
    maps = _find(stems, _annotations(root, fine, ['.png']), fine)
    return Listing(split, list(images.values()), maps)


def voc(root: Path, role: str, options: DataOptions, boxes: bool) -> Listing | None:
    """List a Pascal VOC folder, or some years of a VOCdevkit."""
    homes = sorted(root.glob('VOC[0-9][0-9][0-9][0-9]'))
    if homes and options.years:
        homes = [root / f'VOC{year}' for year in options.years]
    if absent := [home for home in homes if not home.is_dir()]:
        raise UserError(f'There is no {absent[0]}. Add it, or set data.years.')
    homes = homes or [root]
    lists = Path('ImageSets', 'Main' if boxes else 'Segmentation')

    def first(home: Path, names: Iterable[str]) -> str | None:
        return next((n for n in names if (home / lists / f'{n}.txt').is_file()), None)

    # The boxes' protocol scores test, and so may learn from val too.
    tests = boxes and not options.test_split
    scored = first(homes[0], ('test',) * tests + split_names('test', options))
    usual = ('trainval',) * (scored == 'test') + ('train_aug', 'trainaug', 'train')
    learned = [options.train_split] if options.train_split else usual
    listing = Listing('', [], [])
    for home in homes if role == 'train' else homes[:1]:
        if not (split := first(home, learned) if role == 'train' else scored):
            if home == homes[0]:
                return None
            raise UserError(f'{home / lists} has no {learned[0]}.txt. Set data.years.')
        folder = home / ('Annotations' if boxes else 'SegmentationClass')
        if not boxes and 'aug' in split:
            folder = home / 'SegmentationClassAug'
        images = _images(root, home / 'JPEGImages')
        lines = (
            line.replace('\\', '/')
            for line in read_lines(home / lists / f'{split}.txt')
        )
        # A line may be a file's name, or its path, as in the augmented list.
        stems = [
            n if n in images else Path(n.split()[0]).stem for n in dict.fromkeys(lines)
        ]
        listing.images.extend(_find(stems, images, home / 'JPEGImages'))
        files = _annotations(root, folder, ['.xml' if boxes else '.png'])
        listing.annotations.extend(_find(stems, files, folder))
        name = os.path.relpath(home / split, root)
        listing = listing._replace(
            split=f'{listing.split} + {name}'.removeprefix(' + ')
        )
    return listing
