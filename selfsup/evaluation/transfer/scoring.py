"""Score a trained dense task, and draw a few of its predictions."""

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

_NUM_PICTURES = 8


@torch.no_grad()
def score(
    runner: TransferRunner, images: Annotated, scored: Screened, view: ScoredView
) -> dict[str, Any]:
    """Score the runner's model, and save sample pictures. Call on all ranks.

    Images are predicted one at a time, so the scores depend neither on the number of
    ranks nor on padding.

    Args:
        images: The test split.
        scored: The subset of `images` to score.
        view: How to crop and resize each image.

    Returns:
        The metrics, and the paths of unreadable images under 'unreadable'.
    """
    task = runner.algorithm.eval()
    assert isinstance(task, DenseTask)
    task.expect_objects(images.most_objects)
    preprocess, indices = runner.preprocess, scored.indices.tolist()
    folder = Path(runner.work_dir, 'predictions')
    folder.mkdir(exist_ok=True)
    to_draw = {indices[position] for position in scored.evenly_spaced(_NUM_PICTURES)}

    def load(index: int) -> tuple[Any, ...] | str:
        try:
            image = read_as(images, index, preprocess.conform)
        except Unreadable as error:
            return str(error)
        cropped = image[window := view.window(image)]
        pixels = torch.from_numpy(view.resized(cropped))
        return pixels, cropped.shape[:2], window, cropped if index in to_draw else None

    rank_indices = indices[get_rank() :: get_world_size()]
    loaded = map_in_workers(
        load, rank_indices, min(runner.setup.stream.workers, len(rank_indices) // 16)
    )
    records, errors = {}, {}
    with (
        with_heartbeat(),
        full_fp32(runner.precision),
        reuse_host_memory(runner.device),
    ):
        for index, item in progress_bar(
            zip(rank_indices, loaded, strict=True), 'Scoring', len(rank_indices)
        ):
            if isinstance(item, str):
                errors[index] = item
                continue
            pixels, size, window, shown = item
            inputs = preprocess.normalize(pixels[None].to(runner.device))
            prediction: Target = {
                k: v.cpu().numpy() for k, v in task.predict(inputs, tuple(size)).items()
            }
            if 'mask_patches' in prediction:
                prediction['masks'] = PastedMasks(
                    prediction['mask_patches'], prediction['boxes'], size
                )
            records[index] = images.record(index, prediction, window)
            if shown is not None:
                shown = preprocess.to_display(preprocess.normalize(torch.tensor(shown)))
                picture = _draw(shown, prediction, images, index, window)
                name = f'{index}_{Path(images.path(index)).stem[:100]}.jpg'
                write_atomic(folder / name, encode(picture))
    for others in gather_objects(records):
        records |= others
    errors = gather_read_errors(errors)
    print_skipped(errors)
    if not records:
        raise UserError(f'None of the images of {images.split} is usable.')
    errors = scored.errors | errors
    check_usable(images, errors, runner.setup.stream.unreadable_limit.fraction)
    scores = on_rank0_with_all_cores(
        lambda: images.score(dict(sorted(records.items())))
    )
    return dict(scores, unreadable=[images.path(index) for index in sorted(errors)])


def _draw(
    image: np.ndarray, prediction: Target, images: Annotated, index: int, window: tuple
) -> np.ndarray:
    """Return a picture with the prediction on the left and the target on the right."""
    truth = images.target(index, image.shape[:2])
    if 'boxes' in prediction:
        sides = [
            drawing.objects(image, each, images.classes) for each in (prediction, truth)
        ]
    elif images.classes:
        sides = [
            drawing.classes(image, m) for m in (prediction['map'], truth['map'][window])
        ]
    else:
        sides = drawing.depths(prediction['map'], truth['map'][window])
    return np.hstack(sides)
