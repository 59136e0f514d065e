"""The hook that saves a picture of the network's input."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from selfsup.engine.runner import SelfSupRunner
from selfsup.registry import HOOKS
from selfsup.structures import Batch
from selfsup.visualization.pictures import encode, hide_patches, image_grid

VIEWS_FILE = 'views.jpg'
_IMAGES, _CROPS = 6, 4


@HOOKS.register_module()
class SampleViewsHook(Hook):
    """Saves the first batch's views and masks as views.jpg, with one row per image."""

    def __init__(self) -> None:
        self._saved = False

    def before_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any
    ) -> None:
        if self._saved or runner.rank != 0:
            return
        self._saved = True
        Path(runner.log_dir, VIEWS_FILE).write_bytes(render_views(runner, data_batch))


def render_views(runner: SelfSupRunner, batch: Batch) -> bytes:
    """Draw the views and masks of a batch's first images, and return JPEG bytes."""
    columns = []
    for name, view in batch['views'].items():
        crops = runner.preprocess.to_display(view.images[:_CROPS, :_IMAGES])
        if generator := runner.algorithm.mask_generators.get(name):
            grid = runner.algorithm.online.backbone.patch_grid(*crops.shape[2:4])
            hidden = generator(view.seeds[:_CROPS, :_IMAGES], grid).hidden
            crops = hide_patches(crops, hidden.unflatten(-1, grid).cpu().numpy())
        columns += [(name, crop) for crop in crops]
    return encode(image_grid(columns))
