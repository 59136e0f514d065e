"""Select subsets of a dataset: at random, stratified by class, or from a split file."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from selfsup.datasets.screening import Screened
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.subset import Subset
from selfsup.errors import UserError

Amount = int | str  # images per class, or a percentage of the dataset such as '1%'


def _shuffled(images: ImageSource, seed: object) -> tuple[np.ndarray, ...]:
    """Shuffle the dataset.

    Returns:
        Three (N,) arrays in shuffled order: the image indices, each image's position
            within its class, and the size of that class.
    """
    order = images.shuffled(np.random.default_rng(seed))  # type: ignore[arg-type]
    class_ids = images.labels[order] + 1 if images.labels.ndim == 1 else 0 * order
    sizes = np.bincount(class_ids)
    positions = np.empty_like(order)
    positions[class_ids.argsort(kind='stable')] = np.arange(len(order))
    return order, positions - (sizes.cumsum() - sizes)[class_ids], sizes[class_ids]


def draw(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Return up to `count` sorted indices, stratified by class.

    One image of every class is chosen before any class gets a second one.
    """
    order, positions, sizes = _shuffled(images, seed)
    return np.sort(order[(positions / sizes).argsort(kind='stable')[:count]])


def sample(images: ImageSource, count: int, seed: object = 0) -> ImageSource:
    """Return a stratified subset of `count` images, or `images` if it is no larger."""
    return images if len(images) <= count else Subset(images, draw(images, count, seed))


def random_subset(images: ImageSource, count: int, seed: int = 0) -> ImageSource:
    """Return a random subset of up to `count` images, ignoring classes.

    Unlike `sample`, its cost does not grow with the size of the dataset.
    """
    indices = np.random.default_rng(seed).choice(
        len(images), min(count, len(images)), False
    )
    return Subset(images, np.sort(indices))


def hold_out(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Return up to `count` sorted indices to hold out, stratified by class.

    At least one image of every class is not held out.
    """
    order, positions, sizes = _shuffled(images, seed)
    fractions = (positions + 1) / sizes
    first = fractions.argsort(kind='stable')[:count]
    return np.sort(order[first[fractions[first] < 1]])


def sample_per_class(images: ImageSource, count: int, seed: object = 0) -> np.ndarray:
    """Return `count` random indices per class, or all of a class that has fewer."""
    order, positions, _ = _shuffled(images, seed)
    return np.sort(order[positions < count])


def count_of(images: ImageSource, amount: Amount) -> int:
    """Convert `amount` to a total number of images."""
    if isinstance(amount, int) and not isinstance(amount, bool) and amount > 0:
        return amount * len(images.classes)
    if not re.fullmatch(r'\d*\.?\d+%', str(amount)) or float(str(amount)[:-1]) > 100:
        raise UserError(
            f'{amount!r} is neither a number of images per class, such as 5, nor a '
            "percentage, such as '1%'."
        )
    # Round down, to match SimCLR's 1% split of ImageNet.
    return int(round(len(images) * float(str(amount)[:-1]) / 100, 6))


def draw_labelled(images: ImageSource, amount: Amount, seed: object = 0) -> np.ndarray:
    """Return the indices of `amount` random images, covering every class."""
    count = count_of(images, amount)
    if isinstance(amount, str):
        if count < len(images.classes):
            raise UserError(
                f'{amount} of {len(images):,} training images is {count}, too few for '
                f'{len(images.classes)} classes. Use a larger percentage.'
            )
        return draw(images, count, seed)
    if images.labels.ndim == 2:
        raise UserError(
            'These images can have several classes each, so they cannot be sampled per '
            "class. Use a percentage, such as '10%'."
        )
    sizes = np.bincount(images.labels, minlength=len(images.classes))
    if sizes.min() < amount:
        raise UserError(
            f'Class {images.classes[sizes.argmin()]!r} has {sizes.min()} training '
            f'image(s), too few for {amount} of each class '
            f'({(sizes < amount).sum()} class(es) have too few). Add images, or ask '
            f'for {sizes.min()} at most.'
        )
    return sample_per_class(images, amount, seed)


class SplitFiles:
    """Looks up the images listed in split files, which have one image per line.

    A line is a file name, as in the ImageNet splits of SimCLR and MSN, or any trailing
    part of the path that identifies the image uniquely.
    """

    def __init__(self, images: ImageSource) -> None:
        # A split file may list an image that screening removed or merged as a copy.
        self.images, self._unscreened, self._index_map = (
            images,
            images,
            np.arange(len(images)),
        )
        if isinstance(images, Screened):
            self._unscreened, self._index_map = images.source, images.places
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index in range(len(self._unscreened)):
            self._by_name[self._path(index).rpartition('/')[2]].append(index)

    def _path(self, index: int) -> str:
        return unicodedata.normalize('NFC', f'/{self._unscreened.path(index)}')

    def _rows(self, file: str | Path) -> list[int]:
        """Return the sorted indices of the file's images in the unscreened dataset."""
        try:
            text = Path(file).expanduser().read_text('utf-8-sig')
        except UnicodeDecodeError as error:
            raise UserError(f'{file} is not UTF-8 text. Save it as UTF-8.') from error
        found = set()
        for number, line in enumerate(text.splitlines(), 1):
            name = unicodedata.normalize('NFC', line.strip().strip('"'))
            if name := name.replace('\\', '/').removeprefix('./'):
                found.add(self._find(name, f'Line {number} of {file}'))
        return sorted(found)

    def size_of(self, file: str | Path) -> str:
        """Describe a split's size: images per class if balanced, else 'N images'."""
        rows = self._rows(file)
        sizes = set(np.bincount(self._unscreened.labels[rows]))
        return str(sizes.pop()) if len(sizes) == 1 else f'{len(rows)} images'

    def read(self, file: str | Path) -> np.ndarray:
        """Return the sorted indices of the file's images.

        Raises:
            UserError: If the file does not cover every class.
        """
        indices = np.setdiff1d(self._index_map[self._rows(file)], [-1])
        labels = self.images.labels[indices]
        present = labels if labels.ndim == 1 else np.nonzero(labels == 1)[1]
        if missing := sorted(set(range(len(self.images.classes))) - set(present)):
            raise UserError(
                f'{file} lists no image of {len(missing)} class(es), such as '
                f'{self.images.classes[missing[0]]!r}.'
            )
        return indices

    def _find(self, name: str, where: str) -> int:
        same_name = self._by_name.get(name.rpartition('/')[2], [])
        ending = '/' + name.lstrip('/')
        matches = [index for index in same_name if self._path(index).endswith(ending)]
        if not matches:
            raise UserError(f'{where} lists {name!r}, which is not a training image.')
        if len(set(self._index_map[matches])) > 1:
            raise UserError(
                f'{where} lists {name!r}, which matches {len(matches)} images. Put '
                'the class folder before the file name.'
            )
        return matches[0]
