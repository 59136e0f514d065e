"""`selfsup report`: write an HTML page that shows whether pretraining helped."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.weights import Weights
from selfsup.config import apply_options, import_modules
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import format_examples, read_ids
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.sources.skip_unreadable import check_listing
from selfsup.datasets.splits import random_subset, sample
from selfsup.distributed.console import printable
from selfsup.distributed.devices import pick_device
from selfsup.distributed.ranks import local_world_size
from selfsup.engine.features import ExtractionOptions
from selfsup.engine.settings import Randomness
from selfsup.errors import (
    UserError,
    check_count,
    construct,
    explain_dead_workers,
)
from selfsup.evaluation.protocols.base import as_list
from selfsup.evaluation.report.accuracy import LowShotSplit, make_low_shot_split
from selfsup.evaluation.report.builder import ReportBuilder
from selfsup.evaluation.report.run import Run
from selfsup.fileio import prepare_output, unused_name, write_atomic

_MAX_SCORED, _MAX_SHOWN = 5000, 1000
_MAX_COMPARED = 20_000  # pretraining images to search for the evaluation images


def report(
    work_dirs: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    data: Any = None,
    val_data: Any = None,
    compare: Weights | Sequence[Weights] = (),
    branch: str | None = None,
    precision: str = 'auto',
    seed: int = 0,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Write one self-contained HTML page about the runs, and return its path.

    Args:
        work_dirs: The work dir of each run to show.
        out: The HTML file. Defaults to report.html in the first work dir.
        data: Training images. Defaults to those that the first run trained on.
        val_data: Labelled images to evaluate on. Defaults to those of the first run.
        compare: Other weights to evaluate next to the runs.
        cfg_options: `max_images` (how many to evaluate on), and the options of `embed`.
    """
    if local_world_size() > 1:
        raise UserError(
            'A report is made by one process. Run `selfsup report` without a launcher.'
        )
    import_modules(imports)
    data, val_data = as_data(data, 'data'), as_data(val_data, 'val_data')
    options = apply_options({}, cfg_options)
    max_images, seed = options.pop('max_images', _MAX_SCORED), Randomness(seed).seed
    check_count('max_images', max_images, minimum=2)
    extraction = construct(ExtractionOptions, options, 'report')
    runs = [Run(work_dir, branch) for work_dir in as_list(work_dirs)]
    target = prepare_output(out or runs[0].folder / 'report.html', '.html')

    notes: list[str] = []
    # `val_data` and `compare` need labels. Without them, unlabelled data is fine.
    needs_labels = bool(val_data or compare)
    data = data or _if_present(runs[0].data, '--data', notes)
    val_data = val_data or _if_present(runs[0].val_data, '--val-data', notes)
    is_partial = bool(notes)
    if not (eval_data := val_data or data):
        raise UserError(
            f'The images of {runs[0].name} were not found. Pass them with --data.'
        )
    if runs[0].supervised and not val_data:
        raise UserError(
            f'{runs[0].name} has learned from labels. Pass held-out images as '
            '--val-data.'
        )
    source = open_dataset(eval_data)
    train = open_dataset(data) if data and val_data else None
    datasets = [train, source] if train else [source]
    notes += [
        n for each in datasets for n in check_listing(each, extraction.max_unreadable)
    ]
    screen = partial(extraction.screened, encoder=runs[0].encoder)
    with explain_dead_workers():
        compared = [
            load_encoder_for(datasets, weights, None, None, extraction.preprocess)
            for weights in as_list(compare)
        ]
        split, shown = None, screen(sample(source, min(_MAX_SHOWN, max_images), seed))
        if len(shown) < 2:
            raise UserError(f'{eval_data} has one image. A report needs two or more.')
        try:
            split = make_low_shot_split(
                train, source, eval_data, max_images, seed, screen
            )
        except UserError as reason:
            if needs_labels:
                raise
            notes += [*shown.remarks(), f'{reason} Then pass that as --val-data.']
        if split:
            notes += split.notes
            notes += filter(
                None, (_overlap_note(run, split, extraction) for run in runs)
            )
        builder = ReportBuilder(
            split, shown, extraction, pick_device(), precision, seed
        )
        verdict, html = builder.page(runs, compared, notes)
    if is_partial and target.exists():  # The earlier report may be more complete.
        notes.append(f'The earlier report is now {target.rename(unused_name(target))}')
    write_atomic(target, html)
    print(printable('\n'.join([verdict, *notes, f'Wrote {target}'])))
    return target


def _if_present(path: str | None, option: str, notes: list[str]) -> str | None:
    if path is None or Path(path).expanduser().exists():
        return path
    notes.append(f"The run's {option}, {path}, was not found. Pass {option} to use it.")
    return None


def _overlap_note(
    run: Run, split: LowShotSplit, extraction: ExtractionOptions
) -> str | None:
    """Return a note on how many evaluation images `run` was pretrained on, if any."""
    if run.supervised or not (run.data and Path(run.data).expanduser().exists()):
        return None
    images = open_dataset(run.data)
    subset = random_subset(images, _MAX_COMPARED)
    subset.expect_channels(len(run.encoder.preprocessing.mean))
    ids, _ = read_ids(subset, np.asarray, resolve_workers(extraction.num_workers))
    assert split.test.pixel_ids is not None
    if not len(seen := np.flatnonzero(np.isin(split.test.pixel_ids, ids))):
        return None
    prefix = 'At least ' if len(subset) < len(images) else ''
    examples = format_examples([*map(split.test.path, seen[:4].tolist())])
    return (
        f'{prefix}{len(seen):,} of the scored images are also in {run.data} '
        f'({examples}). {run.name} has seen them, without their labels. Pass other '
        'images as --val-data.'
    )
