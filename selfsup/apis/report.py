"""`selfsup report`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from selfsup.apis.fitting import read_for
from selfsup.config import import_modules, overridden
from selfsup.datasets import ImageSource
from selfsup.datasets.build import open_dataset
from selfsup.datasets.faults import scan, tell_left_out
from selfsup.datasets.splits import sample
from selfsup.datasets.subset import without
from selfsup.datasets.workers import resolve_workers
from selfsup.distributed.devices import pick_device
from selfsup.distributed.ranks import local_ranks
from selfsup.engine.features import Extraction
from selfsup.engine.plan import Randomness
from selfsup.errors import Unreadable, UserError, check_count, construct
from selfsup.files import prepare_output, write_whole
from selfsup.protocols.base import as_list
from selfsup.reporting.accuracy import set_exam
from selfsup.reporting.run import Run
from selfsup.reporting.study import Study
from selfsup.transforms import Preprocess

_MAX_SCORED, _MAX_SHOWN = 5000, 1000


def report(
    work_dirs: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    data: str | Path | None = None,
    val_data: str | Path | None = None,
    compare: str | Path | Sequence[str | Path] = (),
    branch: str | None = None,
    precision: str = 'auto',
    seed: int = 0,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Write one self-contained HTML page about the runs, and return its path.

    Args:
        out: By default report.html in the first work dir.
        data: Images to learn from. By default those that the first run trained on.
        val_data: Labelled images to score. By default the first run's.
        compare: Other WEIGHTS to score beside the runs.
        cfg_options: `max_images` to score, and the options of `embed`.
    """
    if local_ranks() > 1:
        raise UserError('A report is made by one process. Run `selfsup report` alone.')
    import_modules(imports)
    options = overridden({}, {}, cfg_options or {})
    max_images, seed = options.pop('max_images', _MAX_SCORED), Randomness(seed).seed
    check_count('max_images', max_images, least=2)
    extraction = construct(Extraction, options, 'report')
    runs = [Run(work_dir, branch) for work_dir in as_list(work_dirs)]
    target = prepare_output(out or runs[0].folder / 'report.html', '.html')

    notes: list[str] = []
    # Labels that were asked for must work. The run's own folder may simply have none.
    insists = bool(val_data or compare)
    data = data or _if_present(runs[0].data, '--data', notes)
    val_data = val_data or _if_present(runs[0].val_data, '--val-data', notes)
    if not (where := val_data or data):
        raise UserError(
            f'The images of {runs[0].name} were not found. Pass them with --data.'
        )
    source = open_dataset(where)
    train: ImageSource | None = open_dataset(data) if data and val_data else None
    compared = [
        read_for(train or source, weights, None, None, extraction.preprocess)
        for weights in as_list(compare)
    ]

    def page(train: ImageSource | None, source: ImageSource) -> tuple[str, bytes]:
        if len(source) < 2:
            raise UserError(f'{where} has one image. A report needs two or more.')
        exam, remarks = None, list(notes)
        try:
            exam = set_exam(train, source, where, max_images, seed)
        except UserError as reason:
            if insists:
                raise
            remarks.append(f'{reason} Then pass that as --val-data.')
        if exam and not val_data:
            remarks.append(
                f'The classes of {where} were used. Pretraining may have seen these '
                'images, without their labels; pass --val-data to score others.'
            )
        shown = sample(source, min(_MAX_SHOWN, max_images), seed)
        study = Study(exam, shown, extraction, pick_device(), precision, seed)
        return study.page(runs, compared, remarks)

    try:
        verdict, html = page(train, source)
    except Unreadable:
        view = extraction.test_view(runs[0].encoder)
        sift = partial(_usable, view, extraction, 10 * max_images, notes)
        verdict, html = page(train and sift(train), sift(source))
    write_whole(target, html)
    print(f'{verdict}\nWrote {target}')
    return target


def _if_present(path: str | None, option: str, notes: list[str]) -> str | None:
    if path is None or Path(path).expanduser().exists():
        return path
    notes.append(f"The run's {option}, {path}, is not here. Pass {option} to use it.")
    return None


def _usable(
    view: Preprocess, how: Extraction, most: int, notes: list[str], images: ImageSource
) -> ImageSource:
    """Read a sample through, and return what can be used of it."""
    images = sample(images, most)
    tell_left_out(
        faults := scan(images, view.conform, resolve_workers(how.num_workers))
    )
    if faults:
        notes.append(f'{len(faults):,} image(s) were left out. {faults[min(faults)]}')
    return without(images, faults)
