"""Remembers what frozen layers computed for the crops of fixed views."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

# Kernels may round differently for other batch sizes. With one size, a crop's output
# does not depend on which crops were missing with it, so a resumed run stays exact.
_CHUNK = 16


class OutputCache:
    """Stores the outputs of one frozen function on the CPU, until it is full.

    Args:
        max_bytes: The limit on the stored outputs. Later ones are computed each time.
    """

    def __init__(self, max_bytes: int) -> None:
        self.free_bytes = max_bytes
        self._rows: dict[int, Any] = {}

    @torch.no_grad()
    def __call__(
        self, function: Callable[[Tensor], Any], images: Tensor, ids: Tensor
    ) -> Any:
        """Return `function(images)`, computing only the rows with new (N,) `ids`.

        `function` returns a tensor or nested dicts of tensors, with one row per image.
        """
        keys = ids.tolist()
        missing = [row for row, key in enumerate(keys) if key not in self._rows]
        new: dict[int, Any] = {}
        for start in range(0, len(missing), _CHUNK):
            rows = missing[start : start + _CHUNK]
            padded = rows + rows[-1:] * (_CHUNK - len(rows))
            outputs = function(images[padded])
            for position, row in enumerate(rows):
                new[keys[row]] = tree_map(partial(_copy_row, position), outputs)
        for key, output in new.items():
            size = sum(each.nbytes for each in tree_leaves(output))
            if size <= self.free_bytes:
                self._rows[key] = output
                self.free_bytes -= size
        return tree_map(_stack, *(self._rows.get(key, new.get(key)) for key in keys))


def _copy_row(position: int, batch: Tensor) -> Tensor:
    return batch[position].clone()


def _stack(*rows: Tensor) -> Tensor:
    """Stack rows. Feature maps become channels-last, as the backbones make them."""
    if rows[0].ndim != 3:
        return torch.stack(rows)
    return torch.stack([row.permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)
