"""Translating the names in a state dict, in both directions."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import UserError, one_line

State = dict[str, Tensor]


class Renaming:
    """Maps the beginnings of our names to another library's. `#` stands for a number.

    The first pair that fits counts. A name that none fits stays as it is.
    """

    def __init__(self, pairs: Mapping[str, str]) -> None:
        self.pairs = pairs

    def theirs(self, state: Mapping[str, Tensor]) -> State:
        return _renamed(state, self.pairs.items())

    def ours(self, state: Mapping[str, Tensor]) -> State:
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


def with_prefix(state: Mapping[str, Tensor], prefix: str) -> State:
    """Keep the entries whose names start with `prefix`, and take it off."""
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def without(state: Mapping[str, Tensor], *prefixes: str) -> State:
    return {k: v for k, v in state.items() if not k.startswith(prefixes)}


def vit_blocks(block: str, **parts: str) -> dict[str, str]:
    """Pair the layers of our ViT's blocks with those below another's `block`."""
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
    """Load every tensor that `module` has and no other, or stop."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = one_line(error)
        raise UserError(f'The weights in {source} do not fit: {reason}') from error
