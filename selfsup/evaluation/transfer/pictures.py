"""Captioned pictures of a dense task's predictions next to the ground truth."""

from pathlib import Path

import numpy as np

from selfsup.evaluation.analysis import write_analysis
from selfsup.evaluation.transfer.data.base import Split
from selfsup.evaluation.transfer.scoring import Outcomes
from selfsup.fileio import write_atomic
from selfsup.prediction.dense_inference import (
    DenseInference,
    above_threshold,
    read_for_display,
)
from selfsup.visualization import predictions as drawing
from selfsup.visualization.captions import Cell, sheet
from selfsup.visualization.pictures import encode, scaled

_PICTURES, _SIDE, _GAP = 8, 320, 4  # the last two in pixels


def write_pictures(
    inference: DenseInference, outcomes: Outcomes, threshold: float, work_dir: Path
) -> None:
    """Write the files of `write_analysis`, and some predictions in `predictions/`."""
    images, mistakes = outcomes.images, outcomes.mistakes

    def cell(index: int) -> Cell:
        name = Path(images.path(index)).name
        lines = [
            f'{name}: predicted (left) and true (right)',
            mistakes.get(index, (0, 'no mistake'))[1],
        ]
        return _draw(inference, images, index, threshold), lines

    worst = sorted(mistakes, key=lambda index: -mistakes[index][0])[:_PICTURES]
    tally = outcomes.tally if images.classes else None
    write_analysis(work_dir, images.classes, tally, list(map(cell, worst)))
    (folder := work_dir / 'predictions').mkdir(exist_ok=True)
    indices = list(outcomes.records)
    for position in set(
        np.linspace(0, len(indices) - 1, _PICTURES, dtype=int).tolist()
    ):
        name = (
            f'{indices[position]}_{Path(images.path(indices[position])).stem[:100]}.jpg'
        )
        write_atomic(folder / name, encode(sheet([[cell(indices[position])]])))


def _draw(
    inference: DenseInference, images: Split, index: int, threshold: float
) -> np.ndarray:
    prediction = inference.predict(*inference.prepare(images.read(index)))
    window, truth = prediction['window'], images.target(index, prediction['size'])
    image = read_for_display(images, index, inference.preprocess)[window]
    if 'boxes' in prediction:
        found = above_threshold(prediction, threshold)
        sides = [
            drawing.objects(image, x, images.classes, _SIDE) for x in (found, truth)
        ]
    else:
        maps = prediction['map'], truth['map'][window]
        sides = (
            [drawing.classes(image, x) for x in maps]
            if images.classes
            else drawing.depths(*maps)
        )
        sides = [scaled(each, _SIDE / max(each.shape[:2])) for each in sides]
    gap = np.full((len(sides[0]), _GAP, 3), 255, np.uint8)
    return np.hstack([sides[0], gap, sides[1]])
