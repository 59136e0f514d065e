"""Weighted nearest-neighbour classification by cosine similarity."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import UserError, check_count, check_positive
from selfsup.metrics.classification import Scores, predict, score

# Similarities are computed in tiles of this shape, so memory use does not grow with the
# datasets. Many queries per tile amortise normalising the bank, and wide rows make
# top-k cheap.
QUERY_ROWS, BANK_ROWS = 4096, 32768


def nearest(
    bank: Tensor, queries: Tensor | None, k: int, device: torch.device | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Find the `k` nearest bank rows of each query, one chunk of queries at a time.

    Args:
        bank: (M, D) features to search.
        queries: (N, D) features. If None, each bank row is a query and is excluded from
            its own neighbours (leave-one-out).
        device: Where to compute. Only one tile is on the device at a time.

    Yields:
        The (n, k) cosine similarities and the (n, k) bank indices, on the CPU.
    """
    leave_one_out = queries is None
    if k > (available := len(bank) - leave_one_out):
        raise UserError(f'k={k} is more than the {available} possible neighbours.')
    queries = bank if queries is None else queries
    tile_size = min(len(queries), QUERY_ROWS) * min(len(bank), BANK_ROWS)
    buffer = bank.new_empty(tile_size, device=device)
    for first in range(0, len(queries), QUERY_ROWS):
        query_chunk = F.normalize(queries[first : first + QUERY_ROWS].to(device), dim=1)
        cosines = query_chunk.new_empty(len(query_chunk), 0)
        rows = cosines.long()
        for start in range(0, len(bank), BANK_ROWS):
            bank_chunk = F.normalize(bank[start : start + BANK_ROWS].to(device), dim=1)
            tile = buffer[: len(query_chunk) * len(bank_chunk)].view(
                len(query_chunk), len(bank_chunk)
            )
            torch.mm(query_chunk, bank_chunk.T, out=tile)
            if leave_one_out:
                tile.diagonal(first - start).fill_(-torch.inf)
            tile_best = tile.topk(min(k, len(bank_chunk)), sorted=False)
            cosines = torch.cat([cosines, tile_best.values], 1)
            cosines, kept = cosines.topk(min(k, cosines.shape[1]))
            rows = torch.cat([rows, tile_best.indices + start], 1).gather(1, kept)
        yield cosines.cpu(), rows.cpu()


@dataclass(frozen=True)
class KNN:
    """Weighted kNN classifier.

    Each of the `k` nearest neighbours votes with weight exp(cosine / temperature).
    """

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
        """Yield the (n, classes) weighted votes for each chunk of queries.

        `bank` is (M, D), `bank_labels` is (M,) and `queries` is (N, D). If `queries` is
        None, each bank row is a query and does not vote for itself.
        """
        classes = classes or int(bank_labels.max()) + 1
        for cosines, rows in nearest(bank, queries, self.k, self.device):
            # Subtract the largest cosine, so that a low temperature does not overflow.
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
        """Score the queries, or the bank by leave-one-out if `queries` is None."""
        predictions = [*map(predict, self.votes(bank, bank_labels, queries))]
        truth = bank_labels if query_labels is None else query_labels
        return score(torch.cat(predictions), truth)
