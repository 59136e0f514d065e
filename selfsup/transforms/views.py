"""Generate all the views of an image that a config defines."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.errors import UserError, check_choice, check_count, construct
from selfsup.structures import PLACEMENT
from selfsup.transforms.base import Results
from selfsup.transforms.build import build_transform
from selfsup.transforms.geometry import DRAWN_BOX, RandomResizedCrop
from selfsup.transforms.placement import FULL_IMAGE

Boxes = dict[str, np.ndarray]  # for each view, a (crops, 4) array of `DRAWN_BOX` values


class ViewRecipe:
    """The transforms and the number of crops for one named view.

    Args:
        transforms: Applied in order, independently for each crop.
        count: The number of crops per image. Zero disables the view.
        follow: The name of another view to start from, for view-sharing ablations.
        shared: The number of leading transforms to replace with the result of the same
            number of transforms on the first crop of `follow`. Defaults to all.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        count: int = 1,
        follow: str | None = None,
        shared: int | None = None,
    ) -> None:
        check_count('count', count, minimum=0)
        self.transforms = [build_transform(cfg) for cfg in transforms]
        self.count = count
        self.follow = follow
        if follow is None and shared is not None:
            raise UserError(
                'shared needs follow. Set follow to the name of the view to share '
                'transforms with.'
            )
        self.shared = len(transforms) if shared is None else shared
        check_count('shared', self.shared, minimum=0)


class MultiView:
    """Generates all views of an image.

    Args:
        views: The `views` of a config, which maps each view name to its `ViewRecipe`
            options.
    """

    def __init__(self, views: Mapping[str, Mapping[str, Any]]) -> None:
        self.recipes: dict[str, ViewRecipe] = {}
        built = {n: construct(ViewRecipe, views[n], f'views.{n}') for n in views}
        # The order decides which view gets which random numbers. Sort by name instead
        # of using the config order, because MMEngine sorts keys when it saves a config.
        for name in sorted(built, key=lambda n: (built[n].follow is not None, n)):
            recipe = built[name]
            if recipe.follow is not None:
                leaders = [n for n, r in self.recipes.items() if r.follow is None]
                check_choice('view to follow', recipe.follow, leaders)
                if recipe.shared > len(self.recipes[recipe.follow].transforms):
                    raise UserError(
                        f'views.{name} shares {recipe.shared} transforms, more than '
                        f'views.{recipe.follow} has.'
                    )
            if recipe.count:
                self.recipes[name] = recipe
        # The (view, transform count) stages that views with `follow` start from.
        self._shared_stages = {
            (r.follow, r.shared) for r in self.recipes.values() if r.follow
        }
        self._untracked = {
            n for n, r in self.recipes.items() if not self._tracks_placement(r)
        }

    def draw_boxes(self, boxes: Boxes, height: int, width: int) -> float:
        """Sample the boxes of the leading `RandomResizedCrop`s before decoding.

        Args:
            boxes: Receives the sampled boxes, by view name.
            height, width: The full size of the image, in pixels.

        Returns:
            The factor by which the image can be downscaled without any crop losing
                resolution. It is 1, and no boxes are sampled, if a view starts with
                another transform.
        """
        independent = {
            n: r for n, r in self.recipes.items() if not (r.follow and r.shared)
        }
        crops: Any = {n: next(iter(r.transforms), None) for n, r in independent.items()}
        if any(type(crop) is not RandomResizedCrop for crop in crops.values()):
            return 1
        max_downscale = math.inf
        for name, crop in crops.items():
            drawn = np.array(
                [crop.draw_box(height, width) for _ in range(independent[name].count)]
            )
            max_downscale = min(max_downscale, (drawn[:, 2:] / crop.shape).min())
            boxes[name] = drawn / (height, width, height, width)
        return max_downscale

    def _tracks_placement(self, recipe: ViewRecipe) -> bool:
        transforms = recipe.transforms
        if recipe.follow:
            shared = self.recipes[recipe.follow].transforms[: recipe.shared]
            transforms = shared + transforms[recipe.shared :]
        return all(getattr(each, 'tracks_placement', False) for each in transforms)

    def __call__(
        self, image: np.ndarray, boxes: Boxes | None = None
    ) -> dict[str, list[Results]]:
        """Return the crops of each view, as dicts with 'img' and any added keys.

        Args:
            image: H×W×C, as uint8 RGB or as float32 in [0, 1].
            boxes: The boxes for the leading crop transforms, if `draw_boxes` has
                already sampled them.
        """
        stages: dict[tuple[str, int], Results] = {}
        views: dict[str, list[Results]] = {}
        for name, recipe in self.recipes.items():
            views[name] = []
            for crop_index in range(recipe.count):
                results: Results = {'img': image, PLACEMENT: FULL_IMAGE}
                done = 0
                if recipe.follow and recipe.shared:
                    done = recipe.shared
                    results = copy.deepcopy(stages[recipe.follow, done])
                if boxes and name in boxes:
                    results[DRAWN_BOX] = boxes[name][crop_index]
                for transform in recipe.transforms[done:]:
                    results = transform(results)
                    done += 1
                    if (
                        self._shared_stages
                        and crop_index == 0
                        and (name, done) in self._shared_stages
                    ):
                        stages[name, done] = copy.deepcopy(results)
                if name in self._untracked:
                    results.pop(PLACEMENT, None)
                views[name].append(results)
        return views
