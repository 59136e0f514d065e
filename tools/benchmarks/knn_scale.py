"""Measure kNN's time and memory at ImageNet scale, compared with its matmuls alone."""

import argparse
import resource
import time

import torch

from selfsup.distributed.devices import pick_device
from selfsup.metrics.knn import BANK_ROWS, KNN, QUERY_ROWS


def peak_bytes() -> int:
    """Return the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def time_products(bank: torch.Tensor, queries: torch.Tensor) -> float:
    """Return the seconds that kNN's tiled matrix products take on their own."""
    tile = bank.new_empty(QUERY_ROWS * BANK_ROWS)
    start = time.perf_counter()
    for rows in queries.split(QUERY_ROWS):
        for part in bank.split(BANK_ROWS):
            out = tile[: len(rows) * len(part)].view(len(rows), len(part))
            torch.mm(rows, part.T, out=out)
    tile[0].item()  # waits for a GPU
    return time.perf_counter() - start


def main() -> None:
    """Run kNN on random features, and print its time and extra memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--bank', type=int, default=1_281_167)
    parser.add_argument('--queries', type=int, default=50_000)
    parser.add_argument('--width', type=int, default=768)
    parser.add_argument('--k', type=int, default=20)
    args = parser.parse_args()

    device = pick_device()
    bank, queries = (torch.randn(n, args.width) for n in (args.bank, args.queries))
    labels = [torch.randint(1000, (n,)) for n in (args.bank, args.queries)]
    before, start = peak_bytes(), time.perf_counter()
    KNN(args.k, device=device).score(bank, labels[0], queries, labels[1])
    seconds, extra = time.perf_counter() - start, peak_bytes() - before
    products = time_products(bank.to(device), queries.to(device))
    rate = 2 * args.bank * args.queries * args.width / products / 1e9
    print(
        f'kNN {seconds:.1f} s, products {products:.1f} s at {rate:,.0f} GFLOP/s: '
        f'{seconds / products:.2f}×; {extra / 1e9:.2f} GB beyond the features'
    )


if __name__ == '__main__':
    main()
