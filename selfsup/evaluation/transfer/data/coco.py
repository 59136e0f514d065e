"""Boxes and masks in a COCO instances file."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import mask as rle

from selfsup.errors import UserError
from selfsup.evaluation.transfer.data.base import (
    Annotated,
    DataOptions,
    Packed,
    Target,
    in_threads,
)
from selfsup.evaluation.transfer.data.masks import LayeredMasks
from selfsup.fileio import is_work_dir
from selfsup.metrics.coco import coco_scores


def find_file(root: Path, splits: Sequence[str]) -> Path | None:
    """Find the JSON file with a split's name in its path, at most one folder down."""
    files = [*root.glob('[!.]*.json'), *root.glob('[!.]*/[!.]*.json')]
    files = [f for f in files if not (f.parent != root and is_work_dir(f.parent))]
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
    """A split. With no `like`, the training split, it reads its classes itself.

    Attributes:
        crowd_classes: Those whose training objects are all marked `iscrowd`, as some
            exporters mark any mask that is stored as runs. They count as objects.
    """

    crowd_classes: set[int]

    def __init__(
        self,
        root: Path,
        file: Path,
        options: DataOptions,
        like: Any,
        masks: bool,
    ) -> None:
        classes = like and like.classes
        self.file, self.masks = file, masks
        try:
            listed = json.loads(file.read_bytes())
            images = listed['images']
            names = [image['file_name'].replace('\\', '/') for image in images]
            folder = _image_folder(root, file, names[0], options) if names else root
            super().__init__(folder, names, str(file.relative_to(root)), options)
            kinds = dict(sorted((c['id'], c['name']) for c in listed['categories']))
            self.classes = list(classes or dict.fromkeys(kinds.values()))
            self._sizes = np.array([[i['height'], i['width']] for i in images], int)
            ((number, count),) = Counter(i['id'] for i in images).most_common(1)
            if count > 1:
                raise UserError(f'{file} gives {count} images the id {number!r}.')
            by_image = defaultdict(list)
            for listing in listed['annotations']:
                by_image[listing['image_id']].append(self._read(listing, kinds))
            objects = [by_image.pop(image['id'], []) for image in images]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{file} is not a COCO instances file: {error!r}.'
            ) from error
        if by_image:
            raise UserError(
                f'{file} annotates image {next(iter(by_image))}, which it lacks.'
            )
        self.note_annotations(objects)
        self.most_objects = max(map(len, objects))
        every = [each for own in objects for each in own]
        self.check_box_units(max((max(each['bbox'][2:]) for each in every), default=0))
        self._decide_crowds(every, like)
        self._objects = Packed(objects)
        in_threads(self._check_sizes, range(len(self)))

    def _decide_crowds(self, objects: list[dict[str, Any]], like: Any) -> None:
        single = {each['category_id'] for each in objects if not each['iscrowd']}
        own = {each['category_id'] for each in objects} - single
        self.crowd_classes = getattr(like, 'crowd_classes', set()) if like else own
        for each in objects:
            each['iscrowd'] &= each['category_id'] not in self.crowd_classes
        if self.crowd_classes and not like:
            names = ', '.join(self.classes[n] for n in sorted(self.crowd_classes))
            self.remarks.append(
                f'Every object of {names} is marked iscrowd, so they count as objects.'
            )
        if crowds := sum(each['iscrowd'] for each in objects):
            self.remarks.append(
                f'{crowds:,} of the {len(objects):,} objects of {self.split} are '
                'marked iscrowd, and do not count.'
            )

    def _check_sizes(self, index: int) -> None:
        declared, objects = tuple(self._sizes[index].tolist()), self._objects[index]
        size = list(self.annotated_size(index, declared, self.file) or declared)
        self._sizes[index] = size
        self.check_boxes(index, _corners(objects), tuple(size), self.file)
        for each in objects:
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
        boxes = _corners(objects)
        labels = np.array([each['category_id'] for each in objects], np.int64)
        if not self.masks:
            return dict(boxes=boxes, labels=labels)
        masks = (rle.decode(self._encoded(o['segmentation'], index)) for o in objects)
        return dict(boxes=boxes, labels=labels, masks=LayeredMasks.of(masks, size))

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
        found = [each for record in records.values() for each in record]
        truths = [dict(o, image_id=i) for i in records for o in self._objects[i]]
        for each in found:
            each.update(area=each['bbox'][2] * each['bbox'][3], iscrowd=0)
        scores: dict[str, Any] = coco_scores(found, truths, self._sizes, 'bbox')
        if self.masks:
            for each in truths:
                each['segmentation'] = self._encoded(
                    each['segmentation'], each['image_id']
                )
            for each in found:
                each['area'] = float(rle.area(each['segmentation']))
            of_masks = coco_scores(found, truths, self._sizes, 'segm')
            scores |= {f'mask_{name}': value for name, value in of_masks.items()}
        counted = {each['category_id'] for each in truths if not each['iscrowd']}
        unscored = [name for n, name in enumerate(self.classes) if n not in counted]
        return dict(scores, unscored_classes=unscored)


def _corners(objects: list[dict[str, Any]]) -> np.ndarray:
    boxes = np.array([each['bbox'] for each in objects], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _image_folder(root: Path, file: Path, first: str, options: DataOptions) -> Path:
    """Find the one folder with the first image that is not another split's."""
    start = root / (options.image_folder or '')
    if not start.is_dir():
        raise UserError(f'{start} is not a folder. Check data.image_folder.')
    folders = {start}
    for _ in range(2):
        # Not by glob, which would look at each of 100,000 images.
        folders |= {Path(e.path) for f in folders for e in os.scandir(f) if e.is_dir()}
    holding = [folder for folder in sorted(folders) if (folder / first).is_file()]
    # Where COCO and its exporters put them. Elsewhere may lie drawn-on copies.
    homes = (start, start / 'images')
    usual = [
        folder
        for folder in holding
        if folder in (file.parent, *homes)
        or (folder.parent in homes and folder.name in file.name)
    ]
    # Beside a folder that is named like the file lie those of the other splits.
    named = {f.parent: f for f in holding if f.name in file.name}
    others = [
        folder for folder in holding if named.get(folder.parent, folder) == folder
    ]
    if len(found := usual or others) != 1:
        fault = (
            f'in {" and in ".join(map(str, found))}'
            if found
            else f'nowhere below {start}'
        )
        raise UserError(
            f'{file} lists {first}, which is {fault}. Name the folder of the images '
            'with data.image_folder.'
        )
    return found[0]
