"""Train a dense task on top of an encoder, and score it."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.checkpoints.formats.writing import to_builtin
from selfsup.checkpoints.input_adaptation import load_encoder_for
from selfsup.checkpoints.resume import job_dir
from selfsup.checkpoints.weights import Weights
from selfsup.config import (
    storable,
    values_of,
)
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import (
    Screened,
    check_few_copies,
    format_examples,
    screen,
)
from selfsup.datasets.sources.skip_unreadable import MAX_UNREADABLE
from selfsup.distributed.console import print_notes
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.plan import limit_batch_size
from selfsup.engine.recipe import recipe_of
from selfsup.engine.untrained_statistics import fit_if_untrained
from selfsup.errors import UserError, check_count, check_subclass, construct
from selfsup.evaluation.results import as_json, describe_weights, write_result
from selfsup.evaluation.transfer.data.base import Annotated, DataOptions
from selfsup.evaluation.transfer.data.opening import are_same_files, open_splits
from selfsup.evaluation.transfer.models import DenseTask
from selfsup.evaluation.transfer.pipeline import ScoredView
from selfsup.evaluation.transfer.runner import TransferRunner
from selfsup.evaluation.transfer.scoring import score
from selfsup.fileio import (
    check_work_dir,
    prepare_output,
    read_result,
    unused_name,
)
from selfsup.models.encoder import Encoder
from selfsup.registry import MODELS, find_component
from selfsup.transforms import Preprocess


def run_transfer(
    cfg: Config,
    name: str,
    weights: Weights,
    data: str | Path,
    val_data: str | Path | None,
    out: str | Path | None,
    resume: bool,
    branch: str | None,
    seed: int | None,
) -> dict[str, Any]:
    """Run `selfsup.transfer` with a loaded config, and return the result.

    Args:
        name: The config's name or path as the user gave it. See `selfsup.transfer` for
            the other arguments.
    """
    options = construct(DataOptions, cfg.pop('data'), 'data')
    view = construct(ScoredView, cfg.pop('test_view'), 'test_view')
    kind = _annotation_type(cfg)
    if view.crop and kind in ('boxes', 'instances'):
        raise UserError(
            'Detection is scored on uncropped images. Remove test_view.crop.'
        )
    inputs = (data, val_data, weights)
    out_path = None if out is None else prepare_output(out, '.json', inputs)
    if cfg.get('work_dir'):
        check_work_dir(Path(cfg.work_dir).expanduser(), (data, val_data))
    folders = Path(data).expanduser(), Path(val_data).expanduser() if val_data else None

    with distributed_context() as device:
        train, test = build_once_per_node(lambda: open_splits(kind, *folders, options))
        encoder = to_builtin(
            load_encoder_for(
                [train, test], weights, branch, seed, cfg.get('preprocess')
            )
        )
        _complete_config(cfg, encoder, train)
        preprocess = Preprocess(**cfg.preprocess)
        score_train = bool(val_data or options.test_split) and are_same_files(
            train, test
        )
        scored = _screen(cfg, train, test, preprocess, score_train)
        print_notes(*train.remarks, *test.remarks, *scored.remarks())
        fit_if_untrained(encoder, train, preprocess, device)
        task = dict(
            weights=encoder.fingerprint(),
            images=train.identity(),
            labels=_label_settings(train, options),
        )
        job = [recipe_of(storable(values_of(cfg))), task]
        folder = cfg.get('work_dir') or job_dir(Path(name).stem, job, resume)
        cfg.work_dir = str(folder := Path(folder).expanduser())
        settings = dict(values_of(cfg), data=asdict(options), test_view=asdict(view))
        cfg.resume, cfg.train_dataloader.dataset = resume, train
        runner = TransferRunner(cfg, start=encoder, task=task)
        runner.train()
        scores = score(runner, test, scored, view)
        result = dict(
            scores,
            config=name,
            **describe_weights(encoder),
            precision=runner.precision,
            classes=train.classes,
            data=dict(path=str(data), split=train.split, images=len(train)),
            val_data=dict(
                path=str(val_data or data),
                split=test.split,
                images=len(scored) - len(scores['unreadable']) + len(scored.errors),
                copies=scored.paths(scored.copies),
            ),
            images_in_both_sets=len(scored if score_train else scored.copies),
            remarks=[*train.remarks, *test.remarks],
            settings=settings,
            work_dir=str(folder),
        )
        result = as_json(result)
        if runner.rank == 0:
            print(_summary(scores, result))
            _preserve_earlier_result(folder / 'result.json', result)
        write_result(result, folder / 'result.json', out_path)
    return result


def _screen(
    cfg: Config, train: Annotated, test: Annotated, view: Preprocess, score_train: bool
) -> Screened:
    """Return the usable test images, without copies of training images.

    If `score_train` is true, the user asked to score the training set, so it is
    returned instead.
    """
    loader = cfg.train_dataloader
    workers = resolve_workers(loader.get('num_workers', 'auto'))
    screen_args = (view.conform, workers, loader.get('max_unreadable', MAX_UNREADABLE))
    for images in (train, test):
        images.expect_channels(len(view.mean))
    screened_train = screen(train, *screen_args)
    train.pixel_ids = screened_train.ids
    if score_train:
        return screened_train
    scored = screen(test, *screen_args).drop_copies_of(screened_train)
    check_few_copies(scored, f'Remove them from {train.split} or {test.split}.')
    return scored


def _label_settings(train: Annotated, options: DataOptions) -> list[Any]:
    """Return the label settings that must not change on resume, in their stored form.

    Settings that only affect scoring are omitted, so they may change.
    """
    void = 255 if options.void == 'auto' else options.void
    # Checkpoints store millimetres as None.
    unit = None if options.metres_per_unit == 0.001 else options.metres_per_unit
    return [train.classes, void, unit, options.annotated_on]


def _preserve_earlier_result(path: Path, result: Mapping[str, Any]) -> None:
    """Rename an earlier result for other images or settings, to avoid replacing it."""
    if (earlier := read_result(path)) and any(
        earlier[key] != result[key] for key in ('val_data', 'settings')
    ):
        print(f'The earlier result was moved to {path.rename(unused_name(path))}')


def _annotation_type(cfg: Config) -> str:
    """Return the annotation type that the config's model needs."""
    task: Any = find_component(MODELS, cfg.model.get('type'))
    check_subclass(task, DenseTask, 'selfsup.evaluation.transfer.models')
    return 'instances' if cfg.model.get('masks') else task.annotations


