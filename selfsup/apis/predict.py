"""`selfsup predict`: apply a trained classifier, detector, segmenter or depth head."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import get_rank

from selfsup.apis.load import load
from selfsup.apis.options import with_named_options
from selfsup.checkpoints.input_adaptation import check_images_suit
from selfsup.checkpoints.work_dir import MODEL
from selfsup.config import apply_options
from selfsup.datasets import ImageSource
from selfsup.datasets.sources.build import open_dataset
from selfsup.datasets.sources.in_memory import as_data
from selfsup.datasets.sources.skip_unreadable import (
    ReadErrors,
    check_listing,
    print_skipped,
)
from selfsup.distributed.console import print_notes, printable
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.features import ExtractionOptions
from selfsup.errors import UserError, check_range, construct
from selfsup.fileio import atomic_new_path, keep_earlier, make_work_dir, prepare_output
from selfsup.ops.precision import resolve_precision
from selfsup.prediction import Predictor, outputs
from selfsup.prediction.base import Prediction
from selfsup.sizes import Size
from selfsup.visualization.pictures import encode


def predict(
    model: str | Path | Predictor,
    path: Any,
    out: str | Path | None = None,
    *,
    overlays: str | Path | None = None,
    threshold: float | None = None,
    batch_size: int | None = None,
    image_size: Size | str | None = None,
    precision: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> list[Prediction] | Path:
    """Predict each readable image. Under torchrun it uses all ranks.

    Args:
        model: The work dir of `eval` or `transfer`, its model.pth, or a loaded model.
        path: Images, in any form that `embed` takes.
        out: A .csv or .json file, or a new folder for class maps or depth maps.
        overlays: A new folder for pictures of the images with their predictions.
        threshold: The confidence from which a detection or a tag counts. Defaults to
            the model's.
        image_size: Another input size than the one that the model was scored at.
        precision: Defaults to fp32 if the model was scored in it, or else to 'auto'.
        seed: It has no effect, because predicting draws no random numbers.
        cfg_options: The options of `embed`.

    Returns:
        `out`, to which the predictions are streamed. Without it, a list on rank 0 with
        each image's `path` and the entries that the model's `predict` returns.
    """
    values = apply_options({}, with_named_options(cfg_options, None, batch_size))
    options = construct(ExtractionOptions, values, 'predict')
    predictor = _load(model, imports)
    predictor.preprocessing = options.test_view(predictor)
    if image_size is not None:
        predictor.set_image_size(image_size)
    if threshold is not None:
        check_range('threshold', threshold, 0, 1)
        if predictor.threshold is None:
            raise UserError('Only detectors and multi-label models take a threshold.')
        predictor.threshold = threshold
    if target := out and Path(out).expanduser():
        outputs.check_output(predictor, target)
        if target.suffix:
            prepare_output(target, target.suffix, [path, model])
    precision = precision or ('fp32' if predictor.precision == 'fp32' else 'auto')
    errors: ReadErrors = {}
    with distributed_context(device) as own_device, ExitStack() as stack:
        images = open_dataset(as_data(path, 'data'))
        print_notes(*check_listing(images, options.max_unreadable))
        check_images_suit(predictor, [images], options.preprocess, measure_range=False)

        def finish(index: int, prediction: Prediction) -> Prediction:
            record = outputs.compact(predictor, prediction) if target else prediction
            record = dict(path=images.path(index), **record)
            if overlays:
                record['overlay'] = encode(predictor.overlay(images, index, prediction))
            return record

        how = (
            options,
            own_device,
            resolve_precision(precision, own_device),
            finish,
            errors,
        )
        records: Iterable[Prediction] = predictor.predict_all(images, *how)
        if get_rank():
            return list(records)  # It takes part in the work, and gets no records.
        if overlays:
            folder = stack.enter_context(_new_folder(overlays, images, '.jpg'))
            records = _saving(records, 'overlay', folder)
        result = _write(predictor, records, target, images) if target else list(records)
        print_skipped(errors)
    if target:
        count = len(images) - len(errors)
        line = f'Wrote the predictions for {count:,} images to {target}'
        print(
            printable(line + (f'; {len(errors):,} could not be read' if errors else ''))
        )
    return result


def _load(model: str | Path | Predictor, imports: Sequence[str]) -> Predictor:
    if isinstance(model, Predictor):
        return copy.deepcopy(model).eval()
    if (
        isinstance(model, str | Path)
        and (file := Path(model, MODEL).expanduser()).is_file()
    ):
        model = file
    elif ':' not in str(model) and not Path(model).expanduser().exists():
        raise UserError(
            f'{model} does not exist. Pass the work dir of `eval` or `transfer`.'
        )
    if not isinstance(loaded := load(model, imports=imports), Predictor):
        raise UserError(
            f'{loaded.source} is only an encoder, so it cannot predict. Train a model '
            'on it with `selfsup eval logistic WEIGHTS --data LABELLED --work-dir '
            'MODEL`, or with `selfsup transfer`. For a run of those without a '
            'model.pth, repeat its command with --resume.'
        )
    return loaded


@contextmanager
def _new_folder(
    out: str | Path, images: ImageSource, suffix: str
) -> Iterator[outputs.MirrorFolder]:
    with atomic_new_path(Path(out).expanduser()) as draft:
        make_work_dir(draft)  # so that its pictures are never taken for data
        yield outputs.MirrorFolder(draft, images, suffix)


def _saving(
    records: Iterable[Prediction], key: str, folder: outputs.MirrorFolder
) -> Iterator[Prediction]:
    """Pass on the records, after moving each one's file contents `key` to `folder`."""
    for record in records:
        folder.write(record['path'], record.pop(key))
        yield record


def _write(
    model: Predictor, records: Iterable[Prediction], out: Path, images: ImageSource
) -> Path:
    if out.suffix:
        write = outputs.write_table if out.suffix == '.csv' else outputs.write_json
        keep_earlier(out)
        write(model, records, out)
        return out
    with _new_folder(out, images, '.png') as folder:
        for record in records:
            folder.write(record['path'], record['png'])
        if model.classes:
            names = ''.join(f'{name}\n' for name in model.classes)
            (folder.folder / 'classes.txt').write_text(names, 'utf-8')
    return out
