"""COCO's average precision, in percent, at a cost that grows with the objects."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

Objects = list[dict[str, Any]]  # in COCO's format, with `area` and masks as runs
_USUAL_DETECTIONS = 100


def coco_scores(
    found: Objects, truths: Objects, sizes: np.ndarray, kind: str
) -> dict[str, float | None]:
    """Score 'bbox' or 'segm'. Every detection counts, however many an image has.

    The evaluator visits each pair of an image and a class, so it gets one class at a
    time, with only the images where that is present or predicted.

    Args:
        sizes: The height and width of each image id.
    """
    counts = Counter(each['image_id'] for each in found)
    most = max([_USUAL_DETECTIONS, *counts.values()])
    detections = _by_class(found)
    tables = [
        _precision(detections[label], objects, sizes, kind, most)
        for label, objects in _by_class(truths).items()
    ]
    # (classes, IoU thresholds, recalls, areas), with −1 where there is no object
    table = np.array(tables).reshape(-1, 10, 101, 4)
    parts = dict(AP=table[..., 0], AP50=table[:, 0, :, 0], AP75=table[:, 5, :, 0])
    for area, name in enumerate(('small', 'medium', 'large'), 1):
        parts[f'AP_{name}'] = table[..., area]
    return {
        name: 100 * float(part[part >= 0].mean()) if (part >= 0).any() else None
        for name, part in parts.items()
    }


def _by_class(objects: Iterable[dict[str, Any]]) -> dict[int, Objects]:
    groups = defaultdict(list)
    for each in objects:
        groups[each['category_id']].append(each)
    return groups


def _precision(
    found: Objects, truths: Objects, sizes: np.ndarray, kind: str, most: int
) -> np.ndarray:
    ids = sorted({each['image_id'] for each in (*found, *truths)})
    images = [dict(id=i, height=int(sizes[i][0]), width=int(sizes[i][1])) for i in ids]

    def listed(objects: Objects) -> COCO:
        # The evaluator takes an id of 0 for no match.
        rows = [dict(each, id=n, category_id=1) for n, each in enumerate(objects, 1)]
        return COCO(dict(images=images, categories=[dict(id=1)], annotations=rows))

    evaluator = COCOeval_faster(listed(truths), listed(found), kind)
    evaluator.params.maxDets = [most]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval['precision'][:, :, 0, :, 0]
