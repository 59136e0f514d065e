"""Charts, returned as SVG bytes or, if they have user-supplied names, as PNG bytes."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Paul Tol's vibrant scheme plus extra colours, distinct for colour-blind readers.
COLOURS = (
    '#0077bb',
    '#ee7733',
    '#009988',
    '#cc3311',
    '#33bbee',
    '#ee3377',
    '#332288',
    '#999933',
    '#882255',
    '#000000',
)
GREY = '#999999'
Line = tuple[Sequence[float], Sequence[float]]


def _axes(x_label: str, y_label: str, size: tuple[float, float] = (3.8, 2.5)) -> Axes:
    axes = Figure(size, layout='constrained').subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[['top', 'right']].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format='svg', metadata={'Date': None, 'Creator': None})
    return file.getvalue()


def curves(lines: Sequence[tuple[str, Line]], y_label: str) -> bytes:
    """Plot values against training steps. Each line is (colour, (steps, values))."""
    axes = _axes('step', y_label)
    axes.locator_params('x', integer=True, min_n_ticks=1)
    for colour, (steps, values) in lines:
        axes.plot(steps, values, color=colour, marker='.' if len(steps) < 30 else '')
    axes.locator_params('x', nbins=5, integer=True)
    return _svg(axes)


def precision_recall(lines: Mapping[str, Line], title: str) -> bytes:
    """Plot (recall, precision) in percent for each named class, as a PNG."""
    axes = _axes('recall (%)', 'precision (%)', (8, 4.5))
    drawn = [
        axes.plot(*line, color=colour, marker='.', markersize=4)[0]
        for line, colour in zip(lines.values(), COLOURS, strict=False)
    ]
    axes.set(xlim=(0, 102), ylim=(0, 102), title=title)
    legend = axes.legend(drawn, list(lines), loc='upper left', bbox_to_anchor=(1, 1))
    for text in legend.get_texts():
        text.set_parse_math(False)
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    with warnings.catch_warnings(action='ignore'):  # of letters that the font lacks
        axes.figure.savefig(file, format='png')
    return file.getvalue()


def error_bars(shots: Sequence[int], scores: Sequence[tuple[str, np.ndarray]]) -> bytes:
    """Plot the mean and standard deviation of top-1 accuracy against shots.

    Args:
        shots: The numbers of labelled images per class.
        scores: For each curve, its colour and a (shots, splits) array of top-1
            accuracies in percent.
    """
    axes = _axes('labelled images per class', 'top-1 (%)', (5.2, 3.2))
    for index, (colour, values) in enumerate(scores):
        positions = np.arange(len(shots)) + 0.04 * (index - (len(scores) - 1) / 2)
        means, deviations = values.mean(1), values.std(1, ddof=1)
        axes.errorbar(positions, means, deviations, color=colour, marker='o', capsize=3)
    axes.set_xticks(range(len(shots)), [str(count) for count in shots])
    return _svg(axes)


def scatter(points: np.ndarray, colours: Sequence[str]) -> bytes:
    """Draw a scatter plot of (N, 2) points, without axes."""
    axes = _axes('', '', (4.2, 4.2))
    x, y = points.T
    axes.scatter(x, y, c=colours, s=min(40, 12000 / len(points)), linewidths=0)
    axes.set_axis_off()
    return _svg(axes)


def overlap_against_accuracy(points: Sequence[Mapping[str, float]]) -> bytes:
    """Plot saliency overlap against kNN accuracy for the checkpoints of a run.

    Each point has the keys `step`, `top1` and `overlap`.
    """
    axes = _axes('kNN top-1 (%)', 'mean saliency overlap', (5.2, 3.6))
    positions = [(point['top1'], point['overlap']) for point in points]
    axes.plot(*zip(*positions, strict=True), color=COLOURS[0], marker='o')
    label_every = 1 + len(points) // 12
    for point, position in list(zip(points, positions, strict=True))[::label_every]:
        if point['step'] is not None:
            offset = dict(xytext=(4, 4), textcoords='offset points', fontsize=7)
            axes.annotate(f'step {point["step"]:,}', position, **offset)  # type: ignore[arg-type]
    return _svg(axes)
