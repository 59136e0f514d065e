"""`selfsup embed`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import get_rank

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


def embed(
    weights: Weights,
    path: Any,
    out: str | Path | None = None,
    *,
    branch: str | None = None,
    precision: str = 'auto',
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """Compute a feature for each image, and return these arrays.

    - `features`: (N, D) float32.
    - `paths`: (N,) names of the images.
    - `labels`: (N,) indices into `classes`, or -1 if the images have no labels.
    - `classes`: The names of the classes.
    - `unreadable`: The images that cannot be used, and have no row.

    Under torchrun the ranks share the work, and only rank 0's arrays have rows.

    Args:
        path: An image, a folder, a list file, shards, or a Python object: see
            `InMemoryImages`.
        out: An .npz file that gets the same arrays.
        cfg_options: `batch_size`, `num_workers`, `preprocess.crop` and the like.
    """
    target = None if out is None else prepare_output(out, '.npz')
    options = construct(ExtractionOptions, apply_options({}, cfg_options), 'embed')
    import_modules(imports)
    with distributed_context() as device:
        images = open_dataset(as_data(path, 'data'))
        print_notes(*check_listing(images, options.max_unreadable))
        encoder = load_encoder_for(
            [images], weights, branch, seed, options.preprocess, False
        )
        extract = options.extractor(encoder, device, precision)
        found, faults = extract.of_usable(images, options.max_unreadable)
        print_skipped(faults)
        writes = get_rank() == 0
    features, unreadable = found.numpy(), np.array([*map(images.path, faults)], str)
    images = without(images, faults)
    # Two passes, since a list of the paths would be larger than the array.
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
    if target and writes:
        with atomic_path(target) as partial, partial.open('wb') as file:
            np.savez(file, **arrays)
        print(
            f'Wrote {len(features):,} features of width {features.shape[1]} to {target}'
            + f'; {len(faults):,} unreadable image(s) were left out' * bool(faults)
        )
    return arrays
