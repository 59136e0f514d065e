"""Choosing some of a set's images: by seed, in each class alike, or from a file."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from selfsup.datasets.screening import Screened
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.errors import UserError

Amount = int | str  # images of each class, or a share of all such as '1%'


def _shuffled(images: ImageSource, seed: object) -> tuple[np.ndarray, ...]:
    """Return a shuffle, with each image's place in its class and that class's size."""
    order = images.shuffled(np.random.default_rng(seed))  # type: ignore[arg-type]
    kinds = images.labels[order] + 1 if images.labels.ndim == 1 else 0 * order
    sizes = np.bincount(kinds)
    places = np.empty_like(order)
    places[kinds.argsort(kind='stable')] = np.arange(len(order))
    return order, places - (sizes.cumsum() - sizes)[kinds], sizes[kinds]


def draw(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Pick up to `count` indices in the classes' proportions, one of each first."""
    order, places, sizes = _shuffled(images, seed)
    return np.sort(order[(places / sizes).argsort(kind='stable')[:count]])


def sample(images: ImageSource, count: int, seed: object = 0) -> ImageSource:
    """Return `images`, or a seeded `count` of them if there are more."""
    return images if len(images) <= count else Subset(images, draw(images, count, seed))


def any_sample(images: ImageSource, count: int, seed: int = 0) -> ImageSource:
    """The same with no regard to classes, at a cost that does not grow with the set."""
    chosen = np.random.default_rng(seed).choice(
        len(images), min(count, len(images)), False
    )
    return Subset(images, np.sort(chosen))


def hold_out(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Pick up to `count` indices in the classes' proportions, leaving one of each."""
    order, places, sizes = _shuffled(images, seed)
    turns = (places + 1) / sizes
    first = turns.argsort(kind='stable')[:count]
    return np.sort(order[first[turns[first] < 1]])


def at_most(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Pick `count` indices of each class, or all of a class that has fewer."""
    order, places, _ = _shuffled(images, seed)
    return np.sort(order[places < count])


def count_of(images: ImageSource, amount: Amount) -> int:
    """Return the number of images that `amount` stands for."""
    if isinstance(amount, int) and not isinstance(amount, bool) and amount > 0:
        return amount * len(images.classes)
    if not re.fullmatch(r'\d*\.?\d+%', str(amount)) or float(str(amount)[:-1]) > 100:
        raise UserError(
            f"{amount!r} is neither images per class, as in 5, nor a share, as in '1%'."
        )
    # Rounded down, as SimCLR's 1% of ImageNet is.
    return int(round(len(images) * float(str(amount)[:-1]) / 100, 6))


def draw_labelled(images: ImageSource, amount: Amount, seed: object = 0) -> np.ndarray:
    """Return the indices of `amount` images, with every class among them."""
    count = count_of(images, amount)
    if isinstance(amount, str):
        if count < len(images.classes):
            raise UserError(
                f'{amount} of {len(images):,} training images is {count}, too few for '
                f'{len(images.classes)} classes. Ask for a larger share.'
            )
        return draw(images, count, seed)
    if images.labels.ndim == 2:
        raise UserError("These images show several classes. Ask for a share: '10%'.")
    sizes = np.bincount(images.labels, minlength=len(images.classes))
    if sizes.min() < amount:
        raise UserError(
            f'Class {images.classes[sizes.argmin()]!r} has {sizes.min()} training '
            f'image(s), too few for {amount} of each class '
            f'({(sizes < amount).sum()} class(es) in all). Add images, or ask for '
            f'{sizes.min()} at most.'
        )
    return at_most(images, amount, seed)


class SplitFiles:
    """Finds the images that files name, one on each line.

    A line is a file's name, as in SimCLR's and MSN's ImageNet splits, or as much of the
    end of its path as tells it from the others.
    """

    def __init__(self, images: ImageSource) -> None:
        # A file may name an image that is left out, or that another stands for.
        self.images, self._listed, self._places = images, images, np.arange(len(images))
        if isinstance(images, Screened):
            self._listed, self._places = images.source, images.places
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index in range(len(self._listed)):
            self._by_name[self._path(index).rpartition('/')[2]].append(index)

    def _path(self, index: int) -> str:
        return unicodedata.normalize('NFC', f'/{self._listed.path(index)}')

    def _rows(self, file: str | Path) -> list[int]:
        try:
            text = Path(file).expanduser().read_text('utf-8-sig')
        except UnicodeDecodeError as error:
            raise UserError(f'{file} is not UTF-8 text. Save it as that.') from error
        found = set()
        for number, line in enumerate(text.splitlines(), 1):
            name = unicodedata.normalize('NFC', line.strip().strip('"'))
            if name := name.replace('\\', '/').removeprefix('./'):
                found.add(self._find(name, f'Line {number} of {file}'))
        return sorted(found)

    def size_of(self, file: str | Path) -> str:
        """Return its images for each class if all have as many, or else in all."""
        rows = self._rows(file)
        sizes = set(np.bincount(self._listed.labels[rows]))
        return str(sizes.pop()) if len(sizes) == 1 else f'{len(rows)} images'

    def read(self, file: str | Path) -> np.ndarray:
        indices = np.setdiff1d(self._places[self._rows(file)], [-1])
        labels = self.images.labels[indices]
        shown = labels if labels.ndim == 1 else np.nonzero(labels == 1)[1]
        if missing := sorted(set(range(len(self.images.classes))) - set(shown)):
            raise UserError(
                f'{file} names no image of {len(missing)} class(es), such as '
                f'{self.images.classes[missing[0]]!r}.'
            )
        return indices

    def _find(self, name: str, where: str) -> int:
        alike = self._by_name.get(name.rpartition('/')[2], [])
        ending = '/' + name.lstrip('/')
        matches = [index for index in alike if self._path(index).endswith(ending)]
        if not matches:
            raise UserError(f'{where} names {name!r}, which is no training image.')
        if len(set(self._places[matches])) > 1:
            raise UserError(
                f'{where} names {name!r}, which fits {len(matches)} images. Put the '
                "class's folder before it."
            )
        return matches[0]
