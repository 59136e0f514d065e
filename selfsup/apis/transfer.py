"""`selfsup transfer`: train and evaluate a dense prediction task on an encoder."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from selfsup.checkpoints.weights import Weights
from selfsup.config import (
    custom_imports,
    import_modules,
    load_transfer_config,
    values_of,
)
from selfsup.config.image_size import transfer_size_options
from selfsup.config.load import changed_config
from selfsup.distributed.devices import chosen_device
from selfsup.errors import check_count
from selfsup.evaluation.transfer.run import run_transfer
from selfsup.sizes import Size, check_size


def transfer(
    config: str | Path,
    weights: Weights,
    *,
    data: str | Path,
    val_data: str | Path | None = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    image_size: Size | str | None = None,
    resume: bool = False,
    branch: str | None = None,
    precision: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Train a detector, segmenter or depth head on `weights`, and evaluate it.

    Arguments that are not listed here are the same as for `train` and `load`.

    Args:
        config: A file, or the name of a config in configs/benchmarks/transfer.
        data: A folder of annotated images. If it has no validation split, one is made.
        val_data: Another folder to evaluate on.
        out: A JSON file to write the result to.
        epochs: The length of the run, which replaces the config's number of steps.
        image_size: The short side of the test images. The training sizes are scaled in
            proportion. With a height and a width, the longer one limits the long side.
        resume: Resume the run. If it has finished, evaluate it, or train it longer if
            `epochs` is larger.

    Returns:
        The scores, with a description of the config, weights and data. The result is
        also saved in the work dir, with the model and pictures of its mistakes.
    """
    train_cfg = None if epochs is None else dict(_delete_=True, max_epochs=epochs)
    named = {
        'train_cfg': train_cfg,
        'train_dataloader.batch_size': batch_size,
        'optim_wrapper.optimizer.lr': lr,
        'randomness.seed': seed,
        'precision': precision,
        'work_dir': work_dir and str(work_dir),
    }
    given = {key: value for key, value in named.items() if value is not None}
    import_modules(imports)
    cfg = load_transfer_config(config, cfg_options or {}, given)
    if image_size is not None:
        size = check_size('--image-size', image_size)
        cfg = changed_config(cfg, transfer_size_options(values_of(cfg), size))
    if 'train_cfg.max_steps' not in (cfg_options or {}):
        _keep_images_seen(cfg, load_transfer_config(config))
    cfg.custom_imports = dict(imports=[*custom_imports(cfg), *imports])
    with chosen_device(device):
        return run_transfer(
            cfg, str(config), weights, data, val_data, out, resume, branch, seed
        )


def _keep_images_seen(cfg: Config, original: Config) -> None:
    """Scale `max_steps` so that training sees as many images as in `original`.

    A smaller batch has a lower learning rate, so it needs more steps.
    """
    steps = cfg.train_cfg.get('max_steps')
    batch = cfg.train_dataloader.get('batch_size')
    check_count('batch_size', batch)
    if isinstance(steps, int):
        original_batch = original.train_dataloader.get('batch_size', batch)
        cfg.train_cfg.max_steps = math.ceil(steps * original_batch / batch)
