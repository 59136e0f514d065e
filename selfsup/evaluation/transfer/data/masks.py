"""Holding an image's masks in the memory of one, however many objects it has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass
class LayeredMasks:
    """N masks, which may overlap, as one map of the regions that they cut it into.

    A transform that takes the nearest pixel moves the map as it would each mask.

    Attributes:
        regions: (H, W) numbers. Region 0 lies in no mask.
        members: (N, regions): whether each region lies in each mask.
    """

    regions: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, masks: Iterable[np.ndarray], size: tuple[int, ...]) -> 'LayeredMasks':
        regions = np.zeros(size, np.int32)
        owners: list[tuple[int, ...]] = [()]
        count = 0
        for count, mask in enumerate(masks, 1):
            columns, rows = np.nonzero(mask.T)  # COCO's masks lie column by column.
            old, places = np.unique(regions[rows, columns], return_inverse=True)
            regions[rows, columns] = len(owners) + places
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
    """Predicted (N, 1, M, M) patches, each pasted into its box when it is asked for."""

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
