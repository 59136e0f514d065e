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
from selfsup.checkpoints.work_dir import MODEL, START
from selfsup.config import (
    storable,
    values_of,
)
from selfsup.datasets.loader.workers import resolve_workers
from selfsup.datasets.screening import (
    format_examples,
)
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
)
from selfsup.distributed.node_memory import build_once_per_node
from selfsup.distributed.process_group import distributed_context
from selfsup.engine.plan import limit_batch_size
from selfsup.engine.recipe import recipe_of
from selfsup.engine.untrained_statistics import fit_if_untrained
from selfsup.errors import UserError, check_count, check_subclass, construct
from selfsup.evaluation.analysis import describe_model
from selfsup.evaluation.keep_best import KeepBestHook
from selfsup.evaluation.results import (
    as_json,
    describe_weights,
    finish_work_dir,
    write_result,
)
from selfsup.evaluation.transfer.data.base import DataOptions, Split
from selfsup.evaluation.transfer.data.opening import are_same_files, open_splits
from selfsup.evaluation.transfer.models import DenseTask
from selfsup.evaluation.transfer.runner import TransferRunner
from selfsup.evaluation.transfer.scoring import DEFAULT_THRESHOLD, predict_split
from selfsup.evaluation.transfer.splits import divide
from selfsup.evaluation.transfer.trained_model import as_model, save_and_score
from selfsup.fileio import (
    check_work_dir,
    prepare_output,
)
from selfsup.models.encoder import Encoder
from selfsup.prediction.dense_inference import DenseInference, ScoredView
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
    announce: bool = True,
) -> dict[str, Any]:
    """Run `selfsup.transfer` with a loaded config, and return the result.

    Args:
        name: The config's name or path as the user gave it. See `selfsup.transfer` for
            the other arguments.
        announce: Whether to print how to use the model.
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
    if work_dir := Path(cfg.work_dir).expanduser() if cfg.get('work_dir') else None:
        check_work_dir(work_dir, (data, val_data))
    folders = Path(data).expanduser(), Path(val_data).expanduser() if val_data else None

    with distributed_context() as device:
        source, test = build_once_per_node(lambda: open_splits(kind, *folders, options))
        sets = [source, test] if test else [source]
        encoder = to_builtin(
            load_encoder_for(sets, weights, branch, seed, cfg.get('preprocess'))
        )
        preprocess = encoder.preprocessing.changed(cfg.get('preprocess', {}))
        was_asked = bool(val_data or options.test_split)
        scores_train = was_asked and test is not None and are_same_files(source, test)
        loader = cfg.train_dataloader
        limits = (
            resolve_workers(loader.get('num_workers', 'auto')),
            loader.get('max_unreadable', MAX_UNREADABLE),
        )
        splits = divide(
            source, test, scores_train, preprocess, *limits, folders[0], work_dir
        )
        train, scored = splits.train, splits.scored
        _complete_config(cfg, encoder, train, preprocess)
        fit_if_untrained(encoder, train, preprocess, device)
        task = dict(
            weights=encoder.fingerprint(),
            images=train.identity(),
            labels=_label_settings(train, options),
        )
        job = [recipe_of(storable(values_of(cfg))), task]
        cfg.work_dir = str(
            work_dir := work_dir or job_dir(Path(name).stem, job, resume)
        )
        settings = dict(values_of(cfg), data=asdict(options), test_view=asdict(view))
        cfg.resume, cfg.train_dataloader.dataset = resume, train
        runner = TransferRunner(cfg, start=encoder, task=task)
        if hook := splits.held_out and _keep_best(splits.held_out, view):
            runner.register_hook(hook)
        runner.train()
        threshold = None
        if kind in ('boxes', 'instances'):
            threshold = hook.best['threshold'] if hook else DEFAULT_THRESHOLD
        model = as_model(runner, encoder, splits, view, threshold, options)
        scores = save_and_score(model, runner, splits)
        result = dict(
            scores,
            **(hook.result() if hook else {}),
            config=name,
            **describe_weights(encoder),
            precision=runner.precision,
            classes=train.classes,
            data=dict(path=str(data), split=train.split, images=len(train)),
            val_data=dict(
                path=str(val_data or data),
                split=splits.test.split,
                images=len(scored) - len(scores['unreadable']) + len(scored.errors),
                copies=scored.paths(scored.copies),
                identity=scored.pixels_fingerprint(),
            ),
            images_in_both_sets=len(scored if scores_train else scored.copies),
            remarks=splits.remarks,
            settings=settings,
            work_dir=str(work_dir),
            model=str(work_dir / MODEL),
            pretrained_from=_start_of_pretraining(encoder),
            folders=[each and str(each.absolute()) for each in folders],
        )
        result = as_json(result)
        if runner.rank == 0:
            print(_summary(scores, result))
        finish_work_dir(result, announce)
        write_result(result, out_path)
    return result


def _keep_best(held_out: Split, view: ScoredView) -> KeepBestHook:
    """Return the hook that validates on `held_out`, and chooses a threshold."""

    def measure(runner: Any) -> dict[str, Any]:
        runner.algorithm.expect_objects(held_out.most_objects)
        how = runner.device, runner.precision, runner.setup.stream.workers
        inference = DenseInference(runner.algorithm, runner.preprocess, view, *how)
        outcomes = predict_split(
            inference, held_out, range(len(held_out)), shows_progress=False
        )
        scores = {held_out.metric: outcomes.scores()[held_out.metric]}
        if runner.algorithm.annotations == 'boxes':
            has_hits = outcomes.tally.counts[1].any()
            scores['threshold'] = (
                outcomes.tally.best_threshold() if has_hits else DEFAULT_THRESHOLD
            )
        return scores

    return KeepBestHook(measure, held_out.metric, len(held_out))


def _start_of_pretraining(encoder: Encoder) -> str | None:
    """Return the file of the weights that `encoder` was adapted from, if it is kept."""
    start = encoder.run_checkpoint and encoder.run_checkpoint.with_name(START)
    return str(start.absolute()) if start and start.is_file() else None


def _label_settings(train: Split, options: DataOptions) -> list[Any]:
    """Return the label settings that must not change on resume, in their stored form.

    Settings that only affect scoring are omitted, so they may change.
    """
    void = 255 if options.void == 'auto' else options.void
    # Checkpoints store millimetres as None.
    unit = None if options.metres_per_unit == 0.001 else options.metres_per_unit
    return [train.classes, void, unit, options.annotated_on]


def _annotation_type(cfg: Config) -> str:
    """Return the annotation type that the config's model needs."""
    task: Any = find_component(MODELS, cfg.model.get('type'))
    check_subclass(task, DenseTask, 'selfsup.evaluation.transfer.models')
    return 'instances' if cfg.model.get('masks') else task.annotations


def _complete_config(
    cfg: Config, encoder: Encoder, train: Split, preprocess: Preprocess
) -> None:
    """Fill in the config values that depend on the weights and the data."""
    if set(changes := cfg.model.get('backbone', {})) - {'drop_path_rate'}:
        raise UserError(
            'The backbone comes from WEIGHTS. In model.backbone, set only '
            'drop_path_rate.'
        )
    cfg.model.backbone = encoder.config_with_drop_path(changes.get('drop_path_rate'))
    if train.classes:
        cfg.model.num_classes = len(train.classes)
    cfg.preprocess = asdict(preprocess)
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
    units = dict(rms=' m', rel='')
    shown = '  '.join(
        f'{k} {v:.3f}{units[k]}' if k in units else f'{k} {v:.2f}%'
        for k, v in scores.items()
        if isinstance(v, float)
    )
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
    if chosen := result.get('at_threshold'):
        how = 'chosen on held-out images' if 'validation' in result else 'the default'
        lines.append(
            f'With a confidence of {chosen["threshold"]:g} or more ({how}), precision '
            f'is {chosen["precision"] or 0:.1f}% and recall '
            f'{chosen["recall"] or 0:.1f}%.'
        )
    lines += describe_model(result)
    return '\n'.join(lines)
