"""`selfsup train`: pretrain an encoder."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.apis.setup import build_runner
from selfsup.checkpoints.weights import Weights
from selfsup.config import ConfigLike
from selfsup.distributed.console import printable
from selfsup.distributed.process_group import process_group_scope
from selfsup.engine.locations import work_dir_of
from selfsup.sizes import Size


def train(
    config: ConfigLike,
    *,
    data: Any = None,
    val_data: Any = None,
    work_dir: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    image_size: Size | str | None = None,
    precision: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    init: Weights | None = None,
    teacher: Weights | None = None,
    resume: bool | str | Path | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> Path:
    """Pretrain an encoder, and return the work dir. Under torchrun it uses all ranks.

    Args:
        config: A path, a shipped config's name, a `Config` or a dict.
        data: A folder, a list file, shards, or a Python object (see `InMemoryImages`).
        val_data: Labelled images, for the kNN curve and to select the best checkpoint.
        work_dir: The folder for checkpoints and logs.
        epochs: The length of the run. Schedules scale to it.
        batch_size: The total batch size over all ranks.
        lr: The learning rate at the config's `auto_scale_lr.base_batch_size`. It is
            scaled to the run's batch size.
        image_size: The size of the large views and of the test view in pixels, as
            224, (256, 128) or '256x128'. Small views are scaled in proportion.
        precision: 'auto', 'amp', 'fp32', 'bf16' or 'fp16'.
        device: 'cpu', 'cuda' or 'cuda:N'. The default is a GPU if there is one.
        init: Initial weights, in any form that `load` accepts. Their backbone and
            normalisation replace the config's.
        teacher: For the `distill` configs, the weights to learn from.
        resume: True or 'auto' resumes the run in the work dir, or starts it if there is
            none. A path resumes from that checkpoint.
        cfg_options: Overrides by dotted key. The named arguments take precedence.
        imports: Modules that register custom components.
    """
    with process_group_scope(device):
        runner = build_runner(
            config,
            cfg_options,
            imports,
            data=data,
            val_data=val_data,
            work_dir=work_dir,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            image_size=image_size,
            precision=precision,
            seed=seed,
            init=init,
            teacher=teacher,
            resume=resume,
        )
        runner.train()
        if runner.rank == 0:
            words = ['selfsup', 'report', str(work_dir_of(runner.cfg))]
            validation = runner.val_loop and runner.val_loop.images
            if not (validation or runner.samples.dataset.classes):
                words += ['--data', 'LABELLED']
            command = shlex.join(words)
            print(printable(f'To see whether it helped:\n  {command}'))
    return work_dir_of(runner.cfg)
