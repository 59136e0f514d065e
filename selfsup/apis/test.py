"""`selfsup test`, which is `tools/test.py`."""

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


def test(
    config: ConfigLike,
    weights: Weights,
    *,
    data: Any = None,
    val_data: Any = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    precision: str | None = None,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Score `weights` as a run of `config` validates, and return the metrics.

    It uses the config's `test_dataloader` and `test_evaluator`, or else those for
    validation. The papers' protocols are in `evaluate`.

    Args:
        weights: Their backbone and normalisation replace the config's.
        data: The labelled training images, which are the kNN's neighbours.
        val_data: The labelled images to score.
        work_dir: Where to keep the log. By default it is not kept.
        out: A JSON file that gets the metrics.
    """
    options = {**(cfg_options or {}), 'load_from': None}
    if val_data is not None:
        options['test_cfg.val_data'] = absolute_data(val_data, 'val_data')
    with process_group_scope(), tempfile.TemporaryDirectory() as scratch:
        runner = build_runner(
            config,
            options,
            imports,
            data=data,
            work_dir=work_dir or scratch,
            precision=precision,
            seed=seed,
            init=weights,
            resume=False,
        )
        inputs = [*data_roots(runner.cfg), val_data, weights]
        target = None if out is None else prepare_output(out, '.json', inputs)
        metrics = runner.test()
        assert runner.initial_encoder is not None
        about = describe_weights(runner.initial_encoder)
        write_result(dict(metrics, **about), target)
    return metrics
