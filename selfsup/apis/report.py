"""`selfsup report`: write an HTML page that shows whether pretraining helped."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.apis.options import with_named_options
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.weights import Weights
from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.config import apply_options, import_modules
from selfsup.datasets import ImageSource
from selfsup.datasets.declared_splits import Split, open_declared_splits
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import format_examples, read_ids
from selfsup.datasets.sources.archive_paths import data_exists
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import as_data, is_source_list
from selfsup.datasets.sources.skip_unreadable import check_listing
from selfsup.datasets.splits import random_subset, sample
from selfsup.distributed.console import printable
from selfsup.distributed.devices import chosen_device, pick_device
from selfsup.distributed.ranks import local_world_size
from selfsup.engine.features import ExtractionOptions
from selfsup.engine.settings import Randomness
from selfsup.errors import (
    UserError,
    check_count,
    construct,
    explain_dead_workers,
)
from selfsup.evaluation.near_copies import crossing_copies, describe_crossing
from selfsup.evaluation.protocols.base import as_list
from selfsup.evaluation.report.accuracy import LowShotSplit, make_low_shot_split
from selfsup.evaluation.report.advice import Commands
from selfsup.evaluation.report.builder import ReportBuilder
from selfsup.evaluation.report.comparison import Comparison
from selfsup.evaluation.report.run import Run
from selfsup.evaluation.report.transfer_page import (
    TransferRun,
    transfer_page,
    transfer_result,
)
from selfsup.fileio import prepare_output, unused_name, write_atomic
from selfsup.models import Encoder
from selfsup.sizes import Size, format_size

_MAX_SCORED, _MAX_SHOWN = 5000, 1000
_MAX_COMPARED = 20_000  # pretraining images to search for the evaluation images


def report(
    work_dirs: Weights | Sequence[Weights] = (),
    out: str | Path | None = None,
    *,
    data: Any = None,
    val_data: Any = None,
    compare: Weights | Sequence[Weights] = (),
    batch_size: int | None = None,
    image_size: Size | str | None = None,
    branch: str | None = None,
    precision: str = 'auto',
    device: str | None = None,
    seed: int = 0,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Write one self-contained HTML page that compares encoders, and return its path.

    Args:
        work_dirs: The work dir of each run to show. Other weights count as `compare`.
            Work dirs of `transfer` are compared on their own task, unless there is
            `data` or `val_data`. For one alone, a baseline is trained.
        out: The HTML file. Defaults to report.html in the first work dir, or else in
            `work_dirs`.
        data: Training images. Defaults to those that the first run trained on.
        val_data: Labelled images to evaluate on. Defaults to those of the first run.
        compare: Other weights to evaluate next to the runs.
        image_size: The size of every encoder's test view. Defaults to the first one's.
        cfg_options: `max_images` (how many to evaluate on), and the options of `embed`.
    """
    if local_world_size() > 1:
        raise UserError(
            'A report is made by one process. Run `selfsup report` without a launcher.'
        )
    import_modules(imports)
    given = [*as_list(work_dirs), *as_list(compare)]
    if given and all(map(transfer_result, given)) and data is None and val_data is None:
        with chosen_device(device):
            return _report_transfer([Path(each).expanduser() for each in given], out)
    data, val_data = as_data(data, 'data'), as_data(val_data, 'val_data')
    options = apply_options({}, with_named_options(cfg_options, image_size, batch_size))
    max_images, seed = options.pop('max_images', _MAX_SCORED), Randomness(seed).seed
    check_count('max_images', max_images, minimum=2)
    extraction = construct(ExtractionOptions, options, 'report')
    runs = [Run(each, branch) for each in as_list(work_dirs) if _is_run(each)]
    compare = [*(x for x in as_list(work_dirs) if not _is_run(x)), *as_list(compare)]
    if not (runs or compare):
        raise UserError('Pass the work dir of a run, or the WEIGHTS to compare.')

    notes: list[str] = []
    # `val_data` and comparing with a run need labels. Otherwise none are needed.
    needs_labels = bool(val_data or (runs and compare))
    if runs:
        data, val_data = _data_of(runs[0], data, val_data, notes)
    elif not (data or val_data):
        raise UserError(f'Pass the images to compare {compare[0]} on as --data.')
    is_partial = bool(notes)
    folder = runs[0].folder if runs else Path('work_dirs')
    target = prepare_output(out or folder / 'report.html', '.html')
    labelled, (source, where) = _open_sets(data, val_data)
    train = labelled and labelled.images
    datasets = [train, source] if train else [source]
    notes += [
        n for each in datasets for n in check_listing(each, extraction.max_unreadable)
    ]
    with explain_dead_workers(), chosen_device(device):
        others = _load_all(compare, datasets, extraction)
        encoders = {run.name: run.encoder for run in runs} | others
        workers = resolve_workers(extraction.num_workers)
        size = _use_one_size(extraction, encoders, notes)
        screen = partial(extraction.screened, encoder=next(iter(encoders.values())))
        split, shown = None, screen(sample(source, min(_MAX_SHOWN, max_images), seed))
        if len(shown) < 2:
            raise UserError(f'{where} has one image. A report needs two or more.')
        try:
            split = make_low_shot_split(
                train, source, where, max_images, seed, screen, workers, folder
            )
        except UserError as reason:
            if needs_labels:
                raise
            notes += [*shown.remarks(), f'{reason} Then pass that as --data.']
        if split:
            notes += split.notes
            if train and not split.halved:
                pairs = crossing_copies(
                    random_subset(train, _MAX_COMPARED), split.test, workers
                )
                notes += describe_crossing(pairs, len(split.test))
            notes += filter(
                None, (_overlap_note(run, split, extraction) for run in runs)
            )
        is_one_set = not val_data or bool(split and split.halved)
        commands = Commands(
            # Not a folder's validation split, which pretraining must not see.
            _arguments(
                '--data',
                labelled.where
                if labelled
                and isinstance(data, str | Path)
                and data_exists(labelled.where)
                else data or val_data,
            ),
            _arguments('--data', val_data or data)
            if is_one_set
            else [*_arguments('--data', data), *_arguments('--val-data', val_data)],
            size,
            {run.name: branch for run in runs if branch},
        )
        comparison = Comparison(
            split, shown, extraction, pick_device(), precision, seed
        )
        builder = ReportBuilder(comparison, commands, runs, others)
        html = builder.page(notes)
    # The earlier report may be more complete.
    if (is_partial or not split) and target.exists():
        notes.append(f'The earlier report is now {target.rename(unused_name(target))}')
    write_atomic(target, html)
    steps = [f'{purpose}:\n  {command}' for purpose, command in builder.steps]
    lines = [builder.verdict, *builder.advice, *notes, *steps, f'Wrote {target}']
    print(printable('\n'.join(lines)))
    return target


