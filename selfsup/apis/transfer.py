"""`selfsup transfer`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config

import selfsup
from selfsup.apis.fitting import read_for
from selfsup.checkpoints.encoder import Encoder
from selfsup.checkpoints.foreign.writing import as_native
from selfsup.config import custom_imports, import_modules, load_transfer_config
from selfsup.datasets.node import build_once_per_node
from selfsup.distributed.process_group import distributed_context
from selfsup.downstream.data.base import Annotated, DataOptions
from selfsup.downstream.data.opening import count_shared, open_splits
from selfsup.downstream.models import DenseTask
from selfsup.downstream.pipeline import ScoredView
from selfsup.downstream.runner import TransferRunner
from selfsup.downstream.scoring import score
from selfsup.engine.plan import fitting_batch
from selfsup.engine.recipe import recipe_of
from selfsup.engine.restarts import checkpoint_to_resume, job_dir
from selfsup.errors import UserError, check_count, construct
from selfsup.files import prepare_output, write_whole
from selfsup.registry import MODELS, find_component


def transfer(
    config: str | Path,
    weights: str | Path,
    *,
    data: str | Path,
    val_data: str | Path | None = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    resume: bool = False,
    branch: str | None = None,
    precision: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Train a detector, segmenter or depth head on `weights`, and score it.

    The result holds the scores with the config, weights and data. It is saved in the
    work dir, beside the checkpoint and pictures of a few predictions.

    Args:
        config: A file, or the name of one in configs/benchmarks/transfer.
        data: A folder with a training split and one to score.
        val_data: Another folder to score.
        epochs: In place of the config's steps.
        resume: Continue the run; if it has finished, only score it.
    """
    named = {
        'train_cfg': epochs
        if epochs is None
        else dict(_delete_=True, max_epochs=epochs),
        'train_dataloader.batch_size': batch_size,
        'randomness.seed': seed,
        'precision': precision,
        'work_dir': work_dir and str(work_dir),
    }
    given = {key: value for key, value in named.items() if value is not None}
    import_modules(imports)
    cfg = load_transfer_config(config, cfg_options or {}, given)
    if 'train_cfg.max_steps' not in (cfg_options or {}):
        _keep_images_seen(cfg, load_transfer_config(config))
    options = construct(DataOptions, cfg.pop('data'), 'data')
    view = construct(ScoredView, cfg.pop('test_view'), 'test_view')
    kind = _annotations(cfg)
    if view.crop and kind in ('boxes', 'instances'):
        raise UserError('Objects are scored on whole images. Leave test_view.crop out.')
    target = None if out is None else prepare_output(out, '.json')
    folders = Path(data).expanduser(), Path(val_data).expanduser() if val_data else None

    with distributed_context() as device:
        train, test = build_once_per_node(lambda: open_splits(kind, *folders, options))
        encoder = as_native(
            read_for(train, weights, branch, seed, cfg.get('preprocess'))
        )
        _complete(cfg, encoder, train, imports)
        # Scoring may change on a resume; what the labels mean may not.
        cfg.labels = [train.classes, options.void, options.metres_per_unit]
        name = Path(config).stem
        folder = cfg.get('work_dir') or job_dir(name, recipe_of(cfg.to_dict()), resume)
        cfg.work_dir = str(folder := Path(folder).expanduser())
        last = checkpoint_to_resume(folder, resume)
        runner = TransferRunner(cfg, device, last, encoder, train)
        runner.train()
        scores = score(runner, test, view)
        result = dict(
            scores,
            config=str(config),
            weights=encoder.source,
            weights_fingerprint=encoder.fingerprint(),
            branch=encoder.branch,
            precision=runner.plan.precision,
            classes=train.classes,
            data=dict(path=str(data), split=train.split, images=len(train)),
            val_data=dict(
                path=str(val_data or data),
                split=test.split,
                images=len(test) - len(scores['unreadable']),
            ),
            images_in_both_sets=count_shared(train, test),
            settings=dict(cfg.to_dict(), data=asdict(options), test_view=asdict(view)),
            work_dir=str(folder),
            selfsup=selfsup.__version__,
        )
        text = json.dumps(result, indent=2) + '\n'
        if runner.rank == 0:
            print(_summary(scores, result))
            for path in filter(None, (folder / 'result.json', target)):
                write_whole(path, text.encode())
    return json.loads(text)


def _keep_images_seen(cfg: Config, written: Config) -> None:
    """Give a smaller batch more steps, as its rate is lower."""
    steps = cfg.train_cfg.get('max_steps')
    batch = cfg.train_dataloader.get('batch_size')
    check_count('batch_size', batch)
    if isinstance(steps, int):
        own = written.train_dataloader.get('batch_size', batch)
        cfg.train_cfg.max_steps = -(-steps * own // batch)


def _annotations(cfg: Config) -> str:
    task = find_component(MODELS, cfg.model.get('type'))
    if not (isinstance(task, type) and issubclass(task, DenseTask)):
        raise UserError(
            f'{cfg.model.type} is no DenseTask, so it cannot be transferred to.'
        )
    return 'instances' if cfg.model.get('masks') else task.annotations


def _complete(
    cfg: Config, encoder: Encoder, train: Annotated, imports: Sequence[str]
) -> None:
    """Add what the weights and the data decide."""
    if set(changes := cfg.model.get('backbone', {})) - {'drop_path_rate'}:
        raise UserError('The backbone is that of WEIGHTS. Set only its drop_path_rate.')
    cfg.model.backbone = encoder.config_with(changes.get('drop_path_rate'))
    if train.classes:
        cfg.model.num_classes = len(train.classes)
    cfg.preprocess = asdict(encoder.preprocessing.changed(cfg.get('preprocess', {})))
    cfg.init = f'weights {encoder.fingerprint()}, for images {train.identity()}'
    cfg.custom_imports = dict(imports=[*custom_imports(cfg), *imports])
    loader = cfg.train_dataloader
    loader.batch_size = fitting_batch(loader.get('batch_size'), len(train))
    if (steps := cfg.train_cfg.pop('max_steps', None)) is not None:
        check_count('train_cfg.max_steps', steps)
        if 'max_epochs' in cfg.train_cfg:
            raise UserError('Pass --epochs, or set train_cfg.max_steps=None beside it.')
        cfg.train_cfg.max_epochs = steps / (len(train) // loader.batch_size)


def _summary(scores: Mapping[str, Any], result: Mapping[str, Any]) -> str:
    shown = '  '.join(f'{k} {v:.4g}' for k, v in scores.items() if isinstance(v, float))
    scored = result['val_data']
    lines = [
        f'{result["config"]}: {shown}',
        f'{scored["images"]:,} images of {scored["split"]} in {scored["path"]}; '
        f'{result["branch"]} weights of {result["weights"]}',
    ]
    if left := scores['unreadable']:
        lines.append(f'{len(left):,} unreadable image(s) were left out.')
    if shared := result['images_in_both_sets']:
        lines.append(
            f'{shared:,} of them were trained on, so the score shows only the fit.'
        )
    lines.append(f'Pictures are in {Path(result["work_dir"], "predictions")}')
    return '\n'.join(lines)
