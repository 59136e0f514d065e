"""Rename, filter and load state dicts."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import UserError, one_line

State = dict[str, Tensor]


class Renaming:
    """Maps our state dict key prefixes to those of another library, and back.

    The first matching prefix is used. Keys that match no prefix are unchanged.

    Args:
        pairs: Their prefix for each of our prefixes. `#` matches a number.
    """

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs = pairs

    def theirs(self, state: Mapping[str, Tensor]) -> State:
        """Convert our keys to the other library's keys."""
        return _renamed(state, self.pairs.items())

    def ours(self, state: Mapping[str, Tensor]) -> State:
        """Convert the other library's keys to our keys."""
        return _renamed(state, [pair[::-1] for pair in self.pairs.items()])


def _renamed(state: Mapping[str, Tensor], pairs: Iterable[tuple[str, ...]]) -> State:
    rules = [
        (
            re.compile(r'(\d+)'.join(map(re.escape, old.split('#')))),
            new.replace('#', '{}'),
        )
        for old, new in pairs
    ]

    def rename(name: str) -> str:
        for old, new in rules:
            if match := old.match(name):
                return new.format(*match.groups()) + name[match.end() :]
        return name

    return {rename(name): value for name, value in state.items()}


def strip_prefix(state: Mapping[str, Tensor], prefix: str) -> State:
    """Keep the entries whose keys start with `prefix`, and remove the prefix."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def without(state: Mapping[str, Tensor], *prefixes: str) -> State:
    """Drop the entries whose keys start with any of `prefixes`."""
    return {k: v for k, v in state.items() if not k.startswith(prefixes)}


def has_prefix(state: Mapping[str, Tensor], *prefixes: str) -> bool:
    """Return whether any key starts with any of `prefixes`."""
    return any(key.startswith(prefixes) for key in state)


def sample_keys(keys: Collection[Any], count: int = 6) -> str:
    """Return evenly spaced examples of `keys`, for an error message."""
    names = [one_line(key)[:80] for key in keys]
    if len(names) <= count:
        return ', '.join(names)
    examples = (names[i * (len(names) - 1) // (count - 1)] for i in range(count))
    return f'{", ".join(examples)} and {len(names) - count} more'


def vit_blocks(block: str, **parts: str) -> dict[str, str]:
    """Return the `Renaming` pairs for the layers in a ViT block.

    Args:
        block: The other library's prefix of a block, such as 'blocks.#.'.
        parts: Its names for the layers `ln1`, `qkv`, `proj`, `ln2`, `fc1` and `fc2`.
    """
    ours = dict(
        ln1='ln1.',
        qkv='attn.qkv.',
        proj='attn.proj.',
        ln2='ln2.',
        fc1='ffn.layers.0.0.',
        fc2='ffn.layers.1.',
    )
    return {f'layers.#.{ours[part]}': block + name for part, name in parts.items()}


def load_strict(module: torch.nn.Module, state: dict[str, Any], source: object) -> None:
    """Load `state` strictly. Raise a `UserError` that names `source` if it fails."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = one_line(error)
        raise UserError(f'The weights in {source} do not fit: {reason}') from error
