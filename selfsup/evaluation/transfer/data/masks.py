"""Compact instance masks: about the memory of one mask, for any number of objects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass
class LayeredMasks:
    """N possibly overlapping masks, stored as one map of disjoint regions.

    A nearest-neighbour transform of `regions` is equivalent to the same transform of
    each mask. Indexing returns uint8 masks, each of shape (H, W).

    Attributes:
        regions: The (H, W) region index of each pixel. Region 0 is outside all masks.
        members: (N, regions) flags for whether each mask contains each region.
    """

    regions: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, masks: Iterable[np.ndarray], size: tuple[int, ...]) -> 'LayeredMasks':
        """Combine binary (H, W) masks, where `size` is (H, W)."""
        regions = np.zeros(size, np.int32)
        owners: list[tuple[int, ...]] = [()]
        count = 0
        for count, mask in enumerate(masks, 1):
            columns, rows = np.nonzero(mask.T)  # COCO masks are column-major.
            old, inverse = np.unique(regions[rows, columns], return_inverse=True)
            regions[rows, columns] = len(owners) + inverse
            owners += [(*owners[region], count - 1) for region in old]
        members = np.zeros((count, len(owners)), np.uint8)
        for region, inside in enumerate(owners):
            members[list(inside), region] = 1
        return cls(regions, members)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.members[index].take(self.regions, axis=-1)


@dataclass
class PastedMasks:
    """Predicted masks that are pasted into a full-size (H, W) array on access.

    Attributes:
        patches: (N, 1, M, M) mask probabilities, each relative to its box.
        boxes: (N, 4) boxes as x0, y0, x1, y1 in pixels.
        size: The height and width of the image.
    """

    patches: np.ndarray
    boxes: np.ndarray
    size: tuple[int, ...]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self.boxes)))

    def __getitem__(self, index: int) -> np.ndarray:
        from torchvision.models.detection.roi_heads import paste_masks_in_image

        box = self.boxes[index]
        margin = (box[2:] - box[:2]) / self.patches.shape[-1] + 2
        left, top = (box[:2] - margin).clip(0).astype(int)
        right, bottom = np.minimum(box[2:] + margin, self.size[::-1]).astype(int)
        moved = torch.tensor(box - [left, top, left, top])[None]
        patch = torch.from_numpy(self.patches[index : index + 1])
        window = paste_masks_in_image(
            patch, moved, (int(bottom - top), int(right - left))
        )
        mask = np.zeros(self.size, np.uint8, 'F')
        mask[top:bottom, left:right] = window[0, 0] > 0.5
        return mask
