"""COCO average precision, in percent. The cost scales with the number of objects."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

Objects = list[dict[str, Any]]  # in COCO format, with `area` and RLE masks
_DEFAULT_MAX_DETECTIONS = 100


def coco_scores(
    found: Objects, truths: Objects, sizes: np.ndarray, kind: str
) -> dict[str, Any]:
    """Return AP, AP50, AP75 and AP by object size, or None where there is no object.

    `AP50_by_class` is keyed by category id.

    All detections count: there is no limit per image. The evaluator loops over every
    (image, class) pair, so it is run on one class at a time, with only the images where
    that class is present or predicted.

    Args:
        found: The detections.
        truths: The ground-truth objects.
        sizes: The height and width of each image, indexed by image id.
        kind: 'bbox' or 'segm'.
    """
    counts = Counter(each['image_id'] for each in found)
    max_detections = max([_DEFAULT_MAX_DETECTIONS, *counts.values()])
    detections = _by_class(found)
    tables = {
        label: _precision(detections[label], objects, sizes, kind, max_detections)
        for label, objects in _by_class(truths).items()
    }
    # (classes, IoU thresholds, recalls, areas), with −1 where there is no object
    table = np.array(list(tables.values())).reshape(-1, 10, 101, 4)
    parts = dict(AP=table[..., 0], AP50=table[:, 0, :, 0], AP75=table[:, 5, :, 0])
    for area, name in enumerate(('small', 'medium', 'large'), 1):
        parts[f'AP_{name}'] = table[..., area]
    by_class = {label: _mean(each[0, :, 0]) for label, each in sorted(tables.items())}
    return dict(
        {name: _mean(part) for name, part in parts.items()}, AP50_by_class=by_class
    )


def _mean(part: np.ndarray) -> float | None:
    return 100 * float(part[part >= 0].mean()) if (part >= 0).any() else None


def _by_class(objects: Iterable[dict[str, Any]]) -> dict[int, Objects]:
    groups = defaultdict(list)
    for each in objects:
        groups[each['category_id']].append(each)
    return groups


def _precision(
    detections: Objects,
    truths: Objects,
    sizes: np.ndarray,
    kind: str,
    max_detections: int,
) -> np.ndarray:
    """Return the (IoU thresholds, recalls, areas) precision table of one class."""
    ids = sorted({each['image_id'] for each in (*detections, *truths)})
    images = [dict(id=i, height=int(sizes[i][0]), width=int(sizes[i][1])) for i in ids]

    def to_coco(objects: Objects) -> COCO:
        # Ids start at 1, because the evaluator treats id 0 as "no match".
        rows = [dict(each, id=n, category_id=1) for n, each in enumerate(objects, 1)]
        return COCO(dict(images=images, categories=[dict(id=1)], annotations=rows))

    evaluator = COCOeval_faster(to_coco(truths), to_coco(detections), kind)
    evaluator.params.maxDets = [max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval['precision'][:, :, 0, :, 0]
