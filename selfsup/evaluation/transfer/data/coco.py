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
)
from selfsup.evaluation.transfer.data.layouts import TRAINVAL_SPLIT
from selfsup.evaluation.transfer.data.masks import LayeredMasks
from selfsup.fileio import is_work_dir
from selfsup.metrics.coco import coco_scores


def _json_files(root: Path) -> list[Path]:
    """List the JSON files at most two folders deep, or those named like instances."""
    pattern = '[!.]*.[jJ][sS][oO][nN]'
    files = [f for n in range(3) for f in sorted(root.glob('[!.]*/' * n + pattern))]
    files = [
        file
        for file in files
        if not any(is_work_dir(root / f) for f in file.relative_to(root).parents[:-1])
    ]
    return [file for file in files if 'instances' in file.name.lower()] or files


def _is_coco(file: Path) -> bool:
    """Return whether a JSON file has COCO's keys. Exporters add other JSON files."""
    contents = file.read_bytes()
    return all(key in contents for key in (b'"images"', b'"annotations"'))


def find_file(root: Path, splits: Sequence[str]) -> Path | None:
    """Find the JSON file with a split name in its path.

    The names in `splits` are tried in order. Returns None if none matches.
    """
    files = _json_files(root)
    for split in splits:
        named = [f for f in files if split.lower() in str(f.relative_to(root)).lower()]
        # Neither 'train' nor 'val' may match trainval.json.
        if TRAINVAL_SPLIT not in split:
            named = [f for f in named if TRAINVAL_SPLIT not in f.name.lower()]
        if len(named) > 1 and len(named := list(filter(_is_coco, named))) > 1:
            raise UserError(
                f'Both {named[0]} and {named[1]} could be the {split} split. Name one '
                'with data.train_split and data.test_split, as in train2017.'
            )
        if named:
            return named[0]
    return None


def find_unsplit_file(root: Path) -> Path | None:
    """Return the only COCO file in a folder that has none for a training split."""
    if len(files := list(filter(_is_coco, _json_files(root)))) > 1:
        raise UserError(
            f'{root} has several COCO files, such as {files[0].name} and '
            f'{files[1].name}, and none is named like a training split. Name one with '
            'data.train_split.'
        )
    return files[0] if files else None


