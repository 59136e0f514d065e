import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from selfsup.ops import seeds
from selfsup.transforms import RandomMask


def splitmix(seed, counter):
    z = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**40))
def test_derive_is_splitmix64(seed, counter):
    ours = seeds.derive(torch.tensor(seed), seeds.MASK, torch.tensor(counter))
    assert int(ours) % 2**64 == splitmix(splitmix(seed, seeds.MASK), counter)


def test_uniform_is_uniform_for_neighbouring_seeds():
    drawn = seeds.uniform(torch.arange(4000), seeds.DROP_PATH, 3)
    assert stats.kstest(drawn.flatten(), 'uniform').pvalue > 0.01
    assert torch.corrcoef(drawn.T).triu(1).abs().max() < 0.05


@pytest.mark.parametrize(
    ('patches', 'ratio', 'kept'), [(196, 0.15, 166), (196, 0.3, 137), (100, 0.9, 10)]
)
def test_each_sample_keeps_its_own_evenly_drawn_patches(patches, ratio, kept):
    keep = RandomMask(ratio)(torch.arange(2000), (1, patches)).kept
    assert keep.shape == (2000, kept)
    assert (keep.sort().values.diff() > 0).all()
    assert len(keep.sort().values.unique(dim=0)) == 2000
    share = keep.flatten().bincount(minlength=patches) / 2000
    assert (share - kept / patches).abs().max() < 0.045