def _complete_config(cfg: Config, encoder: Encoder, train: Annotated) -> None:
    """Fill in the config values that depend on the weights and the data."""
    if set(changes := cfg.model.get('backbone', {})) - {'drop_path_rate'}:
        raise UserError(
            'The backbone comes from WEIGHTS. In model.backbone, set only '
            'drop_path_rate.'
        )
    cfg.model.backbone = encoder.config_with_drop_path(changes.get('drop_path_rate'))
    if train.classes:
        cfg.model.num_classes = len(train.classes)
    cfg.preprocess = asdict(encoder.preprocessing.changed(cfg.get('preprocess', {})))
    loader = cfg.train_dataloader
    loader.batch_size = limit_batch_size(loader.get('batch_size'), len(train))
    if (steps := cfg.train_cfg.pop('max_steps', None)) is not None:
        check_count('train_cfg.max_steps', steps)
        if 'max_epochs' in cfg.train_cfg:
            raise UserError(
                'train_cfg has both max_epochs and max_steps. Pass --epochs, or also '
                'set train_cfg.max_steps=None.'
            )
        cfg.train_cfg.setdefault('max_iters', steps)


def _summary(scores: Mapping[str, Any], result: Mapping[str, Any]) -> str:
    shown = '  '.join(f'{k} {v:.4g}' for k, v in scores.items() if isinstance(v, float))
    scored = result['val_data']
    lines = [
        f'{result["config"]}: {shown}',
        f'{scored["images"]:,} images of {scored["split"]} in {scored["path"]}; '
        f'{result["branch"]} weights of {result["weights"]}',
    ]
    if unreadable := scores['unreadable']:
        lines.append(f'{len(unreadable):,} unreadable image(s) were skipped.')
    if unscored := scores.get('unscored_classes'):
        lines.append(
            f'{len(unscored):,} class(es) have no object to score: '
            f'{format_examples(unscored)}'
        )
    if copies := scored['copies']:
        lines.append(f'{len(copies):,} copies of training images were not scored.')
    elif shared := result['images_in_both_sets']:
        lines.append(
            f'{shared:,} of them are training images, so the score shows only the fit '
            'to the training data.'
        )
    lines.append(f'Pictures are in {Path(result["work_dir"], "predictions")}')
    return '\n'.join(lines)
