"""From one image to all of a recipe's views."""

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
    """How to make one kind of view.

    Args:
        transforms: Applied in order, afresh for each crop.
        count: Crops of this kind from each image. Zero turns the view off.
        follow: The name of another view to start from, for view-sharing ablations.
        shared: How many leading transforms to take from that view's first crop in
            place of this view's own. By default all.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        count: int = 1,
        follow: str | None = None,
        shared: int | None = None,
    ) -> None:
        check_count('count', count, least=0)
        self.transforms = [build_transform(cfg) for cfg in transforms]
        self.count = count
        self.follow = follow
        if follow is None and shared is not None:
            raise UserError('shared needs follow, the name of the view to share with.')
        self.shared = len(transforms) if shared is None else shared
        check_count('shared', self.shared, least=0)


class MultiView:
    """Makes the views of a config's `views`, a dict of `ViewRecipe` options."""

    def __init__(self, views: Mapping[str, Mapping[str, Any]]) -> None:
        self.recipes: dict[str, ViewRecipe] = {}
        built = {n: construct(ViewRecipe, views[n], f'views.{n}') for n in views}
        # Not in the config's order, which decides who gets which random draws: MMEngine
        # sorts the keys when it writes a config.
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
        # The intermediate images that following views start from.
        self._wanted = {(r.follow, r.shared) for r in self.recipes.values() if r.follow}
        self._untracked = {
            n for n, r in self.recipes.items() if not self._tracks_placement(r)
        }

    def draw_boxes(self, boxes: Boxes, height: int, width: int) -> float:
        """Draw all first crops now, and tell how far the image may shrink for them."""
        fresh = {n: r for n, r in self.recipes.items() if not (r.follow and r.shared)}
        crops: Any = {n: next(iter(r.transforms), None) for n, r in fresh.items()}
        if any(type(crop) is not RandomResizedCrop for crop in crops.values()):
            return 1
        max_downscale = math.inf
        for name, crop in crops.items():
            drawn = np.array(
                [crop.draw_box(height, width) for _ in range(fresh[name].count)]
            )
            max_downscale = min(max_downscale, drawn[:, 2:].min() / crop.size)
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
        """Return each view's crops: dicts with 'img' and any keys that were added.

        Args:
            image: H×W×C, as uint8 RGB or as float32 in [0, 1].
            boxes: The first crop's boxes, if `draw_boxes` has drawn them already.
        """
        stages: dict[tuple[str, int], Results] = {}
        views: dict[str, list[Results]] = {}
        for name, recipe in self.recipes.items():
            views[name] = []
            for number in range(recipe.count):
                results: Results = {'img': image, PLACEMENT: FULL_IMAGE}
                done = 0
                if recipe.follow and recipe.shared:
                    done = recipe.shared
                    results = copy.deepcopy(stages[recipe.follow, done])
                if boxes and name in boxes:
                    results[DRAWN_BOX] = boxes[name][number]
                for transform in recipe.transforms[done:]:
                    results = transform(results)
                    done += 1
                    if self._wanted and number == 0 and (name, done) in self._wanted:
                        stages[name, done] = copy.deepcopy(results)
                if name in self._untracked:
                    results.pop(PLACEMENT, None)
                views[name].append(results)
        return views
