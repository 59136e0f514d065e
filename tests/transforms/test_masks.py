import math
import random

import numpy as np
import pytest
import torch

from selfsup import UserError
from selfsup.registry import MASK_GENERATORS
from selfsup.transforms import BlockMask, RandomMask

SEEDS = torch.arange(600).view(2, 300)


@pytest.mark.parametrize('kind', ['RandomMask', 'BlockMask'])
def test_a_mask_depends_only_on_its_seed(kind):
    generator = MASK_GENERATORS.build(dict(type=kind, ratio=0.4))
    hidden = generator(SEEDS, (6, 9)).hidden
    assert hidden.shape == (2, 300, 54)
    assert torch.equal(generator(SEEDS[1, 7:9], (6, 9)).hidden, hidden[1, 7:9])
    assert len(hidden.flatten(0, 1).unique(dim=0)) > 550


def test_kept_and_hidden_patches_are_each_others_complement():
    mask = RandomMask(0.75)(SEEDS, (14, 14))
    assert (mask.hidden.sum(-1) == 147).all() and mask.kept.shape[-1] == 49
    assert not mask.hidden.gather(-1, mask.kept).any()
    with pytest.raises(UserError, match='none of 4'):
        RandomMask(0.9)(SEEDS, (2, 2))


def block_mask_by_loop(rows, columns, budget):
    """BEiT's procedure, one rectangle after the other."""
    hidden, failures = np.zeros((rows, columns), bool), 0
    while failures < 10 and (left := budget - hidden.sum()):
        area, aspect = (
            random.uniform(4, left),
            math.exp(random.uniform(-1, 1) * math.log(1 / 0.3)),
        )
        height, width = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        failures += 1
        if height < rows and width < columns:
            y, x = random.randint(0, rows - height), random.randint(0, columns - width)
            block = hidden[y : y + height, x : x + width]
            if 0 < (~block).sum() <= left:
                block[:], failures = True, 0
    return hidden


@pytest.mark.parametrize(('grid', 'ratio'), [((14, 14), 0.4), ((8, 20), 0.15)])
def test_block_masks_have_the_distribution_of_the_sequential_procedure(grid, ratio):
    budget = int(ratio * math.prod(grid))
    ours = BlockMask(ratio)(torch.arange(2000), grid).hidden.view(-1, *grid).numpy()
    theirs = np.stack([block_mask_by_loop(*grid, budget) for _ in range(2000)])
    assert ours.sum((1, 2)).max() == budget
    assert abs(ours.sum() - theirs.sum()) / 2000 < 0.1
    assert np.abs(ours.mean(0) - theirs.mean(0)).max() < 0.06
    for axis in (1, 2):  # The edges tell the blocks' sizes and shapes.
        edges = [np.diff(each, axis=axis).sum() for each in (ours, theirs)]
        assert edges[0] == pytest.approx(edges[1], rel=0.03)


def test_block_masks_draw_their_ratio_and_whether_to_mask():
    counts = BlockMask((0.1, 0.5), prob=0.5)(SEEDS, (14, 14)).hidden.sum(-1)
    assert (counts == 0).float().mean() == pytest.approx(0.5, abs=0.06)
    assert counts[counts > 0].min() < 25 and 92 < counts.max() <= 98
