"""Converts a loaded batch to an algorithm's input, and computes its loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from selfsup.datasets.loader.stream import RawBatch
from selfsup.errors import UserError
from selfsup.structures import HOST_SEEDS, Batch, View
from selfsup.transforms import Preprocess


def make_batch(raw: RawBatch, preprocess: Preprocess, device: torch.device) -> Batch:
    """Move a loaded batch to `device`, and normalise its views."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    views = {}
    for name, images in raw.images.items():
        view = View(images, raw.seeds[name], raw.extras.get(name, {})).map(move)
        extras = {**view.extras, HOST_SEEDS: raw.seeds[name]}
        views[name] = View(preprocess.normalize(view.images), view.seeds, extras)
    batch = Batch(views=views, index=move(raw.index), label=move(raw.label))
    if raw.targets:
        batch['targets'] = tree_map_only(
            np.ndarray, lambda array: move(torch.from_numpy(array)), raw.targets
        )
    return batch


def batch_part(batch: Batch, images: slice) -> Batch:
    """Return the part of a batch that holds the given slice of its images."""
    views = {name: view.part(images) for name, view in batch['views'].items()}
    rows: Any = {key: value[images] for key, value in batch.items() if key != 'views'}  # type: ignore[index]
    return Batch(views=views, **rows)  # type: ignore[typeddict-item]


def compute_loss(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Call an algorithm or its DDP wrapper, and check that it returns scalars."""
    scalars = model(batch)
    if not (
        isinstance(scalars, dict)
        and 'loss' in scalars
        and all(isinstance(v, Tensor) and v.ndim == 0 for v in scalars.values())
    ):
        raise UserError(
            "An algorithm's loss() must return a dict of scalar tensors, with the one "
            "to minimise under 'loss'."
        )
    return scalars
