"""`selfsup duplicates`: list the copies and near-copies among images."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank

from selfsup.apis.options import with_named_options
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.weights import Weights
from selfsup.config import apply_options, import_modules
from selfsup.datasets import ConcatDataset, ImageSource
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.sources.skip_unreadable import check_listing, print_skipped
from selfsup.datasets.sources.subset import without
from selfsup.distributed.console import print_notes, printable
from selfsup.distributed.host_group import on_rank0_with_all_cores
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import UserError, check_range, construct
from selfsup.evaluation.near_copies import (
    MAX_IMAGES,
    MIN_SIMILARITY,
    NearCopies,
    find_near_copies,
    read_thumbnails,
)
from selfsup.fileio import keep_earlier, prepare_output, write_atomic, write_csv
from selfsup.prediction.dense_inference import read_for_display
from selfsup.sizes import Size
from selfsup.transforms import Preprocess
from selfsup.visualization.captions import Cell, sheet
from selfsup.visualization.pictures import encode, scaled

Group = list[dict[str, Any]]
_SHEET_GROUPS, _SHEET_IMAGES, _SIDE = 40, 6, 160
_MAX_DEFAULT_SIZE = 112  # Features only propose pairs, so small views are enough.


def duplicates(
    weights: Weights,
    path: Any,
    out: str | Path | None = None,
    *,
    against: Any = None,
    min_similarity: float = MIN_SIMILARITY,
    batch_size: int | None = None,
    image_size: Size | str | None = None,
    branch: str | None = None,
    precision: str = 'auto',
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> list[Group]:
    """Find groups of copies and near-copies. No image is changed or deleted.

    Arguments that are not listed here are the same as for `embed`.

    Args:
        out: A CSV file for the groups. A JPEG contact sheet is written next to it.
        against: A second set. Then only copies between the two sets are listed.
        min_similarity: The correlation of two aligned images' details from which they
            count as copies.

    Returns:
        The groups, largest first. Each lists its images' `path`, `label`, `set`
        (1 or 2) and highest `similarity` to another image.
    """
    check_range('min_similarity', min_similarity, 0.5, 1)
    target = None if out is None else prepare_output(out, '.csv', [path, against])
    if target:
        prepare_output(target.with_suffix('.jpg'), '.jpg', [path, against])
        if target.with_suffix('.jpg').exists() and not target.exists():
            raise UserError(f'{target.with_suffix(".jpg")} exists. Pass another --out.')
    values = apply_options({}, with_named_options(cfg_options, image_size, batch_size))
    options = construct(ExtractionOptions, values, 'duplicates')
    import_modules(imports)
    with distributed_context(device) as own_device:
        sets = [
            open_dataset(as_data(x, 'data')) for x in (path, against) if x is not None
        ]
        everything = ConcatDataset(sets)
        if len(everything) > MAX_IMAGES:
            raise UserError(
                f'There are {len(everything):,} images, and at most {MAX_IMAGES:,} can '
                'be compared.'
            )
        print_notes(*check_listing(everything, options.max_unreadable))
        encoder = load_encoder_for(sets, weights, branch, seed, options.preprocess)
        if (
            not options.preprocess
            and max(encoder.preprocessing.shape) > _MAX_DEFAULT_SIZE
        ):
            with suppress(UserError):  # Some backbones take only one size.
                encoder.set_image_size(_MAX_DEFAULT_SIZE)
        extract = options.extractor(encoder, own_device, precision)
        features, errors = extract.extract_readable(everything, options.max_unreadable)
        print_skipped(errors)
        images, is_rank0 = without(everything, errors), get_rank() == 0
        first_size = len(sets[0]) - sum(index < len(sets[0]) for index in errors)

        def find() -> list[Group]:
            thumbnails = read_thumbnails(images, extract.workers)
            boundary = None if against is None else first_size
            found = find_near_copies(
                thumbnails, features, boundary, min_similarity, own_device
            )
            groups = _groups(found)
            if target and groups:
                picture = sheet(
                    [
                        list(_cells(images, g, extract.preprocess))
                        for g in groups[:_SHEET_GROUPS]
                    ],
                    200,
                )
                write_atomic(target.with_suffix('.jpg'), encode(picture))
            elif target:
                target.with_suffix('.jpg').unlink(missing_ok=True)
            return [
                [_describe(images, n, s, 1 + (n >= first_size)) for n, s in g.items()]
                for g in groups
            ]

        groups = on_rank0_with_all_cores(find)
    if is_rank0:
        _announce(groups, len(images), target)
    return groups


def _groups(found: NearCopies) -> list[dict[int, float]]:
    """Return the highest similarity of each image by index, for each group."""
    best = np.zeros(found.count)
    np.maximum.at(best, found.pairs, found.similarities[:, None])
    groups, numbers = dict[int, dict[int, float]](), found.groups()
    for index in np.flatnonzero(best).tolist():
        groups.setdefault(numbers[index], {})[index] = min(
            1.0, round(float(best[index]), 3)
        )
    return sorted(groups.values(), key=len, reverse=True)


def _describe(
    images: ImageSource, index: int, similarity: float, number: int
) -> dict[str, Any]:
    return dict(
        path=images.path(index),
        label=images.label_text(index),
        set=number,
        similarity=similarity,
    )


def _cells(
    images: ImageSource, group: dict[int, float], view: Preprocess
) -> Iterator[Cell]:
    for index in list(group)[:_SHEET_IMAGES]:
        image = read_for_display(images, index, view)
        height, width = image.shape[:2]
        name = '/'.join(Path(images.path(index)).parts[-3:])
        yield (
            scaled(image, _SIDE / max(height, width)),
            [name, f'{width}×{height}, {group[index]:.3f}'],
        )


def _announce(groups: list[Group], images: int, target: Path | None) -> None:
    """Write the table, and print what was found."""
    count = sum(map(len, groups))
    line = f'{count:,} of {images:,} images are in {len(groups):,} group(s) of copies.'
    if mixed := sum(len({each['label'] for each in group}) > 1 for group in groups):
        line += f' In {mixed:,} of them, the labels differ.'
    if target:
        rows = (
            [n, *each.values()] for n, group in enumerate(groups, 1) for each in group
        )
        keep_earlier(target)
        write_csv(target, ['group', 'path', 'label', 'set', 'similarity'], rows)
        line += f'\nWrote {target}' + (
            f' and {target.with_suffix(".jpg")}' if groups else ''
        )
    print(printable(line))
