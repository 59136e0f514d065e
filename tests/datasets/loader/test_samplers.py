import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfsup.datasets import SlidingWindowSampler


def draws(sampler):
    return np.concatenate([sampler.batch(step) for step in range(sampler.steps)])


def test_windows_overlap_by_seven_eighths_and_an_image_gets_eight_visits_a_lap():
    sampler = SlidingWindowSampler(10_240, 64, 0, epochs=8, window=1024, stride=128)
    drawn = draws(sampler)
    windows = [set(window) for window in drawn.reshape(80, 1024)]
    assert {len(window) for window in windows} == {1024}
    assert {len(windows[k] & windows[k - 1]) for k in range(80)} == {896}
    assert set(np.bincount(drawn)) == {8}
    positions = np.argsort(drawn, kind='stable').reshape(-1, 8)
    gaps = np.diff(positions)
    assert gaps[gaps < 2048].mean() == pytest.approx(1024, rel=0.02)
    assert gaps[gaps < 2048].std() > 300  # each window is shuffled anew
    assert np.ptp(drawn[:1024]) > 9000  # it slides over a permutation, not the files


def test_imagenet_gets_the_papers_values_and_a_small_set_its_share():
    full = SlidingWindowSampler(1_281_167, 256, 0, epochs=200)
    assert (full.window, full.stride, full.windows) == (131072, 16384, 1955)
    small = SlidingWindowSampler(50_000, 256, 0, epochs=200)
    assert (small.window, small.stride) == (19 * 256, 19 * 32)


@given(
    st.integers(0, 3000), st.integers(1, 64), st.floats(0.1, 9), st.integers(8, 4000)
)
def test_a_run_reaches_every_image_or_says_how_many(extra, batch, epochs, window):
    size = batch + extra
    sampler = SlidingWindowSampler(size, batch, 1, epochs, window, window // 8)
    drawn = draws(sampler)
    assert (np.diff(np.sort(drawn.reshape(-1, batch))) > 0).all()
    (line,) = sampler.describe()
    if (reached := len(set(drawn))) < size:
        assert epochs < 1
        assert f'only {reached:,} images' in line


def test_a_step_does_not_depend_on_those_before():
    first, second = (SlidingWindowSampler(999, 8, 3, 9, 64, 8) for _ in range(2))
    assert (draws(first)[8 * 500 : 8 * 501] == second.batch(500)).all()
