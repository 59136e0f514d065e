"""`selfsup train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.checkpoints.work_dir import newest_checkpoint
from selfsup.config import custom_imports, find_config, import_modules, load_config
from selfsup.engine import SelfSupRunner
from selfsup.engine.process import is_restart, joined_ranks
from selfsup.errors import UserError
from selfsup.ops.collectives import gather_objects


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Pretrain, on all of torchrun's ranks if there are any, and return the work dir.

    Args:
        config: A path, or a shipped config's name.
        batch_size: The global batch.
        resume: Continue the work dir's run, or start it if there is none.
        cfg_options: Overrides by dotted key. The named arguments override these.
        imports: Modules that register components of your own.
    """
    named = {
        'train_dataloader.dataset.root': data and str(data),
        'train_dataloader.batch_size': batch_size,
        'train_cfg.max_epochs': epochs,
        'randomness.seed': seed,
        'precision': precision,
        'work_dir': work_dir and str(work_dir),
    }
    given = {key: value for key, value in named.items() if value is not None}
    import_modules(imports)
    cfg = load_config(config, {**(cfg_options or {}), **given})
    if imports:
        cfg.custom_imports = dict(imports=[*custom_imports(cfg), *imports])
    if not cfg.get('work_dir'):
        path = find_config(config).resolve()
        cfg.work_dir = f'work_dirs/{path.parent.name}_{path.stem}'
    folder = Path(cfg.work_dir).expanduser()
    cfg.work_dir = str(folder)
    root = cfg.train_dataloader.get('dataset', {}).get('root')
    if root is not None and not (root and Path(root).expanduser().exists()):
        raise UserError(
            f'There is no data at {root!r}. Pass --data with a folder of images.'
        )

    with joined_ranks() as device:
        last = newest_checkpoint(folder)
        if len(set(gather_objects(last and last.name))) > 1:
            raise UserError(
                f'The nodes see different checkpoints in {folder}. Put the work dir on '
                'a file system that they share.'
            )
        if last and not (resume or is_restart()):
            raise UserError(
                f'{folder} already holds a run. Pass --resume to continue it, or '
                'another --work-dir.'
            )
        SelfSupRunner(cfg, device, resume_from=last).train()
    return folder
