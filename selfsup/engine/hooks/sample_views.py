"""Keeping a picture of what the network is given."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from selfsup.engine.runner import SelfSupRunner
from selfsup.ops.seeds import kept_patches
from selfsup.registry import HOOKS
from selfsup.structures import Batch
from selfsup.visualization.pictures import encode, hide_patches, sheet

SHEET = 'views.jpg'
_IMAGES, _CROPS = 6, 4


@HOOKS.register_module()
class SampleViewsHook(Hook):
    """Saves the first batch's views, with their masks: a row for each image."""

    def __init__(self) -> None:
        self._saved = False

    def before_train_iter(
        self, runner: SelfSupRunner, batch_idx: int, data_batch: Any
    ) -> None:
        if self._saved or runner.rank != 0:
            return
        self._saved = True
        Path(runner.log_dir, SHEET).write_bytes(view_sheet(runner, data_batch))


def view_sheet(runner: SelfSupRunner, batch: Batch) -> bytes:
    """Return a JPEG file's contents."""
    columns = []
    for name, view in batch['views'].items():
        crops = runner.preprocess.displayed(view.images[:_CROPS, :_IMAGES])
        if ratio := runner.algorithm.mask_ratios.get(name):
            patches = runner.algorithm.online.backbone.count_patches(*crops.shape[2:4])
            keep = kept_patches(view.seeds[:_CROPS, :_IMAGES], patches, ratio)
            crops = hide_patches(crops, keep.cpu().numpy(), patches)
        columns += [(name, crop) for crop in crops]
    return encode(sheet(columns))
