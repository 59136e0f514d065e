"""From what the loader gives to the batch that an algorithm takes, and its loss."""

from typing import Any

import torch
from torch import Tensor, nn

from selfsup.datasets.loader.stream import RawBatch
from selfsup.errors import UserError
from selfsup.structures import Batch, View
from selfsup.transforms import Preprocess


def make_batch(raw: RawBatch, preprocess: Preprocess, device: torch.device) -> Batch:
    """Move what is still on the host to `device`, and normalise the views."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    views = {
        name: View(preprocess.normalize(move(images)), move(raw['seeds'][name]))
        for name, images in raw['images'].items()
    }
    batch = Batch(views=views, index=move(raw['index']), label=move(raw['label']))
    if 'targets' in raw:
        batch['targets'] = [
            {
                k: v if k == 'size' else move(torch.from_numpy(v))
                for k, v in each.items()
            }
            for each in raw['targets']
        ]
    return batch


def batch_part(batch: Batch, images: slice) -> Batch:
    views = {name: view.part(images) for name, view in batch['views'].items()}
    rows: Any = {key: value[images] for key, value in batch.items() if key != 'views'}  # type: ignore[index]
    return Batch(views=views, **rows)  # type: ignore[typeddict-item]


def compute_loss(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Return the scalars of an algorithm or of its DDP wrapper, checked."""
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
