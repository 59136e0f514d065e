"""The data that the loader, the engine and the algorithms pass to each other.

Shapes use V for the crops of one view, B for this rank's images, N for V·B rows in
crop-major order, L for the patches of a crop, and D for a feature's width.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from selfsup.errors import UserError

PLACEMENT = 'placement'  # the extra behind `View.box`, `.flip` and `.transposed`


class View(NamedTuple):
    """V crops of one kind from each of this rank's B images.

    A crop is the image's `box`, resized, then flipped, then transposed.

    Attributes:
        images: (V, B, C, H, W), normalised.
        seeds: (V, B) int64, from which a crop's mask and drop path are drawn.
        extras: A (V, B, ...) tensor for each key that the transforms added.
    """

    images: Tensor
    seeds: Tensor
    extras: Mapping[str, Tensor] = {}

    @property
    def box(self) -> Tensor:
        """(V, B, 4): left, top, right and bottom, as fractions of the image's sides."""
        return self._placement()[..., :4]

    @property
    def flip(self) -> Tensor:
        """(V, B, 2) bool: whether a crop is flipped horizontally, and vertically."""
        return self._placement()[..., 4:6].bool()

    @property
    def transposed(self) -> Tensor:
        """(V, B) bool: whether rows and columns are swapped, as by a quarter turn."""
        return self._placement()[..., 6].bool()

    def _placement(self) -> Tensor:
        if PLACEMENT not in self.extras:
            raise UserError(
                "The view's box and flip are unknown, because one of its transforms "
                'may move pixels without recording it. If a transform of your own '
                'moves none, set `tracks_placement = True` in its class.'
            )
        return self.extras[PLACEMENT]

    def extra(self, key: str) -> Tensor:
        """Return the (V, B, ...) values that a transform stored as `results[key]`."""
        if key not in self.extras:
            raise UserError(
                f'The view has no {key!r}. A transform must set results[{key!r}] for '
                'every crop, to a number or to an array of one shape.'
            )
        return self.extras[key]

    def map(self, function: Callable[[Tensor], Tensor]) -> 'View':
        """Apply `function` to each of the view's (V, B, ...) tensors."""
        extras = {key: function(value) for key, value in self.extras.items()}
        return View(function(self.images), function(self.seeds), extras)

    def part(self, images: slice) -> 'View':
        """Return all crops of some of the images."""
        return self.map(lambda tensor: tensor[:, images])

    def crops(self) -> list['View']:
        """Split into V views of one crop each, for one forward pass per crop."""
        return [self._crop(number) for number in range(len(self.seeds))]

    def _crop(self, number: int) -> 'View':
        return self.map(lambda tensor: tensor[number : number + 1])

    def join(self, other: 'View') -> 'View':
        """Concatenate the crops of two views, with the extras that both have."""
        if self.images.shape[1:] != other.images.shape[1:]:
            raise UserError('This method needs its two views to have the same size.')
        # Concatenated with the channels last, so that they stay last in memory.
        images = torch.cat([view.images.movedim(2, -1) for view in (self, other)])
        extras = {
            key: torch.cat([value, other.extras[key]])
            for key, value in self.extras.items()
            if key in other.extras and value.shape[1:] == other.extras[key].shape[1:]
        }
        return View(images.movedim(-1, 2), torch.cat([self.seeds, other.seeds]), extras)


class ViewShape(NamedTuple):
    """How many crops of one kind each image gives, and their size in pixels."""

    crops: int
    height: int
    width: int


class Mask(NamedTuple):
    """The patches that a backbone must not see, numbered row by row.

    The backbone drops them, unless the mask has a `token` to put in their place.

    Attributes:
        hidden: (..., L) bool, true for the masked patches.
        kept: (..., K) indices of the other patches, in the order that the backbone
            returns them. None if their number differs between crops.
        token: (D,), which replaces each hidden patch before positions are added.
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


class _OptionalKeys(TypedDict, total=False):
    targets: list[Any]


class Batch(_OptionalKeys):
    """This rank's part of a global batch.

    Attributes:
        views: By their names in the config's `views`.
        index: (B,) indices into the data set.
        label: (B,) class numbers, or -1 where the data has none.
        targets: Each image's annotations, if the data set has any.
    """

    views: dict[str, View]
    index: Tensor
    label: Tensor
