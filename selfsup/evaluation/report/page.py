"""Render the measurements as one self-contained HTML file without scripts."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2

from selfsup.evaluation.report.run import Run
from selfsup.visualization import charts

_CURVES = {
    'loss': 'loss',
    'knn_top1': 'kNN top-1 (%)',
    'probe_top1': 'online probe top-1 (%)',
    'spread': 'spread of embeddings',
    'embedding_rank': 'effective rank of embeddings',
    'prototypes_used': 'prototypes used in a batch',
    'feature_spread': 'spread of features',
    'feature_rank': 'effective rank of features',
    'images_per_s': 'images per second',
}


def colour(number: int) -> str:
    """Return the chart colour for an index, cycling through the palette."""
    return charts.COLOURS[number % len(charts.COLOURS)]


def draw_curves(runs: Sequence[Run]) -> dict[str, bytes]:
    """Return an SVG chart, by title, for each known scalar that any run logged."""
    drawn = {}
    for key, title in _CURVES.items():
        lines = [
            (colour(number), (list(curve), list(curve.values())))
            for number, run in enumerate(runs)
            if (curve := run.curves.get(key))
        ]
        if lines:
            drawn[title] = charts.curves(lines, title)
    return drawn


def _data_uri(contents: bytes, kind: str) -> str:
    return f'data:image/{kind};base64,{base64.b64encode(contents).decode()}'


def render(template: str = 'page.html', **values: Any) -> bytes:
    """Fill a template with `values`, and return it as UTF-8."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader('selfsup.evaluation.report', '.'),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters['uri'] = _data_uri
    page = environment.get_template(template).render(colour=colour, **values)
    return page.encode(errors='replace')  # File names may not be valid Unicode.
