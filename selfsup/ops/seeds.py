"""Random numbers as pure functions of a seed, identical on every device and rank."""

import random

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants, as signed integers because torch's int64 wraps around.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)

# The values of `purpose`. Each one selects an independent random sequence of a seed.
SAMPLE, VIEW, MASK, DROP_PATH, STEP, DIRECTIONS = range(6)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))


def _splitmix(seeds: Tensor, counter: Tensor) -> Tensor:
    bits = seeds + (counter + 1) * _STEP
    bits = _xor_shift(bits, 30) * _MULTIPLIERS[0]
    bits = _xor_shift(bits, 27) * _MULTIPLIERS[1]
    return _xor_shift(bits, 31)


def derive(seeds: Tensor, purpose: int, counter: Tensor) -> Tensor:
    """Return the random int64 at index `counter` of each seed's `purpose` sequence.

    `seeds` and `counter` are int64 tensors that broadcast against each other.
    """
    return _splitmix(_splitmix(seeds, seeds.new_full((), purpose)), counter)


def seed_generators(seed: int) -> None:
    """Seed the global CPU generators, which third-party transforms also use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed >> 32)


def random_bits(seeds: Tensor, purpose: int, count: int) -> Tensor:
    """Return (..., count) random int64 for seeds of shape (...)."""
    return derive(seeds[..., None], purpose, torch.arange(count, device=seeds.device))


def uniform(seeds: Tensor, purpose: int, count: int) -> Tensor:
    """Return (..., count) float32 in [0, 1) for seeds of shape (...)."""
    return (random_bits(seeds, purpose, count) & (2**24 - 1)) / 2**24


def normal(seeds: Tensor, purpose: int, count: int) -> Tensor:
    """Return (..., count) standard normal float32 for seeds of shape (...)."""
    # The offset keeps the argument strictly between −1 and 1.
    return 2**0.5 * torch.erfinv(2 * uniform(seeds, purpose, count) - 1 + 2**-24)
