"""Scoring a trained task, and drawing a few of its predictions."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank, get_world_size

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.screening import Screened
from selfsup.datasets.sources.skip_unreadable import (
    check_usable,
    gather_read_errors,
    print_skipped,
    read_as,
)
from selfsup.distributed.allocator import reuse_host_memory
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import (
    gather_objects,
    on_rank0_with_all_cores,
    with_heartbeat,
)
from selfsup.errors import Unreadable, UserError
from selfsup.evaluation.transfer.data.base import Annotated, Target
from selfsup.evaluation.transfer.data.masks import PastedMasks
from selfsup.evaluation.transfer.models import DenseTask
from selfsup.evaluation.transfer.pipeline import ScoredView
from selfsup.evaluation.transfer.runner import TransferRunner
from selfsup.fileio import write_atomic
from selfsup.ops.precision import full_fp32
from selfsup.visualization import predictions as drawing
from selfsup.visualization.pictures import encode

_PICTURES = 8


@torch.no_grad()
def score(
    runner: TransferRunner, images: Annotated, scored: Screened, view: ScoredView
) -> dict[str, Any]:
    """Predict each of `scored` alone, so that neither ranks nor padding matter."""
    task = runner.algorithm.eval()
    assert isinstance(task, DenseTask)
    task.expect_objects(images.most_objects)
    preprocess, rows = runner.preprocess, scored.indices.tolist()
    folder = Path(runner.work_dir, 'predictions')
    folder.mkdir(exist_ok=True)
    drawn = {rows[place] for place in scored.evenly_spaced(_PICTURES)}

    def load(index: int) -> tuple[Any, ...] | str:
        try:
            image = read_as(images, index, preprocess.conform)
        except Unreadable as fault:
            return str(fault)
        part = image[window := view.window(image)]
        pixels = torch.from_numpy(view.resized(part))
        return pixels, part.shape[:2], window, part if index in drawn else None

    own = rows[get_rank() :: get_world_size()]
    loaded = map_in_workers(load, own, min(runner.setup.stream.workers, len(own) // 16))
    records, faults = {}, {}
    with (
        with_heartbeat(),
        full_fp32(runner.precision),
        reuse_host_memory(runner.device),
    ):
        for index, item in progress_bar(
            zip(own, loaded, strict=True), 'Scoring', len(own)
        ):
            if isinstance(item, str):
                faults[index] = item
                continue
            pixels, size, window, shown = item
            inputs = preprocess.normalize(pixels[None].to(runner.device))
            found: Target = {
                k: v.cpu().numpy() for k, v in task.predict(inputs, tuple(size)).items()
            }
            if 'mask_patches' in found:
                found['masks'] = PastedMasks(
                    found['mask_patches'], found['boxes'], size
                )
            records[index] = images.record(index, found, window)
            if shown is not None:
                shown = preprocess.displayed(preprocess.normalize(torch.tensor(shown)))
                picture = _draw(shown, found, images, index, window)
                name = f'{index}_{Path(images.path(index)).stem[:100]}.jpg'
                write_atomic(folder / name, encode(picture))
    for others in gather_objects(records):
        records |= others
    print_skipped(faults := gather_read_errors(faults))
    if not records:
        raise UserError(f'No image of {images.split} can be used.')
    check_usable(
        images,
        faults := scored.faults | faults,
        runner.setup.stream.unreadable_limit.share,
    )
    scores = on_rank0_with_all_cores(
        lambda: images.score(dict(sorted(records.items())))
    )
    return dict(scores, unreadable=[images.path(index) for index in sorted(faults)])


def _draw(
    image: np.ndarray, found: Target, images: Annotated, index: int, window: tuple
) -> np.ndarray:
    """Show the prediction at the left, and the annotation at the right."""
    truth = images.target(index, image.shape[:2])
    if 'boxes' in found:
        sides = [
            drawing.objects(image, each, images.classes) for each in (found, truth)
        ]
    elif images.classes:
        sides = [
            drawing.classes(image, m) for m in (found['map'], truth['map'][window])
        ]
    else:
        sides = drawing.depths(found['map'], truth['map'][window])
    return np.hstack(sides)
