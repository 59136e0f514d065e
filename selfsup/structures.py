"""What the loader, the engine and the algorithms hand to each other."""

from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from selfsup.errors import UserError


class View(NamedTuple):
    """V crops of one kind from each of this rank's B images.

    Attributes:
        images: (V, B, C, H, W), normalised.
        seeds: (V, B) int64, from which a crop's mask and drop path are drawn.
    """

    images: Tensor
    seeds: Tensor

    def part(self, images: slice) -> 'View':
        """Keep all crops of some of the images."""
        return View(self.images[:, images], self.seeds[:, images])

    def join(self, other: 'View') -> 'View':
        """Put the crops of two views together, for one forward pass over both."""
        if self.images.shape[1:] != other.images.shape[1:]:
            raise UserError('This method needs its two views to be of one size.')
        # Joined with the channels last, so that they stay so in memory.
        images = torch.cat([view.images.movedim(2, -1) for view in (self, other)])
        return View(images.movedim(-1, 2), torch.cat([self.seeds, other.seeds]))

    def crops(self) -> list['View']:
        """Split into V views of one crop each, for one forward pass per crop."""
        pairs = zip(self.images.split(1), self.seeds.split(1), strict=True)
        return [View(*pair) for pair in pairs]


class ViewShape(NamedTuple):
    """How many crops of one kind each image gives, and their size."""

    crops: int
    height: int
    width: int


class Targets(TypedDict, total=False):
    """In a dense task, each image's boxes or maps, and its `size` before padding."""

    targets: list[dict[str, Any]]


class Batch(Targets):
    """This rank's share of a global batch.

    Attributes:
        views: By the names that the config's `views` gives them.
        index: (B,) places in the data set.
        label: (B,) class numbers, or -1 where the data has none.
    """

    views: dict[str, View]
    index: Tensor
    label: Tensor
