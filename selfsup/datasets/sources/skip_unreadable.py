"""Report and skip unusable images, and stop if there are too many."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from selfsup.datasets.io.decode import MaxDownscale
from selfsup.datasets.io.optional_formats import extra_for, install_advice, is_installed
from selfsup.datasets.sources.base import ImageSource
from selfsup.distributed.console import print_notes
from selfsup.distributed.host_group import gather_objects
from selfsup.errors import InvalidPixels, Unreadable, UserError, check_range
from selfsup.transforms import Preprocess

# Maps an image index to an error message that includes the file's path.
ReadErrors = dict[int, str]

# Allowed on top of the fraction, so that a few bad files do not stop a small dataset.
_SPARE_FILES = 5
_SPARE_FILES_PER_CLASS = 2
MAX_UNREADABLE = 0.05


def as_unreadable(images: ImageSource, index: int, error: Exception) -> Unreadable:
    """Convert an error from reading an image to an `Unreadable` with its path."""
    if isinstance(error, Unreadable):
        return error
    # Only a custom dataset raises a plain OSError.
    reason = error if isinstance(error, InvalidPixels) else f'cannot be read: {error}.'
    return Unreadable(f'{images.path(index)} {reason}')


def read_as[T](
    images: ImageSource,
    index: int,
    view: Callable[[np.ndarray], T],
    max_downscale: MaxDownscale | None = None,
) -> T:
    """Read an image and apply `view` to it, or raise `Unreadable` with its path."""
    try:
        return view(images.read_reduced(index, max_downscale))
    except (InvalidPixels, OSError) as error:
        raise as_unreadable(images, index, error) from error


def read_test_view(
    images: ImageSource, index: int, preprocess: Preprocess
) -> np.ndarray:
    """Return an image's crop×crop×C test view, or raise `Unreadable` with its path."""
    return read_as(images, index, preprocess.test_view, preprocess.max_downscale)


def read_samples[T](
    images: ImageSource, count: int, read: Callable[[int], T]
) -> Iterator[T]:
    """Yield `read(index)` for up to `count` evenly spaced images.

    Unreadable images are skipped. `UserError` is raised only if all of them fail.
    """
    indices = images.evenly_spaced(min(count, len(images)))
    errors = []
    for index in indices:
        try:
            yield read(index)
        except (Unreadable, OSError) as error:
            errors.append(error)
    if len(errors) == len(indices):
        message = str(errors[0])
        if len(errors) > 1:
            message += f' {len(errors) - 1} other image(s) cannot be used either.'
        raise UserError(message)


def gather_read_errors(own: ReadErrors) -> ReadErrors:
    """Merge the read errors of all ranks, sorted by index. Call on all ranks."""
    return dict(sorted(pair for each in gather_objects(own) for pair in each.items()))


def print_skipped(errors: ReadErrors) -> None:
    """Print a note for each image that was skipped."""
    print_notes(*(f'Left out: {error}' for error in errors.values()))


def max_read_errors(count: Any, fraction: float, spare: int = _SPARE_FILES) -> Any:
    """Return how many of `count` images may be unusable. All commands use this limit.

    The limit is `fraction` of the images plus `spare`, capped at half of the images or
    at `fraction` if that is larger. A `fraction` of 0 allows none. `count` may be an
    array.
    """
    check_range('max_unreadable', fraction, 0, 1)
    extra = spare if fraction else 0
    return np.minimum(fraction * count + extra, max(fraction, 0.5) * count)


def check_usable(
    images: ImageSource,
    errors: ReadErrors,
    fraction: float,
    read: np.ndarray | None = None,
) -> None:
    """Raise `UserError` if too many images are unusable, overall or in any class.

    Args:
        errors: The errors of the unusable images.
        fraction: The value of `max_unreadable`. A single class may lose twice this.
        read: The indices of the images that were read, if not all were.
    """
    labels = images.labels if read is None else images.labels[read]
    if not errors:
        return
    if len(errors) == len(labels):
        raise UserError(f'No image can be used. {errors[min(errors)]}')
    if len(errors) > max_read_errors(len(labels), fraction):
        _raise_too_many(
            f'{len(errors):,} of {len(labels):,} images', errors[min(errors)]
        )
    if images.classes and labels.ndim == 1:
        sizes = np.bincount(labels, minlength=len(images.classes))
        unusable = np.bincount(images.labels[list(errors)], minlength=len(sizes))
        limits = max_read_errors(sizes, min(1, 2 * fraction), _SPARE_FILES_PER_CLASS)
        over_limit = np.flatnonzero(unusable > limits)
        if len(over_limit):
            label = over_limit[0]
            example = next(v for k, v in errors.items() if images.labels[k] == label)
            name = images.classes[label]
            _raise_too_many(
                f'{unusable[label]:,} of the {sizes[label]:,} images of {name!r}',
                example,
            )


def _raise_too_many(which: str, example: str) -> NoReturn:
    raise UserError(
        f'{which} cannot be used, which is more than max_unreadable allows. {example}'
    )


def advice_on_extras(suffixes: Iterable[str]) -> str:
    """Return a space and a sentence for each missing extra that would read them."""
    extras = sorted(set(filter(None, map(extra_for, suffixes))))
    return ''.join(f' {install_advice(e)}' for e in extras if not is_installed(e))


def check_listing(images: ImageSource, fraction: float) -> list[str]:
    """Return a log line about the files that a folder listing skipped, if any.

    Raises:
        UserError: If more than `fraction` of the images have an unsupported format.
    """
    if not images.skipped_files:
        return []
    kinds = [f'{count:,} {kind}' for kind, count in images.skipped_files.items()]
    listed = ', '.join(kinds[:8]) + (', ...' if len(kinds) > 8 else '')
    advice = advice_on_extras(images.skipped_files)
    total = len(images) + images.unsupported_images
    if images.unsupported_images > max_read_errors(total, fraction):
        _raise_too_many(
            f'{images.unsupported_images:,} of the {total:,} images',
            'Convert them to JPEG, PNG or TIFF, or set max_unreadable to 1. The files '
            f'that were skipped near {images.path(0)} are {listed}.{advice}',
        )
    return [f'Skipped as annotations or unsupported file types: {listed}.{advice}']


class UnreadableLimit:
    """Tracks the distinct unusable images of a run, and stops it if there are too many.

    Args:
        size: The number of images in the dataset.
        fraction: The allowed fraction of unusable images among those sampled so far.
    """

    def __init__(self, size: int, fraction: float) -> None:
        self.size, self.fraction = size, fraction
        self._max_unusable = max_read_errors(size, fraction)
        self.known: set[int] = set()

    def allowed(self, drawn: int) -> float:
        """Return how many images may be unusable after `drawn` have been sampled."""
        return min(self._max_unusable, self.fraction * drawn + _SPARE_FILES)

    def note(self, errors: Mapping[int, str], drawn: int) -> list[str]:
        """Record read errors, and return the messages of those not seen before.

        Raises:
            UserError: If there are too many for the `drawn` images sampled so far.
        """
        new = [error for index, error in errors.items() if index not in self.known]
        self.known.update(errors)
        if len(self.known) > self.allowed(drawn):
            raise UserError(
                f'{len(self.known):,} images could not be used, which is more than '
                f'train_dataloader.max_unreadable ({self.fraction:.0%}) allows, so the '
                f'run has stopped. The last error: {new[-1]}'
            )
        return new
