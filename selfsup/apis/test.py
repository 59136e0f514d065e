"""`selfsup test` and `tools/test.py`: evaluate weights with a config's settings."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfsup.apis.setup import absolute_data, build_runner
from selfsup.checkpoints.weights import Weights
from selfsup.config import ConfigLike
from selfsup.distributed.process_group import process_group_scope
from selfsup.engine.locations import data_roots
from selfsup.evaluation.results import describe_weights, write_result
from selfsup.fileio import prepare_output
from selfsup.sizes import Size


def test(
    config: ConfigLike,
    weights: Weights,
    *,
    data: Any = None,
    val_data: Any = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    batch_size: int | None = None,
    image_size: Size | str | None = None,
    precision: str | None = None,
    device: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Evaluate `weights` as a run of `config` would validate, and return the metrics.

    It uses the config's `test_dataloader` and `test_evaluator`, or else the validation
    ones. For the papers' protocols, see `evaluate`. Arguments that are not listed here
    are the same as for `train`.

    Args:
        weights: The weights to evaluate. Their backbone and normalisation replace the
            config's.
        data: Labelled training images, which kNN uses as neighbours.
        val_data: Labelled images to evaluate on.
        work_dir: The folder for the log. By default the log is not kept.
        out: A JSON file to write the metrics to.
    """
    options = {**(cfg_options or {}), 'load_from': None}
    if batch_size is not None:
        options['test_cfg.batch_size'] = batch_size
    if val_data is not None:
        options['test_cfg.val_data'] = absolute_data(val_data, 'val_data')
    with process_group_scope(device), tempfile.TemporaryDirectory() as temp_dir:
        runner = build_runner(
            config,
            options,
            imports,
            data=data,
            work_dir=work_dir or temp_dir,
            image_size=image_size,
            precision=precision,
            seed=seed,
            init=weights,
            resume=False,
        )
        inputs = [*data_roots(runner.cfg), val_data, weights]
        target = None if out is None else prepare_output(out, '.json', inputs)
        metrics = runner.test()
        assert runner.initial_encoder is not None
        weights_info = describe_weights(runner.initial_encoder)
        write_result(dict(metrics, **weights_info), target)
    return metrics
