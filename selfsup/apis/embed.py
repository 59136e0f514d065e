"""`selfsup embed`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.apis.features import FeatureExtractor
from selfsup.apis.load import load
from selfsup.datasets import ImageFolder
from selfsup.errors import UserError
from selfsup.files import atomic_path, prepare_output


def embed(
    weights: str | Path,
    path: str | Path,
    out: str | Path | None = None,
    *,
    branch: str | None = None,
    precision: str = 'auto',
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """Return the (N, D) float32 `features` and the `paths` of the images at `path`.

    Args:
        out: An .npz file that gets the same two arrays.
        cfg_options: `batch_size`, `num_workers`, `preprocess.crop` and the like.
    """
    if out is not None and Path(out).suffix != '.npz':
        raise UserError(f'--out must end with .npz, unlike {out}.')
    images = ImageFolder(path)
    encoder = load(weights, branch=branch, seed=seed, imports=imports)
    extract = FeatureExtractor(encoder, precision, cfg_options or {})
    target = None if out is None else prepare_output(out)
    features = extract(images).numpy()
    paths = np.array([images.path(index) for index in range(len(images))])
    if target:
        with atomic_path(target) as partial, partial.open('wb') as file:
            np.savez(file, features=features, paths=paths)
        print(
            f'Wrote {len(features):,} features of width {features.shape[1]} to {target}'
        )
    return {'features': features, 'paths': paths}
