"""`selfsup train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.checkpoints.encoder import Encoder, write_encoder
from selfsup.checkpoints.weights import read_weights
from selfsup.checkpoints.work_dir import START
from selfsup.config import custom_imports, find_config, import_modules, load_config
from selfsup.engine import SelfSupRunner
from selfsup.engine.process import checkpoint_to_resume, joined_ranks
from selfsup.errors import UserError


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    val_data: str | Path | None = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    seed: int | None = None,
    init: str | Path | None = None,
    resume: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Pretrain, on all of torchrun's ranks if there are any, and return the work dir.

    Args:
        config: A path, or a shipped config's name.
        val_data: Class-per-folder images, for the kNN curve and the best checkpoint.
        batch_size: The global batch.
        init: WEIGHTS to start from. Their backbone and normalisation replace the
            config's.
        resume: Continue the work dir's run, or start it if there is none.
        cfg_options: Overrides by dotted key. The named arguments override these.
        imports: Modules that register components of your own.
    """
    named = {
        'train_dataloader.dataset.root': data and _absolute(data),
        'default_hooks.monitor.val_data': val_data and _absolute(val_data),
        'init': init and str(init),
        'train_dataloader.batch_size': batch_size,
        'train_cfg.max_epochs': epochs,
        'randomness.seed': seed,
        'precision': precision,
        'work_dir': work_dir and str(work_dir),
    }
    given = {key: value for key, value in named.items() if value is not None}
    options = {**(cfg_options or {}), **given}
    import_modules(imports)
    cfg = load_config(config, options)
    path = find_config(config).resolve()
    default = f'work_dirs/{path.parent.name}_{path.stem}'
    folder = Path(cfg.get('work_dir') or default).expanduser()
    root = cfg.train_dataloader.get('dataset', {}).get('root')
    if root is not None and not (root and Path(root).expanduser().exists()):
        raise UserError(
            f'There is no data at {root!r}. Pass --data with a folder of images.'
        )

    with joined_ranks() as device:
        last = checkpoint_to_resume(folder, resume)
        start = None
        if cfg.get('init'):
            # A resumed run has the backbone itself; the first file may be gone.
            start = read_weights(last or cfg.init)
            cfg = load_config(config, _adopted(start, cfg), options)
        if imports:
            cfg.custom_imports = dict(imports=[*custom_imports(cfg), *imports])
        cfg.work_dir = str(folder)
        runner = SelfSupRunner(cfg, device, last, init=start)
        if start and not last and runner.rank == 0:
            write_encoder(start, folder / START)
        del start
        runner.train()
    return folder


def _absolute(path: str | Path) -> str:
    """Name data so that `selfsup report` finds it from any folder."""
    return str(Path(path).expanduser().absolute())


def _adopted(start: Encoder, cfg: Config) -> dict[str, Any]:
    """Return the options that give a config the backbone and statistics of `start`."""
    backbone = start.config_with(cfg.model.backbone.get('drop_path_rate'))
    statistics = ('mean', 'std', 'value_range')
    return {
        'model.backbone': dict(backbone, _delete_=True),
        'preprocess': {key: getattr(start.preprocessing, key) for key in statistics},
    }
