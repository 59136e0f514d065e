"""R-CNN's inference for one image, on torchvision's modules.

It gives torchvision's results. Unlike torchvision's code it can be exported to ONNX,
because it never branches on a number of boxes, and it decodes only the boxes it keeps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import nms

_MIN_SIDE = 1e-2  # pixels, as in torchvision


def _constants(like: Tensor, values: Sequence[float]) -> Tensor:
    """Return `values` on the device of `like`, without a copy from the host."""
    return torch.stack([like.new_full((), value) for value in values])


def _clipped(boxes: Tensor, size: Sequence[int]) -> Tensor:
    height, width = size
    return boxes.clamp_min(0).minimum(_constants(boxes, (width, height) * 2))


def _has_sides(boxes: Tensor, min_side: float) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]).minimum(boxes[:, 3] - boxes[:, 1]) >= min_side


def _decoded(coder: Any, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Apply (N, 4) `deltas` to (N, 4) `boxes`."""
    deltas = deltas / _constants(deltas, coder.weights)
    sides = boxes[:, 2:] - boxes[:, :2]
    centres = deltas[:, :2] * sides + (boxes[:, :2] + 0.5 * sides)
    halves = 0.5 * (deltas[:, 2:].clamp_max(coder.bbox_xform_clip).exp() * sides)
    return torch.cat([centres - halves, centres + halves], 1)


def propose(
    rpn: Any, levels: list[Tensor], strides: Sequence[int], size: Sequence[int]
) -> Tensor:
    """Return the (R, 4) proposals for the (1, C, h, w) `levels` of one image."""
    all_boxes, all_scores = [], []
    anchors = rpn.anchor_generator.cell_anchors
    for logits, deltas, shapes, stride in zip(
        *rpn.head(levels), anchors, strides, strict=True
    ):
        scores = logits.permute(0, 2, 3, 1).flatten()
        scores, rows = scores.topk(torch.sym_min(rpn.pre_nms_top_n(), scores.numel()))
        cells, columns = rows // len(shapes), rows.new_full((), logits.shape[3])
        corners = torch.stack([cells % columns, cells // columns] * 2, 1) * stride
        boxes = shapes.to(scores)[rows % len(shapes)] + corners
        deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[rows]
        boxes = _clipped(_decoded(rpn.box_coder, deltas, boxes), size)
        usable = _has_sides(boxes, rpn.min_size) & (
            scores.sigmoid() >= rpn.score_thresh
        )
        boxes, scores = boxes[usable], scores[usable]
        kept = nms(boxes, scores, rpn.nms_thresh)
        all_boxes.append(boxes[kept])
        all_scores.append(scores[kept])
    scores = torch.cat(all_scores)
    best = scores.topk(torch.sym_min(rpn.post_nms_top_n(), scores.shape[0])).indices
    return torch.cat(all_boxes)[best]


def detect(
    heads: Any,
    maps: dict[str, Tensor],
    proposals: Tensor,
    size: Sequence[int],
    threshold: Any,
) -> dict[str, Tensor]:
    """Return the `boxes`, `labels` from 0, `scores` and any `mask_patches`, best first.

    Args:
        heads: torchvision's `RoIHeads`.
        threshold: The lowest score to keep.
    """
    regions = heads.box_roi_pool(maps, [proposals], [size])
    logits, deltas = heads.box_predictor(heads.box_head(regions))
    probabilities = logits.softmax(1)[:, 1:]  # Class 0 is the background.
    rows, labels = (probabilities >= threshold).nonzero().unbind(1)
    deltas = deltas.unflatten(1, (-1, 4))[rows, labels + 1]
    boxes = _clipped(_decoded(heads.box_coder, deltas, proposals[rows]), size)
    usable = _has_sides(boxes, _MIN_SIDE)
    boxes, labels, scores = (
        x[usable] for x in (boxes, labels, probabilities[rows, labels])
    )
    # Moving the classes apart keeps their boxes from suppressing each other.
    apart = boxes + (labels * (size[0] + size[1]))[:, None]
    kept = nms(apart, scores, heads.nms_thresh)[: heads.detections_per_img]
    found = dict(boxes=boxes[kept], labels=labels[kept], scores=scores[kept])
    if heads.has_mask():
        # One more box, because some layers cannot take an empty batch.
        boxes = torch.cat([found['boxes'], _constants(boxes, (0, 0, 1, 1))[None]])
        regions = heads.mask_roi_pool(maps, [boxes], [size])
        patches = heads.mask_predictor(heads.mask_head(regions))[:-1]
        index = (found['labels'] + 1)[:, None, None, None].expand(
            -1, 1, *patches.shape[2:]
        )
        found['mask_patches'] = patches.gather(1, index).sigmoid()
    return found
