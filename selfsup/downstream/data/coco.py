"""Boxes and masks in a COCO instances file."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval import mask as rle

from selfsup.downstream.data.base import Annotated, Packed, Target, in_threads
from selfsup.errors import UserError

_SCORES = ('AP', 'AP50', 'AP75', 'AP_small', 'AP_medium', 'AP_large')


def find_file(root: Path, splits: Sequence[str]) -> Path | None:
    """Find the JSON file with a split's name in its path, at most one folder down."""
    files = [*root.glob('[!.]*.json'), *root.glob('[!.]*/[!.]*.json')]
    files = [file for file in files if 'instances' in file.name] or files
    for split in splits:
        named = [f for f in files if split.lower() in str(f.relative_to(root)).lower()]
        # 'val' must not find trainval.json, and nor must 'train'.
        named = [f for f in named if 'trainval' not in f.name or 'trainval' in split]
        if len(named) > 1:
            raise UserError(
                f'Both {named[0]} and {named[1]} could be the {split} split. Name one '
                'with data.train_split and data.test_split, as in train2017.'
            )
        if named:
            return named[0]
    return None


class COCOInstances(Annotated):
    """A split. With no `classes`, those of the training split, it reads its own."""

    def __init__(
        self, root: Path, file: Path, classes: Sequence[str] | None, masks: bool
    ) -> None:
        self.file, self.masks = file, masks
        try:
            listed = json.loads(file.read_bytes())
            images = listed['images']
            names = [image['file_name'].replace('\\', '/') for image in images]
            folder = _image_folder(root, file, names[0]) if names else root
            super().__init__(folder, names, str(file.relative_to(root)))
            kinds = dict(sorted((c['id'], c['name']) for c in listed['categories']))
            self.classes = list(classes or dict.fromkeys(kinds.values()))
            self._sizes = np.array([[i['height'], i['width']] for i in images], int)
            ((number, count),) = Counter(i['id'] for i in images).most_common(1)
            if count > 1:
                raise UserError(f'{file} gives {count} images the id {number!r}.')
            by_image = defaultdict(list)
            for listing in listed['annotations']:
                by_image[listing['image_id']].append(self._read(listing, kinds))
            self._objects = Packed(by_image.pop(image['id'], []) for image in images)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{file} is not a COCO instances file: {error!r}.'
            ) from error
        if by_image:
            raise UserError(
                f'{file} annotates image {next(iter(by_image))}, which it lacks.'
            )
        in_threads(self._check_sizes, range(len(self)))

    def _check_sizes(self, index: int) -> None:
        self.check_size(index, size := self._sizes[index].tolist(), self.file)
        for each in self._objects[index]:
            if (
                isinstance(runs := each['segmentation'], dict)
                and runs.get('size') != size
            ):
                raise UserError(
                    f'{self.file} has a mask of another size than {self.path(index)}.'
                )

    def _read(self, listing: dict[str, Any], kinds: dict[int, str]) -> dict[str, Any]:
        where = f'Annotation {listing.get("id")} in {self.file}'
        if (name := kinds.get(listing['category_id'])) not in self.classes:
            raise UserError(
                f'{where} has category {name or listing["category_id"]!r}, which is '
                "not among the training file's."
            )
        _, _, width, height = box = [float(value) for value in listing['bbox']]
        if not (np.isfinite(box).all() and min(width, height) >= 0):
            raise UserError(f'{where} has the impossible box {box}.')
        outline = (listing.get('segmentation') or []) if self.masks else None
        if isinstance(outline, list):
            flat = outline and not isinstance(outline[0], list)
            outline = [p for p in ([outline] if flat else outline) if len(p) >= 6]
        if self.masks and not outline and min(width, height) >= 1:
            raise UserError(
                f'{where} has no mask. For boxes alone, set model.masks=False.'
            )
        return dict(
            bbox=box,
            category_id=self.classes.index(name),
            iscrowd=int(listing.get('iscrowd', 0)),
            area=listing.get('area', width * height),
            segmentation=outline,
        )

    def _encoded(self, outline: Any, index: int) -> Any:
        """Return any of COCO's forms of a mask as compressed runs."""
        height, width = self._sizes[index].tolist()
        if isinstance(outline, dict):
            packed = not isinstance(outline['counts'], list)
            return outline if packed else rle.frPyObjects(outline, height, width)
        if outline:
            return rle.merge(rle.frPyObjects(outline, height, width))
        return rle.encode(np.zeros((height, width), np.uint8, 'F'))

    def target(self, index: int, size: tuple[int, ...]) -> Target:
        objects = [each for each in self._objects[index] if not each['iscrowd']]
        boxes = np.array([each['bbox'] for each in objects], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([each['category_id'] for each in objects], np.int64)
        if not self.masks:
            return dict(boxes=boxes, labels=labels)
        masks = [rle.decode(self._encoded(o['segmentation'], index)) for o in objects]
        return dict(
            boxes=boxes,
            labels=labels,
            masks=np.array(masks, np.uint8).reshape(-1, *size),
        )

    def record(
        self, index: int, prediction: Target, window: tuple[slice, slice]
    ) -> Any:
        boxes = prediction['boxes'].astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        rows = zip(
            boxes.tolist(),
            *(prediction[k].tolist() for k in ('labels', 'scores')),
            strict=True,
        )
        found = [
            dict(image_id=index, bbox=b, category_id=c, score=s) for b, c, s in rows
        ]
        for each, mask in zip(found, prediction.get('masks', ()), strict=False):
            each['segmentation'] = rle.encode(np.asfortranarray(mask, np.uint8))
        return found

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        found, scores = [each for record in records.values() for each in record], {}
        for kind, prefix in [('bbox', ''), ('segm', 'mask_')][: 1 + self.masks]:
            # Given a box, the evaluator would take a mask's area from it.
            other = 'bbox' if prefix else 'segmentation'
            results = [{k: v for k, v in each.items() if k != other} for each in found]
            values = (
                self._evaluate(results, kind, [*records])
                if found
                else [0.0] * len(_SCORES)
            )
            for name, value in zip(_SCORES, values, strict=False):
                scores[prefix + name] = 100 * float(value) if value >= 0 else None
        return scores

    def _evaluate(
        self, results: list[dict[str, Any]], kind: str, scored: list[int]
    ) -> Any:
        objects = [dict(o, image_id=i) for i in scored for o in self._objects[i]]
        for number, each in enumerate(objects, 1):  # It takes an id of 0 for no match.
            each['id'] = number
            if kind == 'segm':
                each['segmentation'] = self._encoded(
                    each['segmentation'], each['image_id']
                )
        listed = dict(
            images=[
                dict(id=i, height=h, width=w)
                for i, (h, w) in enumerate(self._sizes.tolist())
            ],
            categories=[dict(id=number) for number in range(len(self.classes))],
            annotations=objects,
        )
        truth = COCO(listed)
        evaluator = COCOeval_faster(truth, truth.loadRes(results), kind)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        return evaluator.stats


def _image_folder(root: Path, file: Path, first: str) -> Path:
    """Find the folder with the first image; of several, that named like the file."""
    folders = {root}
    for _ in range(2):
        # Not by glob, which would look at each of 100,000 images.
        folders |= {Path(e.path) for f in folders for e in os.scandir(f) if e.is_dir()}
    holding = [folder for folder in sorted(folders) if (folder / first).is_file()]
    named = [
        f for f in holding if f == file.parent or (f != root and f.name in file.name)
    ]
    if len(named or holding) != 1:
        fault = 'in several folders' if holding else 'nowhere'
        raise UserError(f'{file} lists {first}, which is {fault} below {root}.')
    return (named or holding)[0]
