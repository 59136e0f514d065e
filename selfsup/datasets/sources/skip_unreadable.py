"""Images that cannot be used: finding them, naming them, and knowing when to stop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.sources.base import ImageSource
from selfsup.distributed.console import print_notes
from selfsup.distributed.host_group import gather_objects
from selfsup.errors import InvalidPixels, Unreadable, UserError, check_range
from selfsup.transforms import Preprocess

T = TypeVar('T')
ReadErrors = dict[
    int, str
]  # by the images' indices, each a sentence that names the file

_SPARE_FILES = 5  # so that a few odd files do not stop a small set
_SPARE_IN_A_CLASS = 2
MAX_UNREADABLE = 0.05


def as_unreadable(images: ImageSource, index: int, fault: Exception) -> Unreadable:
    """Return any fault of an image as one that names it."""
    if isinstance(fault, Unreadable):
        return fault
    # An OSError comes from a user's own source.
    reason = fault if isinstance(fault, InvalidPixels) else f'cannot be read: {fault}.'
    return Unreadable(f'{images.path(index)} {reason}')


def read_as(
    images: ImageSource,
    index: int,
    view: Callable[[np.ndarray], T],
    max_downscale: MaxDownscale | None = None,
) -> T:
    """Return `view` of an image, or raise `Unreadable` with its name."""
    try:
        return view(images.read_reduced(index, max_downscale))
    except (InvalidPixels, OSError) as fault:
        raise as_unreadable(images, index, fault) from fault


def read_test_view(
    images: ImageSource, index: int, preprocess: Preprocess
) -> np.ndarray:
    """Return an image's crop×crop×C test view, or raise `Unreadable` with its name."""
    return read_as(images, index, preprocess.test_view, preprocess.max_downscale)


def read_samples(
    images: ImageSource, count: int, read: Callable[[int], T]
) -> Iterator[T]:
    """Yield `read` of evenly spaced images. Only if all fail is that an error."""
    places = images.evenly_spaced(min(count, len(images)))
    faults = []
    for index in places:
        try:
            yield read(index)
        except (Unreadable, OSError) as fault:
            faults.append(fault)
    if len(faults) == len(places):
        others = f' Nor can {len(faults) - 1} other(s) be used.' * (len(faults) > 1)
        raise UserError(f'{faults[0]}{others}')


def gather_read_errors(own: ReadErrors) -> ReadErrors:
    return dict(sorted(pair for each in gather_objects(own) for pair in each.items()))


def print_skipped(faults: ReadErrors) -> None:
    print_notes(*(f'Left out: {fault}' for fault in faults.values()))


def allowed_faults(count: Any, fraction: float, spare: int = _SPARE_FILES) -> Any:
    """Return how many of `count` images may be unusable. Every verb goes by this."""
    check_range('max_unreadable', fraction, 0, 1)
    return np.minimum(
        fraction * count + spare * bool(fraction), max(fraction, 0.5) * count
    )


def check_usable(
    images: ImageSource,
    faults: ReadErrors,
    fraction: float,
    read: np.ndarray | None = None,
) -> None:
    """Stop if too many images, of the set or of any class, cannot be used.

    Args:
        read: The indices of those that were tried, if not all were.
    """
    labels = images.labels if read is None else images.labels[read]
    if not faults:
        return
    if len(faults) == len(labels):
        raise UserError(f'No image can be used. {faults[min(faults)]}')
    if len(faults) > allowed_faults(len(labels), fraction):
        _refuse(f'{len(faults):,} of {len(labels):,} images', faults[min(faults)])
    if images.classes and labels.ndim == 1:
        sizes = np.bincount(labels, minlength=len(images.classes))
        lost = np.bincount(images.labels[list(faults)], minlength=len(sizes))
        most = allowed_faults(sizes, min(1, 2 * fraction), _SPARE_IN_A_CLASS)
        for label in np.flatnonzero(lost > most)[:1]:
            example = next(v for k, v in faults.items() if images.labels[k] == label)
            name = images.classes[label]
            _refuse(
                f'{lost[label]:,} of the {sizes[label]:,} images of {name!r}', example
            )


def _refuse(which: str, example: str) -> NoReturn:
    raise UserError(
        f'{which} cannot be used, which is more than max_unreadable allows. {example}'
    )


def check_listing(images: ImageSource, fraction: float) -> list[str]:
    """Return a line on what a folder's listing skipped, or stop if it is too much."""
    if not images.skipped_files:
        return []
    kinds = [f'{count:,} {kind}' for kind, count in images.skipped_files.items()]
    listed = ', '.join(kinds[:8]) + (', ...' if len(kinds) > 8 else '')
    total = len(images) + images.unread_pictures
    if images.unread_pictures > allowed_faults(total, fraction):
        _refuse(
            f'{images.unread_pictures:,} of the {total:,} pictures',
            'Convert them to JPEG, PNG or TIFF, or set it to 1. The files that were '
            f'skipped near {images.path(0)} are {listed}.',
        )
    return [f'Skipped, as annotations or not images that we read: {listed}']


class UnreadableLimit:
    """Counts a run's distinct unusable images against a `share` of those it has met."""

    def __init__(self, size: int, share: float) -> None:
        self.size, self.share = size, share
        self._most = allowed_faults(size, share)
        self.known: set[int] = set()

    def allowed(self, drawn: int) -> float:
        return min(self._most, self.share * drawn + _SPARE_FILES)

    def note(self, faults: Mapping[int, str], drawn: int) -> list[str]:
        """Return the faults that are new, or stop if there are too many."""
        new = [fault for index, fault in faults.items() if index not in self.known]
        self.known.update(faults)
        if len(self.known) > self.allowed(drawn):
            raise UserError(
                f'{len(self.known):,} images could not be used, which is more than '
                f'train_dataloader.max_unreadable ({self.share:.0%}) allows, so the '
                f'run has stopped. The last: {new[-1]}'
            )
        return new
