"""Generate all the views of an image that a config defines."""

import copy
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from selfsup.errors import UserError, check_choice, check_count, check_flag, construct
from selfsup.ops.seeds import seed_generators
from selfsup.structures import CROP_ID, PLACEMENT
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
        fixed: Each image has only this many different crops for the whole run, and each
            step uses one of them at random. The outputs of frozen layers can then be
            reused. Views with equal transforms share their crops. None makes a new crop
            every time.
        from_neighbour: Make the crops from a similar image, which the config's
            `neighbours` chooses, and not from the sampled image.

    Attributes:
        pool: The name of the first view that has the same fixed crops.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        count: int = 1,
        follow: str | None = None,
        shared: int | None = None,
        fixed: int | None = None,
        from_neighbour: bool = False,
    ) -> None:
        check_flag('from_neighbour', from_neighbour)
        check_count('count', count, minimum=0)
        self.transforms = [build_transform(cfg) for cfg in transforms]
        self.count = count
        self.follow, self.fixed, self.from_neighbour = follow, fixed, from_neighbour
        self.pool = ''
        if fixed is not None:
            check_count('fixed', fixed)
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
        seed: The run's seed, which determines the crops of `fixed` views.
    """

    def __init__(self, views: Mapping[str, Mapping[str, Any]], seed: int = 0) -> None:
        self.seed = seed
        self.recipes: dict[str, ViewRecipe] = {}
        built = {n: construct(ViewRecipe, views[n], f'views.{n}') for n in views}
        # The order decides which view gets which random numbers. Sort by name instead
        # of using the config order, because MMEngine sorts keys when it saves a config.
        for name in sorted(built, key=lambda n: (built[n].follow is not None, n)):
            recipe = built[name]
            if recipe.follow is not None:
                leaders = [n for n, r in self.recipes.items() if r.follow is None]
                check_choice('view to follow', recipe.follow, leaders)
                pair = recipe, self.recipes[recipe.follow]
                if any(each.fixed or each.from_neighbour for each in pair):
                    raise UserError(
                        'A view with fixed or from_neighbour cannot follow or be '
                        'followed.'
                    )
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
        self.has_fixed = any(recipe.fixed for recipe in self.recipes.values())
        self.uses_neighbour = any(r.from_neighbour for r in self.recipes.values())
        for name, recipe in self.recipes.items():
            recipe.pool = min(
                other
                for other in self.recipes
                if built[other].fixed == recipe.fixed
                and views[other]['transforms'] == views[name]['transforms']
            )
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
        # These crops' pixels must not depend on the boxes of the other crops.
        if self.has_fixed or self.uses_neighbour:
            return min(crop.max_downscale(height, width) for crop in crops.values())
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
        self,
        image: np.ndarray,
        boxes: Boxes | None = None,
        index: int = 0,
        neighbour: tuple[np.ndarray, int] | None = None,
    ) -> dict[str, list[Results]]:
        """Return the crops of each view, as dicts with 'img' and any added keys.

        Args:
            image: H×W×C, as uint8 RGB or as float32 in [0, 1].
            boxes: The boxes for the leading crop transforms, if `draw_boxes` has
                already sampled them.
            index: The image's index in the dataset, which determines its fixed crops.
            neighbour: The pixels and the index of the image for `from_neighbour` views.
        """
        stages: dict[tuple[str, int], Results] = {}
        views: dict[str, list[Results]] = {}
        fixed = _FixedCrops(self.seed) if self.has_fixed else None
        for name, recipe in self.recipes.items():
            views[name] = []
            pixels, source = (recipe.from_neighbour and neighbour) or (image, index)
            for crop_index in range(recipe.count):
                results: Results = {'img': pixels, PLACEMENT: FULL_IMAGE}
                if fixed:
                    results |= fixed.seed_crop(recipe, source)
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


class _FixedCrops:
    """Chooses the fixed crops of one sample, and never the same one twice."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._random = random.Random(random.getrandbits(63))
        self._unused: dict[str, list[int]] = {}

    def seed_crop(self, recipe: ViewRecipe, index: int) -> Results:
        """Seed the generators for the next crop, and return its id if it is fixed."""
        if not recipe.fixed:  # A fixed crop may just have seeded the generators.
            seed_generators(self._random.getrandbits(63))
            return {}
        if not self._unused.get(recipe.pool):
            self._unused[recipe.pool] = self._random.sample(
                range(recipe.fixed), recipe.fixed
            )
        key = f'{self._seed} {index} {recipe.pool} {self._unused[recipe.pool].pop()}'
        crop_id = random.Random(key).getrandbits(63)
        seed_generators(crop_id)
        return {CROP_ID: crop_id}
