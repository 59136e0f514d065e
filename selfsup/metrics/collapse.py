"""Thresholds below which a run counts as collapsed.

See docs/benchmarks.md for runs on both sides of each threshold.
"""

from collections.abc import Mapping

_THRESHOLDS = {
    'spread': (
        0.3,
        'the embeddings are nearly identical (spread {:.2f}; healthy is about 1)',
    ),
    'embedding_rank': (2.0, 'the embeddings vary in only {:.1f} direction(s)'),
    'prototypes_used': (2.0, 'a batch uses only {:.1f} prototype(s)'),
}


def signs_of_collapse(scalars: Mapping[str, float | None]) -> list[str]:
    """Return a description of each logged scalar that is below its threshold."""
    return [
        message.format(value)
        for key, (threshold, message) in _THRESHOLDS.items()
        if (value := scalars.get(key)) is not None and value < threshold
    ]
