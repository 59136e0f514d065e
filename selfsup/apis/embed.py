"""`selfsup embed`: extract image features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank

from selfsup.apis.options import with_named_options
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.weights import Weights
from selfsup.config import apply_options, import_modules
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.sources.skip_unreadable import check_listing, print_skipped
from selfsup.datasets.sources.subset import without
from selfsup.distributed.console import print_notes
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import construct
from selfsup.fileio import atomic_path, prepare_output
from selfsup.sizes import Size


def embed(
    weights: Weights,
    path: Any,
    out: str | Path | None = None,
    *,
    batch_size: int | None = None,
    image_size: Size | str | None = None,
    branch: str | None = None,
    precision: str = 'auto',
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """Compute a feature vector for each image, and return a dict of these arrays.

    - `features`: (N, D) float32.
    - `paths`: (N,) names of the images.
    - `labels`: (N,) indices into `classes`, or -1 if the images have no labels.
    - `classes`: The names of the classes.
    - `unreadable`: The names of the skipped images, which have no row.

    Under torchrun the work is split across ranks, and only rank 0's arrays have rows.
    `weights`, `image_size`, `branch`, `seed` and `imports` are the same as for `load`.

    Args:
        path: An image, a folder, a list file, shards, or a Python object (see
            `InMemoryImages`).
        out: An .npz file to write the arrays to.
        cfg_options: Options such as `batch_size`, `num_workers` and `preprocess.mean`.
    """
    target = None if out is None else prepare_output(out, '.npz')
    cfg_options = with_named_options(cfg_options, image_size, batch_size)
    options = construct(ExtractionOptions, apply_options({}, cfg_options), 'embed')
    import_modules(imports)
    with distributed_context(device) as own_device:
        images = open_dataset(as_data(path, 'data'))
        print_notes(*check_listing(images, options.max_unreadable))
        encoder = load_encoder_for(
            [images], weights, branch, seed, options.preprocess, False
        )
        extract = options.extractor(encoder, own_device, precision)
        extracted, read_errors = extract.extract_readable(
            images, options.max_unreadable
        )
        print_skipped(read_errors)
        is_rank0 = get_rank() == 0
    features, unreadable = (
        extracted.numpy(),
        np.array([*map(images.path, read_errors)], str),
    )
    images = without(images, read_errors)
    # Use two passes, since a list of the paths would need more memory than the array.
    rows = range(len(features))
    longest = max((len(images.path(index)) for index in rows), default=1)
    paths = np.fromiter(map(images.path, rows), f'U{longest}', len(rows))
    arrays: Any = dict(
        features=features,
        paths=paths,
        labels=images.labels[: len(features)],
        classes=np.array(images.classes, str),
        unreadable=unreadable,
    )
    if target and is_rank0:
        with atomic_path(target) as partial, partial.open('wb') as file:
            np.savez(file, **arrays)
        message = (
            f'Wrote {len(features):,} features of width {features.shape[1]} to {target}'
        )
        if read_errors:
            message += f'; {len(read_errors):,} unreadable image(s) were left out'
        print(message)
    return arrays
