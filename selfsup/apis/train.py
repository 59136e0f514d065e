"""`selfsup train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.apis.setup import Setup
from selfsup.checkpoints.resume import checkpoint_to_resume
from selfsup.distributed.process_group import distributed_context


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
        data: A folder, a list file or shards.
        val_data: Labelled images, for the kNN curve and the best checkpoint.
        batch_size: The global batch.
        init: WEIGHTS to start from. Their backbone and normalisation replace the
            config's.
        resume: Continue the work dir's run, or start it if there is none.
        cfg_options: Overrides by dotted key. The named arguments override these.
        imports: Modules that register components of your own.
    """
    setup = Setup(
        config,
        cfg_options,
        imports,
        data=data,
        val_data=val_data,
        work_dir=work_dir,
        epochs=epochs,
        batch_size=batch_size,
        precision=precision,
        seed=seed,
        init=init,
    )
    with distributed_context() as device:
        last = checkpoint_to_resume(setup.work_dir, resume)
        setup.runner(device, last).train()
    return setup.work_dir