class COCOInstances(Annotated):
    """A split with boxes, and optionally masks, from a COCO instances file.

    Args:
        file: The JSON annotation file.
        train: The training split, whose classes are reused. None if this is the
            training split, which reads its classes from `file`.
        masks: Whether to read instance masks too.

    Attributes:
        crowd_classes: The classes whose training objects are all marked `iscrowd`. They
            are treated as normal objects, because some exporters set `iscrowd` on every
            run-length encoded (RLE) mask.
    """

    crowd_classes: set[int]

    def __init__(
        self,
        root: Path,
        file: Path,
        options: DataOptions,
        train: Any,
        masks: bool,
    ) -> None:
        self.file, self.masks = file, masks
        try:
            content = json.loads(file.read_bytes())
            images = content['images']
            names = [image['file_name'].replace('\\', '/') for image in images]
            folder = _image_folder(root, file, names[0], options) if names else root
            super().__init__(folder, names, str(file.relative_to(root)), options)
            categories = dict(
                sorted((c['id'], c['name']) for c in content['categories'])
            )
            self.classes = list(
                train.classes if train else dict.fromkeys(categories.values())
            )
            self._sizes = np.array([[i['height'], i['width']] for i in images], int)
            ((number, count),) = Counter(i['id'] for i in images).most_common(1)
            if count > 1:
                raise UserError(f'{file} gives {count} images the id {number!r}.')
            by_image = defaultdict(list)
            for annotation in content['annotations']:
                try:
                    fields = self._read(annotation, categories)
                    by_image[annotation['image_id']].append(fields)
                except UserError as error:
                    options.reject(error)
            objects = [by_image.pop(image['id'], []) for image in images]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{file} is not a COCO instances file: {error!r}.'
            ) from error
        for number in by_image:
            options.reject(
                UserError(
                    f'{file} annotates image {number}, which is not in its list of '
                    'images.'
                )
            )
        self.set_objects(objects, train)
        self.read_each(self._check_sizes, None)

    def set_objects(self, objects: list[list[dict[str, Any]]], train: Any) -> None:
        """Check and keep each image's objects, in the form that `_read` returns."""
        self.metric = 'mask_AP' if self.masks else 'AP'
        self.note_annotations(objects)
        self.most_objects = max(map(len, objects))
        all_objects = [each for image_objects in objects for each in image_objects]
        self.check_box_units(
            max((max(each['bbox'][2:]) for each in all_objects), default=0)
        )
        self._resolve_crowds(all_objects, train)
        self._objects = Packed(objects)

    def classes_in(self, index: int) -> np.ndarray:
        return np.array([each['category_id'] for each in self._objects[index]], int)

    def _resolve_crowds(self, objects: list[dict[str, Any]], train: Any) -> None:
        """Set `crowd_classes`, and clear `iscrowd` on the objects of these classes."""
        non_crowd = {each['category_id'] for each in objects if not each['iscrowd']}
        crowd_only = {each['category_id'] for each in objects} - non_crowd
        self.crowd_classes = (
            getattr(train, 'crowd_classes', set()) if train else crowd_only
        )
        for each in objects:
            each['iscrowd'] &= each['category_id'] not in self.crowd_classes
        if self.crowd_classes and not train:
            names = ', '.join(self.classes[n] for n in sorted(self.crowd_classes))
            self.remarks.append(
                f'Every object of {names} is marked iscrowd, so they are treated as '
                'normal objects.'
            )
        if crowds := sum(each['iscrowd'] for each in objects):
            self.remarks.append(
                f'{crowds:,} of the {len(objects):,} objects of {self.split} are '
                'marked iscrowd and are ignored.'
            )

    def _check_sizes(self, index: int) -> None:
        declared, objects = tuple(self._sizes[index].tolist()), self._objects[index]
        size = list(self.annotated_size(index, declared, self.file) or declared)
        self._sizes[index] = size
        self.check_boxes(index, _corners(objects), tuple(size), self.file)
        for each in objects:
            if (
                isinstance(mask := each['segmentation'], dict)
                and mask.get('size') != size
            ):
                raise UserError(
                    f'{self.file} has a mask of another size than {self.path(index)}.'
                )

    def _read(
        self, annotation: dict[str, Any], categories: dict[int, str]
    ) -> dict[str, Any]:
        """Validate one annotation, and return the fields that are used."""
        where = f'Annotation {annotation.get("id")} in {self.file}'
        if (name := categories.get(annotation['category_id'])) not in self.classes:
            raise UserError(
                f'{where} has category {name or annotation["category_id"]!r}, which is '
                'not a category of the training file.'
            )
        _, _, width, height = box = [float(value) for value in annotation['bbox']]
        if not (np.isfinite(box).all() and min(width, height) >= 0):
            raise UserError(f'{where} has the invalid box {box}.')
        segmentation = (annotation.get('segmentation') or []) if self.masks else None
        if isinstance(segmentation, list):
            flat = segmentation and not isinstance(segmentation[0], list)
            segmentation = [
                p for p in ([segmentation] if flat else segmentation) if len(p) >= 6
            ]
        if self.masks and not segmentation and min(width, height) >= 1:
            raise UserError(
                f'{where} has no mask. To use only boxes, set model.masks=False.'
            )
        return dict(
            bbox=box,
            category_id=self.classes.index(name),
            iscrowd=int(annotation.get('iscrowd', 0)),
            area=annotation.get('area', width * height),
            segmentation=segmentation,
        )

    def _encoded(self, segmentation: Any, index: int) -> Any:
        """Convert a mask in any COCO format to compressed RLE."""
        height, width = self._sizes[index].tolist()
        if isinstance(segmentation, dict):
            compressed = not isinstance(segmentation['counts'], list)
            return (
                segmentation
                if compressed
                else rle.frPyObjects(segmentation, height, width)
            )
        if segmentation:
            return rle.merge(rle.frPyObjects(segmentation, height, width))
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
        detections = [
            dict(image_id=index, bbox=b, category_id=c, score=s) for b, c, s in rows
        ]
        for each, mask in zip(detections, prediction.get('masks', ()), strict=False):
            each['segmentation'] = rle.encode(np.asfortranarray(mask, np.uint8))
        return detections

    def score(self, records: dict[int, Any]) -> dict[str, Any]:
        detections = [each for record in records.values() for each in record]
        truths = [dict(o, image_id=i) for i in records for o in self._objects[i]]
        for each in detections:
            each.update(area=each['bbox'][2] * each['bbox'][3], iscrowd=0)
        scores: dict[str, Any] = coco_scores(detections, truths, self._sizes, 'bbox')
        if self.masks:
            for each in truths:
                each['segmentation'] = self._encoded(
                    each['segmentation'], each['image_id']
                )
            for each in detections:
                each['area'] = float(rle.area(each['segmentation']))
            mask_scores = coco_scores(detections, truths, self._sizes, 'segm')
            scores |= {f'mask_{name}': value for name, value in mask_scores.items()}
        for key in scores.keys() & {'AP50_by_class', 'mask_AP50_by_class'}:
            scores[key] = {
                self.classes[n]: x for n, x in scores[key].items() if x is not None
            }
        counted = {each['category_id'] for each in truths if not each['iscrowd']}
        unscored = [name for n, name in enumerate(self.classes) if n not in counted]
        return dict(scores, unscored_classes=unscored)