def _report_transfer(folders: Sequence[Path], out: str | Path | None) -> Path:
    from selfsup.evaluation.transfer import baseline  # torchvision is slow to import.

    target = prepare_output(out or folders[0] / 'report.html', '.html')
    results: list[Any] = list(map(transfer_result, folders))
    runs = [
        TransferRun(x['weights'], f, x) for f, x in zip(folders, results, strict=True)
    ]
    if is_alone := len(runs) == 1:
        name, result = baseline.train_baseline(folders[0], results[0])
        runs.append(TransferRun(name, folders[0] / baseline.FOLDER, result))
    html, lines = transfer_page(runs, is_alone)
    write_atomic(target, html)
    print(printable('\n'.join([*lines, f'Wrote {target}'])))
    return target


def _open_sets(data: Any, val_data: Any) -> tuple[Split | None, Split]:
    """Return any training images, and the images to show or score."""
    train, val = open_declared_splits(data) if data else (None, None)
    if val_data and not (val and val_data == data):
        return train, Split(open_dataset(val_data), val_data)
    assert train is not None
    return (train, val) if val else (None, train)


def _arguments(option: str, data: Any) -> list[str]:
    """Return the command-line arguments that give `data`, or a placeholder for it."""
    sources = data if is_source_list(data) else [data]
    return [word for each in sources for word in (option, _argument(each, 'IMAGES'))]


def _is_run(weights: Weights) -> bool:
    is_path = isinstance(weights, str | Path)
    return is_path and bool(newest_checkpoint(Path(str(weights)).expanduser()))


def _argument(data: Any, placeholder: str) -> str:
    """Return data as a command's argument, if it is a path."""
    return str(data) if isinstance(data, str | Path) else placeholder


def _data_of(run: Run, data: Any, val_data: Any, notes: list[str]) -> tuple[Any, Any]:
    """Return `data` and `val_data`, with the run's own as their defaults."""
    data = data or _if_present(run.data, '--data', notes)
    val_data = val_data or _if_present(run.val_data, '--val-data', notes)
    if not (val_data or data):
        raise UserError(
            f'The images of {run.name} were not found. Pass them with --data.'
        )
    if run.supervised and not val_data:
        raise UserError(
            f'{run.name} has learned from labels. Pass held-out images as --val-data.'
        )
    return data, val_data


def _load_all(
    sources: Sequence[Weights],
    datasets: Sequence[ImageSource],
    extraction: ExtractionOptions,
) -> dict[str, Encoder]:
    """Return the encoders by their WEIGHTS argument, or by a name for modules."""
    encoders = {}
    for number, weights in enumerate(sources, 1):
        encoder = load_encoder_for(datasets, weights, None, None, extraction.preprocess)
        encoders[_argument(weights, f'{encoder.source} (module {number})')] = encoder
    return encoders


def _use_one_size(
    extraction: ExtractionOptions, encoders: Mapping[str, Encoder], notes: list[str]
) -> Size:
    """Give all encoders the test size of the first, and return that size."""
    size = extraction.test_view(next(iter(encoders.values()))).crop
    extraction.preprocess = dict(extraction.preprocess, image_size=size)
    for name, encoder in encoders.items():
        if (own := encoder.preprocessing.crop) != size:
            notes.append(
                f'Every encoder gets {format_size(size)} px images, although {name} '
                f'has a test view of {format_size(own)} px. --image-size changes that.'
            )
    return size


def _if_present(path: Any, option: str, notes: list[str]) -> Any:
    if path is None or all(map(data_exists, as_list(path))):
        return path
    notes.append(f"The run's {option}, {path}, was not found. Pass {option} to use it.")
    return None


def _overlap_note(
    run: Run, split: LowShotSplit, extraction: ExtractionOptions
) -> str | None:
    """Return a note on how many evaluation images `run` was pretrained on, if any."""
    if run.supervised or not (run.data and all(map(data_exists, as_list(run.data)))):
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
