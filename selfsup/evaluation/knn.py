"""Weighted nearest-neighbour classification by cosine similarity."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError, check_count, check_positive

# Similarities are made in tiles of this shape, so memory does not grow with the sets.
_QUERY_ROWS, _BANK_ROWS = 2048, 16384


def nearest(
    bank: Tensor, queries: Tensor | None, k: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the (n, k) cosines and bank rows nearest to each run of queries.

    With no `queries`, each row of the bank is one, and never finds itself.
    """
    leave_one_out = queries is None
    if k > (available := len(bank) - leave_one_out):
        raise UserError(f'k={k} is more than the {available} possible neighbours.')
    queries = bank if queries is None else queries
    for first in range(0, len(queries), _QUERY_ROWS):
        unit = F.normalize(queries[first : first + _QUERY_ROWS], dim=1)
        cosines, rows = [], []
        for start in range(0, len(bank), _BANK_ROWS):
            tile = unit @ F.normalize(bank[start : start + _BANK_ROWS], dim=1).T
            if leave_one_out:
                tile.diagonal(first - start).fill_(-torch.inf)
            best = tile.topk(min(k, tile.shape[1]))
            cosines.append(best.values)
            rows.append(best.indices + start)
        best = torch.cat(cosines, 1).topk(k)
        yield best.values, torch.cat(rows, 1).gather(1, best.indices)


@dataclass(frozen=True)
class KNN:
    """Each of the `k` nearest neighbours votes exp(cosine / temperature)."""

    k: int = 20
    temperature: float = 0.07

    def __post_init__(self) -> None:
        check_count('k', self.k)
        check_positive('temperature', self.temperature)

    def score(
        self,
        bank: Tensor,
        bank_labels: Tensor,
        queries: Tensor | None = None,
        query_labels: Tensor | None = None,
    ) -> dict[str, float]:
        """Return top-1 and top-5 in percent; with no queries, by leave-one-out."""
        classes = int(bank_labels.max()) + 1
        ranked = []
        for cosines, rows in nearest(bank, queries, self.k):
            # Relative to the nearest, or a low temperature overflows.
            weights = ((cosines - cosines[:, :1]) / self.temperature).exp()
            votes = weights.new_zeros(len(rows), classes)
            votes.scatter_add_(1, bank_labels[rows], weights)
            ranked.append(
                votes.argsort(dim=1, descending=True, stable=True)[:, :5].clone()
            )
        truth = bank_labels if query_labels is None else query_labels
        hits = torch.cat(ranked) == truth[:, None]
        return {f'top{n}': 100 * int(hits[:, :n].sum()) / len(hits) for n in (1, 5)}
