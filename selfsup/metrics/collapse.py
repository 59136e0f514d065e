"""Where a run counts as collapsed. docs/benchmarks.md has the runs on either side."""

from collections.abc import Mapping

_SIGNS = {
    'spread': (0.3, 'the embeddings are nearly all alike (spread {:.2f}, of about 1)'),
    'embedding_rank': (2.0, 'the embeddings vary in only {:.1f} direction(s)'),
    'prototypes_used': (2.0, 'a batch uses only {:.1f} prototype(s)'),
}


def signs_of_collapse(scalars: Mapping[str, float | None]) -> list[str]:
    """Say which of a run's scalars are below their limits."""
    return [
        words.format(value)
        for key, (limit, words) in _SIGNS.items()
        if (value := scalars.get(key)) is not None and value < limit
    ]