def _corners(objects: list[dict[str, Any]]) -> np.ndarray:
    """Convert the objects' x, y, w, h boxes to an (N, 4) array of x0, y0, x1, y1."""
    boxes = np.array([each['bbox'] for each in objects], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def _image_folder(
    root: Path, file: Path, first_image: str, options: DataOptions
) -> Path:
    """Find the one folder that has the first image and is not for another split."""
    start = root / (options.image_folder or '')
    if not start.is_dir():
        raise UserError(f'{start} is not a folder. Check data.image_folder.')
    folders = {start}
    for _ in range(2):
        # scandir, because glob would inspect each of about 100,000 images.
        folders |= {Path(e.path) for f in folders for e in os.scandir(f) if e.is_dir()}
    candidates = [
        folder
        for folder in sorted(folders)
        if (folder / first_image).is_file() and not is_work_dir(folder)
    ]
    # Prefer where COCO and its exporters put images. Other folders may contain copies
    # with the annotations drawn on them.
    standard_dirs = [
        start,
        *(f for f in folders if f.parent == start and f.name.lower() == 'images'),
    ]
    usual = [
        folder
        for folder in candidates
        if folder in (file.parent, *standard_dirs)
        or (folder.parent in standard_dirs and folder.name.lower() in file.name.lower())
    ]
    # If a folder is named like the annotation file, its siblings are other splits.
    named = {f.parent: f for f in candidates if f.name in file.name}
    others = [
        folder for folder in candidates if named.get(folder.parent, folder) == folder
    ]
    # In train/annotations/x.json, the images of that split are in train/images.
    near = [f for f in others if f.is_relative_to(file.parent.parent)]
    if len(found := usual or near or others) != 1:
        location = (
            f'in {" and in ".join(map(str, found))}'
            if found
            else f'not found under {start}'
        )
        raise UserError(
            f'{file} lists {first_image}, which is {location}. Set data.image_folder '
            'to the folder of the images.'
        )
    return found[0]
