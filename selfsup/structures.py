"""The data structures passed between the data loader, engine and algorithms.

In shapes, V is the number of crops in a view, B the batch size on this rank, N = V·B
the number of rows in crop-major order, L the number of patches in a crop, and D the
feature dimension.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from selfsup.errors import UserError

PLACEMENT = 'placement'  # key in `View.extras` for `box`, `flip` and `transposed`
CROP_ID = 'crop_id'  # key in `View.extras`; fixed crops with equal ids are identical
HOST_SEEDS = 'host_seeds'  # key in `View.extras` for `host_seeds`


class View(NamedTuple):
    """V crops of the same kind from each of the B images on this rank.

    A crop is the `box` region of its image, resized, then flipped, then transposed.

    Attributes:
        images: (V, B, C, H, W) normalised crops.
        seeds: (V, B) int64 random seeds for each crop's mask and drop path.
        extras: A (V, B, ...) tensor for each key that the transforms added.
    """

    images: Tensor
    seeds: Tensor
    extras: Mapping[str, Tensor] = {}

    @property
    def host_seeds(self) -> Tensor:
        """`seeds` on the CPU, to draw what sets a shape without waiting for a GPU."""
        return self.extras.get(HOST_SEEDS, self.seeds).cpu()

    @property
    def box(self) -> Tensor:
        """(V, B, 4) left, top, right and bottom, as fractions of the image size."""
        return self._placement()[..., :4]

    @property
    def flip(self) -> Tensor:
        """(V, B, 2) bool: whether each crop is flipped (horizontally, vertically)."""
        return self._placement()[..., 4:6].bool()

    @property
    def transposed(self) -> Tensor:
        """(V, B) bool: whether rows and columns are swapped, as in a 90° rotation."""
        return self._placement()[..., 6].bool()

    def _placement(self) -> Tensor:
        if PLACEMENT not in self.extras:
            raise UserError(
                "The view's box and flip are unknown, because one of its transforms "
                'may move pixels without recording it. If your custom transform does '
                'not move pixels, set `tracks_placement = True` in its class.'
            )
        return self.extras[PLACEMENT]

    def extra(self, key: str) -> Tensor:
        """Return the (V, B, ...) values that a transform stored as `results[key]`."""
        if key not in self.extras:
            raise UserError(
                f'The view has no {key!r}. A transform must set results[{key!r}] for '
                'every crop, to a number or to an array of a fixed shape.'
            )
        return self.extras[key]

    def map(self, function: Callable[[Tensor], Tensor]) -> 'View':
        """Apply `function` to each of the view's (V, B, ...) tensors."""
        extras = {key: function(value) for key, value in self.extras.items()}
        return View(function(self.images), function(self.seeds), extras)

    def part(self, images: slice) -> 'View':
        """Return all crops of the images in a slice of the batch dimension B."""
        return self.map(lambda tensor: tensor[:, images])

    def crops(self) -> list['View']:
        """Split into V views of one crop each, for one forward pass per crop."""
        return [self._crop(index) for index in range(len(self.seeds))]

    def _crop(self, index: int) -> 'View':
        return self.map(lambda tensor: tensor[index : index + 1])

    def join(self, other: 'View') -> 'View':
        """Concatenate two views along V, keeping the extras that both have."""
        if self.images.shape[1:] != other.images.shape[1:]:
            raise UserError('This method needs its two views to have the same size.')
        # Move the channels last for `cat`, to keep the channels-last memory format.
        images = torch.cat([view.images.movedim(2, -1) for view in (self, other)])
        extras = {
            key: torch.cat([value, other.extras[key]])
            for key, value in self.extras.items()
            if key in other.extras and value.shape[1:] == other.extras[key].shape[1:]
        }
        return View(images.movedim(-1, 2), torch.cat([self.seeds, other.seeds]), extras)


class ViewShape(NamedTuple):
    """The number of crops per image in a view, and their size in pixels."""

    crops: int
    height: int
    width: int


class Mask(NamedTuple):
    """The patches to hide from a backbone. Patches are numbered row by row.

    The backbone drops the masked patches, or replaces them with `token` if it is set.

    Attributes:
        hidden: (..., L) bool, True for the masked patches.
        kept: (..., K) indices of the visible patches, in the order that the backbone
            returns them. None if their number differs between crops.
        token: (D,) mask token, which replaces each masked patch before the position
            embedding is added.
    """

    hidden: Tensor
    kept: Tensor | None = None
    token: Tensor | None = None

    def with_token(self, token: Tensor) -> 'Mask':
        """Return a mask that replaces its hidden patches with `token`."""
        return Mask(self.hidden, None, token.flatten())

    def map(self, function: Callable[[Tensor], Tensor]) -> 'Mask':
        """Apply `function` to `hidden` and `kept`."""
        kept = None if self.kept is None else function(self.kept)
        return Mask(function(self.hidden), kept, self.token)


class Features:
    """A backbone's outputs. Only those that were requested are set.

    Attributes:
        pooled: (N, D), after the final norm.
        patches: (N, L, D) patch tokens, or (N, K, D) if a mask dropped some. For a
            convolutional network, the positions of its last feature map.
        maps: (N, C, H/stride, W/stride) feature maps, by stride.
    """

    NAMES = ('pooled', 'patches', 'maps')

    pooled: Tensor
    patches: Tensor
    maps: dict[int, Tensor]

    def __init__(self, **outputs: Any) -> None:
        vars(self).update(outputs)


class Batch(TypedDict):
    """The part of a global batch that is on this rank.

    Attributes:
        views: The views, keyed by their names in the config's `views`.
        index: (B,) indices into the dataset.
        label: (B,) class indices, or -1 for images without a label.
        targets: Each image's annotations, if the dataset has any.
    """

    views: dict[str, View]
    index: Tensor
    label: Tensor
    targets: NotRequired[list[Any]]
