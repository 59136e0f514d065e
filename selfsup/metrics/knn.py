"""Weighted nearest-neighbour classification by cosine similarity."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError, check_count, check_positive
from selfsup.metrics.classification import Scores, predict, score

# Similarities are made in tiles of this shape, so memory does not grow with the sets.
# Many queries share each normalisation of the bank, and wide rows make top-k cheap.
QUERY_ROWS, BANK_ROWS = 4096, 32768


def nearest(
    bank: Tensor, queries: Tensor | None, k: int, device: torch.device | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the (n, k) cosines and bank rows nearest to each run of queries.

    With no `queries`, each row of the bank is one, and never finds itself. Only one
    tile at a time is on `device`.
    """
    leave_one_out = queries is None
    if k > (available := len(bank) - leave_one_out):
        raise UserError(f'k={k} is more than the {available} possible neighbours.')
    queries = bank if queries is None else queries
    tile_size = min(len(queries), QUERY_ROWS) * min(len(bank), BANK_ROWS)
    memory = bank.new_empty(tile_size, device=device)
    for first in range(0, len(queries), QUERY_ROWS):
        unit = F.normalize(queries[first : first + QUERY_ROWS].to(device), dim=1)
        cosines = unit.new_empty(len(unit), 0)
        rows = cosines.long()
        for start in range(0, len(bank), BANK_ROWS):
            part = F.normalize(bank[start : start + BANK_ROWS].to(device), dim=1)
            tile = memory[: len(unit) * len(part)].view(len(unit), len(part))
            torch.mm(unit, part.T, out=tile)
            if leave_one_out:
                tile.diagonal(first - start).fill_(-torch.inf)
            new = tile.topk(min(k, len(part)), sorted=False)
            cosines = torch.cat([cosines, new.values], 1)
            cosines, kept = cosines.topk(min(k, cosines.shape[1]))
            rows = torch.cat([rows, new.indices + start], 1).gather(1, kept)
        yield cosines.cpu(), rows.cpu()


@dataclass(frozen=True)
class KNN:
    """Each of the `k` nearest neighbours votes exp(cosine / temperature)."""

    k: int = 20
    temperature: float = 0.07
    device: torch.device | None = None

    def __post_init__(self) -> None:
        check_count('k', self.k)
        check_positive('temperature', self.temperature)

    def votes(
        self,
        bank: Tensor,
        bank_labels: Tensor,
        queries: Tensor | None = None,
        classes: int | None = None,
    ) -> Iterator[Tensor]:
        """Yield the (n, classes) weighted votes for each run of queries.

        With no `queries`, each row of the bank is one, and does not vote for itself.
        """
        classes = classes or int(bank_labels.max()) + 1
        for cosines, rows in nearest(bank, queries, self.k, self.device):
            # Relative to the nearest, or a low temperature overflows.
            weights = ((cosines - cosines[:, :1]) / self.temperature).exp()
            votes = weights.new_zeros(len(rows), classes)
            yield votes.scatter_add_(1, bank_labels[rows], weights)

    def score(
        self,
        bank: Tensor,
        bank_labels: Tensor,
        queries: Tensor | None = None,
        query_labels: Tensor | None = None,
    ) -> Scores:
        """Score the queries; with none, score the bank by leave-one-out."""
        predictions = [*map(predict, self.votes(bank, bank_labels, queries))]
        truth = bank_labels if query_labels is None else query_labels
        return score(torch.cat(predictions), truth)
